"""Maps the name of an image to another image, for machines that cannot reach its registry."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

DEFAULT_REGISTRY = re.compile(r"^((index\.)?docker\.io/)?(library/)?")


def short_name(name: str) -> str:
    """Return `name` without what Docker adds by default, so that equal names look the same.

    >>> short_name("library/ubuntu:latest")
    'ubuntu'
    """
    return DEFAULT_REGISTRY.sub("", name).removesuffix(":latest")


def find_alias(name: str, aliases: Mapping[str, str]) -> tuple[str, str | Path] | None:
    """Return the pattern that matches `name` best, and the image that it stands for.

    >>> find_alias("a.example/b:1", {"*": "c", "a.example/*": "mirror.example/*"})
    ('a.example/*', 'mirror.example/b:1')
    """
    plain = short_name(name.partition("@")[0])
    spellings = [short_name(name), name, plain, f"{plain}:latest"]
    for pattern in sorted(aliases, key=lambda text: ("*" in text, -len(text))):
        regex = "(.*)".join(map(re.escape, DEFAULT_REGISTRY.sub("", pattern).split("*")))
        if match := next(filter(None, (re.fullmatch(regex, s) for s in spellings)), None):
            target = aliases[pattern]
            for text in match.groups():
                target = target.replace("*", text, 1)
            if not aliases[pattern].startswith(("/", "./", "../", "~")):
                return pattern, target
            if ".." not in name:
                return pattern, Path(target)
    return None
