"""Gives routes their service, and fast ways to reply with JSON."""

import dataclasses
import json
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from forkgym.storage.slow_reader_spool import MEMORY_BYTES, Spool
from forkgym_servers.service import Service


def encoded(content: Any, *, sort_keys: bool = False) -> bytes:
    """Encode JSON, including a client's long integer or lone surrogate, which orjson refuses.

    >>> encoded([2**64])
    b'[18446744073709551616]'
    """
    try:
        return orjson.dumps(content, option=orjson.OPT_SORT_KEYS if sort_keys else None)
    except orjson.JSONEncodeError:
        return json.dumps(content, default=dataclasses.asdict, sort_keys=sort_keys).encode()


class JsonReply(Response):
    """This reply skips FastAPI's generic encoder, which costs more than a small step does."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encoded(content)


def spooled_reply(content: Any) -> Response:
    """Reply with JSON that may be large, and keep it in a file while a slow client reads it."""
    if len((reply := JsonReply(content)).body) <= MEMORY_BYTES:
        return reply
    spool = Spool(Path(tempfile.gettempdir()), bytes(reply.body))

    async def pieces() -> AsyncIterator[bytes]:
        for piece in spool.pieces(0, len(spool)):
            yield piece

    return StreamingResponse(pieces(), headers=reply.headers)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
