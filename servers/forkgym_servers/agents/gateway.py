"""Serves the model, the episode and the tools to the agents that play a run's episodes.

The gateway has a loopback port of its own, in whichever process samples the run. An agent's key
opens only the paths under /agents/ID for its own episode, and the service's API is not there.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkgym.agents.outside_agent_recording import Recording
from forkgym.agents.outside_agent_rollout import OutsideRollout
from forkgym.engines.protocol import Engine
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.errors import GymError, NotFound
from forkgym.runtimes.close_episode_once import wait_for_cleanup
from forkgym_servers.agents.episode_routes import NOTED, SEAT, EpisodeRoutes, Seat
from forkgym_servers.agents.function_and_command_agents import Access
from forkgym_servers.api import agent_recording, errors
from forkgym_servers.api.authentication import AGENTS
from forkgym_servers.api.body_limit_middleware import BodyReader
from forkgym_servers.api.fast_path import FastPath
from forkgym_servers.compat import mcp
from forkgym_servers.settings import Settings


@dataclass
class _ReadyModel:
    """Stands in for the service's `Model`, which a cluster's worker does not have."""

    name: str
    ready: Engine
    status: str = "ready"

    async def engine(self) -> Engine:
        return self.ready


@dataclass
class Gateway:
    """Is the ASGI application. It admits a request, and notes in the rollout if it is refused."""

    settings: Settings
    registry: EpisodeRegistry
    url: str = ""
    _seats: dict[str, Seat] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._api = app = FastAPI(openapi_url=None)
        app.state.recording_of = _recording_of
        app.include_router(agent_recording.model_router)
        app.post(AGENTS + "{episode_id}/mcp")(_serve_mcp)
        errors.install(app)
        routes = EpisodeRoutes(FastPath(app))
        limited = BodyReader(routes, self.settings.http.max_body_size)
        self._app: ASGIApp = errors.UnhandledErrors(limited)

    @contextlib.asynccontextmanager
    async def opened_to(
        self, rollout: OutsideRollout, episode: LiveEpisode, engine: Engine, reply_tool: bool
    ) -> AsyncIterator[Access]:
        """Let one episode's agent in for the block. Then end its requests and its forks."""
        self._api.state.model = _ReadyModel(self.settings.inference.model or "policy", engine)
        seat = self._seats[episode.id] = Seat(
            rollout, episode, self.registry, secrets.token_hex(24), reply_tool
        )
        try:
            yield Access(f"{self.url}{AGENTS}{episode.id}", seat.key)
        finally:
            del self._seats[episode.id]
            for request in seat.requests:
                request.cancel()
            await wait_for_cleanup([*seat.requests])
            await wait_for_cleanup([asyncio.create_task(f.discard()) for f in seat.forks.values()])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        seat = self._seats.get(scope["path"].removeprefix(AGENTS).partition("/")[0])
        if seat is None or scope["type"] != "http":
            gone = NotFound("This episode has ended, or the URL is wrong.", code="unknown_episode")
            return await errors.error_reply(gone, scope["path"])(scope, receive, send)
        status = 200

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status >= 400 and "body" in message and NOTED not in scope:
                _note_refusal(seat, scope, status, message["body"])
            await send(message)

        app = self._app
        if not _has_key(scope, seat.key):
            message = "The request lacks this episode's key. Send `Authorization: Bearer KEY`."
            app = errors.error_reply(GymError(message, status=401, code="invalid_api_key"))
        scope["app"], scope[SEAT], task = self._api, seat, asyncio.current_task()
        assert task
        seat.requests.add(task)
        try:
            return await app(scope, receive, send_and_note)
        finally:
            seat.requests.discard(task)


def _has_key(scope: Scope, key: str) -> bool:
    return any(
        hmac.compare_digest(value.rpartition(b" ")[2], key.encode())
        for name, value in scope["headers"]
        if name in (b"authorization", b"x-api-key")
    )


def _note_refusal(seat: Seat, scope: Scope, status: int, body: bytes) -> None:
    """Fail the rollout for an error that no handler has judged, such as an unknown route.

    Harnesses look around with GET and HEAD, and lose nothing when those are refused.
    """
    if scope["method"] == "POST":
        error: dict[str, Any] = {}
        with contextlib.suppress(ValueError, KeyError):
            error = json.loads(body)["error"]
        code = error["code"] if isinstance(error.get("code"), str) else "invalid_request"
        seat.rollout.fail(GymError(error.get("message", f"HTTP {status}"), code=code))


def _recording_of(request: Request, episode_id: str) -> Recording:
    request.scope[NOTED] = True  # The recording knows which refusals are failures.
    seat: Seat = request.scope[SEAT]
    return seat.rollout.recording


async def _serve_mcp(request: Request) -> Response:
    seat: Seat = request.scope[SEAT]
    rpc = await mcp.read_rpc(request)
    request.scope[NOTED] = True
    reply = await mcp.respond(request, rpc, seat.episode, seat.step_or_raise, seat.reply_tool)
    # A client may try a newer version of the protocol first, and then fall back.
    seat.rollout.unresolved = None
    if reply.status_code >= 400:
        message = json.loads(bytes(reply.body))["error"]["message"]
        seat.rollout.unresolved = {"kind": "invalid_request", "message": message}
    return reply
