"""Adds up a run's reward keys, solved rollouts and roles, by environment, split and version."""

from __future__ import annotations

import contextlib
import functools
import sqlite3
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from forkgym.storage import schema
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.errors import MALFORMED
from forkgym.storage.group_totals import group_totals, reward_sums
from forkgym.storage.rollout_summaries import summaries
from forkgym.storage.slow_reader_spool import unpack_spooled

READING_SECONDS = 0.2
CACHED_RUNS = 16

# Each row has an environment, a version, whether its groups started from the middle, the name of a
# sum, that sum, the number of rollouts that it covers, and a split if the run has several.
SUMS = """
SELECT env, version, prefix_turns > 0 AS is_middle, each.key, total(each.value), sum(scored),
    CASE WHEN ?2 THEN split END
FROM totals, json_each(sums) AS each WHERE run = ?1
GROUP BY env, split, version, is_middle, each.key
"""


def stored_sums(db: sqlite3.Connection, run: int, scored: int, by_split: bool) -> dict[str, Any]:
    """Return the `sums` of a run with this many scored rollouts, and the groups `lacking` any."""
    sums, lacking = [], "SELECT DISTINCT number FROM summaries WHERE run = ?1 AND kept"
    if schema.has_totals(db):
        sums = db.execute(SUMS, (run, by_split)).fetchall()
        lacking += " AND number NOT IN (SELECT number FROM totals WHERE run = ?1)"
    is_whole = sum(row[5] for row in sums if row[3] == "solved") == scored
    return {
        "sums": sums,
        "lacking": [] if is_whole else [n for (n,) in db.execute(lacking, (run,))],
    }


@dataclass
class _OlderGroups:
    """Holds the sums of the groups without stored totals that have been opened so far."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    opened: set[int] = field(default_factory=set)
    sums: dict[tuple[Any, ...], tuple[float, int]] = field(default_factory=dict)

    def add(self, store: StoreReader, run: int, number: int, min_reward: float | None) -> None:
        """Add one group. A damaged one adds nothing."""
        if packed := store.groups.group(run, number):
            with contextlib.suppress(*MALFORMED):  # Format 1 has no checksums.
                group = unpack_spooled(packed, 0)
                parts = reward_sums(group, summaries(number, group, None), min_reward)
                for row in group_totals(number, group, parts):
                    for name, amount in orjson.loads(row.sums).items():
                        key = (row.env, row.version, row.prefix_turns > 0, name)
                        total, scored = self.sums.get(key, (0, 0))
                        self.sums[key] = (total + amount, scored + row.scored)
        self.opened.add(number)


@functools.lru_cache(CACHED_RUNS)
def _older_groups(path: Path, run_id: str) -> _OlderGroups:
    return _OlderGroups()


def with_older_groups(
    store: StoreReader, run: int, status: Mapping[str, Any], found: dict[str, Any]
) -> dict[str, Any]:
    """Add to `found` the sums of the groups that an older forkgym stored without totals.

    Each call opens groups for `READING_SECONDS`, and says how many are still `unread`.
    """
    if not (lacking := set(found.pop("lacking"))):
        return found | {"unread": 0}
    older = _older_groups(store.path, status["run_id"])
    min_reward = status.get("settings", {}).get("min_reward")
    deadline = time.monotonic() + READING_SECONDS
    with older.lock:
        for number in sorted(lacking - older.opened):
            older.add(store, run, number, min_reward)
            if time.monotonic() > deadline:
                break
        # The summaries of these groups have no split, so their sums must not have one either.
        sums = [*found["sums"], *((*key, *value, None) for key, value in older.sums.items())]
        return found | {"sums": sums, "unread": len(lacking - older.opened)}
