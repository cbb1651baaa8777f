"""The `Idempotency-Key` header: a request that is sent again gets its first reply."""

from __future__ import annotations

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any

import orjson
from fastapi import Header, Request, Response

from forkgym.errors import Conflict

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=256)]

MAX_REPLIES = 8192
MAX_BYTES = 32 << 20


@dataclass
class _Entry:
    request: bytes
    reply: asyncio.Future[bytes]
    size: int = 0


class Replies:
    """The most recent successful replies. A request that was refused may be tried afresh."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._bytes = 0

    async def get(self, key: str, request: bytes, work: Callable[[], Awaitable[Any]]) -> bytes:
        digest = hashlib.sha256(request).digest()
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = _Entry(digest, asyncio.ensure_future(self._do(key, work)))
        if entry.request != digest:
            raise Conflict(
                f"The Idempotency-Key {key!r} was used for a different request. Use a new key.",
                code="idempotency_conflict",
            )
        return await entry.reply

    async def _do(self, key: str, work: Callable[[], Awaitable[Any]]) -> bytes:
        try:
            reply = orjson.dumps(await work())
        except BaseException:
            self._entries.pop(key, None)
            raise
        if entry := self._entries.get(key):
            entry.size = len(reply)
            self._bytes += entry.size
            self._entries.move_to_end(key)
        while len(self._entries) > MAX_REPLIES or self._bytes > MAX_BYTES:
            self._bytes -= self._entries.popitem(last=False)[1].size
        return reply


async def once(request: Request, key: str | None, work: Callable[[], Awaitable[Any]]) -> Response:
    """The JSON reply that `work` gives, computed at most once for `key`."""
    if key is None:
        body = orjson.dumps(await work())
    else:
        asked = f"{request.method} {request.scope['path']!r} ".encode() + await request.body()
        body = await request.app.state.replies.get(key, asked, work)
    return Response(body, media_type="application/json")
