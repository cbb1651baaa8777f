"""Copies a store's intact rows with checksums, for an upgrade or for a rebuild."""

from __future__ import annotations

import logging
import sqlite3

from forkgym.run_data import damage_messages
from forkgym.run_data.seq_ranges import SeqRanges, with_seq
from forkgym.storage import checksummed_rows, run_notes, schema, shared_images
from forkgym.storage.checksummed_rows import (
    ATTEMPTS,
    PROGRESS,
    RUN_METADATA,
    SUMMARIES,
    TOTALS,
    RowReader,
)
from forkgym.storage.damage_tolerant_reader import StoredRun, StoreReader, windows
from forkgym.storage.slow_reader_spool import Spool

log = logging.getLogger("forkgym")


class RowCopier:
    """Writes the intact rows of `source` to `db`, with checksums.

    With `in_place`, both are the same file, and the groups, attempts and summaries stay as they
    are.
    """

    def __init__(self, source: StoreReader, db: sqlite3.Connection, *, in_place: bool) -> None:
        self._source, self._db, self._in_place = source, db, in_place

    def copy(self) -> None:
        source, db = self._source, self._db
        runs = source.runs()
        for run in runs:
            self._copy_record(run)
            self._copy_groups(run)
            stale = source.stale(run.number, run.progress)
            checksummed_rows.write(db, checksummed_rows.STALE, [(run.number, seq) for seq in stale])
            if not self._in_place:
                self._copy_attempts_and_summaries(run.number)
                run_notes.copy(source.rows, run.number, db)
        checksummed_rows.write(db, checksummed_rows.VERSIONS, [(0, source.versions().dump())])
        for tokenizer in {run.progress.tokenizer for run in runs}:
            if dumped := source.token_bytes(tokenizer):
                checksummed_rows.write(db, checksummed_rows.TOKEN_BYTES, [(tokenizer, dumped)])
        if not self._in_place:  # No later run may take the number of a deleted one.
            db.execute("DELETE FROM sqlite_sequence")
            db.execute("INSERT INTO sqlite_sequence VALUES ('runs', ?)", (source.last_run(),))

    def _copy_record(self, run: StoredRun) -> None:
        """Copy a run's metadata and progress. A lost one gets no checksum, and stays lost."""
        metadata, progress = run.intact_parts
        for table, dumped in ((RUN_METADATA, metadata), (PROGRESS, progress)):
            if dumped:
                checksummed_rows.write(self._db, table, [(run.number, dumped)])
            elif not self._in_place:
                checksummed_rows.replace(self._db, table.name, [(run.number, b"", None)])

    def _copy_groups(self, run: StoredRun) -> None:
        groups, held, damaged = self._source.groups, run.progress.held, SeqRanges()
        for seqs in windows(run.progress.kept_seqs):
            places = []
            for entry in groups.entries(run.number, seqs):
                if entry.is_damaged:
                    damaged = with_seq(damaged, entry.seq)
                else:
                    places.append((run.number, entry.seq, entry.number, entry.oldest))
                    self._copy_group(run.number, entry.number, entry.packed)
            checksummed_rows.write(self._db, checksummed_rows.STREAM, places)
        for number, oldest in held.items():
            self._copy_group(run.number, number, groups.group(run.number, number, oldest))
        if damaged:
            log.error(
                "%s", damage_messages.of_groups(self._source.path, run.metadata.run_id, damaged)
            )

    def _copy_group(self, run: int, number: int, packed: Spool | None) -> None:
        if packed:
            data = packed.read(0, len(packed))
            checksummed_rows.write(
                self._db, checksummed_rows.GROUP_CRCS, [(run, number, checksummed_rows.crc(data))]
            )
            if not self._in_place:
                shared_images.write_groups(self._db, run, [(number, data)])

    def _copy_attempts_and_summaries(self, run: int) -> None:
        rows = self._source.rows
        for numbers in windows(rows.keys(ATTEMPTS, run)):
            checksummed_rows.write(self._db, ATTEMPTS, rows.intact(ATTEMPTS, numbers, run))
        copy_summaries(rows, run, self._db)


def copy_summaries(rows: RowReader, run: int, db: sqlite3.Connection) -> None:
    """Copy a run's intact summaries and totals.

    Only a group's totals say whether it started from the middle. Where some are damaged, the
    summaries that lack totals are left out, so that they cannot pass for true starts.
    """
    has_totals = schema.has_totals(rows.db)
    for numbers in windows(rows.keys(SUMMARIES, run)):
        summaries, faults = rows.intact(SUMMARIES, numbers, run), rows.faults
        totals = rows.intact(TOTALS, numbers, run) if has_totals else []
        if rows.faults > faults:
            known = {row[1] for row in totals}
            summaries = [row for row in summaries if row[1] in known]
        checksummed_rows.write(db, SUMMARIES, summaries)
        checksummed_rows.write(db, TOTALS, totals)
