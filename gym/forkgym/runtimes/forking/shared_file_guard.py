"""Tracks the files that an episode's forks share, and catches one that changes a reward."""

from __future__ import annotations

import logging
import os
from collections.abc import Awaitable, Callable, Collection, Iterable

from forkgym.runtimes.env_adapter.referenced_paths import Holdings, changed_since
from forkgym.runtimes.forking.file_change_detection import file_clock_ns, modified_since
from forkgym.runtimes.protocol import EnvironmentFailure

log = logging.getLogger("forkgym")

MAX_NAMED = 3
MAX_WARNINGS = 8
MAX_COMMON_PATHS = 4096
OWN_PATH = (
    "Have each reset() make a path of its own, as tempfile.mkdtemp() does. If it is a cache or a "
    "log that episodes may share, list it in the environment's shared_paths."
)

Scorer = Callable[[], Awaitable[str]]
"""Returns an episode's rewards as text, or the error that scoring raised."""


class SharingHistory:
    """Remembers what one environment's episodes and forks have been seen to share."""

    def __init__(self, env_name: str) -> None:
        self._env_name, self._logged = env_name, False
        self._common: set[str] = set()
        self._warned_folders: set[str] = set()
        self.calls = CallCounter()

    def obstacles_to_copy(self, held: Holdings) -> list[str]:
        """Describe each thing that keeps this episode from being copied."""
        paths = (*held.written, *held.absent)
        return [*(path for path in paths if path not in self._common), *held.handles]

    def note_common(self, paths: Iterable[str]) -> None:
        """Record paths that all episodes use, with or without forks, so a copy may share them."""
        if len(self._common) < MAX_COMMON_PATHS:
            self._common.update(paths)

    def note_replay(self, reason: str) -> None:
        """Log why episodes are forked by replay, the first time only."""
        if not self._logged:
            self._logged = True
            log.info("An episode of %s is forked by replay, since %s.", self._env_name, reason)

    def warn(self, paths: Collection[str]) -> None:
        """Warn about shared files once for each folder, as a file's name may vary by episode."""
        new = {os.path.dirname(path) for path in paths} - self._warned_folders
        if new and len(self._warned_folders) < MAX_WARNINGS:
            self._warned_folders |= new
            log.warning(
                "Episodes of %s and their forks share %s, which they write to. They are scored "
                "at each step, and fail if one changes another's reward. %s",
                self._env_name,
                list_some(sorted(paths)),
                OWN_PATH,
            )


class CallCounter:
    """Counts the calls into one environment's episodes. Each call is a `with` block on it."""

    def __init__(self) -> None:
        self._begun = self._running = 0

    def __enter__(self) -> None:
        self._begun += 1
        self._running += 1

    def __exit__(self, *error: object) -> None:
        self._running -= 1

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether the call that has just begun has run alone."""
        number, began_alone = self._begun, self._running == 1
        return lambda: began_alone and self._begun == number


class ForkFamily:
    """Holds what an episode and all its forks have in common."""

    def __init__(self) -> None:
        self.began_ns = file_clock_ns()
        self.fault = ""
        """If the forks turn out not to be independent, this explains why."""
        self.shared: set[str] = set()
        """Several forks use these paths, which may be written."""
        self.inherited: set[str] = set()
        """`warm()` or `load()` opened these. A memory map or a deleted file has no real path."""
        self.not_yet_created: set[str] = set()
        """These paths are meant for one episode. Copies may share them until one is created."""

    def note_shared(self, held: Holdings, twin: Holdings | None) -> None:
        """Record the paths that a new fork shares. `twin` is None for a copy, which shares all."""
        paths = {*held.written, *held.absent, *held.open_files}
        if twin:
            paths &= {*twin.paths, *twin.absent}
            private = set(held.paths) - set(twin.paths)
            paths -= {os.path.dirname(own) for own in private}
        fixed = (p for p in held.constants if os.path.isfile(p) and changed_since(p, self.began_ns))
        self.shared |= {*paths, *fixed, *held.inherited}
        self.inherited.update(held.inherited)

    def check(self) -> None:
        """Raise if the forks have been found not to be independent."""
        if self.fault:
            raise EnvironmentFailure(self.fault)


class RewardGuard:
    """Checks that one fork's rewards change only at its own steps.

    It does not keep the fork's `score`, because that cycle would keep each closed environment in
    memory until the next garbage collection.
    """

    def __init__(self, family: ForkFamily, sharing: SharingHistory) -> None:
        self._family, self._sharing = family, sharing
        self._rewards: str | None = None
        self._scored_ns = 0
        self._not_yet_created: list[str] = []
        self._present: list[str] = []  # These shared paths existed at the last scoring.

    def forget(self) -> None:
        """Drop the remembered rewards before a step, which may rightly change them."""
        self._rewards = None
        self._not_yet_created = [
            path for path in self._family.not_yet_created if not os.path.exists(path)
        ]

    async def remember(self, score: Scorer) -> None:
        """Score the fork if it shares files, so that `check` has rewards to compare with."""
        family = self._family
        if made := [path for path in self._not_yet_created if os.path.exists(path)]:
            family.fault = family.fault or (
                f"A step has created {list_some(made)}, which this episode shares with its forks. "
                "They are copies, because a replay diverged. List text that may differ in a "
                "replay in volatile_patterns, or list the path in shared_paths if it is a log."
            )
        family.check()
        if family.shared and self._rewards is None:
            self._scored_ns = file_clock_ns()
            self._present = [path for path in family.shared if os.path.exists(path)]
            self._rewards = await score()

    async def check(self, score: Scorer) -> None:
        """Fail the whole family if a change to a shared file has changed this fork's rewards."""
        family, before = self._family, self._rewards
        family.check()
        if before is None:
            return
        changed = [path for path in family.shared if modified_since(path, self._scored_ns)]
        # What is inherited without a path shows no sign of a write, so it always counts as missing.
        expected = {*self._present, *family.inherited}
        missing = [path for path in expected if not os.path.exists(path)]
        if (changed or missing) and (now := await changed_rewards(before, score)):
            family.fault = family.fault or (
                f"This episode and its forks share {list_some(sorted(changed or missing))}, and "
                f"another episode has changed its rewards from {before} to {now}. {OWN_PATH}"
            )
        elif changed:
            self._sharing.warn(changed)
        family.check()


async def changed_rewards(before: str, score: Scorer) -> str:
    """Return the new rewards, or "" if they are the same or vary from one scoring to the next."""
    now = await score()
    return now if now != before and now == await score() == await score() else ""


def list_some(things: Collection[str]) -> str:
    """Join the first few of `things` for a message, and count the rest."""
    distinct = list(dict.fromkeys(things))
    more = f" and {len(distinct) - MAX_NAMED} more" if len(distinct) > MAX_NAMED else ""
    return ", ".join(distinct[:MAX_NAMED]) + more
