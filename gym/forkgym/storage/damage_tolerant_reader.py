"""Reads what is intact in a store of either format, and reports which runs are damaged."""

from __future__ import annotations

import contextlib
import functools
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import orjson

from forkgym.records import Attempt
from forkgym.run_data import damage_messages
from forkgym.run_data.metadata import RunMetadata
from forkgym.run_data.resumable_progress import Progress
from forkgym.run_data.settings import RunRequest
from forkgym.run_data.weight_versions_reached import ModelVersions
from forkgym.storage import checksummed_rows, format_1_checks
from forkgym.storage.checksummed_rows import ATTEMPTS, PROGRESS, RUN_METADATA, STREAM, RowReader
from forkgym.storage.errors import MALFORMED
from forkgym.storage.group_reader import PAGE_GROUPS, GroupReader
from forkgym.storage.slow_reader_spool import unpack_spooled

T = TypeVar("T")


@dataclass(frozen=True)
class StoredRun:
    """Holds a run as it was read. `number` is its key in the store."""

    number: int
    metadata: RunMetadata
    progress: Progress
    damage: str | None = None
    """This is set if the metadata or the progress is lost. Both are then read-only stand-ins."""
    intact_parts: tuple[bytes | None, bytes | None] = (None, None)
    """These are the stored bytes of the metadata and the progress. A lost one is None."""


