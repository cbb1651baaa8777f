"""Answers service calls, from a handler or from a recording, and tracks the wait for them."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import hashlib
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from forkgym.endings import FailureKind
from forkgym.errors import GymError
from forkgym.runtimes.env_adapter.plain_results import plain_error
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.runtimes.service_calls.handler import Command, Handler, ServiceCall
from forkgym.runtimes.service_calls.recording import (
    RecordedCall,
    RecordedCalls,
    ReusableCalls,
    replayed_calls,
    take_reply,
)
from forkgym.service_calls import ENDED, encode_error, encode_value
from forkgym.tools.json_schema import ToolError

MAX_DEPTH = 100
NOT_RECORDED = encode_error(GymError("This replay made a call that has no recorded reply."))


@dataclass
class EpisodeCalls:
    """Holds the handler and the recorded replies that an episode shares with its forks."""

    handler: Handler
    opening: RecordedCalls | None = None
    """These are the calls of the first `reset`. Any later `reset` is a replay."""
    scoring: dict[bytes, bytes] = field(default_factory=dict)
    """This maps the requests of `reward` and `grade` to replies, so a state has only one score."""


class CallScope:
    """Covers one use of an environment instance, such as a step and the replays that it needs."""

    def __init__(self, episode: EpisodeCalls) -> None:
        self.episode = episode
        self.failure: EnvironmentFailure | None = None
        self.last_step: RecordedCalls = ()
        """These are the calls of the step that began last."""
        self.commands: set[CommandCalls] = set()
        self._pending, self._waited, self._changed_at = 0, 0.0, 0.0

    @contextlib.asynccontextmanager
    async def entered(self) -> AsyncIterator[None]:
        """Answer the block's calls. A handler's failure replaces the block's result or error."""
        token = call_scope.set(self)
        try:
            yield
        except Exception:
            if not self.failure:
                raise
        finally:
            call_scope.reset(token)
            for command in list(self.commands):
                await command.close()
        if self.failure:
            raise self.failure

    def fail(self, error: Exception) -> bytes:
        """Fail the episode, unless it has failed already, and return the reply that says so."""
        if not self.failure:
            self.failure = EnvironmentFailure.reported(plain_error(error) | {"kind": ""})
            unknown = FailureKind.INTERNAL_ERROR.value
            self.failure.code = error.code if isinstance(error, GymError) else unknown
        return encode_error(self.failure)

    def has_waited_since(self, moment: float) -> bool:
        """Return whether a call was pending at any time from `moment` until now."""
        if self._pending or self._changed_at >= moment:
            return True
        return any(command.in_transit() for command in self.commands)

    @property
    def seconds_waited(self) -> float:
        """Return the total time in which at least one call was pending."""
        return self._waited + (time.monotonic() - self._changed_at if self._pending else 0.0)

    @contextlib.contextmanager
    def pending(self) -> Iterator[None]:
        self._count_pending(1)
        try:
            yield
        finally:
            self._count_pending(-1)

    def _count_pending(self, change: int) -> None:
        self._waited, self._changed_at = self.seconds_waited, time.monotonic()
        self._pending += change


call_scope: contextvars.ContextVar[CallScope | None] = contextvars.ContextVar(
    "call_scope", default=None
)
"""This holds the current asyncio task's scope. It is None for an episode that makes no calls."""


def calls_of_last_step() -> RecordedCalls:
    """Return what a replay of the step that has just returned needs as `replayed_calls`."""
    return scope.last_step if (scope := call_scope.get()) else ()


class CommandCalls:
    """Answers the calls that one run of `reset`, `step`, `reward` or `grade` makes."""

    def __init__(self, scope: CallScope, command: Command, trusted: bool) -> None:
        self.scope, self._command, self.trusted = scope, command, trusted
        self.in_transit: Callable[[], bool] = bool
        """The transport sets this to say whether the caller waits for it to move a message."""
        self._made: list[RecordedCall] = []
        self._repeats: Counter[bytes] = Counter()
        self._running: set[asyncio.Task[bytes]] = set()
        self._reusable: dict[bytes, bytes | None] = {}
        recorded = None
        if command == "step":
            if isinstance(recorded := replayed_calls.get(), ReusableCalls):
                self._reusable, recorded = {call.identity: call.reply for call in recorded}, None
            scope.last_step = self._made if recorded is None else recorded
        elif command == "reset" and (recorded := scope.episode.opening) is None:
            scope.episode.opening = self._made
        self._unused = None if recorded is None else list(recorded)
        scope.commands.add(self)

    async def answer(self, encoded: bytes) -> bytes:
        """Return the reply to a request. An error is also a reply."""
        if self not in self.scope.commands:
            return ENDED
        if self.scope.failure:
            return encode_error(self.scope.failure)
        with self.scope.pending():
            return await self._answer(encoded)

    async def close(self) -> None:
        """Refuse further calls, cancel the handlers that still run, and wait for their end."""
        self.scope.commands.discard(self)
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)

    async def _answer(self, encoded: bytes) -> bytes:
        digest = hashlib.blake2b(encoded, digest_size=16).digest()
        identity = digest + self._repeats[digest].to_bytes(4)
        self._repeats[digest] += 1
        if self._unused is not None:
            return take_reply(self._unused, identity) or NOT_RECORDED
        if self._command in ("reward", "grade"):
            replies = self.scope.episode.scoring
            reply = replies.get(identity) or await self._in_task(encoded, identity)
            unanswered = reply is ENDED or self.scope.failure
            return reply if unanswered else replies.setdefault(identity, reply)
        self._made.append(record := RecordedCall(identity))
        record.reply = self._reusable.get(identity) or await self._in_task(encoded, identity)
        return record.reply

    async def _in_task(self, encoded: bytes, identity: bytes) -> bytes:
        """Run the handler in a task of its own, which ends with the call or with the command."""
        task = asyncio.create_task(self._handle(encoded, identity))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return ENDED if task.cancelled() else task.result()

    async def _handle(self, encoded: bytes, identity: bytes) -> bytes:
        try:
            call = ServiceCall(_decoded(encoded), self._command, self.trusted, identity)
            return encode_value(await self.scope.episode.handler(call))
        except ToolError as error:
            return encode_error(error)
        except Exception as error:
            return self.scope.fail(error)


def _decoded(encoded: bytes) -> object:
    """Read a request. Whatever is too deep to be passed on must not fail the episode later."""
    try:
        request = json.loads(encoded)
    except (ValueError, RecursionError):
        raise ToolError("The request is not JSON.") from None
    level = [request]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for each in level
            if isinstance(each, dict | list)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return request
    raise ToolError(f"The request is nested more than {MAX_DEPTH} levels deep.")
