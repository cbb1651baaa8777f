"""Stores what a run has learned about its tasks, as small values under a kind and a key.

A run's progress is written whole with every change, so it cannot hold a value for each of a million
tasks. Notes are written one by one, in the same transaction as the progress. Their table is created
with a store's first note. A damaged note is left out, and its task then starts afresh.
"""

from __future__ import annotations

import itertools
import logging
import sqlite3
from collections.abc import Iterator, Mapping

from forkgym.storage import checksummed_rows
from forkgym.storage.checksummed_rows import MAX_KEY, MAX_LOOKUPS, Row, RowReader, Table

log = logging.getLogger("forkgym")

NOTES = Table("notes", {"run": int, "kind": str, "key": str, "value": bytes}, copied=False)
CREATE = """
CREATE TABLE IF NOT EXISTS notes (run, kind, key, value, checksum, PRIMARY KEY (run, kind, key))
"""

ROWS_IN_A_SCAN = 256

NoteChanges = Mapping[tuple[str, str], bytes | None]
"""This maps a kind and a key to the note's new value. None deletes the note."""


def write(db: sqlite3.Connection, run: int, changes: NoteChanges) -> None:
    if not changes:
        return
    db.execute(CREATE)
    gone = [(run, *name) for name, value in changes.items() if value is None]
    db.executemany("DELETE FROM notes WHERE run = ? AND kind = ? AND key = ?", gone)
    rows = [(run, *name, value) for name, value in changes.items() if value is not None]
    checksummed_rows.write(db, NOTES, rows)


def read(rows: RowReader, run: int, kind: str, key: str) -> bytes | None:
    found = list(_matching(rows, "run = ? AND kind = ? AND key = ?", run, kind, key))
    return next((row[3] for row in found if row[:3] == (run, kind, key)), None)


def read_all(rows: RowReader, run: int, kind: str) -> Iterator[tuple[str, bytes]]:
    """Yield the key and the value of each of a run's notes of one kind. Some may come twice."""
    found = _all_matching(rows, "run = ? AND kind = ?", run, kind)
    return ((row[2], row[3]) for row in found if row[:2] == (run, kind))


def delete(db: sqlite3.Connection, run: int) -> None:
    if _has_table(RowReader(db, has_checksums=True)):
        checksummed_rows.delete(db, NOTES, "run = ?", run)


def copy(rows: RowReader, run: int, db: sqlite3.Connection) -> None:
    """Copy a run's intact notes to another store."""
    found = _all_matching(rows, "run = ?", run)
    while some := list(itertools.islice(found, checksummed_rows.ROWS_IN_A_STATEMENT)):
        write(db, run, {(kind, key): value for owner, kind, key, value in some if owner == run})


def _all_matching(rows: RowReader, where: str, run: int, *values: object) -> Iterator[Row]:
    """Yield the intact notes that match, including those beyond a damaged page."""
    faults = rows.faults
    yield from _matching(rows, where, run, *values)
    if rows.faults == faults:
        return
    log.warning(
        "Some of a run's stored start points, successes or pass rates are damaged, and their tasks "
        "start afresh. Check the disk."
    )
    # A query ends at a damaged page, so look by rowid. The unary + keeps the index out of it.
    span, single, lookups = f"rowid BETWEEN ? AND ? AND +{where}", f"rowid = ? AND +{where}", 0
    for first in range(1, _last_rowid(rows, run) + 1, ROWS_IN_A_SCAN):
        faults, rowids = rows.faults, range(first, first + ROWS_IN_A_SCAN)
        yield from _matching(rows, span, rowids[0], rowids[-1], run, *values)
        if rows.faults > faults and (lookups := lookups + len(rowids)) <= MAX_LOOKUPS:
            for rowid in rowids:
                yield from _matching(rows, single, rowid, run, *values)


def _last_rowid(rows: RowReader, run: int) -> int:
    """Ask both the table and its index, since either may be the damaged one."""
    found = itertools.chain(
        rows.query("SELECT max(rowid) FROM notes"),
        rows.query("SELECT rowid FROM notes WHERE run = ?", run),
    )
    return min(max((rowid for (rowid,) in found if type(rowid) is int), default=0), MAX_KEY)


def _matching(rows: RowReader, where: str, *values: object) -> Iterator[Row]:
    # Without a checksum, a row would pass for one from before checksums, which no note is.
    where += " AND checksum IS NOT NULL"
    return rows.matching(NOTES, where, *values) if _has_table(rows) else iter(())


def _has_table(rows: RowReader) -> bool:
    return bool(list(rows.query("SELECT 1 FROM sqlite_master WHERE name = 'notes'")))
