"""How an API call gets from agent code to an app."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from typing import Any

import anyio.to_thread
import fastapi_login.fastapi_login
from starlette.testclient import TestClient


def finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine that never waits, as is true of every app once threads are gone."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("An AppWorld endpoint waited for an event loop, and there is none.")


class InlinePortal:
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result = function(*arguments)
        return finish(result) if inspect.iscoroutine(result) else result


def run_endpoints_without_threads() -> None:
    """Stock hands each call to an event loop's thread, then a worker. Neither survives a fork."""

    async def run_sync(function: Callable[..., Any], *arguments: Any, **_: Any) -> Any:
        return function(*arguments)

    def enter(client: Any) -> Any:
        client.portal = InlinePortal()
        return client

    anyio.to_thread.run_sync = fastapi_login.fastapi_login.run_sync = run_sync
    TestClient.__enter__ = enter
    TestClient.__exit__ = lambda *_: None
