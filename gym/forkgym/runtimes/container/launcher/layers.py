"""Reads a container's layers as the overlay merges them, to compare its files with its image."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence

from . import file_trees
from .linux import FOLDER, NO_LINKS, closing, open_inside

MAX_PATH_BYTES = 3800  # What lies deeper than this is not listed, though the folder above it is.


class Entry:
    """An entry is a path as a stack of layers shows it.

    `layers` holds the layers that contribute to it, highest first. Only a folder has several.
    """

    def __init__(self, path: str, status: os.stat_result, layers: Sequence[int]) -> None:
        self.path, self.status, self.layers = path, status, layers
        self.is_folder = stat.S_ISDIR(status.st_mode)

    @classmethod
    def root(cls, layers: Sequence[int]) -> Entry:
        return cls("", os.fstat(layers[0]), layers)

    def open(self, layer: int) -> int:
        return open_inside(layer, self.path or "/", FOLDER, NO_LINKS)

    def names(self, layers: Sequence[int]) -> set[str]:
        """Return the names that `layers` have in this folder, including those of deletions."""
        names: set[str] = set()
        for layer in layers if self.is_folder else ():
            with closing(self.open(layer)) as folder:
                names.update(os.listdir(folder))
        return names

    def child(self, name: str) -> Entry | None:
        path, top, layers = f"{self.path}/{name}", None, []
        for layer in self.layers if self.is_folder else ():
            try:
                status = os.lstat(path[1:], dir_fd=layer)
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(status.st_mode):
                if top is None and not stat.S_ISCHR(status.st_mode):  # A device marks a deletion.
                    return Entry(path, status, [layer])
                break
            top = top or status
            layers.append(layer)
            if _is_opaque(layer, path):
                break
        return top and Entry(path, top, layers)

    def find(self, path: str) -> Entry | None:
        entry: Entry | None = self
        for name in filter(None, path.split("/")):
            entry = entry and entry.child(name)
        return entry


class Layers:
    """Holds the open layers of one container. Each list has its highest layer first."""

    def __init__(self, upper: int, frozen: list[int], image: list[int]) -> None:
        self.upper, self.frozen, self.image = upper, frozen, image

    def merged(self) -> Entry:
        return Entry.root([self.upper, *self.frozen, *self.image])

    def changes(self) -> dict[str, str]:
        return {
            path: "added" if before is None else "deleted" if now is None else "modified"
            for path, before, now in self._differences()
        }

    def links(self, root: int) -> dict[str, str]:
        """Return the target of each link that the image lacks, through the overlay at `root`."""
        return {
            path: os.readlink(path[1:], dir_fd=root)
            for path, _, now in self._differences()
            if now and stat.S_ISLNK(now.status.st_mode)
        }

    def revert(self, root: int, paths: Sequence[str]) -> None:
        """Make all at and below `paths` as it is in the image, through the overlay at `root`."""
        prefixes = tuple(f"{path.rstrip('/')}/" for path in paths)
        replaced = "\0"
        for path, before, now in list(self._differences()):
            was_folder, is_folder = (bool(each and each.is_folder) for each in (before, now))
            is_above = any(prefix.startswith(f"{path}/") for prefix in prefixes)
            is_wanted = f"{path}/".startswith(prefixes) or (is_above and was_folder > is_folder)
            if not is_wanted or path.startswith(replaced):
                continue
            above, _, name = path.rpartition("/")
            with closing(open_inside(root, above or "/", FOLDER, NO_LINKS)) as parent:
                if before and was_folder and is_folder:
                    _restore_metadata(before, parent, name)
                    continue
                file_trees.remove(parent, name)
                replaced = f"{path}/"
                if before:
                    _restore(before, parent, name)

    def _differences(self) -> Iterator[tuple[str, Entry | None, Entry | None]]:
        """Yield each changed path with its two entries. What is in a folder directly follows it."""
        pending: list[tuple[Entry | None, Entry | None]] = [(Entry.root(self.image), self.merged())]
        while pending:
            before, now = pending.pop()
            path = next(entry.path for entry in (now, before) if entry)
            if path and not (before and now and _is_same_folder(before, now)):
                yield path, before, now
            if not now or len(os.fsencode(path)) > MAX_PATH_BYTES:
                continue
            names = now.names([layer for layer in now.layers if layer not in self.image])
            if before and now.is_folder:
                names |= before.names([each for each in before.layers if each not in now.layers])
            for name in sorted(names, reverse=True):
                if any(pair := (before and before.child(name), now.child(name))):
                    pending.append(pair)


def _is_opaque(layer: int, path: str) -> bool:
    with closing(open_inside(layer, path, FOLDER, NO_LINKS)) as folder:
        with contextlib.suppress(OSError):
            return os.getxattr(folder, file_trees.OPAQUE) == b"y"
        return False


def _is_same_folder(before: Entry, now: Entry) -> bool:
    old, new = ((s.st_mode, s.st_uid, s.st_gid) for s in (before.status, now.status))
    return now.is_folder and old == new


def _restore(entry: Entry, parent: int, name: str) -> None:
    if not entry.is_folder:
        above = entry.path.rpartition("/")[0] or "/"
        with closing(open_inside(entry.layers[0], above, FOLDER, NO_LINKS)) as folder:
            file_trees.copy_entry(folder, name, entry.status, parent)
        return
    with closing(file_trees.make_folder(parent, name)) as folder:
        for each in entry.names(entry.layers):
            if child := entry.child(each):
                _restore(child, folder, each)
    _restore_metadata(entry, parent, name)


def _restore_metadata(entry: Entry, parent: int, name: str) -> None:
    with (
        closing(entry.open(entry.layers[0])) as original,
        closing(file_trees.open_folder(parent, name)) as folder,
    ):
        file_trees.copy_metadata(original, entry.status, folder, may_hide=False)
