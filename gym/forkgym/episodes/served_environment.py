"""Presents one environment as a service offers it: its description, tasks and runtime."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from forkgym import metrics
from forkgym.composed_settings import ComposedSettings, SettingsPart
from forkgym.data.file_and_row_types import File
from forkgym.data.find_split_files import files_by_split
from forkgym.data.settings import DataSettings
from forkgym.data.task_loading import read_tasks
from forkgym.delegation import WORLDS
from forkgym.environment import Message, Rewards, Task, overrides
from forkgym.episodes.environment_discovery import DiscoveredEnvironment
from forkgym.errors import BadRequest, GymError, NotFound, suggest
from forkgym.runtimes.env_adapter.plain_results import (
    GroupScore,
    checked_tools,
    plain_error,
    plain_rewards,
)
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.forkserver.pickled_tasks import is_sealed, unsealed
from forkgym.runtimes.inprocess.environment_method_executor import EpisodeExecutor
from forkgym.runtimes.option_flag_parsing import options_for
from forkgym.runtimes.protocol import EnvInstance, EnvironmentFailure
from forkgym.runtimes.registry import runtime_for
from forkgym.runtimes.service_calls.call_scope_and_replay import CallScope, EpisodeCalls
from forkgym.runtimes.service_calls.instance_wrapper import InstanceWithCalls
from forkgym.runtimes.service_calls.recording import RecordedCalls
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.second_models.environment_models import EnvironmentModels
from forkgym.second_models.settings import SecondModelSettings

log = logging.getLogger("forkgym")


class EnvironmentOverrides(SettingsPart):
    """These settings replace the defaults that an environment's class declares."""

    options: dict[str, Any] = Field(
        default={}, description="Set the environment's options, as a mapping from names to values."
    )
    reward_weights: dict[str, float] = Field(
        default={},
        description="Give each of the environment's scores a weight in the reward, as in "
        "{reward/success: 0.8, reward/progress: 0.2}. By default, the reward is reward/success, "
        "or the only score.",
    )


class EnvironmentSettings(ComposedSettings):
    """One entry under `envs` in a config file has these parts."""

    dataset: DataSettings
    overrides: EnvironmentOverrides


