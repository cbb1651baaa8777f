"""Stops the work for a request when its client hangs up."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from starlette.types import Receive

from forkgym.errors import BadRequest

T = TypeVar("T")


async def while_connected(receive: Receive, calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all the calls at once. If one fails or the client leaves, cancel the others."""
    first, *others = calls
    if not others:
        return [await _alone_while_connected(receive, first)]
    try:
        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(_raise_on_disconnect(receive))
            await asyncio.wait(tasks := [group.create_task(call) for call in (first, *others)])
            watcher.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _alone_while_connected(receive: Receive, call: Coroutine[Any, Any, T]) -> T:
    """Do the same for one call, which needs no task of its own."""

    async def expire_on_disconnect() -> None:
        await _disconnect(receive)
        connection.reschedule(0)

    try:
        async with asyncio.timeout(None) as connection:
            watcher = asyncio.create_task(expire_on_disconnect())
            try:
                return await call
            finally:
                watcher.cancel()
    except TimeoutError:
        if not connection.expired():
            raise
        raise _client_left() from None


async def _raise_on_disconnect(receive: Receive) -> None:
    await _disconnect(receive)
    raise _client_left()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _client_left() -> BadRequest:
    return BadRequest("The client left before the reply.", code="client_left", status=499)
