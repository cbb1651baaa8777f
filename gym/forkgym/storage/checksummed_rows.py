"""Writes rows with checksums, and reads back only the intact ones.

A row's checksum covers its table's name and its key, so a row that damage has moved is invalid. One
page of a small table describes hundreds of groups, so each small table has a second copy.
"""

from __future__ import annotations

import itertools
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

from forkgym.storage.errors import is_damage
from forkgym.storage.group_totals import Totals
from forkgym.storage.rollout_summaries import Summary

Row = tuple[Any, ...]

ROWS_IN_A_STATEMENT = 200
MAX_LOOKUPS = 1_000_000
MAX_KEY = 100_000_000
CRC_STEP = 4096  # Above 5 KB, zlib releases the GIL, and then waits for a busy event loop.


@dataclass(frozen=True)
class Table:
    """Describes a table whose rows have checksums."""

    name: str
    columns: dict[str, Any]
    """This gives the type of each column except the checksum. The primary key comes first."""
    copied: bool = True
    dense: bool = False
    """This is true if the table's keys have no gaps, so that a missing row means damage."""

    @property
    def copies(self) -> tuple[str, ...]:
        return (self.name, f"{self.name}_copy") if self.copied else (self.name,)

    def checksum(self, row: Row) -> int:
        if self is SUMMARIES:  # Pruning clears `kept` in place.
            row = row[:3] + row[4:]
        texts = [_AS_TEXT.get(type(value), str)(value) for value in row]
        return crc("\x1f".join([self.name, *texts]).encode())


RUN_METADATA = Table("runs", {"run": int, "heading": bytes})
PROGRESS = Table("progress", {"run": int, "progress": bytes})
VERSIONS = Table("versions", {"id": int, "versions": bytes})
STREAM = Table("stream", dict.fromkeys(("run", "seq", "number", "oldest"), int), dense=True)
STALE = Table("stale", dict.fromkeys(("run", "seq"), int))
GROUP_CRCS = Table("group_crcs", dict.fromkeys(("run", "number", "crc"), int))
ATTEMPTS = Table(
    "attempts",
    {"run": int, "number": int, "outcome": str, "attempt": bytes},
    copied=False,
    dense=True,
)
SUMMARIES = Table(
    "summaries",
    dict.fromkeys(("run", *Summary._fields), int | float | str | None)
    | dict.fromkeys(("run", "number", "member", "turns", "tokens", "new_tokens"), int),
    copied=False,
)
TOTALS = Table("totals", {"run": int, **get_type_hints(Totals)}, copied=False)
TOKEN_BYTES = Table("spellings", {"tokenizer": str, "spellings": bytes}, copied=False)

COPIED_TABLES = (RUN_METADATA, PROGRESS, VERSIONS, STREAM, STALE, GROUP_CRCS)
RUN_TABLES = (RUN_METADATA, PROGRESS, STREAM, STALE, GROUP_CRCS, ATTEMPTS, SUMMARIES, TOTALS)


def crc(data: bytes, value: int = 0) -> int:
    """Return the CRC-32 of `data`, continuing from `value`."""
    if len(data) <= CRC_STEP:
        return zlib.crc32(data, value)
    view = memoryview(data)
    for at in range(0, len(view), CRC_STEP):
        value = zlib.crc32(view[at : at + CRC_STEP], value)
    return value


# SQLite returns a bool as an int.
_AS_TEXT: dict[type, Callable[[Any], str]] = {bytes: lambda v: str(crc(v)), bool: "{:d}".format}


def keep_copies(db: sqlite3.Connection) -> None:
    """Make this connection write each row of a copied table to its copy as well."""
    for table in COPIED_TABLES:
        values = ", ".join(f"new.{column}" for column in (*table.columns, "checksum"))
        db.execute(
            f"CREATE TEMP TRIGGER IF NOT EXISTS copy_{table.name} AFTER INSERT ON "
            f"main.{table.name} BEGIN REPLACE INTO {table.copies[1]} VALUES ({values}); END"
        )