class StoreReader:
    """Reads runs and attempts from an open connection, and groups through `groups`."""

    def __init__(
        self, db: sqlite3.Connection, path: Path, version: int, spool_folder: Path | None = None
    ) -> None:
        self.path = path
        self.rows = RowReader(db, has_checksums=version > 1)
        self.groups = GroupReader(self.rows, spool_folder)
        # Comparing with the last intact copy is far quicker than decompressing a vocabulary again.
        self._intact_token_bytes: bytes | None = None

    def runs(self) -> list[StoredRun]:
        """Return every run, oldest first."""
        numbers, faults = range(1, self.last_run() + 1), self.rows.faults
        metadatas = {
            row[0]: row[1:] for row in self._parse_rows(RUN_METADATA, numbers, RunMetadata.load)
        }
        lacks_metadata = self.rows.faults > faults
        found = sorted(
            self._parse_rows(PROGRESS, numbers, Progress.load), key=lambda p: p[1].revision
        )
        progresses = {
            run: (progress, dumped)
            for run, progress, dumped in found
            if self._is_plausible(run, progress)
        }
        candidates = {*metadatas, *progresses}
        if self.rows.faults > faults:
            candidates.update(numbers[: checksummed_rows.MAX_LOOKUPS])
        runs = []
        for run in sorted(candidates):
            metadata, dumped_metadata = metadatas.get(run, (None, None))
            progress, dumped_progress = progresses.get(run, (None, None))
            note = None
            if not (metadata and progress):
                # A write that raced with a delete can have left a progress without a run.
                exists = metadata or (progress and lacks_metadata)
                if not (exists or self.rows.last_key(STREAM, run)):
                    continue
                metadata, progress, note = self._make_stand_ins(run, metadata, progress)
            runs.append(
                StoredRun(run, metadata, progress, note, (dumped_metadata, dumped_progress))
            )
        return runs

    def last_run(self) -> int:
        """Return the highest number that any run has had."""
        counters = self.rows.query("SELECT seq FROM sqlite_sequence")
        numbers = [self.rows.last_key(table) for table in (RUN_METADATA, PROGRESS)]
        return max(numbers + [number for (number,) in counters if type(number) is int])

    def versions(self) -> ModelVersions:
        rows = (
            self.rows.intact(checksummed_rows.VERSIONS, range(1)) if self.rows.has_checksums else []
        )
        return ModelVersions.load(rows[0][1]) if rows else ModelVersions()

    def stale(self, run: int, progress: Progress) -> list[int]:
        """Return the run's withheld seqs that are not pruned, in order."""
        return [seq for _, seq in self.rows.intact(checksummed_rows.STALE, progress.kept_seqs, run)]

    def places(self, run: int, seqs: range) -> list[tuple[int, int]]:
        """Return the seq and the number of each group whose stream row is intact."""
        return list(dict(row[1:3] for row in self.rows.intact(STREAM, seqs, run)).items())

    def attempts(self, run: int, numbers: range) -> list[Attempt]:
        attempts: dict[int, Attempt] = {}
        for _, number, _, dumped in self.rows.intact(ATTEMPTS, numbers, run):
            with contextlib.suppress(*MALFORMED):
                attempt = orjson.loads(dumped)
                if attempt["number"] == number and attempt.keys() >= {"outcome", "failure"}:
                    attempts[number] = attempt
        return list(attempts.values())

    def running_attempts(self, run: int, count: int) -> list[Attempt]:
        """Return those of the run's `count` attempts that have no outcome yet."""
        query = "SELECT number FROM attempts WHERE run = ? AND outcome = 'running'"
        faults = self.rows.faults
        indexed = self.rows.query(query.replace("WHERE", "INDEXED BY running_attempts WHERE"), run)
        spans = [range(number, number + 1) for (number,) in indexed if type(number) is int]
        if self.rows.faults > faults:
            spans = list(windows(range(1, count + 1)))
        attempts = (attempt for span in spans for attempt in self.attempts(run, span))
        return [attempt for attempt in attempts if attempt["outcome"] == "running"]

    def token_bytes(self, tokenizer: str | None) -> bytes | None:
        """Return the compressed token bytes that are stored under a tokenizer's fingerprint."""
        for name, dumped in list(
            self.rows.matching(checksummed_rows.TOKEN_BYTES, "tokenizer = ?", tokenizer)
        ):
            if name == tokenizer and (dumped == self._intact_token_bytes or _decompresses(dumped)):
                self._intact_token_bytes = bytes(dumped)
                return self._intact_token_bytes
        return None

    def _parse_rows(
        self, table: checksummed_rows.Table, numbers: range, load: Callable[[bytes], T]
    ) -> Iterator[tuple[int, T, bytes]]:
        """Yield the run number, the parsed value and the bytes of each row that parses."""
        for run, dumped in self.rows.intact(table, numbers):
            try:
                yield run, load(dumped), dumped
            except MALFORMED:
                self.rows.faults += 1

    def _is_plausible(self, run: int, progress: Progress) -> bool:
        return self.rows.has_checksums or format_1_checks.is_plausible_progress(
            self.rows, run, progress
        )

    def _make_stand_ins(
        self, run: int, metadata: RunMetadata | None, progress: Progress | None
    ) -> tuple[RunMetadata, Progress, str]:
        """Make stand-ins for a run's lost metadata or progress, so that its groups can be read."""
        lost = [name for name, part in (("settings", metadata), ("progress", progress)) if not part]
        if progress is None:
            places = self.rows.intact(STREAM, range(1, self.rows.last_key(STREAM, run) + 1), run)
            progress = Progress()
            if places:
                progress = Progress(pruned=places[0][1] - 1, released=places[-1][1])
        metadata = metadata or self._stand_in_metadata(run, progress.kept_seqs)
        note = damage_messages.of_run(self.path, metadata.run_id, " and ".join(lost))
        return metadata, replace(progress, status="failed", error=note, running={}, held={}), note

    def _stand_in_metadata(self, run: int, seqs: range) -> RunMetadata:
        entries = (entry for span in windows(seqs) for entry in self.groups.entries(run, span))
        group = {"run_id": f"damaged-{run}", "env": "unknown"}
        if packed := next((entry.packed for entry in entries if entry.packed), None):
            group = unpack_spooled(packed, 0, only=())
        return RunMetadata(
            run_id=group["run_id"],
            created=0,
            request=RunRequest(env=group["env"]),
            groups_total=None,
            fingerprint="",
            idempotency_key=None,
        )


def windows(keys: range) -> Iterator[range]:
    """Split a long range of keys into short ones, so that reading them takes little memory."""
    for start in range(keys.start, keys.stop, PAGE_GROUPS):
        yield range(start, min(start + PAGE_GROUPS, keys.stop))


@functools.lru_cache(1)  # Each new run checks the same bytes, which takes milliseconds.
def _decompresses(dumped: bytes) -> bool:
    """Check a row by zlib's own checksum, which is the only one that a row of format 1 has."""
    with contextlib.suppress(zlib.error):
        return bool(zlib.decompress(dumped))
    return False
