"""What the two hosts, in-process and fork server, have in common."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, ConfigDict, Field

from forkgym.environment import Action, Message, Step, Task
from forkgym.errors import GymError


class HostingSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    cache_dir: Path = Field(
        default=Path("~/.cache/forkgym"), description="Downloads and side environments."
    )
    state_dir: Path = Field(default=Path(".forkgym"), description="Stored runs and logs.")
    max_episodes: int = Field(default=4096, ge=1, description="Live episodes at once.")
    min_free_memory: int = Field(
        default=1024, ge=0, description="MB that must stay free for a new episode process."
    )
    max_templates: int = Field(
        default=16, ge=0, description="Task templates kept warm while no episode uses them."
    )
    idle_timeout: float = Field(
        default=3600, gt=0, description="Seconds until an untouched episode expires."
    )
    code_timeout: float = Field(
        default=100, gt=0, description="Seconds for one step of a sandboxed episode."
    )
    code_memory: int = Field(
        default=1024, ge=32, description="MB that a sandboxed episode may add to its template's."
    )
    grade_timeout: float = Field(
        default=300, gt=0, description="Seconds for scoring a sandboxed episode."
    )
    env_timeout: float = Field(
        default=3600, gt=0, description="Seconds for any other call into an environment."
    )
    require_sandbox: bool = Field(
        default=False, description="Refuse to start if the kernel lacks a part of the sandbox."
    )
    side_python: str | None = Field(
        default=None, description="The Python for side environments, if not the service's own."
    )


class EnvironmentFailure(GymError):
    """A bug in an environment or its grader, or a loss that the policy did not cause."""

    code = "environment_error"

    def __init__(self, message: str, trace: str = ""):
        super().__init__(message)
        self.trace = trace


class World(Protocol):
    """One episode's instance of an environment, wherever it lives. One call at a time."""

    async def step(self, action: Action) -> Step:
        """The observation of the result is always a list of messages."""
        ...

    async def score(self) -> dict[str, float]: ...

    async def fork(self) -> World: ...

    async def close(self) -> None: ...


class Host(Protocol):
    async def start(self, split: str) -> None:
        """Get ready for episodes, first of all those of `split`."""
        ...

    async def prepare(self, source: str | None) -> None: ...

    async def tasks(self, split: str) -> list[Task]: ...

    async def solutions(self, tasks: Sequence[Task]) -> list[list[Action] | None]: ...

    async def open(self, split: str, task: Task, seed: int) -> tuple[World, list[Message]]: ...

    async def tidy(self) -> None:
        """Called every second or so, to release what is no longer needed."""
        ...

    async def stop(self) -> None: ...
