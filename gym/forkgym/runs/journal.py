"""The record of one run: its status, and the stream of the groups that it has stored."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import orjson

from forkgym.errors import BadRequest
from forkgym.records import Rollout, RunStatus
from forkgym.runs.store import Store, StoreError

HEARTBEAT_SECONDS = 10


def _line(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)


class Journal:
    def __init__(self, store: Store, status: RunStatus) -> None:
        self.status = status
        self._store = store
        self._writing = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def running(self) -> bool:
        return self.status["status"] == "running"

    async def add(self, heading: dict[str, Any], rollouts: list[Rollout], retries: int) -> None:
        """Store a finished group. Only then can a reader get it."""
        await asyncio.shield(self._add(heading, rollouts, retries))  # Counts must match the rows.

    async def finish(self, status: str, error: str | None = None) -> None:
        async with self._writing:
            if self.running:
                final = self.status.copy()
                final["status"], final["error"] = status, error
                with contextlib.suppress(StoreError):  # Readers must hear of a full disk too.
                    await self._store.save(final)
                self._publish(final)

    async def acknowledge(self, consumer: str, seq: int) -> None:
        self._check_reached(seq)
        await self._store.acknowledge(self.status["run_id"], consumer, seq)

    async def stream(self, consumer: str | None, after: int | None) -> AsyncIterator[bytes]:
        """NDJSON from `after`, or else from what `consumer` has acknowledged, to the run's end."""
        if after is None:
            after = (
                await self._store.acknowledged(self.status["run_id"], consumer) if consumer else 0
            )
        self._check_reached(after)
        return self._lines(after)

    async def _lines(self, seq: int) -> AsyncIterator[bytes]:
        while self.running or seq < self.status["groups_done"]:
            if seq < self.status["groups_done"]:
                page = await self._store.lines(self.status["run_id"], seq)
                seq += len(page)
                yield b"".join(page)
                continue
            try:
                await asyncio.wait_for(self._changed.wait(), HEARTBEAT_SECONDS)
            except TimeoutError:
                yield _line({"type": "heartbeat"})
        yield _line({"type": "end", "status": self.status["status"], "error": self.status["error"]})

    async def _add(self, heading: dict[str, Any], rollouts: list[Rollout], retries: int) -> None:
        async with self._writing:
            status = self.status.copy()
            status["groups_done"] += 1
            status["rollouts_done"] += len(rollouts)
            status["rollouts_failed"] += sum(bool(rollout["failure"]) for rollout in rollouts)
            status["retries"] += retries
            ids = {"type": "group", "seq": status["groups_done"], "run_id": status["run_id"]}
            await self._store.save(status, _line(ids | heading | {"rollouts": rollouts}))
            self._publish(status)

    def _publish(self, status: RunStatus) -> None:
        self.status = status
        self._changed.set()
        self._changed = asyncio.Event()

    def _check_reached(self, seq: int) -> None:
        if seq > self.status["groups_done"]:
            raise BadRequest(
                f"Run {self.status['run_id']} has only {self.status['groups_done']} groups so far, "
                f"not {seq}. Use the seq of a group that you have read."
            )
