"""Defines a known good trajectory, and the prefix of one that a group is given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from forkgym.environment import Action, Message
from forkgym.episode import message_from
from forkgym.records import MAIN_AGENT, count_replies, is_solved, players_of

SOLVED_AT_ONCE = (
    "The first turn of its trajectory already solves it, so a prefix would leave nothing to learn."
)


class Trajectory(NamedTuple):
    """Holds a way to solve a task, which is its reference solution or a rollout that solved it."""

    messages: Sequence[Message]
    """A rollout has its whole conversation here, and a reference solution only its replies."""
    turns: int
    seed: int | None = None
    """A rollout was played with this environment seed. It is None for a reference solution."""

    @classmethod
    def of_solution(cls, actions: Sequence[Action]) -> Trajectory:
        """Tool calls get ids as a model's do, since a solution's own may be empty or repeat."""
        replies = [*map(message_from, actions)]
        for turn, reply in enumerate(replies, 1):
            for number, call in enumerate(reply.get("tool_calls", ())):
                call["id"] = f"call_{turn}_{number}"
        return cls(replies, len(replies))

    @property
    def is_recorded(self) -> bool:
        """Return whether it has observations, which a replay must reproduce."""
        return self.seed is not None

    def dump(self) -> bytes:
        return orjson.dumps(list(self))

    @classmethod
    def load(cls, dumped: bytes) -> Trajectory:
        return cls(*orjson.loads(dumped))


class Prefix(NamedTuple):
    """Asks for a group to start after the first `turns` turns of `trajectory`."""

    trajectory: Trajectory
    turns: int
    fallback: Prefix | None = None
    """The group gets this instead if the first turn of `trajectory` already solves the task."""


class GivenPrefix(NamedTuple):
    """Says where a group did start, which may be earlier than its `Prefix` asked for."""

    turns: int
    seed: int
    """This is the environment seed that the group's episodes got."""
    problem: str | None = None
    """If the prefix could not be replayed, this says why, and `turns` is 0."""
    diverged: bool = False
    """This is true if the problem is that the environment no longer behaves as recorded."""
    solved_at_once: bool = False
    """The first turn of the trajectory solves the task. Any `turns` are those of the fallback."""

    @property
    def would_fail_again(self) -> bool:
        """Return whether the trajectory that was played last can never give a prefix."""
        return self.diverged or self.problem == SOLVED_AT_ONCE


def shortest_success(group: Mapping[str, Any], min_reward: float | None) -> Trajectory | None:
    """Return the rollout that solved a group's task in the fewest turns, if one can be replayed."""
    if "seed" not in group:
        return None
    return shortest(
        Trajectory(rollout["messages"], _turns(rollout, group), group["seed"])
        for rollout in group["rollouts"]
        if is_solved(rollout, min_reward) and _is_replayable(rollout)
    )


def _is_replayable(rollout: Mapping[str, Any]) -> bool:
    """The messages of a game or of an outside agent are not the episode's actions in order."""
    return not players_of(rollout) and "agent" not in rollout.get("timings", ())


def shortest(trajectories: Iterable[Trajectory | None]) -> Trajectory | None:
    """Return the first of the shortest. One with a single turn has no prefix, and is left out."""
    usable = (each for each in trajectories if each and each.turns > 1)
    return min(usable, key=lambda each: each.turns, default=None)


def _turns(rollout: Mapping[str, Any], group: Mapping[str, Any]) -> int:
    if "turns" not in rollout:  # In such old data, example replies in the prompt count too.
        return count_replies(rollout)
    played = sum(turn["agent"] == MAIN_AGENT for turn in rollout["turns"])
    return int(group.get("prefix_turns", 0) + played)
