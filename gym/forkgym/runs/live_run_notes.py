"""Gives a live run its notes, which are stored together with its progress."""

from __future__ import annotations

import json
from typing import Any

import orjson

from forkgym.storage import run_notes
from forkgym.storage.background_writer import BackgroundWriter
from forkgym.storage.sqlite_store import Store


class RunNotes:
    """Reads and changes the notes of one run.

    A change is written with the run's next write. So a crash keeps or loses it together with
    whatever else changed before the next `await`.
    """

    def __init__(self, store: Store, run: int, writer: BackgroundWriter) -> None:
        self._store, self._run, self._writer = store, run, writer

    def put(self, kind: str, key: str, value: Any) -> None:
        """Set a note to bytes or to a JSON value. None deletes it."""
        dumped = value if value is None or isinstance(value, bytes) else orjson.dumps(value)
        self._writer.changes.notes[kind, key] = dumped

    async def get(self, kind: str, key: str) -> bytes | None:
        if (kind, key) in (unwritten := self._writer.changes.notes):
            return unwritten[kind, key]
        # A write that has begun is ahead of this read on the store's one thread.
        return await self._store.read(lambda s: run_notes.read(s.rows, self._run, kind, key))

    async def load(self, kind: str) -> dict[str, Any]:
        """Return all the notes of a kind that holds JSON values."""
        await self.saved()
        return await self._store.read(
            lambda s: {k: orjson.loads(v) for k, v in run_notes.read_all(s.rows, self._run, kind)}
        )

    async def saved(self) -> None:
        await self._writer.save().wait()


def task_key(env: str, split: str, task_id: str) -> str:
    """Return the key of a task's notes, which is the same in every run."""
    return json.dumps([env, split, task_id])
