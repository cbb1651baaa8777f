"""Serves the page's diagnosis of a run: why its rewards are zero, and where its time goes."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Response

from forkgym import group_packing
from forkgym.analysis.diagnosis.run_time import run_time
from forkgym.analysis.report import Report
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.slow_reader_spool import unpack_spooled
from forkgym_servers.web import damaged_summary_filter
from forkgym_servers.web.run_routes import Run, read

router = APIRouter(prefix="/page", include_in_schema=False)

# The page asks again and again, and reading conversations takes CPU from a service's runs.
MAX_GROUPS, MAX_TEXT_BYTES = 200, 16 << 20
SHOWN = ("zero_rewards", "failure_causes")

_reader = ThreadPoolExecutor(1, "diagnosis")


@router.get("/diagnosis")
async def diagnosis(run: Run) -> Response:
    """Diagnose the latest stored groups. An example's `group_id` is its group's number."""

    def query(store: StoreReader) -> dict[str, Any]:
        report = Report(run.status.get("settings", {}).get("min_reward"), [1], diagnose=True)
        numbers = damaged_summary_filter.query_intact(store, run.number, _latest)["numbers"]
        groups = size = 0
        for number in numbers:
            if size < MAX_TEXT_BYTES and (packed := store.groups.group(run.number, number)):
                size += group_packing.LENGTHS.unpack(packed.read(0, group_packing.LENGTHS.size))[0]
                report.add(unpack_spooled(packed, 0, only=()) | {"group_id": number})
                groups += 1
        return {
            "groups": groups,
            "summaries": [*map(_shown, report.summaries())],
            "run": run_time(run.status),
        }

    return await read(run, query, _reader)


def _latest(db: sqlite3.Connection, run: int) -> dict[str, Any]:
    query = "SELECT DISTINCT number FROM summaries WHERE run = ? AND kept ORDER BY 1 DESC LIMIT ?"
    return {"numbers": [number for (number,) in db.execute(query, (run, MAX_GROUPS))]}


def _shown(summary: dict[str, Any]) -> dict[str, Any]:
    middle = summary["from_middle"]
    return {
        **{key: summary[key] for key in ("env", "split", "time", *SHOWN)},
        "from_middle": middle and {key: middle[key] for key in SHOWN},
    }
