"""Connects the containers that an environment starts with the episode that they belong to."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from forkgym.errors import GymError
from forkgym.runtimes.time_limits.fair_timeout import StepBudget

if TYPE_CHECKING:
    from forkgym.runtimes.container.container import Container


@dataclass
class EpisodeScope:
    """A scope holds what an episode's containers report to its runtime."""

    is_episode: bool = True
    containers: list[Container] = field(default_factory=list)
    incidents: Counter[str] = field(default_factory=Counter)
    budget: StepBudget | None = None
    """During a step that has a time limit, the commands draw on this."""
    failure: GymError | None = None
    """This fails the episode, even if the environment has caught it and gone on to score a zero."""
    is_closed: bool = False


current_scope: ContextVar[EpisodeScope | None] = ContextVar("container_scope", default=None)