def write(db: sqlite3.Connection, table: Table, rows: Iterable[Row]) -> None:
    """Write rows with their checksums, in place of any rows with the same keys."""
    replace(db, table.name, [(*row, table.checksum(row)) for row in rows])


def replace(db: sqlite3.Connection, name: str, rows: Sequence[Row]) -> None:
    """Write rows as they are, many in one statement: `executemany` waits for the GIL after each."""
    for at in range(0, len(rows), ROWS_IN_A_STATEMENT):
        batch = rows[at : at + ROWS_IN_A_STATEMENT]
        places = ",".join([f"({','.join('?' * len(batch[0]))})"] * len(batch))
        db.execute(f"REPLACE INTO {name} VALUES {places}", list(itertools.chain(*batch)))


def delete(db: sqlite3.Connection, table: Table, where: str, *values: int) -> None:
    """Delete the matching rows from a table and from its copy."""
    for name in table.copies:
        db.execute(f"DELETE FROM {name} WHERE {where}", values)


class RowReader:
    """Reads only intact rows. `faults` counts the damaged rows and pages that it has met."""

    def __init__(self, db: sqlite3.Connection, has_checksums: bool) -> None:
        self.db, self.has_checksums = db, has_checksums
        self.faults = 0

    def query(self, query: str, *values: Any) -> Iterator[Row]:
        """Yield the rows of a query, unchecked, up to the first damaged page."""
        try:
            yield from self.db.execute(query, values)
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            self.faults += 1

    def intact(self, table: Table, keys: range, run: int | None = None) -> list[Row]:
        """Return the intact rows in a key range, in order. With `run`, the key is column two."""
        scope, at = ("", 0) if run is None else (f"run = {run:d} AND ", 1)
        key, faults = list(table.columns)[at], self.faults
        where = f"{scope}{key} BETWEEN ? AND ?"
        found = dict.fromkeys(self.matching(table, where, keys.start, keys.stop - 1))
        if table.dense or self.faults > faults:  # A scan stops at damage; lookups get past it.
            seen = {row[at] for row in found}
            for missing in (each for each in keys[:MAX_LOOKUPS] if each not in seen):
                found |= dict.fromkeys(self.matching(table, f"{scope}{key} = ?", missing))
        wanted = (row for row in found if row[at] in keys and run in (None, row[0]))
        return sorted(wanted, key=lambda row: row[at])

    def matching(self, table: Table, where: str, *values: Any) -> Iterator[Row]:
        """Yield the intact rows that match `where`, from each copy of the table in turn."""
        columns = ", ".join([*table.columns, "checksum" if self.has_checksums else "NULL"])
        for name in self._copies(table):
            for stored in self.query(f"SELECT {columns} FROM {name} WHERE {where}", *values):
                if self._is_intact(table, row := stored[:-1], stored[-1]):
                    yield row
                else:
                    self.faults += 1

    def keys(self, table: Table, run: int) -> range:
        """Return the keys that a run's rows can have, capped since a damaged key may be huge."""
        return range(min(self.last_key(table, run), MAX_KEY) + 1)

    def last_key(self, table: Table, run: int | None = None) -> int:
        """Return the highest key that can be found, unchecked, or 0 if there is none."""
        where, at = ("", 0) if run is None else (f"WHERE run = {run:d}", 1)
        key, keys = list(table.columns)[at], [0]
        for name in self._copies(table):
            faults = self.faults
            rows = list(self.query(f"SELECT max({key}) FROM {name} {where}"))
            if self.faults > faults:
                rows = list(self.query(f"SELECT {key} FROM {name} {where}"))
            keys += [value for (value,) in rows if type(value) is int]
        return max(keys)

    def _copies(self, table: Table) -> tuple[str, ...]:
        return table.copies if self.has_checksums else (table.name,)

    def _is_intact(self, table: Table, row: Row, checksum: object) -> bool:
        if checksum is not None:
            return checksum == table.checksum(row)
        # Format 1 has no checksums, and the upgrade adds none to the rows of uncopied tables.
        is_unchecked = not self.has_checksums or not table.copied
        return is_unchecked and all(map(isinstance, row, table.columns.values()))
