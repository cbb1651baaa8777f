"""Serves `/seed_session`, `/TOOL` and `/verify` for NeMo Gym's `simple_agent`."""

from __future__ import annotations

import json
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from forkgym.engines.protocol import ContextOverflow
from forkgym.environment import Action, ToolCall
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.errors import BadRequest, GymError, NotFound
from forkgym.images.parts import image_urls
from forkgym.user_input_validation import validated
from forkgym_servers.api.authentication import AGENTS
from forkgym_servers.api.errors import error_reply
from forkgym_servers.api.request_limits import too_deep
from forkgym_servers.api.route_helpers import JsonReply, service_of
from forkgym_servers.compat.nemo.dataset_rows import Row
from forkgym_servers.compat.nemo.episode_results import Results
from forkgym_servers.compat.nemo.response_items import TEXT_ONLY, AgentResponse, Item
from forkgym_servers.compat.nemo.sessions import episode_from_cookie, start_for_row
from forkgym_servers.service import Service

router = APIRouter()

COOKIE = "forkgym_tools"
ENDED = "The episode has ended. Call no more tools."

_task_ids: WeakKeyDictionary[LiveEpisode, str] = WeakKeyDictionary()
_with_unseen_image: WeakSet[LiveEpisode] = WeakSet()
"""The agent gives a tool's error to the model, so only `/verify` can refuse these episodes."""


def in_session(scope: Scope) -> bool:
    """Return whether a request comes from an agent's session, where its path is a tool's name."""
    has_cookies = any(name == b"cookie" for name, _ in scope["headers"])
    return has_cookies and COOKIE in Request(scope).cookies


class Verify(Row):
    response: AgentResponse


@router.post("/seed_session")
async def seed_session(request: Request, row: Row) -> Response:
    """Start an episode for `simple_agent`. With its cookie, a POST to `/NAME` calls that tool."""
    episode, _ = await start_for_row(request, row, adds_prompt=False)
    _task_ids[episode] = row.task_id
    reply = JsonReply({})
    reply.set_cookie(COOKIE, episode.id)
    return reply


@router.post("/verify")
async def verify(request: Request, body: Verify) -> Response:
    """Take the model's final reply, end the episode, and return the body with its reward."""
    results = request.app.state.nemo_results
    return await _grade(service_of(request), results, request, await request.json())


class ToolSessions:
    """This middleware keeps a session's tool calls away from the service's other routes.

    The agent puts whatever tool name the model wrote into the URL, even `v1/runs`. A request counts
    as the agent's own only if its body is a dataset row, which the model never sees.
    """

    def __init__(self, app: ASGIApp, service: Service, results: Results) -> None:
        self.app, self._service, self._results = app, service, results

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not in_session(scope):
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            reply = await self._answer(request)
        except GymError as error:
            reply = error_reply(error)
        if "set-cookie" not in reply.headers:  # Older agents keep only the latest reply's cookies.
            reply.set_cookie(COOKIE, request.cookies[COOKIE])
        return await reply(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        name, arguments = request.scope["path"][1:], (await request.body()).decode(errors="replace")
        # An episode's own key is accepted on these paths.
        if request.scope["path"].startswith(AGENTS):
            raise NotFound(f"There is no tool {name!r:.100}.")
        if name == "seed_session" and (row := _parse_row(arguments)):
            return await seed_session(request, validated(Row, row))
        if name == "verify" and (row := _parse_row(arguments)):
            return await _grade(self._service, self._results, request, row)
        episode = episode_from_cookie(self._service, request, COOKIE)
        if episode not in _task_ids:
            raise BadRequest("This cookie is not from /seed_session.", code="no_session")
        if episode.state.done:
            return PlainTextResponse(ENDED)
        call = ToolCall(name, arguments, f"call_{episode.state.turn + 1}")
        state = await episode.step(Action(tool_calls=(call,)))
        if any(map(image_urls, state.observation)):
            _with_unseen_image.add(episode)
            await episode.close()
            return PlainTextResponse(ENDED)
        if state.turn >= self._service.settings.sampling.rollout.max_turns:
            await episode.close()
        return PlainTextResponse(ENDED if state.failure else state.text)


def _parse_row(text: str) -> Item | None:
    """Return the body if it is a dataset row, and otherwise None."""
    try:
        body: Any = None if too_deep(text) else json.loads(text)
    except ValueError:
        return None
    is_row = isinstance(body, dict) and {"responses_create_params", "task_id"} <= body.keys()
    return body if is_row else None


async def _grade(service: Service, results: Results, request: Request, asked: Item) -> Response:
    body = validated(Verify, asked)
    try:
        episode = episode_from_cookie(service, request, COOKIE)
    except NotFound as lost:
        return await _masked_reply(service, results, body, asked, lost)
    if _task_ids.get(episode) != body.task_id:
        raise BadRequest(f"This session was not seeded with the task {body.task_id!r:.100}.")
    if episode in _with_unseen_image:
        return await _masked_reply(service, results, body, asked, BadRequest(TEXT_ONLY))
    if body.response.overflowed():
        # The policy has not acted yet, so this must not count as a zero.
        if len(body.response.output) <= 1:
            await episode.close()
            cause = GymError(
                "The first prompt leaves the model no room.", code=ContextOverflow.code
            )
            return await _masked_reply(service, results, body, asked, cause)
    elif not episode.state.done and (action := body.response.last_action()):
        await episode.step(action)
    state = await episode.close()
    reply = JsonReply(results.build_result(asked, state.reward, state.rewards, state.failure))
    reply.delete_cookie(COOKIE)
    return reply


async def _masked_reply(
    service: Service, results: Results, row: Row, asked: Item, cause: GymError
) -> Response:
    """Reply with a failed result, which training masks out."""
    env, *_ = await row.task(service)
    failure, defaults = {"kind": cause.code, "message": str(cause)}, env.reward_defaults
    return JsonReply(results.build_result(asked, env.total(defaults), defaults, failure))
