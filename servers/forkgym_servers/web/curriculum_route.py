"""Tells the page which tasks a run has played, and how many of its groups had both outcomes."""

from __future__ import annotations

import sqlite3
from collections import Counter
from typing import Any

from fastapi import APIRouter, Response

from forkgym.storage import schema
from forkgym_servers.web.damaged_summary_filter import query_intact
from forkgym_servers.web.run_routes import Run, read

router = APIRouter(prefix="/page", include_in_schema=False)

TASKS_SHOWN = 8

GROUPS = """
WITH own AS (
    SELECT number, env, split, min(version) AS version, max(prefix_turns) = 0 AS is_true_start,
        sum(scored) AS scored, total(json_extract(sums, '$.solved')) AS solved
    FROM totals WHERE run = :run AND scored GROUP BY number
)
"""
VERSIONS = """
SELECT version, count(*), sum(solved > 0 AND solved < scored) FROM own GROUP BY version
"""
TASKS = """
SELECT own.env, split, task_id, count(*) AS groups, sum(scored * is_true_start),
    total(solved * is_true_start)
FROM own CROSS JOIN summaries ON (run, summaries.number, member) = (:run, own.number, 0)
GROUP BY own.env, split, task_id ORDER BY groups DESC, own.env, split, task_id
"""


@router.get("/curriculum")
async def curriculum(run: Run) -> Response:
    return await read(run, lambda store: query_intact(store, run.number, _query))


def _query(db: sqlite3.Connection, run: int) -> dict[str, Any]:
    """Return the groups by version, the tasks by outcome, and the tasks that were played most.

    A task's `scored` and `solved` count only the rollouts that began at its true start.
    """
    if not schema.has_totals(db):
        return {"versions": [], "outcomes": {}, "tasks": []}
    versions, tasks = (
        db.execute(GROUPS + sql, {"run": run}).fetchall() for sql in (VERSIONS, TASKS)
    )
    if len({split for _, split, *_ in tasks}) == 1:  # The page names a split only among several.
        tasks = [(env, None, *rest) for env, _, *rest in tasks]
    names = ("env", "split", "task_id", "groups", "scored", "solved")
    return {
        "versions": [dict(zip(("version", "groups", "mixed"), r, strict=True)) for r in versions],
        "outcomes": Counter(_outcome(scored, solved) for *_, scored, solved in tasks),
        "tasks": [dict(zip(names, row, strict=True)) for row in tasks[:TASKS_SHOWN]],
    }


def _outcome(scored: int, solved: float) -> str:
    if not scored:
        return "only played from the middle"
    return (
        "never solved"
        if not solved
        else "always solved"
        if solved == scored
        else "sometimes solved"
    )
