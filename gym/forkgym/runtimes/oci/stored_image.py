"""Describes an image in terms that hold on any machine, with no path of this one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def key_of(*parts: Any) -> str:
    """Return a cache key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Layer(NamedTuple):
    """Names a layer by the SHA-256 of its archive, and of that archive's uncompressed content."""

    archive: str
    content: str


def stack_key(layers: Sequence[Layer]) -> str:
    """Return the key of the files that `layers` give, however their archives were compressed."""
    return key_of([layer.content for layer in layers])


@dataclass(frozen=True)
class StoredImage:
    """Holds an image's layers, lowest first, and the settings that its commands run with."""

    layers: tuple[Layer, ...] = ()
    env: Mapping[str, str] = field(default_factory=lambda: {"PATH": DEFAULT_PATH})
    workdir: str = "/"
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    has_onbuild: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> StoredImage:
        lists = {name: tuple(fields[name]) for name in ("entrypoint", "cmd", "shell")}
        fields.update(lists, layers=tuple(Layer(*pair) for pair in fields["layers"]))
        return cls(**fields)
