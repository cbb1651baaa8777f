"""Plays a prefix on a new episode, so that a group can be forked from where it ends.

Rewards always come from the episode that was really played, and the model is shown that episode's
observations. So a bad prefix cannot make a reward wrong. It can only be a poor place to start, and
then the group starts earlier.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from forkgym.agents.protocol import GivenTurn
from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.endings import StopReason
from forkgym.environment import Message, Task
from forkgym.episode import State, TimeLimits, action_from
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.observation_comparison import check_same
from forkgym.episodes.search_reservation import Reservation
from forkgym.errors import GymError
from forkgym.records import Rollout, Tree, is_solved
from forkgym.runtimes.forking.replay import Diverged
from forkgym.runtimes.recovery import LOSSES
from forkgym.sampling.prefixes.trajectory import GivenPrefix, Prefix, Trajectory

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
        settings: RolloutSettings,
        has_room: HasRoom,
    ) -> None:
        self._reservation, self._split, self._task = reservation, split, task
        self._max_turns, self._has_room = settings.max_turns, has_room
        self._limits = TimeLimits(settings.step_timeout, settings.rollout_timeout)

    async def start(self, prefix: Prefix | None, seed: int) -> Start:
        """Return the group's start. `seed` is for any episode but the replay of a rollout."""
        given = GivenPrefix(0, seed)
        trajectory, count = prefix or (None, 0)
        count = min(count, self._max_turns - 1)
        while trajectory and count > 0:
            episode = await self._reset(seed if trajectory.seed is None else trajectory.seed)
            try:
                start, count = await self._play(episode, trajectory, count, seed)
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

    async def _play(
        self, episode: LiveEpisode, trajectory: Trajectory, count: int, seed: int
    ) -> tuple[Start, int]:
        """Play up to `count` turns. Return them, and how many of them a group can be given."""
        opening, volatile = episode.state, episode.env.volatile
        _check_intact(episode)
        skipped = len(opening.observation) if trajectory.is_recorded else 0
        if trajectory.is_recorded:
            recorded = trajectory.messages[:skipped]
            check_same("The first observation", recorded, opening.observation, volatile)
        played: list[GivenTurn] = []
        for reply, saved in _split_into_turns(trajectory.messages[skipped:])[:-1][:count]:
            if not isinstance(reply.get("content") or "", str):
                raise Diverged(f"The reply of turn {len(played) + 1} is not text.")
            state = await episode.step(action_from(reply), limits=self._limits, may_delegate=True)
            _check_intact(episode)
            if episode.delegation:  # Only a model can play the sub-agents that it asks for.
                break
            if trajectory.is_recorded:
                what = f"The observation after turn {state.turn}"
                check_same(what, saved, state.observation, volatile)
            if state.done:
                _check_may_end(state, trajectory)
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


def _check_intact(episode: LiveEpisode) -> None:
    """Raise unless the episode's last step, or its reset, ran to its end."""
    state = episode.state
    if state.failure:
        raise _Unusable(f"The episode failed at turn {state.turn}. {state.failure['message']}")
    is_lost = episode.env.sandboxed and state.info.get("lost") in LOSSES
    if is_lost or state.stop_reason == StopReason.TIMEOUT:
        raise _Unusable(f"Turn {state.turn} ran out of time, or lost its sandbox.")


def _check_may_end(state: State, trajectory: Trajectory) -> None:
    """A reference solution may have spare actions at its end. Any other early end is a fault."""
    if trajectory.is_recorded:
        raise Diverged(f"The episode now ends after turn {state.turn}, and it went on before.")
    if not is_solved(vars(state)):
        raise _Unusable(f"The episode ends unsolved after turn {state.turn} of the solution.")


def _split_into_turns(messages: Sequence[Message]) -> list[GivenTurn]:
    turns: list[GivenTurn] = []
    for message in messages:
        if message["role"] == "assistant":
            reply = {name: message[name] for name in REPLY_FIELDS if name in message}
            turns.append(GivenTurn(reply, []))
        elif turns:
            turns[-1].observation.append(message)
    return turns
