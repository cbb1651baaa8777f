"""Carries the service calls of an environment that runs in the service to the event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncIterator

from forkgym.environment import Environment
from forkgym.errors import GymError
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.runtimes.service_calls.call_scope_and_replay import CallScope, CommandCalls
from forkgym.runtimes.service_calls.handler import Command
from forkgym.service_calls import ENDED, connected

WOULD_BLOCK = (
    "An async method called ask_model, which would stall every episode. Await "
    "ask_model_async, and run tools with call_tools_async."
)


class _LoopConnection:
    """Implements `Connection` for any thread, and for any event loop."""

    def __init__(self, calls: CommandCalls) -> None:
        self._calls, self._loop = calls, asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._unanswered: set[concurrent.futures.Future[bytes]] = set()
        calls.in_transit = lambda: bool(self._unanswered)

    def exchange(self, request: bytes) -> bytes:
        if threading.get_ident() == self._loop_thread:
            return self._calls.scope.fail(EnvironmentFailure(WOULD_BLOCK))
        try:
            return self._submit(request).result()
        except concurrent.futures.CancelledError:  # The service is stopping.
            return ENDED

    async def exchange_async(self, request: bytes) -> bytes:
        return await asyncio.wrap_future(self._submit(request))

    def _submit(self, request: bytes) -> concurrent.futures.Future[bytes]:
        if self._loop.is_closed():
            raise GymError("The service has stopped.")
        reply = asyncio.run_coroutine_threadsafe(self._calls.answer(request), self._loop)
        self._unanswered.add(reply)
        reply.add_done_callback(self._unanswered.discard)
        return reply


@contextlib.asynccontextmanager
async def serving_calls(
    scope: CallScope, command: Command, environment: Environment
) -> AsyncIterator[None]:
    """Answer the calls that `environment` makes while the block runs `command` on it."""
    calls = CommandCalls(scope, command, trusted=True)
    try:
        with connected(environment, _LoopConnection(calls)):
            yield
    finally:
        await calls.close()
