"""Writes a run's changes in the background, many in each transaction, and outlasts a full disk.

Changes gather while the previous transaction syncs, so a busy run pays for few syncs.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from forkgym.run_data.resumable_progress import Progress
from forkgym.storage.errors import StoreError
from forkgym.storage.sqlite_store import Changes, Store

log = logging.getLogger("forkgym")

RETRY_SECONDS = 1.0


class BackgroundWriter:
    """Saves one run. Change its progress and `changes` with no await between, then call `save`.

    `stored` is the progress that would survive a crash, and is all that readers may be told. If
    `run` is None, changes stay in memory, because the stand-in records of a damaged run must not be
    stored.
    """

    def __init__(self, store: Store, run: int | None, progress: Progress, wake: Callable[[], None]):
        self.changes, self.stored = Changes(), progress.snapshot(progress.revision)
        self.error: str | None = None
        self._requested = self._written = 0  # These count the calls of `save`.
        self._revision = progress.revision
        self._store, self._run, self._progress, self._wake = store, run, progress, wake
        self._next_write_done = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def has_unsaved_changes(self) -> bool:
        return self._written < self._requested

    def save(self) -> asyncio.Event:
        """Request a write. Return an event that is set once all changes so far are on the disk."""
        self._requested += 1
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_writing())
        return self._next_write_done

    async def close(self) -> None:
        if self._task and not self._task.done():
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _keep_writing(self) -> None:
        while self.has_unsaved_changes:
            # A stored group frees a slot. This lets the next attempt join the same transaction.
            await asyncio.sleep(0)
            requested, changes, saved = self._requested, self.changes, self._next_write_done
            self._revision += 1
            snapshot = self._progress.snapshot(self._revision)
            dumped = snapshot.dump()
            self.changes, self._next_write_done = Changes(), asyncio.Event()
            while not await self._write(dumped, changes):
                await asyncio.sleep(RETRY_SECONDS)
            self._written, self.stored = requested, snapshot
            saved.set()
            self._wake()

    async def _write(self, progress: bytes, changes: Changes) -> bool:
        """Try one transaction, and return whether it succeeded."""
        try:
            if self._run is not None:
                await self._store.save(self._run, progress, changes)
        except Exception as error:
            if not self.error:
                self.error = f"{error} The run goes on by itself once it can write."
                log.error("%s", self.error, exc_info=not isinstance(error, StoreError))
                self._wake()
            return False
        self.error = None
        return True
