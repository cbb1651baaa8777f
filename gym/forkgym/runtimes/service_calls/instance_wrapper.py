"""Wraps an environment instance of any runtime, so that its code can call the service."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable

from forkgym.environment import Action, Message, Step
from forkgym.errors import GymError
from forkgym.runtimes.protocol import EnvInstance
from forkgym.runtimes.service_calls.call_scope_and_replay import CallScope, EpisodeCalls
from forkgym.runtimes.service_calls.handler import Handler
from forkgym.runtimes.service_calls.recording import RecordedCalls


class InstanceWithCalls:
    """Implements `EnvInstance`. Only an episode that can make calls is wrapped, and pays for it."""

    def __init__(self, inner: EnvInstance, calls: EpisodeCalls) -> None:
        self.inner, self.calls = inner, calls
        self.last_calls: RecordedCalls = calls.opening or ()

    @classmethod
    async def open(
        cls,
        start: Callable[[], Awaitable[tuple[EnvInstance, list[Message]]]],
        handler: Handler,
        opening: RecordedCalls | None = None,
    ) -> tuple[EnvInstance, list[Message]]:
        """Reset an instance with `start`. Given the calls of an earlier `opening`, replay them."""
        calls, inner = EpisodeCalls(handler, opening), None
        try:
            async with CallScope(calls).entered():
                inner, observation = await start()
        except BaseException:
            await _close_unused(inner)
            raise
        return cls(inner, calls), observation

    async def step(self, action: Action) -> Step:
        scope = CallScope(self.calls)
        async with scope.entered():
            step = await self.inner.step(action)
        self.last_calls = scope.last_step
        return step

    async def score(self) -> dict[str, float]:
        async with CallScope(self.calls).entered():
            return await self.inner.score()

    async def fork(self) -> EnvInstance:
        twin = None
        try:
            async with CallScope(self.calls).entered():
                twin = await self.inner.fork()
        except BaseException:
            await _close_unused(twin)
            raise
        return InstanceWithCalls(twin, self.calls)

    def digest(self) -> str:
        return self.inner.digest()

    async def close(self) -> None:
        async with CallScope(self.calls).entered():  # A lost sandbox is replayed to be closed.
            await self.inner.close()


def last_calls(instance: EnvInstance | None) -> RecordedCalls:
    """Return the calls of the instance's last step, or of its reset if it has taken no step."""
    return instance.last_calls if isinstance(instance, InstanceWithCalls) else ()


def unwrapped(instance: EnvInstance | None) -> EnvInstance | None:
    """Return the runtime's own instance, which may implement further protocols."""
    return instance.inner if isinstance(instance, InstanceWithCalls) else instance


async def _close_unused(instance: EnvInstance | None) -> None:
    if instance:
        with contextlib.suppress(GymError):
            await instance.close()
