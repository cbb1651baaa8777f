"""Copies and compares the files of two containers, without running a program in either."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from forkgym.runtimes.container.launcher.messages import Message
from forkgym.runtimes.forking.volatile_text import VolatileText

MAX_COPIED_BYTES, MAX_COMPARED_BYTES = 256 << 20, 16 << 20
# Python's bytecode holds the time at which its source was written, and changes no behaviour.
BYTECODE_FOLDER = "__pycache__"

AskAbout = Callable[[Message, str], Awaitable[Message]]
"""This sends a container a request about a path, and raises `OSError` as `open` does."""


async def copy(source: AskAbout, target: AskAbout, top: str, skip: Callable[[str], bool]) -> None:
    pending = [top]
    while pending:
        path = pending.pop()
        request = {"limit": MAX_COPIED_BYTES, "follow": path == top}
        try:
            entry = await source(request | {"do": "read_entry"}, path)
            if entry["content"] is not None:
                await target(request | {"do": "write_entry", "entry": entry}, path)
        except OSError:
            if path == top:
                raise
            continue  # The policy chose these files, so none of them may fail its episode.
        if isinstance(names := entry["content"], list):
            below = (posixpath.join(path, name) for name in names)
            pending += [each for each in below if not skip(each)]


class Mismatches(NamedTuple):
    """Holds the paths that are not known to be the same in two containers."""

    different: list[str]
    unread: dict[str, str]
    """This maps each path that could not be compared to the reason, such as its size."""


async def compare(
    first: AskAbout, second: AskAbout, paths: Iterable[str], volatile: VolatileText
) -> Mismatches:
    found = Mismatches([], {})
    for path in sorted(path for path in paths if BYTECODE_FOLDER not in path.split("/")):
        try:
            if not volatile.same(await _content(first, path), await _content(second, path)):
                found.different.append(path)
        except OSError as error:
            found.unread[path] = error.strerror or str(error)
    return found


async def _content(ask: AskAbout, path: str) -> object:
    try:
        entry = await ask({"do": "read_entry", "limit": MAX_COMPARED_BYTES, "follow": False}, path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if isinstance(content := entry["content"], list):
        # A job's new files have paths of their own, so this only has to show what it removed.
        # Names would also show those that a command chose at random, as mktemp does.
        content = sorted(len(name) for name in content if name != BYTECODE_FOLDER)
    elif isinstance(content, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            content = content.decode()
    return [entry["mode"], content]
