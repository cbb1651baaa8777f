"""Defines the AppWorld environment. The service can import this module without `appworld`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from forkgym import Action, Environment, GymError, Message, Rewards, Step, Task
from forkgym_envs.appworld import (
    action_execution,
    installation,
    legacy_tasks_for_resume,
    prompt,
    rewards_and_metrics,
)
from forkgym_envs.appworld.backend import AppWorldBackend, Evidence
from forkgym_envs.appworld.dataset_reader import STARTER, DataRoot
from forkgym_envs.appworld.experiment_folder import ExperimentFolder
from forkgym_envs.appworld.shell.backend_link import BackendLink
from forkgym_envs.prompts_and_replies import fenced

if TYPE_CHECKING:
    from forkgym_envs.appworld.shell.ipython_shell import Shell
    from forkgym_envs.appworld.shell.subagent_shells import SubagentShells

REQUIREMENTS = Path(__file__).with_name("requirements.txt").read_text().splitlines()


class AppWorld(Environment):
    """AppWorld: everyday tasks across nine simulated apps, solved by writing Python."""

    reward_defaults = {"reward/success": 0.0, "reward/progress": 0.0}
    tools = (action_execution.TOOL,)
    isolation = "sandbox"
    backend = AppWorldBackend
    submission_format = ExperimentFolder()
    volatile_patterns = (r" at 0x[0-9a-f]+",)  # Python prints an object's address.
    requirements = [line for line in REQUIREMENTS if not line.startswith("#")]

    @dataclass
    class Options:
        root: Path | None = field(
            default_factory=lambda: Path(r) if (r := os.environ.get("APPWORLD_ROOT")) else None
        )
        max_output_chars: int = 200_000
        moved_from: Path | None = None
        log_api_calls: bool = False
        subagents: Literal["none", "shared", "fork"] = "none"

    options: Options
    _shell: Shell
    _subagent_shells: SubagentShells | None = None
    _started = False

    def __init__(self) -> None:
        chosen = self.options.root
        self.official = DataRoot((chosen or self.cache_dir / "official").expanduser().absolute())
        self.starter = DataRoot(self.cache_dir / f"starter-{installation.starter_version()}")

    @property
    def splits(self) -> Sequence[str]:  # type: ignore[override]
        return [*self._official_splits(), STARTER]

    @property
    def notice(self) -> str:  # type: ignore[override]
        if self._official_splits():
            return f"AppWorld's data is read from {self.official.path}."
        return (
            "Without AppWorld's official data only `starter` is served: forkgym's own tasks, "
            "whose scores are not AppWorld scores. Run `gym prepare appworld` for train, dev, "
            "test_normal and test_challenge, or set APPWORLD_ROOT."
        )

    @property
    def subagent_worlds(self) -> Sequence[str]:  # type: ignore[override]
        return {"none": (), "shared": ("shared",), "fork": ("shared", "fork")}[self._subagents]

    @property
    def _subagents(self) -> str:
        return getattr(self.options, "subagents", "none")  # A subclass may replace `Options`.

    def tasks(self, split: str) -> list[Task]:
        return self._root(split).tasks(split)

    def former_tasks(self, split: str) -> Iterator[list[Task]]:
        paths = legacy_tasks_for_resume.former_paths(
            self.cache_dir, self.official, self.options.moved_from
        )
        return (
            legacy_tasks_for_resume.tasks(
                self._root(split), split, starter if split == STARTER else official
            )
            for starter, official in paths
        )

    def solution(self, task: Task) -> list[str] | None:
        source = self._root(task.data["split"]).solution(task.id)
        return [fenced(source)] if source else None

    def install(self) -> None:
        installation.unpack_apps()
        installation.build_starter(self.starter.path)
        installation.catalog_apis()

    def prepare(self, source: str | None) -> None:
        installation.fetch_data(source, self.official)

    @classmethod
    def summarize(
        cls,
        split: str,
        rewards: Mapping[str, Sequence[Rewards | None]],
        labels: Mapping[str, Mapping[str, str]] | None = None,
    ) -> dict[str, float | str]:
        return rewards_and_metrics.summarize(split, rewards, labels or {})

    @classmethod
    def report_labels(cls, task: Task) -> dict[str, str]:
        return rewards_and_metrics.labels_of(task)

    def zygote_for(self, split: str) -> str:
        return str(self._root(split).path)

    def warm(self, zygote: str) -> None:
        installation.point_appworld_at(Path(zygote))
        from forkgym_envs.appworld.shell.startup import build_shell

        self._link = BackendLink(self.call_backend)
        self._shell = build_shell(
            self._link, self.options.max_output_chars, subclassed=type(self) is not AppWorld
        )
        if self.subagent_worlds:
            from forkgym_envs.appworld.shell.subagent_shells import SubagentShells

            self._subagent_shells = SubagentShells(self._shell, "fork" in self.subagent_worlds)

    def reset(self, task: Task, seed: int) -> list[Message]:
        self._shell.start(task.data["datetime"], seed)
        self._started = True
        if self._subagent_shells:
            opening = functools.partial(prompt.subagent_opening, task, self._subagents)
            self._subagent_shells.start(opening, seed)
        return prompt.opening(task, self._subagents)

    def step(self, action: Action) -> Step:
        if not self._started:
            raise GymError(f"{type(self).__name__}.reset must call super().reset(task, seed).")
        if self._subagent_shells:
            return replace(self._subagent_shells.step(action), done=self._link.task_completed)
        observation = action_execution.perform(action, self._shell.run)
        return Step(observation, done=self._link.task_completed)

    def replayable(self, action: Action, step: Step) -> bool:
        return self._shell.repeatable

    def grade(self, task: Task, evidence: Any) -> dict[str, float]:
        if not isinstance(evidence, Evidence):
            raise GymError("AppWorld.grade needs the very `evidence` that its subclass was given.")
        passed = evidence.passed_requirements(task)
        return rewards_and_metrics.rewards(passed, task.private["test_data"])

    def _root(self, split: str) -> DataRoot:
        return self.starter if split == STARTER else self.official

    def _official_splits(self) -> list[str]:
        if not self.options.root and not self.official.data.exists():
            return []
        self.official.check()
        return [split for split in self.official.splits() if split != STARTER]
