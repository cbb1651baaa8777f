"""Stores runs, their groups and their attempts in a SQLite file in the state folder."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import logging
import shutil
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import orjson

from forkgym.records import Attempt
from forkgym.storage import (
    checksummed_rows,
    migration,
    rebuild_damaged_store,
    run_notes,
    schema,
    shared_images,
    wal_damage,
)
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.errors import StoreDamaged, StoreError, is_damage
from forkgym.storage.group_reader import StreamEntry
from forkgym.storage.group_totals import Totals
from forkgym.storage.rollout_summaries import Summary

T = TypeVar("T")

log = logging.getLogger("forkgym")

RESERVED_BYTES = 256_000_000
DISK_READING_SECONDS = 0.05  # A reading of ample room is trusted for this long.
REBUILD_PAUSE_SECONDS = 60


@dataclass
class Changes:
    """Collects what one transaction writes for a run, besides its progress."""

    groups: list[tuple[int, bytes]] = field(default_factory=list)
    """Each item is a group's index and its packed bytes."""
    stream: list[tuple[int, int, int]] = field(default_factory=list)
    """Each item is a seq, its group's index, and the version of the group's oldest token."""
    stale: list[tuple[int]] = field(default_factory=list)
    attempts: dict[int, Attempt] = field(default_factory=dict)
    summaries: list[Summary] = field(default_factory=list)
    totals: list[Totals] = field(default_factory=list)
    resampled: list[int] = field(default_factory=list)
    prune: int = 0
    notes: dict[tuple[str, str], bytes | None] = field(default_factory=dict)


