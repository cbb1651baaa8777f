"""A step without FastAPI's routing and injection, which cost more than a small environment does."""

from __future__ import annotations

import json
import re

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkgym.errors import GymError
from forkgym_servers.api import bodies, episodes
from forkgym_servers.api.errors import error_reply
from forkgym_servers.service import Service

STEP = re.compile(r"/v1/episodes/(\w+)/step")
JSON = (b"content-type", b"application/json")


class StepShortcut:
    """Takes only well-formed steps. The route gets every other request, and words the refusals."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = scope.get("method") == "POST" and STEP.fullmatch(scope["path"])
        if not found or JSON not in scope["headers"]:
            return await self.app(scope, receive, send)
        received = [await receive()]
        while received[-1].get("more_body"):
            received.append(await receive())
        if (body := _act(received)) is None:
            return await self.app(scope, _again(received, receive), send)
        reply: Response
        try:
            reply = await episodes.play(self._service, found[1], body)
        except GymError as error:
            reply = error_reply(error)
        return await reply(scope, receive, send)


def _act(received: list[Message]) -> bodies.Act | None:
    try:
        # The parser that FastAPI uses. orjson would round a tool call's long integer.
        return bodies.Act.model_validate(json.loads(b"".join([m["body"] for m in received])))
    except (KeyError, ValueError, RecursionError):  # A client that hangs up sends no body.
        return None


def _again(received: list[Message], receive: Receive) -> Receive:
    unread = iter(received)

    async def replay() -> Message:
        return next(unread, None) or await receive()

    return replay
