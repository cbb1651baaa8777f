"""Detects episodes that write to a file which `warm()` or `load()` opened for all of them."""

from __future__ import annotations

import contextlib
import os

from forkgym.runtimes.env_adapter.unforkable_resources import SQLITE_INDEX, SQLITE_LOG
from forkgym.runtimes.forking.file_change_detection import Snapshot
from forkgym.runtimes.protocol import EnvInstance, EnvironmentFailure, ForkDiagnostics
from forkgym.runtimes.service_calls.instance_wrapper import unwrapped

OPEN_IN_RESET = (
    "Open an episode's own state in reset(), at a path of its own. If the file is a cache that "
    "changes no result, list it in shared_paths."
)


class InheritedFiles:
    def __init__(self) -> None:
        self._snapshots: dict[str, Snapshot] = {}

    async def watch(self, instance: EnvInstance) -> None:
        if not isinstance(own := unwrapped(instance), ForkDiagnostics):
            return
        with contextlib.suppress(EnvironmentFailure):  # The forks check reports this failure.
            for path in set(await own.inherited()) - set(self._snapshots):
                # A connection that only reads touches SQLite's index, too.
                if os.path.isfile(path) and not path.endswith(SQLITE_INDEX):
                    self._snapshots[path] = Snapshot([path, path + SQLITE_LOG], 0)

    def finding(self) -> str:
        """Return a sentence that names a file that has changed, or nothing."""
        path = next((path for path, was in sorted(self._snapshots.items()) if was.changes()), "")
        return path and f"An episode wrote to the file {path}, which warm() or load() opened."
