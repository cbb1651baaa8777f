"""Provides a wall-clock timeout that stands still while a service call is pending."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from forkgym.runtimes.service_calls.call_scope_and_replay import call_scope

MIN_CHECK_SECONDS = 0.01


class _ExtendedTimeout:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._timeout = seconds, asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._due = time_apart_from_calls() + self._seconds
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._check)

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*error)

    def _check(self) -> None:
        if (left := self._due - time_apart_from_calls()) > 0:
            delay = max(left, MIN_CHECK_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(delay, self._check)
        else:
            self._timeout.reschedule(0)


def time_apart_from_calls() -> float:
    """Work like `time.monotonic`, but stand still while a service call is pending."""
    scope = call_scope.get()
    return time.monotonic() - (scope.seconds_waited if scope else 0.0)


def timeout_apart_from_calls(seconds: float | None) -> asyncio.Timeout | _ExtendedTimeout:
    """Work like `asyncio.timeout`, but leave out the time spent waiting for service calls."""
    scope = call_scope.get()
    return _ExtendedTimeout(seconds) if scope and seconds else asyncio.timeout(seconds)
