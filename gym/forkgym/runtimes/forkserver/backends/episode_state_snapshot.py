"""Holds the service's copy of a world, which is the one that counts."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from forkgym.runtimes.forkserver.worker.backend_state_mapping import Changes, Commit, apply, size_of

MIN_UNMERGED_BYTES = 16 << 10

versions = itertools.count()

_History = tuple[Changes, "_History"] | None  # The newest changes come first.


@dataclass(slots=True)
class World:
    """Holds one state of a world. It never changes, so a fork shares it and an undo keeps it.

    Copying every entry for each call would make a long log quadratic. So changes are only listed,
    and are merged into `_merged` once they are half as large as the world.
    """

    task_id: str
    pickled_task: bytes
    version: int = field(default_factory=versions.__next__)
    digest: int = 0
    done: bool = False
    holders: set[int] = field(default_factory=set)
    """These are the pids of the workers that got a copy. They may have dropped it since."""
    _merged: dict[str, bytes] = field(default_factory=dict)
    _unmerged: _History = None
    _unmerged_bytes: int = 0

    def entries(self) -> dict[str, bytes]:
        if self._unmerged:
            listed, merged = [], self._merged.copy()
            while self._unmerged:
                changes, self._unmerged = self._unmerged
                listed.append(changes)
            for changes in reversed(listed):
                apply(changes, merged)
            self._merged, self._unmerged_bytes = merged, 0
        return self._merged

    def after(self, commit: Commit, version: int, done: bool) -> World:
        added = sum(size_of(key, entry or b"") for key, entry in commit.changes.items())
        world = World(
            self.task_id,
            self.pickled_task,
            version,
            self.digest ^ commit.digest_change,
            done,
            _merged=self._merged,
            _unmerged=(commit.changes, self._unmerged),
            _unmerged_bytes=self._unmerged_bytes + added,
        )
        if world._unmerged_bytes > max(MIN_UNMERGED_BYTES, commit.size // 2):
            world.entries()
        return world
