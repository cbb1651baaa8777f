"""Keeps damaged summaries of rollouts out of the page's charts and lists."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forkgym.storage import schema
from forkgym.storage.checksummed_rows import SUMMARIES, TOTALS
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.errors import is_damage
from forkgym.storage.row_copier import copy_summaries

MAX_UNCACHED_ROWS = 5000
# The page polls, so the check of a larger run is cached, for one second per this many rows.
ROWS_PER_CACHED_SECOND = 1000

_trusted_until: dict[tuple[Path, int], float] = {}


def query_intact(
    store: StoreReader, run: int, query: Callable[..., dict[str, Any]], *arguments: Any
) -> dict[str, Any]:
    """Run `query` over the run's intact summaries, and add a `damage` note if any are damaged."""
    try:
        if _are_intact(store, run):
            return query(store.rows.db, run, *arguments)
    except sqlite3.Error as error:
        if not is_damage(error):
            raise
    with contextlib.closing(sqlite3.connect(":memory:")) as intact:
        schema.begin_format(intact, 0)
        copy_summaries(store.rows, run, intact)
        note = (
            f"Some summaries of this run's rollouts in {store.path} are damaged, so the charts "
            "and lists leave those rollouts out. `gym report` reads the groups themselves."
        )
        return query(intact, run, *arguments) | {"damage": note}


def is_absent(store: StoreReader, run: int, number: int) -> bool:
    """Return whether the summaries show that a group was dropped, pruned or is unfinished."""
    faults = store.rows.faults
    rows = store.rows.intact(SUMMARIES, range(number, number + 1), run)
    kept = list(SUMMARIES.columns).index("kept")
    return not any(row[kept] for row in rows) and store.rows.faults == faults


def _are_intact(store: StoreReader, run: int) -> bool:
    if time.monotonic() < _trusted_until.get((store.path, run), 0):
        return True
    faults = store.rows.faults
    tables = [SUMMARIES, TOTALS] if schema.has_totals(store.rows.db) else [SUMMARIES]
    count = sum(1 for table in tables for _ in store.rows.matching(table, "run = ?", run))
    if store.rows.faults == faults and count > MAX_UNCACHED_ROWS:
        _trusted_until[store.path, run] = time.monotonic() + count / ROWS_PER_CACHED_SECOND
    return store.rows.faults == faults
