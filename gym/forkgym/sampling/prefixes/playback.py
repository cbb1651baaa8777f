"""Plays a prefix on a new episode, so that a group can be forked from where it ends.

Rewards always come from the episode that was really played, and the model is shown that episode's
observations. So a bad prefix cannot make a reward wrong. It can only be a poor place to start, and
then the group starts earlier.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forkgym.agents.protocol import GivenTurn
from forkgym.endings import StopReason
from forkgym.environment import Message, Task
from forkgym.episode import State, TimeLimits, action_from
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.observation_comparison import check_same
from forkgym.episodes.search_capacity_reservation import Reservation
from forkgym.errors import GymError
from forkgym.records import Rollout, Tree, is_solved
from forkgym.runtimes.forking.replay import Diverged
from forkgym.runtimes.recovery import LOSSES
from forkgym.sampling.prefixes.solving_turn import turns_before_solved
from forkgym.sampling.prefixes.trajectory import SOLVED_AT_ONCE, GivenPrefix, Prefix, Trajectory
from forkgym.sampling.sampler_settings import SamplerSettings

REPLY_FIELDS = ("role", "content", "reasoning_content", "tool_calls")


@dataclass(frozen=True)
class Start:
    """Holds the episode that a group starts from, and the conversation that led to it."""

    episode: LiveEpisode
    opening: State
    """This is the episode's state at the task's true start."""
    turns: Sequence[GivenTurn]
    given: GivenPrefix

    def note_in(self, rollouts: Sequence[Rollout], trees: Sequence[Tree | None]) -> None:
        """Record a problem with the prefix, or the tools that it changed, which no member saw."""
        tools = self.episode.state.tools
        if tools is not None and tools != self.opening.tools:
            for rollout in rollouts:
                rollout.setdefault("tools", tools)
            for tree in filter(None, trees):
                tree["nodes"][0]["tools"] = tools
        for rollout in rollouts if self.given.problem else ():
            rollout["incidents"] = rollout["incidents"] | {"bad_prefix": 1}


HasRoom = Callable[[Start], Awaitable[bool]]
"""Says whether the token limits leave room for a reply after a start's turns."""


class _Unusable(Exception):
    """The trajectory cannot be trusted, or could not be played this time."""


