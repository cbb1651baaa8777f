"""Stored runs, read straight from a state folder. A service may be using it meanwhile."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import orjson

from forkgym.errors import NotFound, suggest
from forkgym.records import Group, RunStatus


def stored_runs(state_dir: Path) -> list[RunStatus]:
    """Oldest first."""
    if not (file := state_dir / "runs.sqlite").is_file():
        return []
    with contextlib.closing(sqlite3.connect(file)) as db:
        return [orjson.loads(r[0]) for r in db.execute("SELECT status FROM runs ORDER BY rowid")]


def stored_groups(state_dir: Path, run_id: str) -> Iterator[Group]:
    if run_id not in (known := [status["run_id"] for status in stored_runs(state_dir)]):
        raise NotFound(f"There is no run {run_id!r:.60} in {state_dir}. {suggest(run_id, known)}")
    with contextlib.closing(sqlite3.connect(state_dir / "runs.sqlite")) as db:
        query = "SELECT line FROM groups WHERE run_id = ? ORDER BY seq"
        yield from (orjson.loads(line) for (line,) in db.execute(query, (run_id,)))
