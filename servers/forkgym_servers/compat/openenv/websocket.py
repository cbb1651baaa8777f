"""Serves OpenEnv's WebSocket on bare ASGI, since Starlette's wrappers would slow every step."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

import orjson
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from forkgym.errors import BadRequest, Conflict, GymError
from forkgym_servers.api.errors import error_body, logged_bug
from forkgym_servers.api.request_limits import TOO_DEEP, too_deep
from forkgym_servers.compat import mcp
from forkgym_servers.compat.openenv.messages import Json
from forkgym_servers.compat.openenv.session import Session
from forkgym_servers.service import Service

PATH = re.compile(r"/openenv/([^/]+)/ws")
OPENENV_ERROR_CODES = {
    "invalid_json": "INVALID_JSON",
    "unknown_type": "UNKNOWN_TYPE",
    "invalid_request": "VALIDATION_ERROR",
    "unknown_split": "VALIDATION_ERROR",
    "unknown_task": "VALIDATION_ERROR",
    "service_full": "CAPACITY_REACHED",
    "unknown_environment": "FACTORY_ERROR",
    "session_in_use": "SESSION_ERROR",
}


class WebSocketMiddleware:
    """This middleware handles OpenEnv's WebSockets, and passes on every other request.

    `sessions` holds, by id, the sessions whose clients also call tools over HTTP.
    """

    def __init__(self, app: ASGIApp, service: Service, sessions: dict[str, Session]) -> None:
        self.app, self._service, self._sessions = app, service, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and (found := PATH.fullmatch(scope["path"])):
            # Sending to a client that has disconnected raises OSError.
            with contextlib.suppress(OSError):
                await self._serve(found[1], scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _serve(self, env: str, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        async with contextlib.AsyncExitStack() as stack:
            await send({"type": "websocket.accept"})
            try:
                session = self._open(env, scope, stack)
            # The error is sent as a frame, since the client would not show an HTTP body.
            except GymError as error:
                await send({"type": "websocket.send", "text": _error_frame(error)})
            else:
                if not await _answer_messages(session, scope, receive, send):
                    return
        await send({"type": "websocket.close"})

    def _open(self, env: str, scope: Scope, stack: contextlib.AsyncExitStack) -> Session:
        session = Session(self._service.pool, self._service.env(env))
        stack.push_async_callback(session.release)
        if name := QueryParams(scope["query_string"]).get("session_id"):
            if name in self._sessions:
                message = "That session has a WebSocket already. Create another."
                raise Conflict(message, code="session_in_use")
            self._sessions[name] = session
            stack.callback(self._sessions.pop, name)
        return session


async def _answer_messages(session: Session, scope: Scope, receive: Receive, send: Send) -> bool:
    """Answer messages. Return True if the client asks to close, or False if it disconnects."""
    while (event := await receive())["type"] == "websocket.receive":
        try:
            kind, data = _read_frame(event.get("text") or event.get("bytes") or "")
            match kind:
                case "step":
                    reply = {"type": "observation", "data": await session.step(data)}
                case "reset":
                    reply = {"type": "observation", "data": await session.reset(data)}
                case "state":
                    reply = {"type": "state", "data": session.state()}
                case "mcp":
                    reply = {"type": "mcp", "data": await session.rpc(mcp.rpc_from(data))}
                case "close":
                    return True
                case _:
                    message = f"There is no type {kind!r:.60}. Send reset, step, state or close."
                    raise BadRequest(message, code="unknown_type")
            text = orjson.dumps(reply).decode()
        except Exception as error:
            text = _error_frame(error if isinstance(error, GymError) else logged_bug(scope, error))
        await send({"type": "websocket.send", "text": text})
    return False


def _read_frame(frame: str | bytes) -> tuple[Any, Json]:
    """Return the type and the data of a frame."""
    try:
        request = _parse_json(frame)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The message is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(request, dict) or not isinstance(data := request.get("data", {}), dict):
        raise BadRequest('Send an object such as {"type": "step", "data": {"text": "..."}}.')
    return request.get("type"), data


def _parse_json(frame: str | bytes) -> Any:
    """Parse a frame. orjson is faster but rounds long integers, so tool calls go to json."""
    if too_deep(frame):
        raise ValueError(f"it {TOO_DEEP}")
    if isinstance(frame, str) and '"arguments"' not in frame:
        return orjson.loads(frame)
    return json.loads(frame)


def _error_frame(error: GymError) -> str:
    # A failed episode has a status of 500, and its kind may also be the code of a refused message.
    code = (error.status < 500 and OPENENV_ERROR_CODES.get(error.code)) or "EXECUTION_ERROR"
    data = {"message": error_body(error)["message"], "code": code, "reason": error.code}
    return orjson.dumps({"type": "error", "data": data}).decode()
