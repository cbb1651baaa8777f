"""Shows files of groups as runs, by copying each into a temporary store."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forkgym import group_packing
from forkgym.analysis.saved_groups import Saved, SavedGroups
from forkgym.storage.group_totals import group_totals, reward_sums
from forkgym.storage.rollout_summaries import summaries
from forkgym.storage.sqlite_store import Changes, Store
from forkgym_servers.web.run_catalog import CatalogRun

BATCH_SECONDS = 0.3


class FileCatalog:
    """This catalog lists each loaded file as a run."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs: list[CatalogRun] = []

    async def runs(self, name: str | None = None) -> list[CatalogRun]:
        return [run_entry for run_entry in self._runs if name in (None, run_entry.status["run_id"])]

    async def load(self, file: Path) -> None:
        groups = SavedGroups([str(file)], self._store.path.parent)
        await self.load_groups(str(file), file.stat().st_mtime, groups)

    async def load_groups(self, name: str, created: float, groups: SavedGroups) -> None:
        """Copy groups into the store in batches, so that the page can show them meanwhile."""
        status: dict[str, Any] = {
            "run_id": name,
            "created": created,
            "status": "loading",
            "groups_done": 0,
            "rollouts_done": 0,
            "rollouts_failed": 0,
            "envs": [],
        }
        run = await self._store.create(b"{}", b"{}")
        self._runs.append(CatalogRun(self._store.path.parent, run, status))
        numbered = enumerate(groups)
        while (batch := await asyncio.to_thread(_read_batch, numbered)).groups:
            await self._store.save(run, b"{}", batch)
            status["groups_done"] += len(batch.groups)
            status["rollouts_done"] += len(batch.summaries)
            status["rollouts_failed"] += sum(bool(row.failure) for row in batch.summaries)
            status["envs"] = sorted({*status["envs"], *(row.env for row in batch.summaries)})
        status |= {"status": "file", "notes": groups.notes}


def _read_batch(groups: Iterator[tuple[int, Saved]]) -> Changes:
    """Read groups for up to `BATCH_SECONDS`, and return them ready to store."""
    changes, deadline = Changes(), time.monotonic() + BATCH_SECONDS
    for number, group in groups:
        if not group.get("tree"):
            group.pop("tree", None)
        for rollout in group["rollouts"]:
            for sequence in rollout["sequences"]:
                # Routed experts are large, and the page does not show them.
                sequence["routed_experts"] = None
        changes.groups.append((number, group_packing.pack(group)))
        rows = summaries(number, group, None)
        changes.summaries += rows
        changes.totals += group_totals(number, group, reward_sums(group, rows, None))
        if time.monotonic() > deadline:
            break
    return changes
