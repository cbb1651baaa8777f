"""Keeps layers on disk, as archives that can be copied and as folders that can be mounted.

`oci/` holds the archives, and records of which build step gave which. These are plain files, so
any tool can copy them to another machine. `oci-unpacked/` holds the folders, whose owners and
extended attributes a copy would lose, so they are made again from the archives when needed.
Everything is written in a scratch folder and appears by a rename, whole or not at all.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import hashlib
import json
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forkgym.errors import GymError
from forkgym.runtimes.container.id_mapping import id_mapping
from forkgym.runtimes.container.image import ContainerImage
from forkgym.runtimes.forkserver.venvs import exclusive
from forkgym.runtimes.oci.build_subprocesses import run_worker
from forkgym.runtimes.oci.scratch_folders import remove_folder, scratch_folder
from forkgym.runtimes.oci.stored_image import Layer, StoredImage, key_of, stack_key

log = logging.getLogger("forkgym")

MAX_LAYERS = 40
"""A deeper image is merged into one layer, since each layer slows every look-up of a file."""

LayerWriter = Callable[[Path, Path], Awaitable[object]]
"""Fills an archive, its second argument. It may also make the same layer as the first."""


class LayerCache:
    """Stores layers and records. Any number of processes can share the folder."""

    def __init__(self, cache_dir: Path) -> None:
        self.portable = cache_dir / "oci"
        self.blobs = self.portable / "blobs"
        self._unpacked = cache_dir / "oci-unpacked"

    def archive(self, layer: Layer) -> Path:
        return self.blobs / "sha256" / layer.archive

    def scratch(self) -> AbstractAsyncContextManager[Path]:
        """Return a new folder on the archives' file system, which is removed after use."""
        return scratch_folder(self.portable / "scratch")

    def layer_scratch(self) -> AbstractAsyncContextManager[Path]:
        """Return a new folder on the unpacked layers' file system, which is removed after use."""
        return scratch_folder(self._local() / "scratch")

    async def remember(self, key: str, make: Callable[[], Awaitable[Any]]) -> Any:
        """Return the JSON value recorded for `key`. If there is none, one caller makes it."""
        if not self.has_record(key):
            async with exclusive(self.portable / "locks" / key):
                if not self.has_record(key):
                    await asyncio.to_thread(_write_record, self._record(key), await make())
        return self.recorded(key)

    def has_record(self, key: str) -> bool:
        return self._record(key).exists()

    def recorded(self, key: str) -> Any:
        """Return the value that `remember` has recorded for `key`."""
        record = self._record(key)
        try:
            return json.loads(record.read_bytes())
        except (OSError, ValueError) as error:
            raise GymError(f"Cannot read {record} ({error}). {self._repair}") from None

    async def image(self, key: str, make: Callable[[], Awaitable[StoredImage]]) -> StoredImage:
        """Return the image recorded for `key`. If there is none, one caller makes it."""

        async def as_json() -> dict[str, Any]:
            return asdict(await make())

        return StoredImage.from_json(await self.remember(key, as_json))

    async def add_layer(self, image: StoredImage, step: Any, write: LayerWriter) -> StoredImage:
        """Return `image` with the layer that `write` makes. `step` is all else that decides it."""
        key = key_of(stack_key(image.layers), step)
        made = await self.remember(key, lambda: self._write_layer(image.layers, write))
        return replace(image, layers=(*image.layers, Layer(*made))) if made else image

    async def within_depth(self, image: StoredImage) -> StoredImage:
        """Return `image`, with its layers merged if it has too many."""
        if len(image.layers) <= MAX_LAYERS:
            return image

        async def write(folder: Path, archive: Path) -> None:
            lower = await self.folders(image.layers)
            failure = "Could not merge the layers of an image"
            await run_worker(folder.parent, failure, "flatten", lower=lower, archive=archive)

        return await self.add_layer(replace(image, layers=()), stack_key(image.layers), write)

    async def runnable(self, image: StoredImage) -> ContainerImage:
        """Return `image` as the container runtime takes it."""
        return ContainerImage(
            layers=await self.folders(image.layers),
            env=dict(image.env),
            workdir=image.workdir,
            user=image.user,
            entrypoint=image.entrypoint,
            cmd=image.cmd,
            id=key_of(asdict(image)),
        )

    async def folders(self, layers: Sequence[Layer]) -> tuple[Path, ...]:
        """Return the folder of each layer, after unpacking those that this machine lacks."""
        folders: list[Path] = []
        for depth, layer in enumerate(layers, 1):

            async def unpack(target: Path, layer: Layer = layer) -> None:
                await self._unpack(layer, folders, target)

            folders.append(await self.local_folder(stack_key(layers[:depth]), unpack))
        return tuple(folders)

    async def local_folder(self, key: str, fill: Callable[[Path], Awaitable[object]]) -> Path:
        """Return this machine's folder for `key`. If there is none, one caller creates it."""
        home = self._local() / key
        if not _is_original(home):
            async with exclusive(self._local() / "locks" / key):
                if not _is_original(home):
                    async with self.layer_scratch() as scratch:
                        (made := scratch / "made").mkdir()
                        await fill(made / "files")
                        await asyncio.to_thread(_seal, made)
                        await remove_folder(home)
                        made.rename(home)
        return home / "files"

    @property
    def _repair(self) -> str:
        return f"If the cache was copied, copy it again. Otherwise remove {self.portable}."

    def _record(self, key: str) -> Path:
        return self.portable / "records" / f"{key}.json"

    def _local(self) -> Path:
        folder = self._unpacked / id_mapping().name
        with contextlib.suppress(OSError):  # Taking a lock in it will explain the problem.
            folder.mkdir(0o700, parents=True)  # Other users must not reach its setuid programs.
        return folder

    async def _unpack(self, layer: Layer, lower: list[Path], target: Path) -> None:
        archive = self.archive(layer)
        if not archive.exists():
            raise GymError(f"The layer {archive} is missing. {self._repair}")
        async with self.layer_scratch() as scratch:
            warning = await run_worker(
                scratch,
                f"Could not unpack {archive} (if the cache was copied, copy it again)",
                "unpack",
                lower=lower,
                archive=archive,
                digest=layer.content,
                target=target,
            )
        if warning:
            log.warning("%s", " ".join(warning.split()))

    async def _write_layer(self, under: Sequence[Layer], write: LayerWriter) -> Layer | None:
        async with self.scratch() as scratch, self.layer_scratch() as layer_scratch:
            archive, folder = scratch / "layer.tar", layer_scratch / "files"
            archive.touch()
            await write(folder, archive)
            if not archive.stat().st_size:
                return None
            digest = await asyncio.to_thread(_digest_and_sync, archive)
            layer = Layer(digest, digest)
            self.archive(layer).parent.mkdir(parents=True, exist_ok=True)
            archive.rename(self.archive(layer))
            if os.access(folder, os.W_OK):  # Otherwise it is unpacked when it is first needed.
                key = stack_key([*under, layer])
                await self.local_folder(
                    key, lambda target: asyncio.to_thread(folder.rename, target)
                )
            return layer


def _identity(home: Path) -> str:
    status = (home / "files").stat()
    return f"{status.st_ino} {status.st_ctime_ns}"


def _is_original(home: Path) -> bool:
    """Return whether a folder is the one that we sealed. No copy has its inode and its ctime."""
    try:
        return (home / "seal").read_text() == _identity(home)
    except OSError:
        return False


def _seal(home: Path) -> None:
    """Mark a folder as complete, once even a power cut can no longer take files from it."""
    with (home / "seal").open("w") as seal:
        ctypes.CDLL(None).syncfs(seal.fileno())
        seal.write(_identity(home))


def _digest_and_sync(archive: Path) -> str:
    with archive.open("rb") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_record(record: Path, value: Any) -> None:
    record.parent.mkdir(exist_ok=True)
    with (partial := record.with_suffix(".partial")).open("w") as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    partial.rename(record)
