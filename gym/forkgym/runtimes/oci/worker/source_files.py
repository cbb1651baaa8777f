"""Finds the files that a COPY instruction names, in a build context or in an image."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

FROM_FOLDER, NAMED_FILE = "contents", "file"
"""A source's name starts with one of these, since COPY places the two kinds differently."""

MAX_LINKS = 40
WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def wildcard_regex(pattern: str) -> re.Pattern[str]:
    """Translate one of Docker's patterns, in which only `**` matches across folders."""

    def translate(found: re.Match[str]) -> str:
        text = found[0]
        return WILDCARDS.get(text) or (text if found[1] else re.escape(text[-1]))

    try:
        return re.compile(re.sub(r"\*\*/?|(\[\^?\]?[^\]]*\])|\\?.", translate, pattern), re.DOTALL)
    except re.error:
        raise ValueError(f"{pattern} is not a valid pattern") from None


class IgnoreRules:
    """Applies the lines of a .dockerignore file. The last line that matches a path decides."""

    def __init__(self, text: str = "") -> None:
        lines = [line.strip() for line in text.splitlines() if not line.startswith("#")]
        self._rules = [
            (wildcard_regex(_relative(line.removeprefix("!").strip())), line.startswith("!"))
            for line in lines
            if line
        ]
        self.has_exceptions = any(keep for _, keep in self._rules)

    def ignores(self, path: str) -> bool:
        parts = path.split("/") if path else []
        with_parents = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
        for pattern, keep in reversed(self._rules):
            if any(map(pattern.fullmatch, with_parents)):
                return not keep
        return False


def find_sources(root: Path, patterns: Sequence[str], rules: IgnoreRules) -> list[tuple[str, Path]]:
    """Return a name and a path for all that `patterns` name under `root`, parents first."""
    sources: list[tuple[str, Path]] = []
    for pattern in patterns:
        before = len(sources)
        for match in _matches(root, _relative(pattern)):
            real = resolve_inside(root, match)
            if (root / real).is_dir():
                for path in walk(root, real, rules):
                    sources.append((FROM_FOLDER + "/" + path[len(real) :].strip("/"), root / path))
            elif (root / real).exists() and not (rules.ignores(match) or rules.ignores(real)):
                sources.append((f"{NAMED_FILE}/{posixpath.basename(match)}", root / real))
        if len(sources) == before and not _has_wildcard(pattern):
            ignored = rules.ignores(_relative(pattern))
            raise ValueError(f"{pattern} is {'listed in .dockerignore' if ignored else 'missing'}")
    return sources


def walk(root: Path, path: str, rules: IgnoreRules) -> Iterator[str]:
    """Yield `path` and all under it that is not ignored, relative to `root` and in order."""
    ignored = rules.ignores(path)
    kind = stat.S_IFMT((root / path).lstat().st_mode) if path else stat.S_IFDIR
    inside: list[str] = []
    if kind == stat.S_IFDIR and (rules.has_exceptions or not ignored):
        for name in sorted(os.listdir(root / path)):
            inside += walk(root, posixpath.join(path, name), rules)
    if inside or not (ignored or kind == stat.S_IFSOCK):
        yield path
        yield from inside


def resolve_inside(root: Path, path: str) -> str:
    """Follow the symbolic links in `path` as if `root` were `/`, so that none leads out of it."""
    done: list[str] = []
    remaining, links = path.split("/"), 0
    while remaining:
        part = remaining.pop(0)
        if part == "..":
            del done[-1:]
        elif part in ("", "."):
            continue
        elif (link := root.joinpath(*done, part)).is_symlink():
            if (links := links + 1) > MAX_LINKS:
                raise ValueError(f"{path} is a loop of symbolic links")
            target = os.readlink(link)
            done = [] if target.startswith("/") else done
            remaining[:0] = target.split("/")
        else:
            done.append(part)
    return "/".join(done)


def _relative(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/")).lstrip("/")


def _has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def _matches(root: Path, pattern: str) -> list[str]:
    if not _has_wildcard(pattern):
        return [pattern]
    parent, last = posixpath.split(pattern)
    regex = wildcard_regex(last)
    return [
        posixpath.join(folder, name)
        for folder in _matches(root, parent)
        if (real := root / resolve_inside(root, folder)).is_dir()
        for name in sorted(os.listdir(real))
        if regex.fullmatch(name)
    ]
