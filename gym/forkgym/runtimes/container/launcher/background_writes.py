"""Notes the files that change between two commands, which only background processes can do."""

from __future__ import annotations

import contextlib
import time

from . import file_trees


class BackgroundWrites:
    """`folders` maps each path in the container to the open folder that holds its changes."""

    def __init__(self, folders: dict[str, int]) -> None:
        self._folders, self._paths = folders, set[str]()
        self._since: int | None = None

    def begin(self) -> None:
        """Call this when a command has ended and has left processes running."""
        self._since = time.time_ns()

    def end(self) -> None:
        """Call this before a command begins."""
        self._note()
        self._since = None

    def paths(self) -> list[str]:
        self._note()
        return list(self._paths)

    def _note(self) -> None:
        if self._since is None:
            return
        for top, folder in self._folders.items():
            with contextlib.suppress(FileNotFoundError):  # A process has moved a folder meanwhile.
                for cursor, name, status in file_trees.walk(folder):
                    if status and status.st_ctime_ns > self._since:
                        self._paths.add("/".join([top, *cursor.names, name]))
