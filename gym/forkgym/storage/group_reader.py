"""Reads groups from the store, and returns only those that match their checksums."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from forkgym.storage import format_1_checks, shared_images
from forkgym.storage.checksummed_rows import GROUP_CRCS, STREAM, Row, RowReader, crc
from forkgym.storage.errors import error_code, is_damage
from forkgym.storage.schema import NO_GROUP
from forkgym.storage.slow_reader_spool import Spool

PAGE_BYTES = 1 << 20
PAGE_GROUPS = 256
MAX_ROWID_GAP = 100_000
# The columns of group_crcs have no type. Without each `+`, SQLite would convert them to compare
# them, and so scan that whole table for every group.
SMALL_GROUPS = f"""
SELECT seq, stream.number, oldest, stream.checksum, crcs.checksum,
    CASE WHEN length(packed) < {PAGE_BYTES} THEN packed END
FROM stream LEFT JOIN groups USING (run, number)
LEFT JOIN group_crcs AS crcs ON crcs.run = +stream.run AND crcs.number = +stream.number
WHERE stream.run = ? AND seq > ? AND seq <= ? ORDER BY seq
"""


class StreamEntry(NamedTuple):
    """Describes one position in a run's stream."""

    seq: int
    number: int = NO_GROUP
    oldest: int = 0
    packed: Spool | None = None
    """This is None if the group is damaged, or is being sampled again."""
    is_damaged: bool = False


class GroupReader:
    """Reads packed groups. A large one goes to a temporary file in `spool_folder`, if given."""

    def __init__(self, rows: RowReader, spool_folder: Path | None) -> None:
        self._rows, self._spool_folder = rows, spool_folder
        self._scanned: dict[Row, int] | None = None
        self._ambiguous: dict[int, set[int]] = {}

    def page(self, run: int, after: int, last: int) -> list[StreamEntry]:
        """Return the entries after seq `after`, without gaps, up to `last` or about 1 MB."""
        seqs = range(after + 1, min(last, after + PAGE_GROUPS) + 1)
        return _first_page(self._small_groups(run, seqs)) or _first_page(self.entries(run, seqs))

    def entries(self, run: int, seqs: range) -> Iterator[StreamEntry]:
        """Yield an entry for each seq, whether or not its group is intact."""
        places = {seq: place for _, seq, *place in self._rows.intact(STREAM, seqs, run)}
        if not self._rows.has_checksums and run not in self._ambiguous:
            self._ambiguous[run] = format_1_checks.ambiguous_numbers(self._rows, run)
        for seq in seqs:
            number, oldest = places.get(seq, (None, 0))
            if number is None or number in self._ambiguous.get(run, ()):
                yield StreamEntry(seq, is_damaged=True)
            elif number == NO_GROUP:
                yield StreamEntry(seq)
            else:
                packed = self.group(run, number, oldest)
                yield StreamEntry(seq, number, oldest, packed, is_damaged=packed is None)

    def group(
        self, run: int, number: int, oldest: int | None = None, *, may_scan: bool = True
    ) -> Spool | None:
        """Return a packed group, or None if it is damaged or missing."""
        crcs = None
        if self._rows.has_checksums:
            rows = self._rows.intact(GROUP_CRCS, range(number, number + 1), run)
            if not (crcs := {row[-1] for row in rows}):
                return None
        for rowid in self._rowids(run, number, may_scan):
            packed, found = self._read_blob(rowid)
            if packed and (
                found in crcs
                if crcs
                else format_1_checks.is_plausible_group(packed, number, oldest)
            ):
                return packed
        return None

    def _small_groups(self, run: int, seqs: range) -> Iterator[StreamEntry]:
        """Yield small, intact groups, and stop at the first entry that is anything else.

        This is the usual case. It takes one query, because each query waits for the GIL.
        """
        if not self._rows.has_checksums:
            return
        rows = self._rows.query(SMALL_GROUPS, run, seqs.start - 1, seqs.stop - 1)
        for seq, (_, number, oldest, stream_checksum, group_checksum, packed) in zip(
            seqs, rows, strict=False
        ):
            if type(packed) is not bytes or stream_checksum != STREAM.checksum(
                (run, seq, number, oldest)
            ):
                return
            if group_checksum != GROUP_CRCS.checksum((run, number, crc(packed))):
                return
            yield StreamEntry(seq, number, oldest, Spool(self._spool_folder, packed))

    def _rowids(self, run: int, number: int, may_scan: bool) -> Iterator[int]:
        """Find a group's row through the table's index, or by a scan if the index is damaged."""
        query = "SELECT rowid FROM groups WHERE run = ? AND number = ?"
        for (rowid,) in list(self._rows.query(query, run, number)):
            key = list(self._rows.query("SELECT run, number FROM groups WHERE rowid = ?", rowid))
            if key == [(run, number)]:
                yield rowid
                return
        if not may_scan:
            return
        if self._scanned is None:
            self._scanned = {row[1:]: row[0] for row in self._scan()}
        if (run, number) in self._scanned:
            yield self._scanned[run, number]

    def _scan(self) -> Iterator[Row]:
        """Yield the rowid, run and number of every group whose row can be reached."""
        query = "SELECT rowid, run, number FROM groups NOT INDEXED WHERE rowid "
        ends = [end for (end,) in self._rows.query("SELECT max(rowid) FROM groups")]
        at = last_found = 0
        while at - last_found < (MAX_ROWID_GAP if ends else PAGE_GROUPS):
            faults = self._rows.faults
            for row in self._rows.query(query + "> ?", at):
                at = last_found = max(at, row[0])
                yield row
            if self._rows.faults == faults or (ends and at >= (ends[0] or 0)):
                return
            yield from self._rows.query(query + "= ?", at := at + 1)

    def _read_blob(self, rowid: int) -> tuple[Spool | None, int]:
        """Read a row's packed group a block at a time, and return it with its CRC."""
        packed, found = Spool(self._spool_folder), 0
        try:
            with self._rows.db.blobopen("groups", "packed", rowid, readonly=True) as blob:
                while block := blob.read(PAGE_BYTES):
                    packed.append(block)
                    found = crc(block, found)
        except sqlite3.Error as error:
            is_no_blob = error_code(error) == sqlite3.SQLITE_ERROR
            if not (is_no_blob or is_damage(error)):
                raise
            return None, 0
        for file in shared_images.files_after(self._rows, packed):
            packed.append(file)
            found = crc(file, found)
        return packed, found


def _first_page(entries: Iterator[StreamEntry]) -> list[StreamEntry]:
    page, size = [], 0
    for entry in entries:
        page.append(entry)
        if (size := size + len(entry.packed or ())) >= PAGE_BYTES:
            break
    return page
