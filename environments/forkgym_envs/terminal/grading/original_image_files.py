"""Looks at an image's files as they were before any episode, without starting a container."""

from __future__ import annotations

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

MAX_LINKS = 40


class ImageFiles:
    """Reads through a stack of overlay layers. Paths are absolute, and links are not followed."""

    def __init__(self, layers: Sequence[Path]) -> None:
        self._found: dict[str, list[str]] = {"": [f"{layer}/." for layer in reversed(layers)]}

    def exists(self, path: str) -> bool:
        return bool(self._on_host(path))

    def is_folder(self, path: str) -> bool:
        return any(stat.S_ISDIR(os.lstat(each).st_mode) for each in self._on_host(path)[:1])

    def read(self, path: str, size: int = 4_000_000) -> bytes:
        """Return the start of a regular file, or nothing."""
        for each in self._on_host(path)[:1]:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.lstat(each).st_mode):
                    with open(each, "rb") as file:
                        return file.read(size)
        return b""

    def names_in(self, folder: str) -> set[str]:
        names: set[str] = set()
        for each in self._on_host(folder) if self.is_folder(folder) else ():
            with contextlib.suppress(OSError):
                names.update(os.listdir(each))
        return {name for name in names if self.exists(posixpath.join(folder, name))}

    def resolve(self, path: str) -> str:
        """Return `path` with the image's links followed, as `/bin/sh` is `/usr/bin/dash`."""
        return ["/", *self.steps_to(path, {})][-1]

    def steps_to(self, path: str, new_links: Mapping[str, str]) -> Iterator[str]:
        """Yield each place that the way to `path` leads through, once `new_links` are added."""
        done, waiting, links = "/", path.split("/")[::-1], 0
        while waiting:
            step = posixpath.normpath(posixpath.join(done, waiting.pop()))
            yield step
            in_image = (os.readlink(p) for p in self._on_host(step)[:1] if os.path.islink(p))
            target = new_links.get(step) or next(in_image, None)
            if target and (links := links + 1) <= MAX_LINKS:
                done = "/" if target.startswith("/") else done
                waiting += target.split("/")[::-1]
            else:
                done = step

    def _on_host(self, path: str) -> list[str]:
        """Return the file behind `path`, or the folders that are merged there, topmost first."""
        done = ""
        for name in filter(None, path.split("/")):
            folders, done = self._found[done], f"{done}/{name}"
            if done not in self._found:
                if not (found := _merged_entry(folders, name)):
                    return []  # The policy chooses the paths that do not exist, so none is kept.
                self._found[done] = found
        return self._found[done]


def _merged_entry(folders: Sequence[str], name: str) -> list[str]:
    found: list[str] = []
    for folder in folders:
        try:
            if os.path.islink(folder):
                break
            mode = os.lstat(each := f"{folder}/{name}").st_mode
        except OSError:
            continue
        if stat.S_ISDIR(mode) or not (found or stat.S_ISCHR(mode)):  # A device is a deletion.
            found.append(each)
        if not stat.S_ISDIR(mode) or _hides_lower_layers(each):
            break
    return found


def _hides_lower_layers(folder: str) -> bool:
    try:
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    except OSError:
        return False
