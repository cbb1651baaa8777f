"""Answers the frequent requests without FastAPI's routing, which costs more than a step."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from forkgym.agents.rollout_settings import RecordingSettings
from forkgym.errors import GymError
from forkgym_servers.api import (
    agent_recording,
    episodes,
    recorded_chat_fast_path,
    request_schemas,
    runs,
)
from forkgym_servers.api.body_limit_middleware import BODY, RECORDED_CHAT, check_depth
from forkgym_servers.api.errors import error_reply
from forkgym_servers.api.idempotency import key_of
from forkgym_servers.compat.nemo.tool_server import in_session
from forkgym_servers.service import Service

EPISODE = re.compile(r"/v1/episodes/(\w+)(|/step|/fork|/record|/rollout)")
RESET = re.compile(r"/v1/envs/([^/]+)/reset")
ACK = re.compile(r"/v1/runs/(\w+)/ack")
JSON = (b"content-type", b"application/json")


class FastPath:
    """This middleware answers well-formed requests that are frequent, and leaves the rest.

    The routes therefore word every refusal of a malformed request. Without a `service`, as in the
    gateway of a run's agents, it answers only chat completions.
    """

    def __init__(self, app: ASGIApp, service: Service | None = None) -> None:
        self.app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = None
        if scope["type"] == "http" and JSON in scope["headers"]:
            with contextlib.suppress(ValueError, RecursionError):
                work = self._work_for(scope, receive)
        if work is None:
            return await self._app_for(scope)(scope, receive, send)
        try:
            return await (await work)(scope, receive, send)
        except GymError as error:  # A stream raises only before its first event.
            return await error_reply(error)(scope, receive, send)

    def _app_for(self, scope: Scope) -> ASGIApp:
        """Return the routes, or the refusal of a recorded chat that nests too deep."""
        if scope["type"] == "http" and RECORDED_CHAT.fullmatch(scope["path"]):
            try:
                check_depth(scope)
            except GymError as error:
                return error_reply(error, scope["path"])
        return self.app

    def _work_for(self, scope: Scope, receive: Receive) -> Awaitable[Response] | None:
        # FastAPI parses with `json` too. orjson would round a tool call's long integer.
        method, path, service = scope["method"], scope["path"], self._service
        episode = EPISODE.fullmatch(path)
        if service and episode and (method, episode[2]) == ("POST", "/step"):
            act = request_schemas.Act.model_validate(json.loads(scope[BODY]))
            return episodes.play(service, episode[1], act)
        if in_session(scope):
            return None
        request = Request(scope, receive)
        if method == "POST" and (found := RECORDED_CHAT.fullmatch(path)):
            return recorded_chat_fast_path.work_for(request, found[1])
        if service and method == "POST" and (found := RESET.fullmatch(path)):
            body = request_schemas.Reset.model_validate(json.loads(scope[BODY]))
            return episodes.reset(request, found[1], body, key_of(request))
        if service and method == "POST" and (found := ACK.fullmatch(path)):
            ack = request_schemas.Ack.model_validate(json.loads(scope[BODY]))
            return runs.ack(request, found[1], ack)
        if service and episode and not service.hosted:
            match method, episode[2]:
                case "POST", "/record":
                    settings = RecordingSettings.model_validate(json.loads(scope[BODY]))
                    return agent_recording.record(request, episode[1], settings)
                case "POST", "/rollout":
                    return agent_recording.rollout(request, episode[1])
                case "POST", "/fork":
                    fork = request_schemas.Fork.model_validate(json.loads(scope[BODY]))
                    return episodes.fork(request, episode[1], fork, key_of(request))
                case "DELETE", "":
                    return episodes.delete(request, episode[1], key_of(request))
        return None
