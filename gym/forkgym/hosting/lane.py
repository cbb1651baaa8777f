"""Calls into an environment in the service's own process, kept from stalling the service."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any

from forkgym.hosting.child.results import plain_error
from forkgym.hosting.host import EnvironmentFailure

Job = tuple[Callable[[], Any], asyncio.Future[tuple[Any, BaseException | None]]]


class Lane:
    """Runs one instance's methods under a deadline, the blocking ones on a thread of its own.

    One thread for all its calls suits objects that are bound to a thread, such as an SQLite
    connection. It is a daemon, so that a method that never returns cannot hold up the exit.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.stuck = False
        self._jobs: queue.SimpleQueue[Job | None] | None = None

    async def call(
        self, method: Callable[..., Any], *arguments: Any, then: Callable[[Any], Any] | None = None
    ) -> Any:
        """The result of `method`, passed through `then`. Any error in either is a failure."""
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                if inspect.iscoroutinefunction(method):
                    result = method(*arguments)
                else:
                    result = await self._on_thread(lambda: method(*arguments))
                if inspect.isawaitable(result):
                    result = await result
                return then(result) if then else result
        except (Exception, SystemExit) as error:
            if deadline.expired():
                raise EnvironmentFailure(
                    f"{method.__name__}() did not return within {self.timeout:g} s. "
                    "Raise --env-timeout if it needs longer."
                ) from None
            raise EnvironmentFailure.reported(plain_error(error)) from None

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)

    async def _on_thread(self, work: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(self._jobs,), daemon=True).start()
        outcome = asyncio.get_running_loop().create_future()
        self._jobs.put((work, outcome))
        self.stuck = True
        result, error = await outcome
        self.stuck = False
        if isinstance(error, Exception):
            raise error
        if error:
            raise RuntimeError(f"The environment raised {error!r}.")
        return result

    @staticmethod
    def _serve(jobs: queue.SimpleQueue[Job | None]) -> None:
        for work, outcome in iter(jobs.get, None):
            try:
                settled: tuple[Any, BaseException | None] = (work(), None)
            except BaseException as error:
                settled = (None, error)
            with contextlib.suppress(RuntimeError):  # The service has stopped meanwhile.
                outcome.get_loop().call_soon_threadsafe(_settle, outcome, settled)


def _settle(outcome: asyncio.Future[Any], value: Any) -> None:
    if not outcome.done():
        outcome.set_result(value)