class ServedEnvironment:
    """Checks what an environment declares, builds its runtime, and lists and caches its tasks."""

    def __init__(
        self,
        found: DiscoveredEnvironment,
        own: EnvironmentSettings,
        settings: RuntimeSettings,
        dataset: DataSettings,
        second_models: Mapping[str, SecondModelSettings] | None = None,
    ) -> None:
        self.name, self.source = found.name, inspect.getsourcefile(found.cls)
        self.cls = found.cls
        options = own.overrides.options | options_for(settings.option, found.name, found.cls)
        self.env_spec = found.env_spec(options, settings.cache_dir)
        try:
            self._sample = self.env_spec.build()
            self.reward_defaults = plain_rewards(self._sample.reward_defaults)
            self.tools = [dict(tool) for tool in self._sample.tools]
        except Exception as error:
            raise EnvironmentFailure(f"{self.name}: {plain_error(error)['error']}") from None
        self.tools_vary = overrides(found.cls, "tools_for")
        if python := self._sample.python_executable:
            self.env_spec = dataclasses.replace(self.env_spec, python=Path(python).absolute())
        self.runtime = runtime_for(self.env_spec, self._sample, settings)
        self.models = EnvironmentModels(self.name, self._sample, second_models or {})
        if not all(map(math.isfinite, self.reward_defaults.values())):
            raise BadRequest(f"{self.name}: each of reward_defaults must be a finite number.")
        self.reward_weights = self._checked_weights(own.overrides.reward_weights)
        self.players = self._checked_players(self._sample.players)
        self.subagent_worlds = self._checked_subagent_worlds(self._sample.subagent_worlds)
        self.scores_groups = overrides(self.cls, "score_group")
        self._has_labels = overrides(self.cls, "report_labels")
        self.step_timeout_is_failure = self._sample.step_timeout_is_failure
        stops = self._sample.step_stop
        self.step_stop = [stops] if isinstance(stops, str) else list(stops)
        self.volatile = VolatileText(self._sample.volatile_patterns, self.name)
        self.step_seconds = metrics.STEP_SECONDS.labels(self.name)
        self.resets = metrics.EPISODES.labels(self.name, "reset")
        self._data = own.dataset.data or dataset.data
        self._read = functools.partial(
            read_tasks, cls=type(self._sample), **own.dataset.how_to_read(dataset)
        )
        self.skipped_rows: dict[str, int] = {}
        """This counts the bad rows left out of each split of --data that has been read."""
        self._files: dict[str, list[File]] = {}
        self._timeout = settings.env_timeout
        self.splits: list[str] = []
        self._starting: asyncio.Task[None] | None = None
        self._tasks: dict[str, dict[str, Task]] = {}
        self._listing = asyncio.Lock()

    def start(self, split: str | None = None) -> asyncio.Task[None]:
        """Start the runtime for `split` first. Requests wait until the returned task is done."""
        self.models.settings()
        self._files = files_by_split(self._data, self.cls.task_markers)
        splits = list(self._files) or self._sample.splits
        if isinstance(splits, str) or not splits:
            raise BadRequest(f'{self.name}: splits must be a list of names, such as ["train"].')
        self.splits = list(splits)
        first = self.split(split)
        if self._notice:
            log.info("%s", self._notice)
        self._starting = asyncio.create_task(self._start(first))
        return self._starting

    @property
    def sandboxed(self) -> bool:
        return self.runtime.sandboxed

    @property
    def needs_processes(self) -> bool:
        return self.runtime.needs_processes

    @property
    def needs_memory(self) -> bool:
        return self.runtime.needs_processes or self.runtime.needs_memory

    @property
    def ready(self) -> bool:
        starting = self._starting
        ended = starting and starting.done() and not starting.cancelled()
        return bool(starting and ended and not starting.exception())

    @property
    def _notice(self) -> str:
        """Return the environment's notice, unless --data replaces the tasks that it describes."""
        return "" if self._data else self._sample.notice

    async def stop(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        await self.runtime.stop()
        await self.models.pool.close()

    def open(
        self, split: str, task: Task, seed: int, opening: RecordedCalls | None = None
    ) -> Awaitable[tuple[EnvInstance, list[Message]]]:
        """Reset a new instance. `opening` holds the service calls of a reset that this replays."""
        if not self.models.names or self.runtime.is_remote:
            return self.runtime.open(split, task, seed)
        start = functools.partial(self.runtime.open, split, task, seed)
        return InstanceWithCalls.open(start, self.models.handler(split, task.id, seed), opening)

    async def score_group(
        self, task: Task, rollouts: Sequence[Mapping[str, Any]]
    ) -> list[GroupScore]:
        """Call the environment's `score_group`, which may ask the models that `grade` may."""
        if not self.models.names:
            return await self.runtime.task_source.score_group(task, rollouts)
        # Only a reset's calls depend on the split and the seed.
        async with CallScope(EpisodeCalls(self.models.handler("", task.id, 0))).entered():
            return await self.runtime.task_source.score_group(task, rollouts)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "splits": self.splits,
            "reward_defaults": self.reward_defaults,
            "tools": self.tools,
            "notice": self._notice,
            "players": self.players,
            "scores_groups": self.scores_groups,
        }

    def total(self, rewards: Rewards) -> float:
        """Return the weighted sum of `rewards`, which is the single `reward` of an episode."""
        return sum(weight * rewards[key] for key, weight in self.reward_weights.items())

    def player_rewards(self, rewards: Rewards) -> dict[str, float]:
        """Return each player's own entry of `rewards`."""
        return {name: rewards[key] for name, key in self.players.items()}

    def labels_field(self, task: Task) -> dict[str, dict[str, str]]:
        """Return the field `labels` for a group of `task`, or no field if it has none."""
        if not self._has_labels or is_sealed(task := unsealed(task)):
            return {}
        try:
            labels = {str(name): str(value) for name, value in self.cls.report_labels(task).items()}
        except Exception as error:
            cause = plain_error(error)["error"]
            raise EnvironmentFailure(f"report_labels of {self.name} failed: {cause}") from None
        return {"labels": labels} if labels else {}

    def own_tools(self, task: Task) -> list[dict[str, Any]] | None:
        """Return the tools that `task` has in place of the environment's, if it has any."""
        if not self.tools_vary:
            return None
        try:
            tools = self._sample.tools_for(unsealed(task))
            return None if tools is None else checked_tools(tools, "Its result")
        except Exception as error:
            cause = plain_error(error)["error"]
            raise EnvironmentFailure(f"tools_for of {self.name} failed: {cause}") from None

    def first_tools(self, task: Task) -> list[dict[str, Any]]:
        """Return the tools that an episode of `task` starts with. A task that fails has none."""
        try:
            own = self.own_tools(task)
        except EnvironmentFailure:  # Each of its episodes reports this.
            return []
        return self.tools if own is None else own

    def split(self, name: str | None) -> str:
        """Return `name` if it is a split, or the first split if `name` is None."""
        if name is not None and name not in self.splits:
            advice = f"Give it as --data {name}=FILE." if self._data else self._notice
            raise NotFound(
                f"{self.name} has no split {name!r}. Its splits: {', '.join(self.splits)}. "
                f"{advice}".strip(),
                code="unknown_split",
            )
        return name or self.splits[0]

    async def tasks(self, split: str) -> dict[str, Task]:
        """Return a split's tasks by id, once the environment has started."""
        if split not in self._tasks or not self.ready:
            assert self._starting, "start() comes first"
            await asyncio.shield(self._starting)
            await self._load_tasks(split)
        return self._tasks[split]

    def former_tasks(self, split: str) -> Iterator[list[Task]]:
        """Yield each earlier version of a split's tasks, as `tasks` gave them. This blocks."""
        if self._files:
            with contextlib.suppress(GymError):  # The files may have gone since they were read.
                yield list(self._read(files=self._files[split], former=True).values())
            return
        for form in self._sample.former_tasks(split):
            yield [self.runtime.task_source.as_listed(task) for task in form]

    async def task(self, task_id: str, split: str | None) -> tuple[str, Task]:
        """Return a task's split and the task. Without `split`, the splits are tried in order."""
        splits = self.splits if split is None else [self.split(split)]
        for name in splits:
            if task := (await self.tasks(name)).get(task_id):
                return name, task
        raise self.unknown_task(task_id, splits)

    def unknown_task(self, task_id: str, splits: Iterable[str]) -> GymError:
        known = [known for split in splits for known in self._tasks[split]]
        return NotFound(
            f"{self.name} has no task {task_id!r:.100} in {', '.join(splits)}. "
            f"{suggest(task_id, known)} GET /v1/envs/{self.name}/tasks lists them.",
            code="unknown_task",
        )

    async def _start(self, split: str) -> None:
        try:
            for name, files in self._files.items():  # A bad row shows now, not hours into a run.
                if not any(file.fetch for file in files):
                    await self._load_tasks(name)
            await self.runtime.start(split)
            await self._load_tasks(split)
        except EnvironmentFailure as error:
            message = f"{self.name} could not start: {error}\n{error.trace}"
            raise EnvironmentFailure(message.strip()) from None

    async def _load_tasks(self, split: str) -> None:
        async with self._listing:
            if split not in self._tasks and self._files:
                with contextlib.closing(EpisodeExecutor(self._timeout)) as executor:
                    self._tasks[split] = read = await executor.call(self._read, self._files[split])
                    self.skipped_rows[split] = read.skipped_rows
            elif split not in self._tasks:
                tasks = await self.runtime.task_source.tasks(split)
                by_id = {task.id: task for task in tasks}
                if len(by_id) < len(tasks):
                    ((twice, _),) = Counter(task.id for task in tasks).most_common(1)
                    raise EnvironmentFailure(
                        f"The split {split} has several tasks with the id {twice!r}. "
                        "Give each task a different id."
                    )
                self._tasks[split] = by_id

    def _checked_players(self, players: object) -> dict[str, str]:
        """Return the declared players. An environment may also use that name for its own data."""
        if not isinstance(players, Mapping) or not any(
            isinstance(key, str) and (key in self.reward_defaults or key.startswith("reward/"))
            for key in players.values()
        ):
            return {}
        if not all(isinstance(text, str) and text for pair in players.items() for text in pair):
            raise BadRequest(
                f"{self.name}: players must map each name to a reward key, as in "
                f"{{'x': 'reward/x', 'o': 'reward/o'}}, unlike {players!r:.80}."
            )
        for name, key in players.items():
            if key not in self.reward_defaults:
                raise BadRequest(
                    f"{self.name}: the reward {key!r} of the player {name} is not declared in "
                    f"reward_defaults. {suggest(key, list(self.reward_defaults))}".strip()
                )
        return dict(players)

    def _checked_subagent_worlds(self, worlds: object) -> tuple[str, ...]:
        if not isinstance(worlds, list | tuple) or not all(world in WORLDS for world in worlds):
            raise BadRequest(
                f"{self.name}: subagent_worlds must be a list of 'shared', 'fork' or both, unlike "
                f"{worlds!r:.80}."
            )
        if worlds and self.players:
            raise BadRequest(f"{self.name}: an environment with players cannot have sub-agents.")
        return tuple(worlds)

    def _checked_weights(self, weights: dict[str, float]) -> dict[str, float]:
        keys = list(self.reward_defaults)
        for key in weights:
            if key not in keys:
                raise BadRequest(f"{self.name} has no reward {key!r}. {suggest(key, keys)}")
        if weights:
            return weights
        if "reward/success" not in keys and len(keys) != 1:
            raise BadRequest(
                f"{self.name} declares no 'reward/success', so `reward` is undefined. "
                f"Declare it, or set envs.{self.name}.reward_weights in the config."
            )
        return {"reward/success" if "reward/success" in keys else keys[0]: 1.0}
