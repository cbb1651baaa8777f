"""Answers the calls that an agent function makes on its `episode`, and on the forks of that."""

from __future__ import annotations

import asyncio
import json
import re
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from forkgym.agents.outside_agent_rollout import EPISODE_ENDED, OutsideRollout
from forkgym.environment import Action
from forkgym.episode import State, action_from
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.errors import BadRequest, Conflict, GymError, NotFound
from forkgym.user_input_validation import validated
from forkgym_servers.api import request_schemas
from forkgym_servers.api.body_limit_middleware import BODY
from forkgym_servers.api.errors import error_reply
from forkgym_servers.api.route_helpers import JsonReply
from forkgym_servers.compat.mcp import raise_if_failed

PATH = re.compile(r"(/agents/\w+/v1)/episodes/(\w+)/?(\w*)")
SEAT, NOTED = "forkgym.seat", "forkgym.noted"
"""A request's scope holds its seat, and says if a handler takes care of noting a refusal."""


@dataclass
class Seat:
    """Holds all that the gateway keeps for the agent of one episode."""

    rollout: OutsideRollout
    episode: LiveEpisode
    registry: EpisodeRegistry
    key: str
    reply_tool: bool
    forks: dict[str, LiveEpisode] = field(default_factory=dict)
    requests: set[asyncio.Task[Any]] = field(default_factory=set)

    async def step_or_raise(self, action: Action) -> State:
        return raise_if_failed(await self.rollout.step(action))


class EpisodeRoutes:
    """This middleware gives the client's calls on an episode the same replies as the service."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (found := PATH.fullmatch(scope["path"])):
            return await self.app(scope, receive, send)
        seat: Seat = scope[SEAT]
        scope[NOTED] = True
        try:
            return await JsonReply(await _answer(seat, scope, *found.groups()))(
                scope, receive, send
            )
        except GymError as error:
            if error.code != EPISODE_ENDED:
                seat.rollout.fail(error)
            return await error_reply(error)(scope, receive, send)


async def _answer(seat: Seat, scope: Scope, base: str, episode_id: str, verb: str) -> Any:
    rollout, is_fork = seat.rollout, episode_id != seat.episode.id
    if is_fork and episode_id not in seat.forks:
        raise NotFound(f"This agent has no episode {episode_id}.", code="unknown_episode")
    episode = seat.forks.get(episode_id, seat.episode)
    try:
        body = json.loads(scope[BODY] or "{}")
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None

    def shown(state: State) -> State:
        """Cut a state that repeats a step's observation. The first observation is never cut."""
        return rollout.as_seen(state) if state.turn else state

    match scope["method"], verb:
        case "POST", "step":
            action = action_from(validated(request_schemas.Act, body).action.model_dump())
            if not is_fork:
                return await rollout.step(action)
            state = await rollout.wait_for(episode.step(action, limits=rollout.limits))
            return rollout.as_seen(state)
        case "GET", "reward":
            return shown(await rollout.wait_for(episode.reward()))
        case "DELETE", "":
            return shown(await rollout.wait_for(episode.close()))
        case "POST", "fork":
            count = validated(request_schemas.Fork, body).count
            with rollout.clock.stopped():
                twins = await seat.registry.borrow_forks(episode, count)
            seat.forks |= {twin.id: twin for twin in twins}
            return {"episodes": [shown(twin.state) for twin in twins]}
        case "POST", "record":
            if (in_use := rollout.recording.settings.model_dump()) | body != in_use:
                raise Conflict(f"The run samples with {in_use}. Leave the settings out.")
            host, port = scope["server"]
            return {"base_url": f"http://{host}:{port}{base}", "api_key": seat.key}
        case "POST", "rollout" if not is_fork:
            return rollout.recording.finish(await rollout.wait_for(episode.close()))
    raise BadRequest(f"A run's agent cannot call {verb}() on this episode.")
