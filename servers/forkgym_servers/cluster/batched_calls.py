"""Carries many calls to an actor, and many of their replies, in one call of Ray.

A call of Ray costs the service several times as much CPU as all its other work on a rollout.
Replies that arrive together are also stored in one transaction, and streamed in one write.

That one call is an *exchange*. It brings new calls, and returns replies to any calls. A busy caller
sends the next calls with the exchange that asks for the next replies. Each call and each reply is
pickled alone, so one that cannot be pickled does not fail the others.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import pickle
import time
from typing import Any

from ray import cloudpickle

from forkgym.errors import GymError
from forkgym_servers.cluster.actor_calls import Actor, Callee, NodeLost, rebuild_error

GATHER_SECONDS = 0.1
"""A call or a reply waits this long for others, but only while other calls are running."""
# The reply to a long call waits longer, or a cluster of many workers would batch little.
GATHER_SHARE, MAX_GATHER_SECONDS = 0.02, 1.0
BATCH_BYTES = 1 << 24

Batch = dict[str, bytes]
"""This maps the id of each call to the pickled call, or to its pickled reply."""


class BatchCallee(Callee):
    """An actor derives from this class so that a `BatchCaller` can reach its async methods."""

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._replies: Batch = {}
        self._replies_due = _Due()
        self._latest_wait: asyncio.Task[Any] | None = None

    async def exchange(self, calls: Batch) -> dict[str, pickle.PickleBuffer]:
        """Start the calls, and wait for replies. The next exchange takes over the waiting."""
        for call, pickled in calls.items():
            self._running[call] = asyncio.create_task(self._reply_to(call, pickled))
        if self._latest_wait:
            self._latest_wait.cancel()
        wait = self._latest_wait = asyncio.create_task(self._replies_due.wait())
        await asyncio.wait([wait])
        if wait is not self._latest_wait:
            return {}
        replies = _take_batch(self._replies)
        if not self._replies:
            self._replies_due.clear()
        # Ray lends a buffer to the caller, where it would copy bytes.
        return {call: pickle.PickleBuffer(reply) for call, reply in replies.items()}

    async def call_pickled(self, pickled: bytes) -> Any:
        method, arguments = pickle.loads(pickled)
        return await getattr(self, method)(*arguments)

    async def _reply_to(self, call: str, pickled: bytes) -> None:
        began = time.monotonic()
        reply = await self.answer(call, "call_pickled", pickled)
        try:
            self._replies[call] = pickled_for_ray(reply)
        except Exception as error:
            message = f"A reply could not be sent to the service: {error}"
            self._replies[call] = pickle.dumps((None, (GymError, message, {})))
        del self._running[call]
        patience = min(GATHER_SHARE * (time.monotonic() - began), MAX_GATHER_SECONDS)
        self._replies_due.set_within(max(patience, GATHER_SECONDS) if self._running else 0)


class BatchCaller:
    """Calls a `BatchCallee`. No call is sent unless `run` is running."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ids = map("batched-{}".format, itertools.count())
        self._unsent: Batch = {}
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._open_exchanges = 0
        self._exchange_due = _Due()

    async def call(self, method: str, *arguments: Any, may_wait: bool = False) -> Any:
        """Call a method, with the errors and the cancellation of `Actor.call`.

        With `may_wait`, the call waits for others even if the actor is idle.
        """
        if self._actor.lost:
            raise NodeLost(str(self._actor.lost))
        call = next(self._ids)
        self._unsent[call] = pickled_for_ray((method, arguments))
        self._exchange_due.set_within(GATHER_SECONDS if may_wait or self._open_exchanges else 0)
        reply = self._waiting[call] = asyncio.get_running_loop().create_future()
        try:
            result, error = pickle.loads(await reply)
        except asyncio.CancelledError:
            if self._unsent.pop(call, None) is None:
                self._actor.tell("cancel", call)
            raise
        finally:
            del self._waiting[call]
        if error:
            raise rebuild_error(*error)
        return result

    async def run(self) -> None:
        """Exchange calls for replies until cancelled or the actor is lost. Then fail every call."""
        try:
            async with asyncio.TaskGroup() as exchanges:
                while await self._exchange_due.wait():
                    self._exchange_due.clear()
                    while self._unsent or (self._waiting and not self._open_exchanges):
                        self._open_exchanges += 1
                        exchanges.create_task(self._exchange(_take_batch(self._unsent)))
        except ExceptionGroup as errors:  # Ray's object store may also be full.
            self._actor.give_up(f"could not be called ({errors.exceptions[0]})")
        finally:
            why = str(self._actor.lost or f"{self._actor.name} has stopped working.")
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_exception(NodeLost(why))

    async def _exchange(self, calls: Batch) -> None:
        for call, pickled in (await self._actor.call("exchange", calls)).items():
            if (reply := self._waiting.get(call)) and not reply.done():
                reply.set_result(pickled)
        self._open_exchanges -= 1
        if not self._open_exchanges:  # These replies usually lead to new calls in a moment.
            self._exchange_due.set_within(GATHER_SECONDS)


class _Due(asyncio.Event):
    """This event says that a batch should be sent."""

    _timer: asyncio.TimerHandle | None = None
    _deadline = math.inf

    def set_within(self, seconds: float) -> None:
        if not seconds:
            self.set()
        elif (deadline := time.monotonic() + seconds) < self._deadline:
            self._stop_timer()
            self._timer = asyncio.get_running_loop().call_later(seconds, self.set)
            self._deadline = deadline

    def clear(self) -> None:
        super().clear()
        self._stop_timer()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._deadline = None, math.inf


def pickled_for_ray(value: object) -> bytes:
    """Pickle a value. Ray's slower pickler is needed only for the likes of a task with a lambda.

    >>> pickle.loads(pickled_for_ray({"check": lambda: 7}))["check"]()
    7
    """
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(value))


def _take_batch(queued: Batch) -> Batch:
    """Remove the oldest items, up to the one that fills a batch.

    >>> queued = {"a": b"1", "b": bytes(BATCH_BYTES), "c": b"3"}
    >>> list(_take_batch(queued)), queued
    (['a', 'b'], {'c': b'3'})
    """
    batch, size = {}, 0
    for call in list(queued):
        batch[call] = queued.pop(call)
        if (size := size + len(batch[call])) >= BATCH_BYTES:
            break
    return batch
