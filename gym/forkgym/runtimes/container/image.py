"""Defines the files and defaults that a container starts from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from forkgym.runtimes.container.host_layer import host_layer


@dataclass(frozen=True)
class ContainerImage:
    """An image is a stack of read-only folders, lowest first, and the defaults for its commands."""

    layers: tuple[Path, ...]
    _: KW_ONLY
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str = "/"
    user: str = ""
    """This is a name or a number, optionally with `:group`. Empty means root."""
    id: str = ""
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()

    @classmethod
    def from_host(
        cls, programs: Sequence[str], folder: Path, *, paths: Sequence[str | Path] = ()
    ) -> ContainerImage:
        """Return an image of this machine's bash and `programs`, with the libraries they need.

        The files and folders in `paths` are added whole. The image is made once, in `folder`.
        """
        layer = host_layer(["bash", "sh", *programs], [Path(path) for path in paths], Path(folder))
        return cls((layer,), id=layer.name)
