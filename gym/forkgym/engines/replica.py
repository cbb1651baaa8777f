"""Tracks one server of a replica pool: whether it is up, its calls, and any unseen restart."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.busy_time import BusyTime
from forkgym.engines.coalesced_check import CoalescedCheck
from forkgym.engines.http_connection import Overloaded, TransientError
from forkgym.engines.pausable_deadline import off_the_clock
from forkgym.engines.protocol import Generation, Sampling

T = TypeVar("T")

# Calls get this long to hand over their tokens once the server has aborted them.
DRAIN_SECONDS = 2.0


async def accept_any_folder(folder: str) -> None:
    """Accept every folder. This is the default for `Replica.before_load`."""


class Replica:
    """One server of a pool. `changed` is called whenever its state changes."""

    backend: ServerClient
    """The client of the server's latest start, which `mark_up` sets."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.up = False
        self.trouble: str | None = "The engine is starting."
        """Why the replica does not serve: it is down, or lacks the current weights."""
        self.unanswered_since: float | None = None
        """When the replica went down, if the service will not restart it."""
        self.starting = False
        """Whether a server is on its way up, so that it will soon be marked up or down."""
        self.calls = 0
        self.busy = BusyTime()
        """The time in which the server had at least one call."""
        self.finished_turns = self.start_count = self.halts = 0
        self.on_halt: Callable[[], Awaitable[None]] | None = None
        """This hook makes other processes that call the server drain their calls too."""
        self.before_load: Callable[[str], Awaitable[None]] = accept_any_folder
        """This hook raises if the engine's machine has other weights in the given folder."""
        self.verify: Callable[[], Awaitable[bool]] | None = None
        """This hook tells whether the server still holds the weights that it was admitted with.

        It is set for a server that somebody else runs, and so can restart unseen.
        """
        self.weight_label: str | None = None
        """The label that such a server reports for as long as it holds the current weights."""
        self.needs_verification = False
        """Whether a request has failed since the last verification, as a restart would cause."""
        self._verification = CoalescedCheck(self._verify)
        self._verified_connections = -1
        self._on_change = changed
        self._hang_ups = 0
        self._call_timeouts: set[asyncio.Timeout] = set()
        self._while_up_timeouts: set[asyncio.Timeout] = set()

    @property
    def serving(self) -> bool:
        return self.up and self.trouble is None

    def mark_up(self, backend: ServerClient) -> None:
        """Record that the server has started. It serves once it holds the current weights."""
        self.backend, self.up, self.unanswered_since = backend, True, None
        self.starting = False
        self.start_count += 1
        self._verification, self._verified_connections = CoalescedCheck(self._verify), -1
        self.set_trouble("The engine is loading the current weights.")

    def mark_down(self, why: str, *, for_good: bool = False) -> None:
        """Record that the server is gone, and end its calls. `for_good` means no restart is due."""
        self.up, self.starting, self.trouble = False, False, why
        self.unanswered_since = (self.unanswered_since or time.monotonic()) if for_good else None
        self._hang_up()
        _expire(self._while_up_timeouts)
        self._on_change()

    def set_trouble(self, trouble: str | None) -> None:
        if self.up:
            self.trouble = trouble
            self._on_change()

    @contextlib.asynccontextmanager
    async def while_up(self) -> AsyncIterator[None]:
        """Interrupt the block with `TransientError` as soon as the server is found to be gone."""
        if not self.up:
            raise TransientError(str(self.trouble))
        try:
            async with asyncio.timeout(None) as timeout:
                self._while_up_timeouts.add(timeout)
                try:
                    yield
                finally:
                    self._while_up_timeouts.discard(timeout)
        except TimeoutError:
            if not timeout.expired():
                raise
        if not self.up:
            raise TransientError(str(self.trouble))

    async def halt(self) -> None:
        """Pause the server. No token that it samples from now on reaches a call made before."""
        await self.backend.pause()
        self.halts += 1
        await asyncio.gather(self.drain(), *([self.on_halt()] if self.on_halt else []))

    async def drain(self) -> None:
        """Wait briefly for the running calls to end, and then hang up on the rest."""
        deadline = time.monotonic() + DRAIN_SECONDS
        while self.calls and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._hang_up()

    async def call(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, stream: bool
    ) -> AsyncGenerator[Generation, None]:
        """Yield the pieces of one call. None has a finish if it is aborted or hung up on."""
        hang_ups, backend, verified = self._hang_ups, self.backend, False
        self.calls += 1
        self.busy.begin()
        try:
            pieces = backend.pieces(prompt_ids, sampling, stream=stream)
            async with contextlib.aclosing(pieces):
                while hang_ups == self._hang_ups:
                    piece = await self._unless_hung_up(anext(pieces, None))
                    if piece is None or hang_ups != self._hang_ups:
                        break
                    # All pieces come from one process, so it is enough to verify the first.
                    if not verified and self._may_have_restarted():
                        with off_the_clock():
                            verdict = await self._unless_hung_up(self.verify_weights())
                        if not verdict or hang_ups != self._hang_ups:
                            break
                    verified = True
                    self.finished_turns += piece.finish_reason is not None
                    yield piece
            if not self.up:
                raise TransientError(f"{backend.server.label} went away during a reply.")
        except TransientError as error:
            self.needs_verification |= self.up and not isinstance(error, Overloaded)
            raise
        finally:
            self.calls -= 1
            if not self.calls:
                self.busy.end()

    async def verify_weights(self) -> bool:
        """Return whether all that the server has sent so far came from the expected weights."""
        return await self._verification.result()

    def _may_have_restarted(self) -> bool:
        """Return whether a reply needs verifying.

        A server with a label is always verified, because a label is cheap to read and also shows a
        restart that a proxy hides.
        """
        if self.verify is None:
            return False
        has_reconnected = self.backend.server.opened != self._verified_connections
        return bool(self.weight_label) or self.needs_verification or has_reconnected

    async def _verify(self) -> bool:
        assert self.verify
        start_count, connections = self.start_count, self.backend.server.opened
        was_needed = self.needs_verification
        if verdict := await self.verify() and start_count == self.start_count:
            self._verified_connections = connections
            self.needs_verification &= not was_needed
        return verdict

    async def _unless_hung_up(self, awaited: Awaitable[T]) -> T | None:
        """Await `awaited`, or return None as soon as the replica's calls are hung up on."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                self._call_timeouts.add(timeout)
                try:
                    return await awaited
                finally:
                    self._call_timeouts.discard(timeout)
        return None

    def _hang_up(self) -> None:
        self._hang_ups += 1
        _expire(self._call_timeouts)
        # The address may have moved to a new process, which alone gets the next weights. A kept
        # connection would go on sampling from the old process, and its tokens would pass for new.
        if self.start_count:
            self.backend.server.retire_connections()


def _expire(timeouts: set[asyncio.Timeout]) -> None:
    """Make each timeout fire now, which interrupts the block that it guards."""
    while timeouts:
        timeouts.pop().reschedule(0)
