"""Decides which of a backend's workers serves which call next.

Changing from one task to another can cost a worker more than a call does. So a worker stays with
its task for a short turn, and the calls of a task wait briefly for the worker that has it.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from forkgym.runtimes.forkserver.backends.backend_worker import BackendWorker

TURN_SECONDS = 0.05  # A worker stays with its task this long while other tasks wait.
LINGER_SECONDS = 0.002  # Within its turn, it waits this long for the task's next call.
PATIENCE_SECONDS = 0.02  # A call waits this long for its task's worker, and then takes any other.
SLOW_SECONDS = 0.5  # A worker that has been busy this long gets a stand-in.
MAX_STAND_INS = 8
SURPLUS_SECONDS = 10.0  # A stand-in ends once it has been idle this long.


@dataclass(eq=False)
class Slot:
    """Holds one worker, and what it is doing. `since` is when it became busy or idle."""

    worker: BackendWorker
    task_id: str | None = None
    busy: bool = False
    since: float = 0.0
    turn_ends: float = 0.0
    lingers_until: float = 0.0


class _Waiter(NamedTuple):
    since: float
    granted: asyncio.Future[Slot]


class Scheduler:
    """Lends out up to `size` workers, and stand-ins for slow ones. Each is made when needed."""

    def __init__(self, size: int, new_worker: Callable[[], BackendWorker]) -> None:
        self._size, self._new_worker = size, new_worker
        self._slots: list[Slot] = []
        self._waiting: dict[str, deque[_Waiter]] = {}  # The task whose turn is next comes first.
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self, task_id: str) -> Slot:
        now = time.monotonic()
        for slot in () if self._waiting else self._slots:  # Most calls need no queue.
            if slot.task_id == task_id and not slot.busy and now < slot.turn_ends:
                slot.busy, slot.since = True, now
                return slot
        granted: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(task_id, deque()).append(_Waiter(now, granted))
        self._dispatch()
        try:
            return await granted
        except asyncio.CancelledError:
            if granted.done() and not granted.cancelled():
                self.release(granted.result(), linger=False)
            raise

    def release(self, slot: Slot, *, linger: bool) -> None:
        """Take a worker back. With `linger`, another call of its task is likely to come soon."""
        slot.busy, slot.since = False, time.monotonic()
        slot.lingers_until = min(slot.since + LINGER_SECONDS, slot.turn_ends) if linger else 0.0
        self._dispatch()

    def end_surplus_workers(self) -> None:
        long_ago = time.monotonic() - SURPLUS_SECONDS
        for slot in self._slots[::-1]:
            if len(self._slots) > self._size and not slot.busy and slot.since < long_ago:
                self._slots.remove(slot)
                slot.worker.discard()

    def _dispatch(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        now = time.monotonic()
        while self._waiting and (match := self._next_match(now)):
            self._grant(*match, now)
        if self._waiting:
            has_idle = self._has_room(now) or not all(slot.busy for slot in self._slots)
            delay = LINGER_SECONDS if has_idle else TURN_SECONDS
            self._timer = asyncio.get_running_loop().call_later(delay, self._dispatch)

    def _next_match(self, now: float) -> tuple[Slot, str] | None:
        idle = [slot for slot in self._slots if not slot.busy]
        for slot in idle:
            if slot.task_id in self._waiting and now < slot.turn_ends:
                return slot, slot.task_id
        free = [slot for slot in idle if now >= slot.lingers_until]
        if not (free or self._has_room(now)):
            return None
        served = {slot.task_id for slot in self._slots if slot.busy}
        for task_id, waiters in self._waiting.items():
            if task_id not in served or now - waiters[0].since >= PATIENCE_SECONDS:
                if not free:
                    self._slots.append(slot := Slot(self._new_worker()))
                    return slot, task_id
                free.sort(key=lambda slot: slot.since)
                same = [slot for slot in free if slot.task_id == task_id]
                return same[-1] if same else free[0], task_id
        return None

    def _has_room(self, now: float) -> bool:
        slow = sum(slot.busy and now - slot.since >= SLOW_SECONDS for slot in self._slots)
        return len(self._slots) < self._size + min(slow, MAX_STAND_INS)

    def _grant(self, slot: Slot, task_id: str, now: float) -> None:
        waiters = self._waiting[task_id]
        granted = waiters.popleft().granted
        if not granted.cancelled():
            if slot.task_id != task_id or now >= slot.turn_ends:
                slot.task_id, slot.turn_ends = task_id, now + TURN_SECONDS
                self._waiting[task_id] = self._waiting.pop(task_id)
            slot.busy, slot.since = True, now
            granted.set_result(slot)
        if not waiters:
            del self._waiting[task_id]
