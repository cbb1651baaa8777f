"""Defines what an agent needs of an episode to run sub-agents, and what it remembers of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from forkgym.agents.traces import AgentTrace
from forkgym.delegation import Delegation
from forkgym.environment import Action
from forkgym.episode import State
from forkgym.runtimes.forking.replay import RecordedTurn


class World(Protocol):
    """Stands for an episode, or a fork of it, in which agents act one at a time.

    Its methods raise a `GymError` if the episode fails.
    """

    steps: list[RecordedTurn]
    """These are the steps since an action first delegated. Each outcome is a `SubagentStep`."""
    seconds: float
    """This is the time spent on those steps."""

    @property
    def allowed(self) -> Collection[str]:
        """Return the values of `Subagent.world` that the environment allows."""
        ...

    @property
    def state(self) -> State: ...

    @property
    def ending(self) -> str | None:
        """Return the stop reason, if this world or one that it was forked from has ended."""
        ...

    @property
    def new_incidents(self) -> Counter[str]: ...

    async def play(self, action: Action) -> tuple[State, Delegation | None]: ...

    def fork(self) -> AbstractAsyncContextManager[World]:
        """Return a fork that lasts for the block, and is never scored."""
        ...

    async def keep(self, steps: Sequence[RecordedTurn]) -> list[float | None] | None:
        """Play a fork's `steps` here, and return the `Step.reward` that each now gives.

        If an outcome differs, change nothing and return None.
        """
        ...


@dataclass(frozen=True)
class SubagentRecord:
    """Holds what one agent's sub-agents did. It never changes, so forks of a session share it."""

    started: int = 0
    """The agent has asked for this many, including any that were refused."""
    traces: tuple[AgentTrace, ...] = ()
    forks: Mapping[str, Sequence[RecordedTurn]] = field(default_factory=dict)
    """This holds the steps of each fork that can still be kept, by its sub-agent's name."""
    tokens: int = 0
    steps: tuple[RecordedTurn, ...] = ()
    """For the main agent, these are the steps of the turns in which it delegated."""
    waited: float = 0.0
    """For the main agent, these are the seconds in which its own episode was idle."""


NO_SUBAGENTS = SubagentRecord()
