"""Reads stored runs straight from a state folder, which a service may be using meanwhile."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from forkgym import group_packing
from forkgym.errors import Conflict, NotFound, suggest
from forkgym.records import Group, RunStatus
from forkgym.run_data import damage_messages
from forkgym.run_data.seq_ranges import SeqRanges, with_seq
from forkgym.storage import dropped_groups
from forkgym.storage.damage_tolerant_reader import StoredRun, StoreReader
from forkgym.storage.group_reader import StreamEntry
from forkgym.storage.read_only_store import ReadOnlyStore


def stored_runs(state_dir: Path) -> list[RunStatus]:
    """Return the status of every stored run, oldest first."""
    return [status for _, status in runs_with_statuses(state_dir)]


def runs_with_statuses(state_dir: Path) -> list[tuple[StoredRun, RunStatus]]:
    with ReadOnlyStore(state_dir) as snapshot:
        runs = snapshot.read(_read_runs) or []
    if snapshot.truncated and not runs:
        raise snapshot.truncated
    statuses = [
        run.metadata.status(run.progress, run.progress.damaged, snapshot.path, run.damage)
        for run in runs
    ]
    for status in statuses if snapshot.truncated else ():
        status["damage"] = f"{snapshot.truncated} {status['damage'] or ''}".strip()
    return list(zip(runs, statuses, strict=True))


def stored_token_bytes(state_dir: Path, run_id: str) -> bytes | None:
    """Return the dumped vocabulary of a run's model, if the store has it."""
    with ReadOnlyStore(state_dir) as snapshot:
        tokenizer = _find_run(snapshot, run_id).progress.tokenizer
        return snapshot.read(lambda store: store.token_bytes(tokenizer))


def latest_dropped_groups(state_dir: Path, run_id: str) -> Iterator[Group]:
    """Yield those that the store keeps of a run's dropped groups, newest first, with seq 0."""
    with ReadOnlyStore(state_dir) as snapshot:
        run = _find_run(snapshot, run_id)
        for key in dropped_groups.keys(run.progress.dropped):
            if packed := snapshot.read(functools.partial(_read_dropped, run, key)):
                yield group_packing.unpack(packed, 0)


class StoredGroups:
    """Yields the intact groups in a run's stream, including the stale ones.

    After reading, `notes` names what is damaged, and `pruned` is the last seq that was deleted.
    """

    def __init__(self, state_dir: Path, run_id: str) -> None:
        self._state_dir, self._run_id = state_dir, run_id
        self.notes: list[str] = []
        self.pruned = 0

    def __iter__(self) -> Iterator[Group]:
        run_id, damaged = self._run_id, SeqRanges()
        with ReadOnlyStore(self._state_dir) as snapshot:
            run, openings = _find_run(snapshot, run_id), snapshot.openings
            seq = self.pruned = run.progress.pruned
            while entries := snapshot.read(functools.partial(_read_page, run, seq)):
                if (
                    snapshot.openings > openings
                    and _find_run(snapshot, run_id).progress.pruned > seq
                ):
                    raise Conflict(f"A service pruned run {run_id} while it was read. Try again.")
                openings = snapshot.openings
                for seq, _, _, packed, is_damaged in entries:
                    if packed:
                        yield group_packing.unpack(packed.read(0, len(packed)), seq)
                    elif is_damaged:
                        damaged = with_seq(damaged, seq)
        if snapshot.truncated:
            self.notes.append(str(snapshot.truncated))
        if damaged:
            self.notes.append(damage_messages.of_groups(snapshot.path, run_id, damaged))


def _read_runs(store: StoreReader) -> list[StoredRun]:
    """Return every run, each finished one at the latest version that its model has reached."""
    runs, versions = store.runs(), store.versions()
    for at, run in enumerate(runs):
        if version := versions.missed_version(run.number, run.metadata.request, run.progress):
            progress = replace(run.progress, version=version, released_in_version=0)
            runs[at] = replace(run, progress=progress)
    return runs


def _find_run(snapshot: ReadOnlyStore, run_id: str) -> StoredRun:
    known = {run.metadata.run_id: run for run in snapshot.read(_read_runs) or ()}
    if run_id not in known:
        raise NotFound(
            f"There is no run {run_id!r:.60} in {snapshot.path.parent}. {suggest(run_id, known)}"
        )
    return known[run_id]


def _read_dropped(run: StoredRun, key: str, store: StoreReader) -> bytes | None:
    return dropped_groups.read(store.rows, run.number, key)


def _read_page(run: StoredRun, after: int, store: StoreReader) -> list[StreamEntry]:
    return store.groups.page(run.number, after, run.progress.released)
