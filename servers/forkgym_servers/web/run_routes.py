"""Serves the routes that the page reads runs from. They are not public, and may change."""

import asyncio
import functools
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from forkgym.errors import NotFound
from forkgym.run_data import damage_messages
from forkgym.storage.checksummed_rows import ATTEMPTS, STREAM
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.errors import StoreDamaged
from forkgym.storage.read_only_store import ReadOnlyStore
from forkgym.storage.slow_reader_spool import unpack_spooled
from forkgym.tokens import stored_vocabulary
from forkgym_servers.api.route_helpers import JsonReply, spooled_reply
from forkgym_servers.web import damaged_summary_filter, reward_totals, summary_queries
from forkgym_servers.web.run_catalog import CatalogRun

router = APIRouter(prefix="/page", include_in_schema=False)

Number = Annotated[int, Query(ge=0, lt=2**53)]
Wanted = Annotated[summary_queries.Filter, Query()]

# With one thread, only one group at a time has its messages in memory.
_group_opener = ThreadPoolExecutor(1, "page")
_load_token_bytes = functools.lru_cache(1)(stored_vocabulary.load)


async def _list_runs(request: Request, name: str | None = None) -> list[CatalogRun]:
    return [run for catalog in request.app.state.catalogs for run in await catalog.runs(name)]


async def _requested_run(request: Request) -> CatalogRun:
    name = request.query_params.get("run", "")
    if found := await _list_runs(request, name):
        return found[0]
    raise NotFound(f"There is no run {name!r:.60} here. Pick one under Runs.", code="unknown_run")


Run = Annotated[CatalogRun, Depends(_requested_run)]


@router.get("/runs")
async def runs(request: Request) -> Response:
    return JsonReply([_shorten_status(run.status) for run in await _list_runs(request)])


@router.get("/run")
async def status(run: Run) -> Response:
    return JsonReply(_shorten_status(run.status))


@router.get("/charts")
async def charts(run: Run) -> Response:
    now = time.time() if run.status["status"] in ("running", "paused") else None

    def query(store: StoreReader) -> dict[str, Any]:
        found = damaged_summary_filter.query_intact(
            store, run.number, summary_queries.charts, run.status["created"], now
        )
        if run.status.get("interrupted"):
            found["interrupted_failures"] = _count_interrupted_failures(store, run.number)
        return reward_totals.with_older_groups(store, run.number, run.status, found)

    return await read(run, query)


@router.get("/rollouts")
async def rollouts(run: Run, wanted: Wanted) -> Response:
    return await _query_summaries(run, summary_queries.rollouts, wanted)


@router.get("/trees")
async def trees(run: Run, wanted: Wanted) -> Response:
    return await _query_summaries(run, summary_queries.trees, wanted)


@router.get("/group")
async def group(run: Run, number: Number) -> Response:
    """Return a group without its token sequences."""
    return await read(run, lambda store: _read_group(store, run, number, None), _group_opener)


@router.get("/tokens")
async def tokens(request: Request, run: Run, number: Number, member: Number) -> Response:
    """Return one rollout's sequences, each with the `texts` of its tokens if they are known."""

    def query(store: StoreReader) -> list[dict[str, Any]]:
        members = _read_group(store, run, number, member)["rollouts"]
        dumped = store.token_bytes(run.tokenizer)
        known = _load_token_bytes(dumped) if dumped else None
        extra: dict[str, str | None] = {"routed_experts": None}
        if run.tokenizer and not dumped:
            extra["damage"] = (
                f"Token ids are shown, because the text of this tokenizer's tokens in {store.path} "
                "is damaged or missing. The next run of the same model stores it again."
            )
        elif not known:
            known = request.app.state.spellings
        return [
            s | extra | {"texts": known and stored_vocabulary.texts(s["token_ids"], known)}
            for s in members[member]["sequences"]
        ]

    return await read(run, query, _group_opener)


def _read_group(store: StoreReader, run: CatalogRun, number: int, member: int | None) -> Any:
    """Read a group with the sequences of only one member, or raise if it is absent or damaged."""
    is_absent = damaged_summary_filter.is_absent(store, run.number, number)
    if packed := store.groups.group(run.number, number, may_scan=not is_absent):
        group = unpack_spooled(packed, 0, only={member})
        if member is not None and member >= len(group["rollouts"]):
            raise NotFound(f"Group {number} has only {len(group['rollouts'])} rollouts.")
        return group
    if is_absent:
        raise NotFound(f"Group {number} is not stored. It was dropped or pruned, or is running.")
    places = list(store.rows.matching(STREAM, "run = ? AND number = ?", run.number, number))
    seq = f" (seq {places[0][1]})" if places else ""
    raise StoreDamaged(
        f"Group {number}{seq} of run {run.status['run_id']} is damaged in {store.path}. "
        + damage_messages.ADVICE
    )


def _count_interrupted_failures(store: StoreReader, run: int) -> int:
    """Count the attempts that failed in groups that never finished, which no other count has."""
    rows = store.rows.matching(ATTEMPTS, "run = ? AND outcome = 'interrupted'", run)
    return sum(b'"failure":null' not in attempt for *_, attempt in rows)


async def _query_summaries(
    run: CatalogRun, query: Callable[..., dict[str, Any]], *arguments: Any
) -> Response:
    return await read(
        run, lambda store: damaged_summary_filter.query_intact(store, run.number, query, *arguments)
    )


async def read(
    run: CatalogRun, query: Callable[[StoreReader], Any], threads: Executor | None = None
) -> Response:
    """Run a query on a separate connection, so that a slow one never blocks a run's writer."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(threads, lambda: spooled_reply(_in_snapshot(run, query)))


async def read_member(run: CatalogRun, number: int, member: int) -> Any:
    """Return a group with the sequences of only one member, or raise if it has no such member."""
    query = functools.partial(_read_group, run=run, number=number, member=member)
    return await asyncio.get_running_loop().run_in_executor(_group_opener, _in_snapshot, run, query)


def _in_snapshot(run: CatalogRun, query: Callable[[StoreReader], Any]) -> Any:
    with ReadOnlyStore(run.state_dir, Path(tempfile.gettempdir())) as snapshot:
        if (found := snapshot.read(query)) is None:
            raise NotFound(f"{run.state_dir} no longer has any runs.", code="unknown_run")
    return found


def _shorten_status(status: Mapping[str, Any]) -> Mapping[str, Any]:
    """Shorten a status for display, since a run's settings may list a million tasks."""
    if not (settings := status.get("settings")):
        return status
    envs = dict.fromkeys(part["env"] for part in settings["mix"] or [settings])
    shorter = settings | {"task_ids": settings["task_ids"][:20]}
    shorter["mix"] = [part | {"task_ids": part["task_ids"][:20]} for part in settings["mix"]]
    return {**status, "settings": shorter, "envs": list(envs)}
