"""Answers a step or a reset without FastAPI's routing, which costs more than a small step."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from forkgym.errors import GymError
from forkgym_servers.api import episodes, request_schemas
from forkgym_servers.api.body_limit_middleware import BODY
from forkgym_servers.api.errors import error_reply
from forkgym_servers.api.idempotency import key_of
from forkgym_servers.compat.nemo.tool_server import in_session
from forkgym_servers.service import Service

STEP = re.compile(r"/v1/episodes/(\w+)/step")
RESET = re.compile(r"/v1/envs/([^/]+)/reset")
JSON = (b"content-type", b"application/json")


class FastPath:
    """This middleware answers well-formed steps and resets, and leaves the rest to the routes.

    The routes therefore word every refusal of a malformed request.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = None
        if scope.get("method") == "POST" and JSON in scope["headers"]:
            with contextlib.suppress(ValueError, RecursionError):
                work = self._work_for(scope, receive)
        if work is None:
            return await self.app(scope, receive, send)
        try:
            reply = await work
        except GymError as error:
            reply = error_reply(error)
        return await reply(scope, receive, send)

    def _work_for(self, scope: Scope, receive: Receive) -> Awaitable[Response] | None:
        # FastAPI parses with `json` too. orjson would round a tool call's long integer.
        if found := STEP.fullmatch(scope["path"]):
            act = request_schemas.Act.model_validate(json.loads(scope[BODY]))
            return episodes.play(self._service, found[1], act)
        if (found := RESET.fullmatch(scope["path"])) and not in_session(scope):
            request = Request(scope, receive)
            body = request_schemas.Reset.model_validate(json.loads(scope[BODY]))
            return episodes.reset(request, found[1], body, key_of(request))
        return None
