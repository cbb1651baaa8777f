"""Makes one layer by running a command in an image, or by copying files into it."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
import shutil
import stat
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from forkgym.errors import GymError
from forkgym.runtimes.container.commands import CommandResult, ContainerLimits
from forkgym.runtimes.container.container import Container
from forkgym.runtimes.container.episode_scope import current_scope
from forkgym.runtimes.oci.build_subprocesses import run_worker
from forkgym.runtimes.oci.host_network import CERTIFICATE_VARIABLES, host_certificates, host_mirrors
from forkgym.runtimes.oci.layer_cache import LayerCache
from forkgym.runtimes.oci.stored_image import StoredImage, stack_key
from forkgym.runtimes.oci.worker.tar_writing import write_tar

log = logging.getLogger("forkgym")

DEFAULT_TIMEOUT = 600
BUILD_FILES = "/.forkgym-build"
SCRIPT, CERTIFICATES = f"{BUILD_FILES}/script", f"{BUILD_FILES}/certificates.crt"


@dataclass(frozen=True)
class Command:
    """Describes a command of a build. `place` names it, and `script` is put at `SCRIPT`."""

    argv: Sequence[str]
    place: str
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT
    network: bool = True
    script: str = ""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    copies: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Sources:
    """Holds what COPY reads. `version` changes with the files, and `write` makes their archive."""

    version: Any
    write: Callable[[Path], Awaitable[object]]


@dataclass(frozen=True)
class Placement:
    """Says where COPY puts its sources, and with which owner and mode."""

    destination: str
    chown: str = ""
    mode: int | None = None
    unpack: bool = False


async def run_command(
    cache: LayerCache, image: StoredImage, command: Command, changes: Path | None = None
) -> str:
    """Run `command` and return its output. The files that it changed become the layer `changes`."""
    limits = ContainerLimits(
        memory_mb=psutil.virtual_memory().total >> 20,
        disk_mb=1 << 20,
        processes=4096,
        seconds=command.timeout,
        cpus=os.cpu_count() or 1,
    )
    runnable = await cache.runnable(image)
    async with cache.layer_scratch() as scratch:
        variables = _write_build_files(extra := scratch / "layer", command.script)
        runnable = replace(runnable, layers=(extra, *runnable.layers))
        # A build may be started by an episode, but is not limited or ended by it.
        outside = current_scope.set(None)
        try:
            container = await Container.start(runnable, limits=limits, network=command.network)
        finally:
            current_scope.reset(outside)
        async with container:
            result = await container.execute(
                command.argv,
                env={**variables, **image.env, **command.env},
                mounts=command.mounts,
                copies=command.copies,
            )
            if result.status or result.limit:
                raise GymError(
                    f"{command.place} {_ending(result)}\n{result.output[-2000:]}".strip()
                )
            if changes:
                await container._commit(changes)
    return result.output


def _write_build_files(layer: Path, script: str) -> dict[str, str]:
    """Make a layer that only the running command sees, and return the variables that go with it."""
    variables = host_mirrors()
    (folder := layer / BUILD_FILES.lstrip("/")).mkdir(parents=True)
    (layer / SCRIPT.lstrip("/")).write_text(script, "utf-8", "surrogateescape")
    if bundle := host_certificates():
        variables |= dict.fromkeys(CERTIFICATE_VARIABLES, CERTIFICATES)
        shutil.copyfile(bundle, layer / CERTIFICATES.lstrip("/"))
    for path in (layer, folder, *folder.iterdir()):
        path.chmod(0o755)
    return variables


def _ending(result: CommandResult) -> str:
    if result.limit:
        return f"reached the build's limit on {result.limit}."
    return f"failed with the exit status {result.status}."


async def add_command(cache: LayerCache, image: StoredImage, command: Command) -> StoredImage:
    """Return `image` after `command`, whose result must not depend on what is mounted for it."""

    async def write(folder: Path, archive: Path) -> None:
        log.info("Running %s", command.place)
        await run_command(cache, image, command, folder)
        await run_worker(folder.parent, command.place, "pack", folder=folder, archive=archive)

    variables = {**image.env, **command.env}
    setting = (variables, image.workdir, image.user, command.network, sorted(command.copies))
    step = ("run", command.argv, command.script, setting)
    return await cache.add_layer(image, step, write)


async def add_files(
    cache: LayerCache, image: StoredImage, sources: Sources, placement: Placement, place: str
) -> StoredImage:
    """Return `image` with `sources` copied into it."""

    async def write(folder: Path, archive: Path) -> None:
        (packed := folder.with_name("sources.tar")).touch()
        await sources.write(packed)
        await run_worker(
            folder.parent,
            place,
            "copy",
            lower=await cache.folders(image.layers),
            sources=packed,
            target=folder,
            archive=archive,
            **asdict(placement),
        )

    return await cache.add_layer(image, ("copy", sources.version, asdict(placement)), write)


async def host_sources(files: Sequence[tuple[str, Path]]) -> Sources:
    """Return `files`, as `find_sources` names them, to be owned by root."""

    async def write(archive: Path) -> None:
        await asyncio.to_thread(write_tar, archive, files, owner=lambda _: 0, xattrs=False)

    return Sources(await asyncio.to_thread(_contents, files), write)


def image_sources(
    cache: LayerCache, image: StoredImage, patterns: Sequence[str], place: str
) -> Sources:
    """Return the files of `image` that `patterns` name, with their owners."""

    async def write(archive: Path) -> None:
        lower = await cache.folders(image.layers)
        await run_worker(
            archive.parent, place, "export", lower=lower, patterns=patterns, archive=archive
        )

    return Sources((stack_key(image.layers), patterns), write)


def _contents(files: Sequence[tuple[str, Path]]) -> list[tuple[str, int, str]]:
    """Describe each file by its name, mode and content, but not by its times or owner."""
    described = []
    for name, path in files:
        mode, content = path.lstat().st_mode, ""
        if stat.S_ISLNK(mode):
            content = os.readlink(path)
        elif stat.S_ISREG(mode):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        described.append((name, mode, content))
    return described
