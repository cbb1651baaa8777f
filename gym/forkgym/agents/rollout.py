"""Runs one agent in one episode, and turns the outcome into a scored `Rollout`."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.agents.default import DefaultAgent
from forkgym.agents.model_session import ModelSession
from forkgym.agents.protocol import Agent, AgentSetup, LimitReached
from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.agents.self_play import seated
from forkgym.agents.traces import AgentTrace, agent_records, sequences_and_turns
from forkgym.endings import FailureKind, StopReason
from forkgym.engines.protocol import Engine
from forkgym.environment import Action
from forkgym.episode import Episode, Failure, State, TimedEpisode, TimeLimits
from forkgym.errors import GymError
from forkgym.records import Rollout
from forkgym.user_input_validation import validated

log = logging.getLogger("forkgym")


async def rollout(episode: Episode, engine: Engine, **settings: Any) -> Rollout:
    """Let `engine` play `episode` to its end, close the episode, and return the scored rollout.

    `settings` are a run's sampling values and budgets, such as `max_turns` and `temperature`.
    Without a `seed`, each call samples differently. An error in the engine or the environment is
    not raised, but reported in the rollout's `failure`.
    """
    checked = validated(RolloutSettings, {"seed": secrets.randbits(32), **settings})
    agent = seated(DefaultAgent, AgentSetup(episode.state, episode.tools, checked, engine))
    return await run_rollout(agent, episode, checked)


async def run_rollout(agent: Agent, episode: Episode, settings: RolloutSettings) -> Rollout:
    """Run `agent` in `episode` under the limits in `settings`, then close and score the episode."""
    first, limited = episode.state, LimitedEpisode(episode, settings, agent)
    stop_reason = failure = None
    try:
        stop_reason = await agent.run(limited)
    except LimitReached as limit:
        stop_reason = episode.state.stop_reason or limit.reason
    except Exception as error:
        failure = failure_from(error)
    return await finish_rollout(first, agent.model, episode, stop_reason, failure, limited.seconds)


class LimitedEpisode:
    """Wraps the episode that an agent gets, so that no agent can skip the limits on actions.

    If `agent` is given, its session is stopped after the last turn. A later reply could not be
    played, and yet it would be trained on with the episode's reward.
    """

    def __init__(
        self, episode: Episode, settings: RolloutSettings, agent: Agent | None = None
    ) -> None:
        self._agent = agent
        given = agent.model.given_turns if agent else 0
        self._episode, self._turns_left = episode, settings.max_turns - given
        self._limits = TimeLimits(settings.step_timeout, settings.rollout_timeout)
        self.seconds = 0.0
        """The time spent waiting for the environment. It includes that for sub-agents."""

    @property
    def state(self) -> State:
        return self._episode.state

    @property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        return self._episode.tools

    async def step(self, action: Action) -> State:
        if not self._turns_left:
            raise LimitReached(StopReason.MAX_TURNS)
        self._turns_left -= 1
        began = time.monotonic()
        try:
            if self._agent and (play := self._agent.model.setup.step_with_subagents):
                state = await play(self._agent.model, self._episode, action, self._limits)
            elif isinstance(self._episode, TimedEpisode):
                state = await self._episode.step(action, limits=self._limits)
            else:
                state = await self._step_by_wall_clock(action)
        finally:
            self.seconds += (seconds := time.monotonic() - began)
        if self._agent:
            self._agent.model.note_turn(action, state, began, seconds)
            if state.done or not self._turns_left:
                self._agent.model.out_of_turns = True
        return state

    async def close(self) -> State:
        return await self._episode.close()

    async def _step_by_wall_clock(self, action: Action) -> State:
        """Step an episode that cannot tell who used the time, so a timeout must be a failure."""
        try:
            async with asyncio.timeout(self._limits.step):
                return await self._episode.step(action)
        except TimeoutError:
            raise GymError(
                "A step did not return within step_timeout. Check the episode's environment, or "
                "raise step_timeout.",
                code=FailureKind.STEP_TIMEOUT.value,
            ) from None


async def finish_rollout(
    first: State,
    model: ModelSession,
    episode: Episode | None,
    stop_reason: str | None,
    failure: Failure | None,
    environment_seconds: float,
) -> Rollout:
    """Close and score `episode`, and build the rollout. A failed rollout needs no episode."""
    began, last = time.monotonic(), first
    try:
        if episode:
            last = await episode.close()
    except Exception as error:
        failure = failure or failure_from(error)
    environment_seconds += time.monotonic() - began
    stop_reason = stop_reason or last.stop_reason or StopReason.CLOSED
    result = build_rollout(first, last, model.traces(), stop_reason, failure)
    result["timings"] = {
        "model": round(model.seconds + model.subagents.waited, 4),
        "environment": round(environment_seconds - model.subagents.waited, 4),
    }
    for name, count in model.incidents.items():
        result["incidents"][name] = result["incidents"].get(name, 0) + count
    if model.subagents.steps:
        result["subagent_steps"] = [step.outcome for step in model.subagents.steps]
    return result


def build_rollout(
    first: State,
    last: State,
    traces: Sequence[AgentTrace],
    stop_reason: str,
    failure: Failure | None,
    *,
    sequences_by_time: bool = False,
) -> Rollout:
    """Build the rollout of an episode that went from the state `first` to the state `last`.

    A failed rollout gets an empty loss mask and the rewards of `first`, which are the defaults.
    """
    incidents = dict(last.incidents)
    sequences, turns = sequences_and_turns(traces, sequences_by_time)
    if failure := failure or last.failure:
        stop_reason, last = StopReason.FAILED, first
        for sequence in sequences:
            sequence["loss_mask"] = [0] * len(sequence["token_ids"])
            sequence["logprobs"] = [0.0] * len(sequence["token_ids"])
    result: Rollout = {
        "id": first.episode_id,
        "messages": list(traces[0].messages) if traces else [],
        "reward": last.reward,
        "rewards": dict(last.rewards),
        "advantage": 0.0,
        "stop_reason": stop_reason.value if isinstance(stop_reason, StopReason) else stop_reason,
        "failure": failure,
        "incidents": incidents,
        "info": dict(last.info),
        "timings": {},
        "has_tokens": bool(sequences),
        "sequences": sequences,
        "turns": turns,
    }
    if last.tools is not None and last.tools != first.tools:
        result["tools"] = last.tools
    if agents := agent_records([_as_player(trace, last) for trace in traces], bool(failure)):
        result["agents"] = agents
    return result


def _as_player(trace: AgentTrace, last: State) -> AgentTrace:
    """Give the trace of a player its reward and its role."""
    if trace.name not in last.player_rewards:
        return trace
    return trace._replace(reward=last.player_rewards[trace.name], role=trace.name.partition(":")[0])


def failure_from(error: Exception) -> Failure:
    """Describe `error` as a failure. An unexpected error is also logged with its traceback."""
    if isinstance(error, GymError):
        return {"kind": error.code, "message": str(error)}
    log.warning("A rollout failed.", exc_info=error)
    return {"kind": FailureKind.INTERNAL_ERROR.value, "message": f"{type(error).__name__}: {error}"}
