"""Lets the apps run in a forked process that serves many episodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anyio.to_thread
import fastapi_login.fastapi_login


def run_endpoints_without_threads() -> None:
    """Run endpoints on the calling thread, since a pool's threads do not survive a fork."""

    async def run_sync(function: Callable[..., Any], *arguments: Any, **_: Any) -> Any:
        return function(*arguments)

    anyio.to_thread.run_sync = fastapi_login.fastapi_login.run_sync = run_sync
