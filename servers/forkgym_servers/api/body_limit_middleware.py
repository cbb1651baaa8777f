"""Reads each request's body and checks its size and depth before it is parsed."""

from __future__ import annotations

import asyncio
import contextlib
import re

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkgym.errors import BadRequest, GymError
from forkgym_servers.api.authentication import AGENTS
from forkgym_servers.api.errors import error_reply
from forkgym_servers.api.request_limits import MAX_MESSAGE_BYTES, TOO_DEEP, too_deep
from forkgym_servers.compat import mcp
from forkgym_servers.compat.nemo.tool_server import in_session

BODY = "forkgym.body"
LINGER_SECONDS = 5.0
RECORDED_CHAT = re.compile(AGENTS + r"(\w+)/v1/chat/completions")
"""`FastPath` checks the depth of these requests, because it knows which messages are new."""


def check_depth(scope: Scope) -> None:
    # In a NeMo Gym session the body is the model's action, which the environment judges.
    if too_deep(scope[BODY]) and not in_session(scope):
        raise BadRequest(f"The body {TOO_DEEP}. Flatten it.")


class BodyReader:
    """This middleware stores the body in `scope[BODY]`, and gives it to the app in one piece."""

    def __init__(self, app: ASGIApp, max_body_size: int) -> None:
        self.app, self._max_bytes = app, max_body_size << 20

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        is_mcp = scope["path"].endswith("/mcp")
        max_bytes = min(self._max_bytes, MAX_MESSAGE_BYTES) if is_mcp else self._max_bytes
        try:
            if (body := await self._read(scope, receive, max_bytes)) is None:
                return None
            scope[BODY] = body
            if not RECORDED_CHAT.fullmatch(scope["path"]):
                check_depth(scope)
        except GymError as error:
            reply = mcp.error_response(error) if is_mcp else error_reply(error, scope["path"])
            if error.status == 413:
                return await _reply_and_drain(reply, receive, send)
            return await reply(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, receive_again, send)

    async def _read(self, scope: Scope, receive: Receive, max_bytes: int) -> bytes | None:
        """Return the whole body, or None if the client hangs up first."""
        for name, value in scope["headers"]:
            if name == b"content-length" and int(value) > max_bytes:
                raise self._too_large(max_bytes)
        pieces, size = [], 0
        while (message := await receive())["type"] == "http.request":
            pieces.append(message.get("body", b""))
            if (size := size + len(pieces[-1])) > max_bytes:
                raise self._too_large(max_bytes)
            if not message.get("more_body"):
                return b"".join(pieces)
        return None

    def _too_large(self, max_bytes: int) -> GymError:
        setting = ", or raise --max-body-size" if max_bytes == self._max_bytes else ""
        message = f"A body may have {max_bytes >> 20} MiB. Send a shorter one{setting}."
        return GymError(message, status=413, code="message_too_large")


async def _reply_and_drain(reply: Response, receive: Receive, send: Send) -> None:
    """Reply at once but hang up late, or a client that is still sending would see only a reset."""
    headers = [*reply.raw_headers, (b"connection", b"close")]
    await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
