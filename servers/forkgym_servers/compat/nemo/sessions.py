"""An episode that one of NeMo Gym's agents plays, and finds again by a cookie."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import Request

from forkgym.errors import BadRequest, Full
from forkgym.hosting.live import LiveEpisode
from forkgym_servers.api.replies import service_of
from forkgym_servers.compat.nemo.rows import Row
from forkgym_servers.service import Service

T = TypeVar("T")

ROOM_SECONDS = 0.5


async def started(request: Request, row: Row) -> LiveEpisode:
    """NeMo Gym sends a whole batch at once and retries no 429, so this waits for room."""
    service = service_of(request)
    task, now = await row.task(service), asyncio.get_running_loop().time
    deadline = now() + service.settings.rollout_timeout
    while True:
        try:
            return service.pool.get((await service.pool.reset(*task)).episode_id)
        except Full:
            if now() > deadline or await request.is_disconnected():
                raise
        await asyncio.sleep(ROOM_SECONDS)


def resumed(service: Service, request: Request, cookie: str) -> LiveEpisode:
    if cookie not in request.cookies:
        raise BadRequest(
            "This call has no session. Send the cookie that /seed_session or /reset set.",
            code="no_session",
        )
    return service.pool.get(request.cookies[cookie])


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """A caller that hangs up stops its episode, which would otherwise hold a place."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise BadRequest("The client left before the reply.", code="client_left", status=499)
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
