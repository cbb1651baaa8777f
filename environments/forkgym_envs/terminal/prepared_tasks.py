"""Reads and builds each task once, for all the episodes of a process."""

from __future__ import annotations

import asyncio
import functools
import json
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from forkgym import GymError, Task
from forkgym.container_images import ImageStore
from forkgym_envs.terminal import starter_tasks
from forkgym_envs.terminal.grading.grader import Grader
from forkgym_envs.terminal.harbor.task_folder import read_task_folder
from forkgym_envs.terminal.named_rewards import success_of
from forkgym_envs.terminal.options import TerminalOptions
from forkgym_envs.terminal.swe.rows import read_row
from forkgym_envs.terminal.task_images import BuiltTask, build_task
from forkgym_envs.terminal.task_spec import TaskSpec

REMEMBERED_TASKS = 2048


@dataclass(frozen=True)
class PreparedTask:
    spec: TaskSpec
    built: BuiltTask
    grader: Grader

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A fork shares its task with its parent.


@dataclass
class _Entry:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    prepared: PreparedTask | None = None


# A lock belongs to one event loop, and a trainer may run several in turn.
_entries: weakref.WeakKeyDictionary[object, OrderedDict[str, _Entry]] = weakref.WeakKeyDictionary()


def spec_of(task: Task, options: TerminalOptions, cache_dir: Path) -> TaskSpec:
    source: Mapping[str, Any] = task.private
    if "starter" in source:
        source = starter_tasks.source_of(task.id, cache_dir)
    if "row" in source:
        return read_row(json.loads(source["row"]), options.swe_image)
    try:
        return read_task_folder(Path(source["folder"]))
    except GymError as error:
        raise GymError(
            f"{source['folder']} has changed, or is not on this machine. {error}"
        ) from None


async def prepared(task: Task, options: TerminalOptions, cache_dir: Path) -> PreparedTask:
    entries = _entries.setdefault(asyncio.get_running_loop(), OrderedDict())
    key = repr((task.id, task.private, options, cache_dir))
    entry = entries.setdefault(key, _Entry())
    entries.move_to_end(key)
    if len(entries) > REMEMBERED_TASKS:
        entries.popitem(last=False)
    async with entry.lock:
        if entry.prepared is None:
            spec = await asyncio.to_thread(spec_of, task, options, cache_dir)
            store = ImageStore(cache_dir, aliases=options.image_aliases)
            built = await build_task(store, spec, options.container_limits())
            success = functools.partial(success_of, main=options.main_reward)
            grader = Grader(spec, built, options.editable, success)
            entry.prepared = PreparedTask(spec, built, grader)
        return entry.prepared
