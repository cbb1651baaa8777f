"""Keeps the latest groups that `drop_zero_variance` dropped, so that a report can say why.

Each is a note of its run, under one of a fixed number of keys, so the space that they take does not
grow with the run.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from forkgym import group_packing
from forkgym.storage import run_notes
from forkgym.storage.checksummed_rows import RowReader

KIND, KEPT = "dropped_group", 32
REASONS = ("zero_variance", "failed")


def count(dropped: Mapping[str, int]) -> int:
    """Return how many groups `drop_zero_variance` dropped, given a run's counts by reason."""
    return sum(dropped.get(reason, 0) for reason in REASONS)


def next_key(dropped: Mapping[str, int]) -> str:
    """Return the key for the next dropped group, which takes the place of the oldest one."""
    return str(count(dropped) % KEPT)


def pack(group: Mapping[str, Any]) -> bytes:
    """Pack a group without its routed experts, which are large and serve only a trainer."""
    rollouts = [
        rollout | {"sequences": [each | {"routed_experts": None} for each in rollout["sequences"]]}
        for rollout in group["rollouts"]
    ]
    return group_packing.pack({**group, "rollouts": rollouts})


def keys(dropped: Mapping[str, int]) -> Iterator[str]:
    """Yield the keys that are in use, from the newest group to the oldest."""
    total = count(dropped)
    return (str((total - back) % KEPT) for back in range(1, min(total, KEPT) + 1))


def read(rows: RowReader, run: int, key: str) -> bytes | None:
    """Return a packed group, or None if it is damaged or an older forkgym dropped it."""
    return run_notes.read(rows, run, KIND, key)
