"""Serves `/run`, where the service acts as a NeMo Gym agent using the built-in episode loop."""

from __future__ import annotations

import secrets
import time

from fastapi import APIRouter, Request, Response

from forkgym.agents.default import DefaultAgent
from forkgym.agents.hosted_model import HostedAgent, check_needs_no_tokens
from forkgym.agents.protocol import AgentSetup
from forkgym.agents.rollout import run_rollout
from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.errors import BadRequest
from forkgym.records import Rollout
from forkgym.sampling.retries import PERMANENT, with_retries
from forkgym.tokens.call_tree import sequences
from forkgym.user_input_validation import validated
from forkgym_servers.api.client_disconnect import while_connected
from forkgym_servers.api.route_helpers import JsonReply, service_of
from forkgym_servers.compat.nemo import token_fields
from forkgym_servers.compat.nemo.dataset_rows import Metadata, Params, Row
from forkgym_servers.compat.nemo.ignored_settings import warn_of_ignored
from forkgym_servers.compat.nemo.model_server_client import ModelServer
from forkgym_servers.compat.nemo.response_items import Item, flat_tools, input_items, output_items
from forkgym_servers.service import Service

router = APIRouter()

USE_ITS_MODEL = (
    "Start the service on NeMo Gym's model server: --engine openai --model policy_model "
    "--model-url http://HOST:PORT."
)
NOT_RETRIED = (*PERMANENT, token_fields.NotContiguous.code)


@router.post("/run")
async def run(request: Request, row: Row) -> Response:
    """Run one rollout of the row's task. A failed rollout is returned with `mask_sample` set."""
    service = service_of(request)
    settings = _settings(service, row.responses_create_params)
    _check_policy(service, row, settings)
    if not request.app.state.nemo_has_run:
        request.app.state.nemo_has_run = True
        warn_of_ignored(service.settings)
    # The rollout is cancelled if the caller disconnects, which frees its episode.
    [(rollout, result_fields)] = await while_connected(
        request.receive, [_run_with_retries(service, row, settings)]
    )
    if (failure := rollout["failure"]) and failure["kind"] == BadRequest.code:
        raise BadRequest(failure["message"])
    asked = await request.json()
    params = (asked.get("responses_create_params") or {}) | result_fields["responses_create_params"]
    whole = asked | result_fields | {"responses_create_params": params}
    results = request.app.state.nemo_results
    return JsonReply(results.build_result(whole, rollout["reward"], rollout["rewards"], failure))


def _settings(service: Service, params: Params) -> RolloutSettings:
    """Return the service's run defaults, overridden by the row's sampling values."""
    values = service.settings.sampling.rollout.model_dump(exclude_unset=True)
    values |= params.model_dump(include={"temperature", "top_p"}, exclude_none=True)
    if (limit := params.max_output_tokens) is not None:
        values["max_tokens"] = min(limit, values.get("max_tokens", limit))
    if params.metadata and (variables := params.metadata.chat_template_kwargs):
        values["chat_template_kwargs"] = values.get("chat_template_kwargs", {}) | variables
    # NeMo Gym forms a group by repeating a row, so the seed must not be derived from the row.
    values["seed"] = secrets.randbits(32)
    return validated(RolloutSettings, values, where="responses_create_params")


def _check_policy(service: Service, row: Row, settings: RolloutSettings) -> None:
    """Refuse a row that the service's model or settings cannot serve correctly."""
    if settings.history != "append":
        raise BadRequest("NeMo RL needs contiguous tokens. Serve without --history template.")
    if settings.compaction:
        raise BadRequest("NeMo RL needs contiguous tokens. Serve without --compaction.")
    if shaping := service.settings.sampling.shaping.model_dump(exclude_defaults=True):
        raise BadRequest(
            f"/run returns the environment's own reward, so serve without {' and '.join(shaping)}. "
            "To change that reward, set envs.NAME.reward_weights in the config."
        )
    if service.hosted:
        check_needs_no_tokens(settings.model_dump())
    elif service.model is None:
        raise BadRequest(f"/run needs a model. {USE_ITS_MODEL}", code="no_model")
    elif "_rowidx" in (row.model_extra or {}):
        raise BadRequest(
            f"This row is from NeMo RL, whose updates never reach our own model. {USE_ITS_MODEL}"
        )
    elif _extra_body(row):
        raise BadRequest(f"Leave out metadata.extra_body, or else: {USE_ITS_MODEL}")


def _extra_body(row: Row) -> Item:
    return (row.responses_create_params.metadata or Metadata()).extra_body or {}


async def _run_with_retries(
    service: Service, row: Row, settings: RolloutSettings
) -> tuple[Rollout, Item]:
    """Run a rollout with retries, and return it with the fields that it adds to the row."""
    task = await row.task(service)

    async def attempt() -> tuple[Rollout, list[Item], int]:
        async with service.pool.borrowed(*task) as episode:
            opening = len(episode.state.observation)
            return *await _run_once(service, row, episode, settings), opening

    rollout, turns, opening = await with_retries(
        attempt, lambda made: made[0]["failure"], NOT_RETRIED
    )
    tools, policy = flat_tools(task[0].first_tools(task[2])), service.hosted or service.model
    assert policy
    response = {
        "id": f"resp_{rollout['id']}",
        "object": "response",
        "created_at": int(time.time()),
        "model": policy.name,
        "output": output_items(rollout["messages"][opening:], turns),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": tools,
        "usage": _usage(turns),
    }
    params = {"input": input_items(rollout["messages"][:opening]), "tools": tools}
    result_fields: Item = {"responses_create_params": params, "response": response}
    earned = [turn["reward"] for turn in rollout["turns"]]
    if any(reward is not None for reward in earned):
        result_fields["turn_rewards"] = earned
    return rollout, result_fields | {"stop_reason": rollout["stop_reason"], "info": rollout["info"]}


async def _run_once(
    service: Service, row: Row, episode: LiveEpisode, settings: RolloutSettings
) -> tuple[Rollout, list[Item]]:
    """Run one rollout, and return it with the token fields of each of its turns."""
    if service.model:
        engine = await service.model.engine()
        agent = DefaultAgent(AgentSetup(episode.state, episode.tools, settings, engine))
        rollout = await run_rollout(agent, episode, settings)
        return rollout, [
            turn
            for each in sequences(agent.model.model_calls())
            for turn in token_fields.turns_of(each)
        ]
    model = ModelServer(service.settings.inference, _extra_body(row))
    try:
        agent = HostedAgent(AgentSetup(episode.state, episode.tools, settings, model))
        rollout = await run_rollout(agent, episode, settings)
    finally:
        await model.close()
    return rollout, model.turns


def _usage(turns: list[Item]) -> Item | None:
    """Return the token usage summed over the turns, as NeMo Gym's own agents do."""
    if not any(turns):
        return None
    read, written = (
        sum(len(t[name]) for t in turns) for name in (token_fields.PROMPT, token_fields.SAMPLED)
    )
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": read + written,
    }