class Store:
    """Runs each read and write on one thread, off the event loop. One service holds the folder.

    Each write is one transaction. When damage stops a write, the store copies what is intact to a
    new file and writes to that.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / schema.FILE
        self._deleted: set[int] = set()
        self._next_rebuild = self._has_room_until = 0.0
        self._noted_versions = self._saved_versions = b""
        with contextlib.ExitStack() as undo:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._lock = undo.enter_context((folder / "lock").open("a"))
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._open()
                undo.callback(self._db.close)
                self.versions = self._reader.versions()
                self.last_run = self._reader.last_run()
            except BlockingIOError:
                raise StoreError(
                    f"Another service is using {folder}. Stop it, or give this one its own "
                    "--state-dir."
                ) from None
            except (OSError, sqlite3.Error) as error:
                raise StoreError(
                    f"Cannot keep runs in {folder}: {error}. Choose another --state-dir."
                ) from None
            undo.pop_all()
        self._thread = ThreadPoolExecutor(1, "store")

    async def read(self, work: Callable[[StoreReader], T]) -> T:
        """Call `work` on the store's thread, and return its result."""
        return await self._run(lambda: work(self._reader))

    async def page(self, run: int, after: int, last: int) -> list[StreamEntry]:
        """Return the next entries of a run's stream. A deleted run has none."""
        return await self.read(
            lambda store: [] if run in self._deleted else store.groups.page(run, after, last)
        )

    async def create(self, metadata: bytes, progress: bytes) -> int:
        """Store a new run, and return its number."""
        run = self.last_run = self.last_run + 1

        def write(db: sqlite3.Connection) -> None:
            checksummed_rows.write(db, checksummed_rows.RUN_METADATA, [(run, metadata)])
            checksummed_rows.write(db, checksummed_rows.PROGRESS, [(run, progress)])

        await self._write(write)
        return run

    async def save(self, run: int, progress: bytes, changes: Changes) -> None:
        """Write a run's progress and changes. A failed call can safely be repeated."""
        attempts = [(n, a["outcome"], orjson.dumps(a)) for n, a in changes.attempts.items()]

        def write(db: sqlite3.Connection) -> None:
            if run in self._deleted:
                return
            if changes.prune:  # Pruning comes first, so that new groups reuse the pages.
                self._prune(run, changes.prune)
            for number in changes.resampled:
                for table in (checksummed_rows.SUMMARIES, checksummed_rows.TOTALS):
                    checksummed_rows.delete(db, table, "run = ? AND number = ?", run, number)
            shared_images.write_groups(db, run, changes.groups)
            run_notes.write(db, run, changes.notes)
            for table, rows in (
                (
                    checksummed_rows.GROUP_CRCS,
                    [(n, checksummed_rows.crc(packed)) for n, packed in changes.groups],
                ),
                (checksummed_rows.SUMMARIES, changes.summaries),
                (checksummed_rows.TOTALS, changes.totals),
                (checksummed_rows.STREAM, changes.stream),
                (checksummed_rows.STALE, changes.stale),
                (checksummed_rows.ATTEMPTS, attempts),
                (checksummed_rows.PROGRESS, [(progress,)]),
            ):
                checksummed_rows.write(db, table, [(run, *row) for row in rows])

        await self._write(write)

    def note_version(self, model: str, version: int) -> None:
        """Record a model's version for the finished runs. The write happens in the background."""
        if self.versions.note(model, version, self.last_run):
            self._noted_versions = self.versions.dump()
            self._thread.submit(self._save_versions)

    async def save_token_bytes(self, tokenizer: str, dump: Callable[[], bytes]) -> None:
        """Store the bytes of a tokenizer's tokens under its fingerprint, unless they are intact."""
        if not await self.read(lambda store: store.token_bytes(tokenizer)):
            row = tokenizer, await asyncio.to_thread(dump)
            await self._write(
                lambda db: checksummed_rows.write(db, checksummed_rows.TOKEN_BYTES, [row])
            )

    async def delete(self, run: int) -> None:
        def write(db: sqlite3.Connection) -> None:
            shared_images.delete_groups(db, f"run = {run:d}")
            run_notes.delete(db, run)
            for table in checksummed_rows.RUN_TABLES:
                checksummed_rows.delete(db, table, "run = ?", run)
            db.commit()
            self._deleted.add(run)

        await self._write(write)

    async def shrink(self) -> None:
        """Give the space of deleted rows back to the disk."""
        script = "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
        await self._write(lambda db: db.executescript(script))

    async def low_disk_message(self) -> str | None:
        """Return a message if the disk is too full for another group to start.

        The reserved space is for the groups in flight, for acknowledgements and for pruning.
        """
        if time.monotonic() < self._has_room_until:
            return None
        disk = shutil.disk_usage(self.path.parent)
        if disk.free >= 2 * (reserved := min(RESERVED_BYTES, disk.total // 4)):
            self._has_room_until = time.monotonic() + DISK_READING_SECONDS
        if disk.free >= reserved:
            return None
        with contextlib.suppress(StoreError):
            await self.shrink()
        return (
            f"The disk of {self.path} is nearly full. The run goes on by itself once it has "
            f"{reserved / 1e6:.0f} MB of room. Free some, or prune acknowledged groups."
        )

    def close(self) -> None:
        self._thread.shutdown()
        self._save_versions()
        self._db.close()
        self._lock.close()

    def _open(self) -> None:
        rebuild_damaged_store.adopt_rebuilt(self.path)
        schema.check_header(self.path)
        if self.path.exists() and not self.path.stat().st_size:
            log.warning("%s is empty. Any runs that it had are lost.", self.path)
        commits = wal_damage.commits(self.path)
        db = self._db = schema.connect(self.path)
        try:
            version = schema.check_format(db, self.path)
            if commits:
                wal_damage.report_lost(db, self.path, commits)
            self._reader = StoreReader(db, self.path, version or schema.FORMAT_VERSION)
            self._prepare(version)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, version: int) -> None:
        """Bring the open file from `version` to the current format."""
        db = self._db
        if not version:
            schema.prepare_new_file(db)
        schema.prepare_writer(db)
        if not version:
            with db:
                schema.begin_format(db, 0)
        elif version == 1 or not schema.has_totals(db):
            try:
                if version == 1:
                    migration.migrate(db, self.path)
                else:
                    db.execute(schema.TOTALS_TABLE)
            except sqlite3.DatabaseError:
                self._rebuild()
                return
        checksummed_rows.keep_copies(db)
        self._reader = StoreReader(db, self.path, schema.FORMAT_VERSION, self.path.parent)

    def _rebuild(self) -> None:
        rebuild_damaged_store.check_room_to_rebuild(self.path)
        self._next_rebuild = time.monotonic() + REBUILD_PAUSE_SECONDS
        rebuild_damaged_store.rebuild(self._reader)
        self._db.close()
        self._open()

    def _prune(self, run: int, last: int) -> None:
        """Delete a run's groups up to seq `last`.

        Only intact stream rows say what to delete, because a damaged row may name an unread group.
        """
        places = self._reader.rows.matching(
            checksummed_rows.STREAM, "run = ? AND seq <= ?", run, last
        )
        numbers = sorted({row[2] for row in places if row[0] == run and row[1] <= last})
        for at in range(0, len(numbers), checksummed_rows.ROWS_IN_A_STATEMENT):
            some = ",".join(map(str, numbers[at : at + checksummed_rows.ROWS_IN_A_STATEMENT]))
            where = f"run = {run:d} AND number IN ({some})"
            self._db.execute(f"UPDATE summaries SET kept = 0 WHERE {where}")
            shared_images.delete_groups(self._db, where)
            checksummed_rows.delete(self._db, checksummed_rows.GROUP_CRCS, where)
        for table in (checksummed_rows.STREAM, checksummed_rows.STALE):
            checksummed_rows.delete(self._db, table, "run = ? AND seq <= ?", run, last)

    def _save_versions(self) -> None:
        """Write the model versions. If the disk is full, the next update or `close` tries again."""
        if (dumped := self._noted_versions) != self._saved_versions:
            with contextlib.suppress(OSError, sqlite3.Error, StoreError):
                self._commit(
                    lambda db: checksummed_rows.write(db, checksummed_rows.VERSIONS, [(0, dumped)])
                )
                self._saved_versions = dumped

    def _commit(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """Run `work` in a transaction. If damage stops it, rebuild the file and try once more."""
        try:
            with self._db:
                work(self._db)
        except sqlite3.Error as error:
            if not is_damage(error) or time.monotonic() < self._next_rebuild:
                raise
            self._rebuild()
            with self._db:
                work(self._db)
            self._next_rebuild = 0.0

    async def _write(self, work: Callable[[sqlite3.Connection], object]) -> None:
        await self._run(lambda: self._commit(work))

    async def _run(self, work: Callable[[], T]) -> T:
        """Call `work` on the store's thread, and turn its failures into `StoreError`."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (OSError, sqlite3.Error) as error:
            if isinstance(error, sqlite3.Error) and is_damage(error):
                raise StoreDamaged(f"{self.path} is damaged: {error}. Check its disk.") from None
            raise StoreError(
                f"Cannot use {self.path}: {error}. Check that its disk works and has room."
            ) from None
