"""Defines `Agent`, the protocol for whoever takes the turns of one rollout.

To add an agent, write a class that is built from an `AgentSetup` and satisfies `Agent`, and give
it an entry in `catalog.py`. A search can use the agent if it also satisfies `ForkableAgent`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, runtime_checkable

from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.agents.thread_tags import ThreadSettings
from forkgym.endings import StopReason
from forkgym.engines.protocol import Engine
from forkgym.engines.rate_limiter import RateLimiter
from forkgym.environment import Action, Message
from forkgym.episode import Episode, State, TimeLimits

if TYPE_CHECKING:
    from forkgym.agents.model_session import ModelSession
    from forkgym.engines.hosted_api import HostedModel


class AgentSetup(NamedTuple):
    """Holds everything that the agent of one rollout is built from."""

    first: State
    """The episode's state before the agent's first action."""
    tools: Sequence[Mapping[str, Any]]
    settings: RolloutSettings
    engine: Engine | HostedModel | None
    """The model, or None in a run of reference solutions."""
    rate_limiter: RateLimiter | None = None
    solution: Sequence[Action] = ()
    """The task's reference solution. It is empty in a run that has a model."""
    pauses: Sequence[str] = ()
    """The texts at which a search wants a reply paused, so that it can branch there."""
    threads: ThreadSettings | None = None
    step_with_subagents: (
        Callable[[ModelSession, Episode, Action, TimeLimits], Awaitable[State]] | None
    ) = None
    """If the environment may ask for sub-agents, this plays an action with its sub-agents."""
    seed_was_given: bool = False
    """Whether the user chose the seed that `settings.seed` is derived from."""


class GivenTurn(NamedTuple):
    """Holds a turn that was played before the agent's first, and that the model did not sample."""

    reply: Message
    observation: list[Message]


class Agent(Protocol):
    """Takes the turns of one rollout, in a loop of its own design."""

    @property
    def model(self) -> ModelSession:
        """The session that records every model call. The rollout is built from this record."""
        ...

    async def run(self, episode: Episode) -> str | None:
        """Act in `episode`, and return a stop reason, or None to use that of the episode.

        The session and the episode enforce the rollout's limits by raising `LimitReached`, which
        the agent need not catch. Any other error makes the rollout a failure. The caller closes
        and scores the episode.
        """
        ...


@runtime_checkable
class ForkableAgent(Agent, Protocol):
    """Lets a search drive the loop one call at a time, and copy the agent between calls.

    It must not keep the episode, because a search has an agent at every node of its tree but a
    live episode at only a few.
    """

    state: State
    """The episode's state after the agent's last action."""
    action: Action | None
    """The action of a complete reply, until `step` has taken it."""
    stop_reason: str | None

    async def query(self) -> None:
        """Ask the model once. This sets `action` or `stop_reason`, unless the reply was paused."""
        ...

    async def step(self, episode: Episode) -> None:
        """Take `action` in `episode`, and show the observation to the model."""
        ...

    def fork(self, seed: int) -> Self:
        """Return an independent agent with the same history, which samples with `seed`."""
        ...


class LimitReached(Exception):
    """Ends a rollout that has used up a budget. The rollout is scored, and is not a failure."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason)
        self.reason = reason
