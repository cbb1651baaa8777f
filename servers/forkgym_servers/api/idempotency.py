"""The `Idempotency-Key` header: a request that is sent again gets its first reply."""

from __future__ import annotations

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import orjson
from fastapi import Header, Request, Response

from forkgym.errors import Conflict

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=256)]

MAX_REPLIES = 8192
MAX_BYTES = 32 << 20


class Replies:
    """The most recent successful replies. A request that was refused may be tried afresh."""

    def __init__(self) -> None:
        self._pending: dict[str, tuple[bytes, asyncio.Task[bytes]]] = {}
        self._given: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()
        self._bytes = 0

    async def get(self, key: str, request: bytes, work: Callable[[], Awaitable[Any]]) -> bytes:
        digest = hashlib.sha256(request).digest()
        if key not in self._given and key not in self._pending:
            self._pending[key] = digest, asyncio.create_task(self._do(key, digest, work))
        first_request, reply = self._given.get(key) or self._pending[key]
        if first_request != digest:
            raise Conflict(
                f"The Idempotency-Key {key!r} was used for a different request. Use a new key.",
                code="idempotency_conflict",
            )
        return reply if isinstance(reply, bytes) else await reply

    async def _do(self, key: str, digest: bytes, work: Callable[[], Awaitable[Any]]) -> bytes:
        try:
            # A copy, since orjson's result keeps a buffer up to ten times its length.
            reply = bytes(memoryview(orjson.dumps(await work())))
        finally:
            del self._pending[key]
        self._given[key] = digest, reply
        self._bytes += len(reply)
        while len(self._given) > MAX_REPLIES or self._bytes > MAX_BYTES:
            _, (_, oldest) = self._given.popitem(last=False)
            self._bytes -= len(oldest)
        return reply


async def once(request: Request, key: str | None, work: Callable[[], Awaitable[Any]]) -> Response:
    """The JSON reply that `work` gives, computed at most once for `key`."""
    if key is None:
        body = orjson.dumps(await work())
    else:
        asked = f"{request.method} {request.scope['path']!r} ".encode() + await request.body()
        body = await request.app.state.replies.get(key, asked, work)
    return Response(body, media_type="application/json")
