"""Queries one run's rollout summaries for the page. Every query is blocking and read-only."""

from __future__ import annotations

import sqlite3
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from forkgym.storage import schema
from forkgym_servers.web import reward_totals

PAGE = 50
BARS = 24
ORDERS = {
    "newest": "number DESC, member",
    "oldest": "number, member",
    "best": "reward DESC, number DESC, member",
    "worst": "reward NULLS LAST, number DESC, member",
    "longest": "tokens DESC, turns DESC, number DESC, member",
    "slowest": "seconds DESC, number DESC, member",
}
FAILURE = "'failed: ' || failure"  # This lets the filter treat a kind of failure as a stop reason.
CONDITIONS = {
    "env": "env = :env",
    "split": "split = :split",
    "task": "instr(task_id, :task)",
    "task_id": "task_id = :task_id",
    "start": "(:start = 'middle') = (prefix_turns > 0)",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "stop_reason": f":stop_reason IN (stop_reason, {FAILURE})",
    "version": "version = :version",
}

Count = Annotated[int, Field(ge=0, lt=2**53)]


class Filter(BaseModel):
    """The page sends this to filter, order and page a list of rollouts."""

    model_config = ConfigDict(allow_inf_nan=False)

    env: str | None = None
    split: str | None = None
    task: str | None = None
    """This matches any part of a task's id."""
    task_id: str | None = None
    start: Literal["true", "middle"] | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    stop_reason: str | None = None
    version: Count | None = None
    order: Literal["newest", "oldest", "best", "worst", "longest", "slowest"] = "newest"
    offset: Count = 0


class _Kinds(NamedTuple):
    """Says which kinds of group a run has, where only its totals tell them apart."""

    has_middle: bool = False
    """This is true if any group started from the middle of a known trajectory."""
    splits: tuple[str, ...] = ()


def charts(db: sqlite3.Connection, run: int, began: float, now: float | None) -> dict[str, Any]:
    """Return the data of the charts for reward, endings and throughput.

    `now` is given while the run is in progress, so that a stall shows as empty bars. `versions`
    has the groups that began at their tasks' true starts, and `middle` has the others. A row's
    `split` is None unless the run has several.
    """
    kinds = _kinds(db, run)
    by_split = len(kinds.splits) > 1
    query = (
        "SELECT env, CASE WHEN ?2 THEN split END AS split, version, count(reward) AS rollouts, "
        "avg(reward) AS reward, max(ended) AS ended, "
        "avg(CASE WHEN reward NOT NULL THEN prefix_turns END) AS prefix_turns "
        f"FROM {_summaries(kinds)} WHERE run = ?1 GROUP BY env, 2, version, prefix_turns > 0"
    )
    versions = _rows(db, query, (run, by_split))
    query = (
        "SELECT stop_reason, failure, count(*) AS rollouts FROM summaries WHERE run = ? "
        "GROUP BY stop_reason, failure ORDER BY rollouts DESC"
    )
    endings = _rows(db, query, (run,))
    last = max([row["ended"] or 0 for row in versions], default=0)
    bars = min(max(sum(row["rollouts"] for row in endings) // 8, 1), BARS)
    seconds = max(max(last, now or 0) - began, 0.001) / bars
    query = (
        "SELECT max(min(CAST((ended - ?) / ? AS INTEGER), ?), 0) AS bar, count(*), sum(new_tokens) "
        "FROM summaries WHERE run = ? AND ended GROUP BY bar"
    )
    counts = {bar: rest for bar, *rest in db.execute(query, (began, seconds, bars - 1, run))}
    return {
        "versions": [row for row in versions if row["prefix_turns"] == 0],
        "middle": [row for row in versions if row["prefix_turns"]],
        **reward_totals.stored_sums(db, run, sum(row["rollouts"] for row in versions), by_split),
        "endings": endings,
        "bar_seconds": seconds,
        "bars": [counts.get(bar, (0, 0)) for bar in range(bars if counts else 0)],
    }


def rollouts(db: sqlite3.Connection, run: int, wanted: Filter) -> dict[str, Any]:
    """Return one page of the matching rollouts."""
    rows, values = _filter_sql(run, kinds := _kinds(db, run), wanted)
    query = f"SELECT * {rows} ORDER BY {ORDERS[wanted.order]} LIMIT {PAGE} OFFSET :offset"
    endings = f"SELECT DISTINCT stop_reason, {FAILURE} FROM summaries WHERE run = ? AND kept"
    return {
        "rows": _rows(db, query, values),
        "total": db.execute(f"SELECT count(*) {rows}", values).fetchone()[0],
        "page": PAGE,
        **kinds._asdict(),
        "stop_reasons": sorted(
            {each for row in db.execute(endings, (run,)) for each in row if each}
        ),
    }


def trees(db: sqlite3.Connection, run: int, wanted: Filter) -> dict[str, Any]:
    """Return one page of the matching groups that have a tree, of a search or of threads."""
    rows, values = _filter_sql(run, kinds := _kinds(db, run), wanted)
    query = (
        "SELECT number, env, split, task_id, prefix_turns, count(*) AS leaves, "
        "max(reward) AS best, avg(reward) AS mean, sum(new_tokens) AS tokens "
        f"{rows} AND has_tree GROUP BY number ORDER BY number DESC LIMIT {PAGE} OFFSET :offset"
    )
    total = db.execute(f"SELECT count(DISTINCT number) {rows} AND has_tree", values).fetchone()[0]
    return {
        "rows": _rows(db, query, values),
        "total": total,
        "page": PAGE,
        **kinds._asdict(),
    }


def _kinds(db: sqlite3.Connection, run: int) -> _Kinds:
    if not schema.has_totals(db):
        return _Kinds()
    query = "SELECT DISTINCT split, prefix_turns > 0 FROM totals WHERE run = ?"
    rows = db.execute(query, (run,)).fetchall()
    return _Kinds(any(row[1] for row in rows), tuple(sorted({row[0] for row in rows})))


def _summaries(kinds: _Kinds, with_split: bool = False) -> str:
    """Return the SQL of the summaries with their groups' `prefix_turns` and `split`.

    Most runs have one kind of group and need no join, which leaves `split` empty.
    """
    if not (kinds.has_middle or len(kinds.splits) > 1 or (with_split and kinds.splits)):
        return "(SELECT *, 0 AS prefix_turns, NULL AS split FROM summaries)"
    return (
        "(SELECT summaries.*, coalesce(totals.prefix_turns, 0) AS prefix_turns, split "
        "FROM summaries LEFT JOIN totals ON (totals.run, totals.number, part) = "
        "(summaries.run, summaries.number, 0))"
    )


def _filter_sql(run: int, kinds: _Kinds, wanted: Filter) -> tuple[str, dict[str, Any]]:
    """Return the FROM and WHERE clauses of a filter, and their parameters."""
    values = wanted.model_dump(exclude_none=True)
    conditions = ["run = :run", "kept", *(sql for key, sql in CONDITIONS.items() if key in values)]
    rows = _summaries(kinds, with_split="split" in values)
    return f"FROM {rows} WHERE " + " AND ".join(conditions), values | {"run": run}


def _rows(db: sqlite3.Connection, query: str, values: Any) -> list[dict[str, Any]]:
    cursor = db.execute(query, values)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor]