class PrefixPlayer:
    """Finds the latest start, up to the one asked for, from which the model can go on."""

    def __init__(
        self,
        reservation: Reservation,
        split: str,
        task: Task,
        settings: SamplerSettings,
        has_room: HasRoom,
    ) -> None:
        self._reservation, self._split, self._task = reservation, split, task
        self._max_turns, self._has_room = settings.rollout.max_turns, has_room
        self._limits = TimeLimits(settings.rollout.step_timeout, settings.rollout.rollout_timeout)
        self._min_reward = settings.search.min_reward

    async def start(self, prefix: Prefix | None, seed: int) -> Start:
        """Return the group's start. `seed` is for any episode but the replay of a rollout."""
        if prefix and prefix.fallback and await self._is_solved_at_once(prefix.trajectory, seed):
            start = await self.start(prefix.fallback, seed)
            return replace(start, given=start.given._replace(solved_at_once=True))
        given, is_checked = GivenPrefix(0, seed), False
        trajectory, count = (prefix.trajectory, prefix.turns) if prefix else (None, 0)
        count = min(count, self._max_turns - 1)
        while trajectory and count > 0:
            episode = await self._reset(seed if trajectory.seed is None else trajectory.seed)
            try:
                start, count = await self._play(episode, trajectory, count, seed)
                if count and count == episode.state.turn and not is_checked:
                    reached, is_checked = await _scored(episode), True
                    if not (count := await self._turns_before_solved(reached, trajectory, seed)):
                        given = GivenPrefix(0, seed, SOLVED_AT_ONCE, solved_at_once=True)
                if count and count == episode.state.turn:
                    # What the last given step reported is not the doing of any member.
                    episode.state = replace(episode.state, incidents={}, info={}, turn_reward=None)
                    return start
            except (_Unusable, Diverged) as error:
                given, count = GivenPrefix(0, seed, str(error), isinstance(error, Diverged)), 0
            await episode.discard()
        episode = await self._reset(seed)
        return Start(episode, episode.state, (), given)

    async def _reset(self, seed: int) -> LiveEpisode:
        await (episode := self._reservation.episode()).reset(self._split, self._task, seed)
        return episode

    async def _is_solved_at_once(self, trajectory: Trajectory, seed: int) -> bool:
        with contextlib.suppress(_Unusable, Diverged):  # Playing the prefix reports such a problem.
            reached = await self._score_after(trajectory, seed, 1)
            return not await self._turns_before_solved(reached, trajectory, seed)
        return False

    async def _turns_before_solved(self, reached: State, trajectory: Trajectory, seed: int) -> int:
        score_after = partial(self._score_after, trajectory, seed)
        return await turns_before_solved(reached, trajectory.turns, score_after, self._min_reward)

    async def _score_after(self, trajectory: Trajectory, seed: int, count: int) -> State:
        """Play up to `count` turns on an episode of their own, and return its scored state."""
        episode = await self._reset(seed if trajectory.seed is None else trajectory.seed)
        try:
            for reply, _ in _turns_of(trajectory, episode.state)[:count]:
                if episode.state.done or episode.delegation:
                    break
                await self._step(episode, reply)
            return await _scored(episode)
        finally:
            await episode.discard()

    async def _step(self, episode: LiveEpisode, reply: Message) -> State:
        if not isinstance(reply.get("content") or "", str):
            raise Diverged(f"The reply of turn {episode.state.turn + 1} is not text.")
        state = await episode.step(action_from(reply), limits=self._limits, may_delegate=True)
        _check_intact(episode)
        return state

    async def _play(
        self, episode: LiveEpisode, trajectory: Trajectory, count: int, seed: int
    ) -> tuple[Start, int]:
        """Play up to `count` turns. Return them, and how many of them a group can be given."""
        opening, volatile = episode.state, episode.env.volatile
        _check_intact(episode)
        if trajectory.is_recorded:
            recorded = trajectory.messages[: len(opening.observation)]
            check_same("The first observation", recorded, opening.observation, volatile)
        played: list[GivenTurn] = []
        for reply, saved in _turns_of(trajectory, opening)[:-1][:count]:
            state = await self._step(episode, reply)
            if episode.delegation:  # Only a model can play the sub-agents that it asks for.
                break
            if trajectory.is_recorded:
                what = f"The observation after turn {state.turn}"
                check_same(what, saved, state.observation, volatile)
            if state.done:
                _check_may_end(state, trajectory, self._min_reward)
                break
            played.append(GivenTurn(reply, state.observation))
        given = GivenPrefix(len(played), seed if trajectory.seed is None else trajectory.seed)
        start = Start(episode, opening, played, given)
        return start, await self._turns_with_room(start)

    async def _turns_with_room(self, start: Start) -> int:
        """Return the most of the start's turns that leave room for a reply, by bisection."""
        fitting, most = 0, len(start.turns)
        trial = most
        while fitting < most:
            try:
                fits = await self._has_room(replace(start, turns=start.turns[:trial]))
            except GymError as error:
                raise _Unusable(f"Its turns cannot be shown to the model. {error}") from None
            fitting, most = (trial, most) if fits else (fitting, trial - 1)
            trial = (fitting + most + 1) // 2
        return fitting


async def _scored(episode: LiveEpisode) -> State:
    """Return the episode's state with its score so far, which its forks must not inherit."""
    before, scored = episode.state, await episode.reward()
    _check_intact(episode)
    episode.state = before
    return scored


def _check_intact(episode: LiveEpisode) -> None:
    """Raise unless the episode's last step, or its reset, ran to its end."""
    state = episode.state
    if state.failure:
        raise _Unusable(f"The episode failed at turn {state.turn}. {state.failure['message']}")
    is_lost = episode.env.sandboxed and state.info.get("lost") in LOSSES
    if is_lost or state.stop_reason == StopReason.TIMEOUT:
        raise _Unusable(f"Turn {state.turn} ran out of time, or lost its sandbox.")


def _check_may_end(state: State, trajectory: Trajectory, min_reward: float | None) -> None:
    """A reference solution may have spare actions at its end. Any other early end is a fault."""
    if trajectory.is_recorded:
        raise Diverged(f"The episode now ends after turn {state.turn}, and it went on before.")
    if not (is_solved(vars(state)) or is_solved(vars(state), min_reward)):
        raise _Unusable(f"The episode ends unsolved after turn {state.turn} of the solution.")


def _turns_of(trajectory: Trajectory, opening: State) -> list[GivenTurn]:
    turns: list[GivenTurn] = []
    for message in trajectory.messages[len(opening.observation) * trajectory.is_recorded :]:
        if message["role"] == "assistant":
            reply = {name: message[name] for name in REPLY_FIELDS if name in message}
            turns.append(GivenTurn(reply, []))
        elif turns:
            turns[-1].observation.append(message)
    return turns
