"""Implements `Idempotency-Key`, so that a repeated request gets its first reply."""

from __future__ import annotations

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import orjson
from fastapi import Header, Request, Response
from pydantic import TypeAdapter

from forkgym.errors import Conflict

KEY_HEADER = "Idempotency-Key"
Key = Annotated[str | None, Header(alias=KEY_HEADER, max_length=256)]
_KEY = TypeAdapter[str | None](Key)

MAX_REPLIES = 8192
MAX_BYTES = 32 << 20


class ReplyCache:
    """This cache keeps the latest successful replies. A refused request may be tried again."""

    def __init__(self) -> None:
        self._pending: dict[str, tuple[bytes, asyncio.Task[bytes]]] = {}
        self._replies: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()
        self._bytes = 0

    async def get(self, key: str, request: bytes, work: Callable[[], Awaitable[Any]]) -> bytes:
        """Return the reply for `key`, and do the work only if no request with it has done so."""
        digest = hashlib.sha256(request).digest()
        if key not in self._replies and key not in self._pending:
            self._pending[key] = (
                digest,
                asyncio.create_task(self._compute_and_keep(key, digest, work)),
            )
        first_request, reply = self._replies.get(key) or self._pending[key]
        if first_request != digest:
            raise Conflict(
                f"The Idempotency-Key {key!r} was used for a different request. Use a new key.",
                code="idempotency_conflict",
            )
        return reply if isinstance(reply, bytes) else await reply

    async def _compute_and_keep(
        self, key: str, digest: bytes, work: Callable[[], Awaitable[Any]]
    ) -> bytes:
        try:
            # We copy the bytes, since orjson's result keeps a buffer up to ten times its length.
            reply = bytes(memoryview(orjson.dumps(await work())))
        finally:
            del self._pending[key]
        self._replies[key] = digest, reply
        self._bytes += len(reply)
        while len(self._replies) > MAX_REPLIES or self._bytes > MAX_BYTES:
            _, (_, oldest) = self._replies.popitem(last=False)
            self._bytes -= len(oldest)
        return reply


def key_of(request: Request) -> str | None:
    """Return the request's key as a route would get it. An invalid one raises `ValueError`."""
    return _KEY.validate_python(request.headers.get(KEY_HEADER))


async def reply_once(
    request: Request, key: str | None, work: Callable[[], Awaitable[Any]]
) -> Response:
    """Reply with the JSON that `work` returns, and compute it at most once for `key`."""
    if key is None:
        body = orjson.dumps(await work())
    else:
        asked = f"{request.method} {request.scope['path']!r} ".encode() + await request.body()
        body = await request.app.state.replies.get(key, asked, work)
    return Response(body, media_type="application/json")
