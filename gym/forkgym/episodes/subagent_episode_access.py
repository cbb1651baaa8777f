"""Gives sub-agents an episode to act in, forks it for them, and replays what they did.

A fork is kept by playing its steps again in the parent's episode, and not by switching to it. The
parent and its other sub-agents may have changed their episode since the fork, and a switch would
silently lose that work.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, replace

import orjson

from forkgym.delegation import Delegation, SubagentResult
from forkgym.endings import StopReason
from forkgym.environment import MAIN_AGENT, Action, Message
from forkgym.episode import Episode, State, TimeLimits, action_from, message_from
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.errors import GymError
from forkgym.records import SubagentStep
from forkgym.runtimes.forking.replay import Diverged, RecordedTurn
from forkgym.runtimes.recovery import LOSSES
from forkgym.runtimes.service_calls.recording import ReusableCalls, replayed_calls


class LiveWorld:
    """Implements `World` on a live episode, for as long as one action of the main agent lasts."""

    def __init__(
        self,
        registry: EpisodeRegistry,
        episode: Episode,
        limits: TimeLimits,
        parent: LiveWorld | None = None,
    ) -> None:
        assert isinstance(episode, LiveEpisode)
        self._registry, self._episode, self._limits = registry, episode, limits
        self._parent = parent
        self._root: LiveWorld = parent._root if parent else self
        self._first_incidents = Counter(episode.state.incidents)
        self.allowed = episode.env.subagent_worlds
        self.steps: list[RecordedTurn] = []
        self.seconds = 0.0

    @property
    def state(self) -> State:
        return self._episode.state

    @property
    def ending(self) -> str | None:
        return self.state.stop_reason or (self._parent.ending if self._parent else None)

    @property
    def new_incidents(self) -> Counter[str]:
        return Counter(self.state.incidents) - self._first_incidents

    async def play(self, action: Action) -> tuple[State, Delegation | None]:
        episode, began = self._episode, time.monotonic()
        state = await episode.step(action, limits=self._limits, may_delegate=True)
        self.seconds += time.monotonic() - began
        _raise_failure(state)
        is_plain_turn = not (self._parent or self.steps or episode.delegation)
        if state.observation and not is_plain_turn:  # A step that timed out has none.
            self.steps.append(RecordedTurn(action, _record(episode, action), episode.last_calls))
        return state, episode.delegation

    @contextlib.asynccontextmanager
    async def fork(self) -> AsyncIterator[LiveWorld]:
        async with self._twin() as twin:
            yield LiveWorld(self._registry, twin, self._limits, self)
            self._episode.charge_for(twin)

    @contextlib.asynccontextmanager
    async def _twin(self) -> AsyncIterator[LiveEpisode]:
        twin = await self._registry.admit_fork(self._episode.env, self._root)
        twin.is_scored = False
        try:
            await self._episode.branch([twin])
            yield twin
        finally:
            await twin.discard()

    async def keep(self, steps: Sequence[RecordedTurn]) -> list[float | None] | None:
        began = time.monotonic()
        rewards: list[float | None] = [None] * len(steps)
        kept, turn = [], {"turn": self.state.turn}
        try:
            async with self._twin() as episode:
                limits = TimeLimits(self._limits.step, math.inf)
                for number, step in enumerate(steps):
                    if "lost" in step.outcome:
                        if self._parent:  # It stands for a turn, should this fork be kept too.
                            kept.append(step)
                        continue
                    if episode.state.done:
                        return None
                    again = step._replace(calls=ReusableCalls(step.calls or ()))
                    _raise_failure(state := await _play_again(episode, again, limits))
                    if _digest(episode) != step.outcome["digest"]:
                        return None
                    rewards[number] = state.turn_reward
                    kept.append(RecordedTurn(step.action, step.outcome | turn, episode.last_calls))
                await self._episode.adopt(episode)
        finally:
            self.seconds += time.monotonic() - began
        _raise_failure(self.state)
        self.steps += kept
        return rewards


async def replay_turn(
    episode: LiveEpisode,
    action: Action,
    steps: Sequence[RecordedTurn],
    limits: TimeLimits | None = None,
) -> State:
    """Play the main agent's next action again, with no model. `steps` may be of any turns.

    The state that is returned has the main agent's observation, which the caller must check.
    """
    state = episode.state
    if not (steps := [step for step in steps if step.outcome["turn"] == state.turn + 1]):
        return await episode.step(action, limits=limits, may_delegate=True)
    observation: list[Message] = []
    for step in (steps[0]._replace(action=action), *steps[1:]):
        state = await _play_again(episode, step, limits)
        if step.action.agent == MAIN_AGENT:
            observation = state.observation
        if state.stop_reason in (StopReason.FAILED, StopReason.TIMEOUT):
            break
        # Either the main agent sees the last step's observation, or nobody acted on it.
        if step.outcome is not steps[-1].outcome and _digest(episode) != step.outcome["digest"]:
            raise Diverged(
                f"In turn {state.turn}, a step of {step.action.agent} now has another outcome: "
                f"{episode.delegation or state.text!r:.200}."
            )
    return replace(state, observation=observation)


def from_saved(step: SubagentStep) -> RecordedTurn:
    """Return a step of a saved rollout. Its calls to second models will be made anew."""
    results = step["results"]
    action = replace(
        action_from(step["message"]),
        agent=step["agent"],
        results=None if results is None else tuple(SubagentResult(**each) for each in results),
    )
    return RecordedTurn(action, step)


async def _play_again(episode: LiveEpisode, step: RecordedTurn, limits: TimeLimits | None) -> State:
    token = replayed_calls.set(step.calls)
    try:
        return await episode.step(step.action, limits=limits, may_delegate=True)
    finally:
        replayed_calls.reset(token)


def _record(episode: LiveEpisode, action: Action) -> SubagentStep:
    step: SubagentStep = {
        "turn": episode.state.turn,
        "agent": action.agent,
        "message": message_from(action),
        "results": None if action.results is None else [asdict(each) for each in action.results],
        "digest": _digest(episode),
    }
    if episode.env.sandboxed and episode.state.info.get("lost") in LOSSES:
        step["lost"] = True
    return step


def _digest(episode: LiveEpisode) -> str:
    """Return a hash of the last step's outcome, without its volatile text."""
    state, request = episode.state, episode.delegation
    ending = state.stop_reason if state.stop_reason != StopReason.TIMEOUT else None
    seen = episode.env.volatile.removed_from([state.observation, request and asdict(request)])
    return hashlib.blake2b(orjson.dumps([seen, ending]), digest_size=8).hexdigest()


def _raise_failure(state: State) -> None:
    if state.failure:
        raise GymError(state.failure["message"], code=state.failure["kind"])
