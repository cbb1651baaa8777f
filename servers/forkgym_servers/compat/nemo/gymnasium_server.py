"""Serves `/reset`, `/step` and `/close`, the resources server of NeMo Gym's `gymnasium_agent`."""

from __future__ import annotations

import contextlib
import logging
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from forkgym.engines.protocol import ContextOverflow
from forkgym.environment import Action, Message
from forkgym.episode import State
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.errors import BadRequest, GymError, NotFound
from forkgym_servers.api.route_helpers import JsonReply, service_of
from forkgym_servers.compat.nemo.dataset_rows import Row
from forkgym_servers.compat.nemo.response_items import AgentResponse, Item, text_of
from forkgym_servers.compat.nemo.sessions import episode_from_cookie, start_for_row

log = logging.getLogger("forkgym")
router = APIRouter()

COOKIE = "forkgym_episode"

_last_steps: WeakKeyDictionary[LiveEpisode, tuple[str | None, int]] = WeakKeyDictionary()
"""This holds the request id and turn of each episode's latest step, to recognise a retry."""


class Step(BaseModel):
    response: AgentResponse
    request_id: str | None = Field(default=None, alias="_ng_step_request_id")


@router.post("/reset")
async def reset(request: Request, row: Row) -> Response:
    """Start an episode for `gymnasium_agent`. It returns the part of the prompt not in the row."""
    episode, unseen = await start_for_row(request, row, adds_prompt=True)
    _raise_if_failed(episode.state)
    info = {"supports_explicit_close": True, "supports_step_idempotency": True}
    return _reply(episode, {"observation": _join_text(unseen), "info": info})


@router.post("/step")
async def step(request: Request, body: Step) -> Response:
    """Play the model's reply as the next action of the episode that `/reset` started.

    NeMo Gym sums the steps' rewards, so only the last step has one.
    """
    service = service_of(request)
    episode = episode_from_cookie(service, request, COOKIE)
    if body.response.overflowed():
        # The policy has not acted yet, so this must not count as a zero.
        if not episode.state.turn:
            raise BadRequest(
                "The first prompt leaves the model no room. Raise its context length.",
                code=ContextOverflow.code,
            )
        state = await episode.close()
    else:
        last_id, turn = _last_steps.get(episode, (None, 0))
        if body.request_id is None or body.request_id != last_id:
            turn = episode.state.turn
        _last_steps[episode] = body.request_id, turn
        state = await episode.step(body.response.last_action() or Action(), turn)
        if state.turn >= service.settings.sampling.rollout.max_turns:
            state = await episode.close()
    results = [m for m in _raise_if_failed(state).observation if m["role"] == "tool"]
    outputs = [{"call_id": m.get("tool_call_id", ""), "output": text_of(m)} for m in results]
    reply = {
        "observation": _join_text([m for m in state.observation if m["role"] != "tool"]),
        "reward": state.reward if state.done else 0.0,
        "terminated": state.terminated,
        "truncated": state.truncated,
        "info": state.info
        | ({} if state.turn_reward is None else {"turn_reward": state.turn_reward})
        | {"tool_outputs": outputs, "rewards": state.rewards},
    }
    return _reply(episode, reply)


@router.post("/close")
async def close(request: Request) -> Response:
    """Delete the episode that `/reset` started."""
    with contextlib.suppress(NotFound):
        episode = episode_from_cookie(service_of(request), request, COOKIE)
        if episode.state.turn and not episode.state.done:
            log.warning(
                "NeMo Gym left episode %s unscored at turn %d. If its agent's max_steps did that, "
                "it has counted a zero: raise max_steps to max_turns or more.",
                episode.id,
                episode.state.turn,
            )
        await service_of(request).pool.delete(episode.id)
    return JsonReply({})


def _raise_if_failed(state: State) -> State:
    """Raise a failure, since this agent ignores `mask_sample` and would count it as a zero."""
    if state.failure:
        raise GymError(state.failure["message"], code=state.failure["kind"])
    return state


def _join_text(messages: list[Message]) -> str | None:
    return "\n\n".join(map(text_of, messages)) or None


def _reply(episode: LiveEpisode, body: Item) -> Response:
    reply = JsonReply(body)
    # Every reply sets the cookie, since older agents keep only the latest reply's cookies.
    reply.set_cookie(COOKIE, episode.id)
    return reply
