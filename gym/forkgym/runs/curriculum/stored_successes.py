"""Keeps the shortest known success of each task, and collects those of earlier runs and files."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from forkgym.errors import BadRequest
from forkgym.runs.live_run_notes import RunNotes, task_key
from forkgym.sampling.prefixes.trajectory import Trajectory, shortest_success
from forkgym.storage import run_notes
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.offline_reading import StoredGroups
from forkgym.storage.sqlite_store import Store

SUCCESS = "success"

Successes = dict[str, tuple[int, bytes]]
"""This maps a task's key to the number of turns in its success, and to the dumped success."""


def successes_in(
    groups: Iterable[Mapping[str, Any]],
    min_reward: float | None,
    wanted: Container[str] | None = None,
) -> Successes:
    """Return the shortest success of each task in `groups`, or of each `wanted` one."""
    found: Successes = {}
    for group in groups:
        key = task_key(group["env"], group["split"], group["task_id"])
        if (wanted is None or key in wanted) and (success := shortest_success(group, min_reward)):
            keep_shorter(found, {key: (success.turns, success.dump())})
    return found


def keep_shorter(found: Successes, more: Successes) -> None:
    found |= {k: new for k, new in more.items() if k not in found or new[0] < found[k][0]}


async def successes_of_run(
    store: Store, run_id: str, min_reward: float | None, wanted: Container[str]
) -> Successes:
    """Return a stored run's successes. Its own notes also have those of its pruned groups."""
    folder: Path = store.path.parent
    found = await asyncio.to_thread(successes_in, StoredGroups(folder, run_id), min_reward, wanted)
    keep_shorter(found, await store.read(functools.partial(_noted, run_id, wanted)))
    if not found:
        raise BadRequest(
            f"Run {run_id} has no rollout that solved one of this run's tasks in several turns. "
            "Leave it out of success_runs, or choose its environment and split."
        )
    return found


def _noted(run_id: str, wanted: Container[str], store: StoreReader) -> Successes:
    return {
        key: (Trajectory.load(dumped).turns, dumped)
        for run in store.runs()
        if run.metadata.run_id == run_id
        for key, dumped in run_notes.read_all(store.rows, run.number, SUCCESS)
        if key in wanted
    }


class StoredSuccesses:
    """Holds one run's successes. They stay on the disk, since each is a whole conversation.

    Several groups of a task can run at once, so the success that a group began with may no longer
    be the kept one when it ends.
    """

    def __init__(self, notes: RunNotes) -> None:
        self._notes = notes
        # This has the turns and the seed of each kept success that has been read or written.
        self._kept: dict[str, tuple[int, int | None]] = {}

    async def get(self, key: str) -> Trajectory | None:
        before = self._kept.get(key)
        dumped = await self._notes.get(SUCCESS, key)
        success = Trajectory.load(dumped) if dumped else None
        if self._kept.get(key) != before:  # Another group ended during the read.
            return await self.get(key)
        if success:
            self._kept[key] = success.turns, success.seed
        else:
            self._kept.pop(key, None)
        return success

    def offer(self, key: str, success: Trajectory) -> None:
        """Keep a success if it is shorter than the task's kept one. Call `get` first."""
        if key not in self._kept or success.turns < self._kept[key][0]:
            self._kept[key] = success.turns, success.seed
            self._notes.put(SUCCESS, key, success.dump())

    def forget(self, key: str, success: Trajectory) -> None:
        """Delete a success, unless another has taken its place."""
        if self._kept.get(key) == (success.turns, success.seed):
            del self._kept[key]
            self._notes.put(SUCCESS, key, None)

    def put_all(self, successes: Successes) -> None:
        for key, (_, dumped) in successes.items():
            self._notes.put(SUCCESS, key, dumped)
