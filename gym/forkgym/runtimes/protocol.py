"""Defines `Runtime`, which decides where episodes run, and the types that a runtime deals in.

A new runtime implements `Runtime` and `EnvInstance`, and gets a line in `registry.RUNTIMES`. It can
reuse `InProcessTaskSource` or `WorkerTaskSource` to list tasks, `CopyOrReplayInstance` to fork,
`Recovery` to rebuild a lost process, and `Closer` to close each instance once.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from forkgym.endings import FailureKind
from forkgym.environment import Action, Message, Step, Task
from forkgym.errors import GymError
from forkgym.runtimes.env_adapter.plain_results import GroupScore


class EnvironmentFailure(GymError):
    """Reports a bug in an environment or its grader, or a loss that the policy did not cause.

    `kind` is "memory" if the call ran out of memory, and "ungradable" if the policy's own actions
    made scoring impossible. An ungradable episode gets the default rewards and is not a failure.
    """

    code = FailureKind.ENVIRONMENT_ERROR.value

    def __init__(self, message: str, trace: str = "", kind: str = ""):
        super().__init__(message)
        self.trace, self.kind = trace, kind
        self.incidents: Counter[str] = Counter()
        """If this error ended a scoring, this counts the limits that were hit during it."""

    @classmethod
    def reported(cls, report: Mapping[str, Any]) -> EnvironmentFailure:
        """Build the error from the result of `plain_error`, which a sandbox may have forged."""
        error, trace, kind = (str(report.get(key, "")) for key in ("error", "trace", "kind"))
        return cls(error[:4000], trace[-8000:], kind)

    def for_log(self) -> str:
        """Return the traceback or the message, without characters that could control a terminal."""
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", self.trace.strip() or str(self))


class InstanceLost(EnvironmentFailure):
    """The environment instance is gone or unusable, as opposed to having raised an error."""


class BackendFailure(EnvironmentFailure):
    """A backend has failed. Unlike an error in a sandbox, this cannot have been forged."""


@dataclass(frozen=True, kw_only=True)
class CountedStep(Step):
    """Adds the incidents that the runtime itself saw during a step."""

    incidents: Counter[str]


class Scores(dict[str, float]):
    """Holds the rewards of one scoring, and counts the limits that the policy's code hit in it."""

    def __init__(self, rewards: Mapping[str, float], incidents: Counter[str]) -> None:
        super().__init__(rewards)
        self.incidents = incidents


@dataclass
class References:
    """Holds what the environment's `solution` and `wrong_solutions` return for one task."""

    solution: list[Action] = field(default_factory=list)
    wrong_solutions: list[list[Action]] = field(default_factory=list)
    errors: dict[str, EnvironmentFailure] = field(default_factory=dict)
    """If one of the two methods raised, its name maps to the error."""


class EnvInstance(Protocol):
    """Stands for one episode's environment instance, wherever it runs.

    Callers make one call at a time. A method raises `EnvironmentFailure` if the environment does.
    That error fails the episode in a step or a scoring (unless it is `Ungradable`), refuses the
    fork in `fork`, and is only logged in `close`. In any method, an exception that is neither a
    `GymError` nor an `OSError` fails the episode as an `internal_error`.
    """

    async def step(self, action: Action) -> Step:
        """Play one action. The observation of the result is always a list of messages.

        If `fair_timeout.step_budget` holds a budget, the step must run under `FairTimeout` with it.
        """
        ...

    async def score(self) -> dict[str, float]:
        """Return the rewards so far, without ending the episode."""
        ...

    async def fork(self) -> EnvInstance:
        """Return an independent instance in the same state."""
        ...

    def digest(self) -> str:
        """Return a hash of any state known beyond the observations, for a replay to match."""
        ...

    async def close(self) -> None:
        """Call the environment's `close()`, and free whatever the instance holds."""
        ...


@runtime_checkable
class ForkDiagnostics(Protocol):
    """An `EnvInstance` whose forks could share files may also tell `gym check` about them."""

    copy_obstacles: list[str]
    """If the last fork was a replay because a copy would have shared something, this lists it."""

    @property
    def was_replayed(self) -> bool:
        """Return whether the last fork was made by replay."""
        ...

    async def inherited(self) -> list[str]:
        """Return what `warm()` or `load()` left open for writing, outside `shared_paths`."""
        ...

    async def can_be_copied(self) -> bool:
        """Try to make a copy, whatever it would share, and close it. This may ruin the episode."""
        ...


@runtime_checkable
class HasBackend(Protocol):
    """An `EnvInstance` on this machine has this method if its environment has a backend."""

    async def ask_backend(self, method: str, *arguments: Any) -> Any:
        """Run any method of the backend on the episode's world, and return its JSON or bytes.

        Changes to the world are dropped. This also works after `close`. The result may hold the
        answers, so no route may pass it to a client.
        """
        ...


class TaskSource(Protocol):
    """Calls those methods of an environment that belong to no episode."""

    async def install(self) -> None:
        """Call the environment's `install()`, after which its tasks can be listed."""
        ...

    async def prepare(self, source: str | None) -> None:
        """Call the environment's `prepare()`, for `gym prepare`."""
        ...

    async def tasks(self, split: str) -> list[Task]: ...

    def as_listed(self, task: Task) -> Task:
        """Convert a task that was made in the service to the form that `tasks` returns."""
        ...

    async def solutions(self, tasks: Sequence[Task]) -> list[list[Action]]:
        """Return each task's reference solution, which is empty if the task has none."""
        ...

    async def references(self, tasks: Sequence[Task]) -> list[References]:
        """Return each task's right and wrong solutions. An error for one task stops no other."""
        ...

    async def score_group(
        self, task: Task, rollouts: Sequence[Mapping[str, Any]]
    ) -> list[GroupScore]:
        """Call the environment's `score_group` under a deadline, with a copy of `rollouts`."""
        ...


class Runtime(Protocol):
    """Runs the episodes of one environment. A class that inherits from this gets the defaults."""

    task_source: TaskSource

    sandboxed: bool = False
    """If true, actions run confined and under the runtime's own deadlines. A step that is lost
    then does not fail the episode: it is undone, and reported as `recovery.undone_step` does."""

    needs_processes: bool = False
    """If true, each episode takes a process on this machine, so it needs free memory to start."""

    is_remote: bool = False
    """If true, another process opens the instances, and answers their service calls."""

    needs_memory: bool = False
    """If true, an episode needs free memory to start although its object is in the service."""

    async def start(self, split: str) -> None:
        """Install the environment and get ready for episodes, first for those of `split`."""
        await self.task_source.install()

    async def open(self, split: str, task: Task, seed: int) -> tuple[EnvInstance, list[Message]]:
        """Reset a new environment instance, and return it with its first observation."""
        ...

    async def tidy(self) -> None:
        """Release what is no longer needed. The service calls this about once a second."""
        return

    async def stop(self) -> None:
        """Close every instance that is still open, and release everything else."""
        return
