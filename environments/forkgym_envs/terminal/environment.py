"""Defines the environment in which a policy solves a task with shell commands."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from forkgym import Action, Container, Environment, GymError, Message, Step, Task
from forkgym_envs.prompts_and_replies import fenced
from forkgym_envs.terminal import shell_actions, starter_tasks
from forkgym_envs.terminal.harbor.task_folder import MARKERS, read_task_folder
from forkgym_envs.terminal.named_rewards import episode_rewards, reward_keys
from forkgym_envs.terminal.options import TerminalOptions
from forkgym_envs.terminal.prepared_tasks import prepared, spec_of
from forkgym_envs.terminal.swe.rows import essential_columns, read_row

MAX_COMMANDS = 20
DEFAULT_TASK_SECONDS = 3600
SYSTEM_PROMPT = (
    "You are working in a Linux terminal that has no internet access. To run a command, {how}. "
    "The shell keeps its folder and variables between commands, and cannot take interactive "
    "input. A command is stopped after {seconds:g} seconds, unless its first line is "
    "`# timeout: SECONDS`. When the task is done, reply without a command."
)
BY_BLOCK = "write it in a ```bash block"
NO_BASH_BLOCK = (
    "Nothing was run. Put commands in a closed ```bash block, or reply without any code block to "
    "finish."
)


class Played(NamedTuple):
    """Records a command, so that it can be run again and compared."""

    command: str
    seconds: float
    shown: str


class Terminal(Environment):
    """Solve shell and repository tasks in a container, graded by hidden tests."""

    splits = ("starter",)
    isolation = "container"
    task_markers = MARKERS
    notice = "The starter tasks run on a Debian image, which is built when it is first needed."
    volatile_patterns = (
        r"\b\d+(?:\.\d+)? ?(?:[mµun]?s|sec|seconds|[kKMG]i?B/s)\b",
        # `ls -l` and `date` print the day before the time. A success may be replayed days later.
        r"\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?"
        r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) [ \d]?\d \d\d:\d\d(?::\d\d)?",
        r"\b\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?|\d{4}-\d\d-\d\d[T ]\d\d:[\d:.,]+",
        r"\b[12]\d{9}\.\d+",
    )

    Options = TerminalOptions
    options: TerminalOptions

    def __init__(self) -> None:
        self.options.check()
        self.tools = [self.bash] if self.options.tools else []
        vars(self)["reward_defaults"] = reward_keys(self.options.rewards)

    def tasks(self, split: str) -> list[Task]:
        return starter_tasks.tasks()

    @classmethod
    def task_from(cls, task_id: str, row: Mapping[str, Any]) -> Task:
        if row.keys() == {"id", "folder"}:
            spec = read_task_folder(Path(row["folder"]))
            tests = (spec.verifier.script + spec.verifier.test_source).encode()
            # The digest lets a resumed run notice that the tests have changed.
            source = {"folder": row["folder"], "digest": hashlib.sha256(tests).hexdigest()}
        else:
            columns = essential_columns(row)
            spec, source = read_row(columns), {"row": json.dumps(columns, sort_keys=True)}
            task_id = columns["instance_id"] or task_id
        return Task(task_id, {"prompt": spec.instruction}, source)

    def solution(self, task: Task) -> list[str] | None:
        spec = spec_of(task, self.options, self.cache_dir)
        if not spec.solution:
            return None
        seconds = math.ceil(spec.seconds or DEFAULT_TASK_SECONDS)
        return [fenced(f"# timeout: {seconds}\n{spec.solution()}", "bash"), "The task is done."]

    async def prepare(self, source: str | None) -> None:
        if source:
            raise GymError("terminal takes its tasks with --data, and not with --from.")
        for task in self.tasks("starter"):
            await self.prepare_task(task)

    async def prepare_task(self, task: Task) -> None:
        await prepared(task, self.options, self.cache_dir)

    async def reset(self, task: Task, seed: int) -> list[Message]:
        self._task = await prepared(task, self.options, self.cache_dir)
        self._container = await self._task.built.policy.start()
        self._seconds_left = self._task.spec.seconds or math.inf
        self._played: list[Played] = []
        self._has_ended = False
        self._rewards: dict[str, float] | None = None
        how = f"call the tool `bash`, or {BY_BLOCK}" if self.tools else BY_BLOCK
        system = SYSTEM_PROMPT.format(how=how, seconds=self.options.command_seconds)
        return [
            {"role": "system", "content": system},
            {"role": "user", "content": self._task.spec.instruction},
        ]

    async def bash(self, command: str) -> Step:
        """Run a command in the terminal, and return its output and exit code.

        Args:
            command: One or more lines of bash.
        """
        asked = shell_actions.seconds_asked_for(command)
        longest = self._seconds_left if self._task.spec.seconds else DEFAULT_TASK_SECONDS
        seconds = min(min(asked, longest) or self.options.command_seconds, self._seconds_left)
        result = await self._container.run(command, seconds=seconds)
        shown = shell_actions.describe(result)
        self._played.append(Played(command, seconds, shown))
        self._rewards = None
        self._seconds_left -= seconds if result.limit == "time" else result.seconds
        self._has_ended = self._seconds_left <= 0
        info = {"exit_code": result.status}
        if self._has_ended:
            return Step(f"{shown}\nThe task's time has run out.", truncated=True, info=info)
        return Step(shown, info=info)

    async def step(self, action: Action) -> Step:
        if action.tool_calls:
            if self.tools:
                return await self.call_tools_async(action)
            return Step(f"There are no tools. {NO_BASH_BLOCK}")
        commands = shell_actions.commands_in(action.text)
        if len(commands) > MAX_COMMANDS:
            return Step(f"Nothing was run. Send at most {MAX_COMMANDS} blocks in one reply.")
        if not commands:
            self._has_ended = not shell_actions.has_fence(action.text)
            return Step(
                "The task has ended." if self._has_ended else NO_BASH_BLOCK, self._has_ended
            )
        shown = []
        for command in commands:
            shown.append(str((step := await self.bash(command)).observation))
            if step.truncated:
                break
        return replace(step, observation="\n\n".join(shown))

    async def reward(self) -> dict[str, float]:
        if self._rewards is not None:
            return dict(self._rewards)
        is_at_rest = not await self._container.processes()
        options = self.options
        rewards = episode_rewards(await self._grade(), options.main_reward, options.rewards)
        self._rewards = dict(rewards) if is_at_rest else None
        return rewards

    async def _grade(self) -> Mapping[str, float]:
        """Tests can change a running service, so an unfinished episode is graded in a replay.

        If the replay differs, the episode itself is graded, since its reward must be its own.
        """
        grader = self._task.grader
        if not self._has_ended and await grader.needs_live_container(self._container):
            async with await self._task.built.policy.start() as twin:
                if await self._replays_alike(twin):
                    return await grader.rewards(twin)
        return await grader.rewards(self._container)

    async def _replays_alike(self, twin: Container) -> bool:
        volatile = re.compile("|".join(self.volatile_patterns))
        for command, seconds, shown in self._played:
            again = await twin.run(command, seconds=seconds)
            if volatile.sub("", shell_actions.describe(again)) != volatile.sub("", shown):
                return False
        own = self._container
        if await own.background_differences(twin, [volatile]):
            return False
        return sorted(await twin.processes()) == sorted(await own.processes())
