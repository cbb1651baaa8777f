"""What a scenario is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from forkgym_envs.appworld.starter.grading import Judge, no_checks
from forkgym_envs.appworld.starter.stage import Stage


@dataclass(frozen=True)
class Problem:
    """One variant of a scenario, worked out from the facts that were put on its stage."""

    instruction: str
    given: dict[str, Any]
    """The values that the instruction states. They are the solution's keyword arguments."""
    expected: dict[str, Any] = field(default_factory=dict)
    """What the judge compares the changes with. The agent never sees it."""
    answer: float | None = None


@dataclass(frozen=True)
class Scenario:
    """A family of tasks.

    The source of `solve` and `judge` is copied into each task with whatever they use, so they may
    use only `toolkit`, `grading` and the part of the standard library that AppWorld lets an agent
    import.
    """

    name: str
    difficulty: int
    pose: Callable[[Stage], Problem]
    """Adds the variant's rows to the databases."""
    solve: Callable[..., None]
    judge: Judge = no_checks
    may_change: tuple[str, ...] = ()
    """The kinds of change that the task needs, as `Changes.kinds` names them. Any other fails."""
