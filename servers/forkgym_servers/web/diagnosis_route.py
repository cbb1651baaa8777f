"""Serves the page's diagnosis of a run: why its rewards are zero, and where its time goes."""

import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Response

from forkgym import group_packing
from forkgym.analysis.diagnosis.run_time import run_time
from forkgym.analysis.diagnosis_without_scores import diagnose
from forkgym.storage import dropped_groups
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.slow_reader_spool import unpack_spooled
from forkgym_servers.web import damaged_summary_filter
from forkgym_servers.web.run_catalog import CatalogRun
from forkgym_servers.web.run_routes import Run, read

router = APIRouter(prefix="/page", include_in_schema=False)

# The page asks again and again, and reading conversations takes CPU from a service's runs.
MAX_GROUPS, MAX_TEXT_BYTES = 200, 16 << 20

_reader = ThreadPoolExecutor(1, "diagnosis")


@router.get("/diagnosis")
async def diagnosis(run: Run) -> Response:
    """Diagnose the latest stored groups, and apart from them the latest dropped ones.

    In a stored group's example, `group_id` is the group's number.
    """
    min_reward = run.status.get("settings", {}).get("min_reward")

    def query(store: StoreReader) -> dict[str, Any]:
        return {
            **diagnose(_stored(store, run), min_reward),
            "dropped": diagnose(_dropped(store, run), min_reward),
            "run": run_time(run.status),
        }

    return await read(run, query, _reader)


def _stored(store: StoreReader, run: CatalogRun) -> Iterator[dict[str, Any]]:
    size = 0
    for number in damaged_summary_filter.query_intact(store, run.number, _latest)["numbers"]:
        if size < MAX_TEXT_BYTES and (packed := store.groups.group(run.number, number)):
            size += group_packing.LENGTHS.unpack(packed.read(0, group_packing.LENGTHS.size))[0]
            yield unpack_spooled(packed, 0, only=()) | {"group_id": number}


def _dropped(store: StoreReader, run: CatalogRun) -> Iterator[dict[str, Any]]:
    size = 0
    for key in dropped_groups.keys(run.status.get("dropped", {})):
        if size < MAX_TEXT_BYTES and (packed := dropped_groups.read(store.rows, run.number, key)):
            size += group_packing.LENGTHS.unpack_from(packed)[0]
            yield group_packing.unpack(packed, 0, only=())


def _latest(db: sqlite3.Connection, run: int) -> dict[str, Any]:
    query = "SELECT DISTINCT number FROM summaries WHERE run = ? AND kept ORDER BY 1 DESC LIMIT ?"
    return {"numbers": [number for (number,) in db.execute(query, (run, MAX_GROUPS))]}
