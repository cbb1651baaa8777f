"""Defines the interface that answers a sandbox's backend calls, and adds their time to a step's."""

from __future__ import annotations

from typing import Protocol

from forkgym.runtimes.time_limits.fair_timeout import Sample, Usage


class Relay(Protocol):
    """Answers the requests of one process, on state that is forked along with the process."""

    @property
    def usage(self) -> Usage:
        """Return the time that all requests so far have used outside the process."""
        ...

    def begin_command(self) -> None:
        """Note that the requests that follow belong to a new reset or step."""
        ...

    async def serve(self, request: bytes) -> bytes: ...

    def fork(self) -> Relay: ...

    def digest(self) -> int:
        """Return a hash of the state, for a replay to match."""
        ...


class UsageWithRelay:
    """Implements `Usage` for one command. Waiting for an answer does not count as sleep."""

    def __init__(self, own: Usage, relay: Relay) -> None:
        self._own, self._relayed = own, relay.usage
        self._relayed_before = self._relayed.seconds(0.0, 0.0)

    def sample(self) -> Sample:
        relayed = self._relayed.sample()  # Unlike the process's own sample, this reads no file.
        return relayed if relayed.excused else self._own.sample()

    def seconds(self, slept: float, elapsed: float) -> float:
        relayed = self._relayed.seconds(0.0, elapsed) - self._relayed_before
        return self._own.seconds(slept, elapsed) + relayed
