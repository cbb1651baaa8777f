"""Defines `ImageStore`, through which an environment gets its container images."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.container.image import ContainerImage
from forkgym.runtimes.oci import debian_base
from forkgym.runtimes.oci.aliases import find_alias
from forkgym.runtimes.oci.build_steps import (
    DEFAULT_TIMEOUT,
    Command,
    Placement,
    add_command,
    add_files,
    host_sources,
)
from forkgym.runtimes.oci.dockerfile.builder import DockerfileBuild
from forkgym.runtimes.oci.dockerfile.parser import read_dockerfile
from forkgym.runtimes.oci.importing import import_path, pull
from forkgym.runtimes.oci.layer_cache import LayerCache
from forkgym.runtimes.oci.offline.mirror import OfflinePackages, make_mirror
from forkgym.runtimes.oci.stored_image import DEFAULT_PATH, StoredImage
from forkgym.runtimes.oci.worker.source_files import NAMED_FILE, IgnoreRules, find_sources


@contextlib.contextmanager
def _explaining_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GymError(f"Could not build an image: {error}.") from None


class ImageStore:
    """Builds images once, into layers under `cache_dir` that all tasks and processes share.

    `aliases` maps the name of an image, in which `*` matches anything, to another name or a path.
    """

    def __init__(self, cache_dir: Path, aliases: Mapping[str, str] | None = None) -> None:
        self._cache_dir = Path(cache_dir).expanduser().absolute()
        self._cache = LayerCache(self._cache_dir)
        self._aliases = {name: str(target) for name, target in (aliases or {}).items()}

    async def get(self, image: str | Path) -> ContainerImage:
        """Return an image by its name, or from the `Path` of an archive or a folder.

        A string is never taken as a path, so a task cannot name the host's files as its image.
        """
        with _explaining_file_errors():
            return await self._runnable(await self._find(image))

    async def build(
        self,
        context: Path,
        *,
        dockerfile: Path | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> ContainerImage:
        """Build the Dockerfile in the folder `context`. Each RUN may use `timeout` seconds."""
        context = Path(context).absolute()
        path = context / (dockerfile or "Dockerfile")
        build = DockerfileBuild(self._cache, self._find, context, path, build_args or {}, timeout)
        with _explaining_file_errors():
            return await self._runnable(await build.image(target))

    async def derive(
        self,
        image: ContainerImage,
        script: str,
        files: Mapping[str, Path] | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> ContainerImage:
        """Return `image` after copying `files` to their paths and running `script` as root."""
        stored = replace(self._stored(image), user="")
        with _explaining_file_errors():
            for destination, source in (files or {}).items():
                placement = Placement(posixpath.join(stored.workdir, destination))
                sources = await host_sources(await asyncio.to_thread(_all_of, Path(source)))
                stored = await add_files(self._cache, stored, sources, placement, f"COPY {source}")
            if script.strip():
                place = f"The script `{' '.join(script.split())[:60]}`"
                command = Command(("/bin/sh", "-c", script), place, timeout=timeout)
                stored = await add_command(self._cache, stored, command)
            return await self._runnable(replace(stored, user=image.user))

    async def offline_packages(
        self,
        image: ContainerImage,
        scripts: Sequence[Path],
        *,
        files: Mapping[str, Path] | None = None,
        env: Mapping[str, str] | None = None,
        name: str = "packages",
        including: OfflinePackages | None = None,
    ) -> OfflinePackages:
        """Download what `scripts` install with apt, pip or uv, so that they can run offline.

        `files` maps the container's folders that they read, such as /tests, to the host's. Nothing
        of those folders or of the scripts is kept. The wheels of `including` are added, which
        lets a verifier install a project again that the policy has made with them.
        """
        folders = {inside: Path(host) for inside, host in (files or {}).items()}
        paths = list(map(Path, scripts))
        with _explaining_file_errors():
            stored = self._stored(image)
            return await make_mirror(
                self._cache, stored, paths, folders, env or {}, name, including
            )

    async def _find(self, image: str | Path) -> StoredImage:
        if isinstance(image, str):
            aliases = self._aliases
            if image.partition(":")[0] == debian_base.NAME:  # Other aliases may lead to it.
                aliases = {k: v for k, v in aliases.items() if k.startswith(debian_base.NAME)}
            if alias := find_alias(image, aliases):
                # The alias may be a Dockerfile that starts from the very name that it replaces.
                others = {k: v for k, v in self._aliases.items() if k != alias[0]}
                return await ImageStore(self._cache_dir, others)._load(alias[1])
        return await self._load(image)

    async def _load(self, image: str | Path) -> StoredImage:
        if isinstance(image, str):
            name, _, tag = image.partition(":")
            if name == debian_base.NAME:
                return await debian_base.debian_base(self._cache, tag)
            return await pull(self._cache, image)
        path = image.expanduser().resolve()
        file = path / "Dockerfile" if path.is_dir() else path
        if file.exists() and "dockerfile" in file.name.lower():
            build = DockerfileBuild(self._cache, self._find, file.parent, file, {}, DEFAULT_TIMEOUT)
            return await build.image(None)
        return await import_path(self._cache, path)

    async def _runnable(self, stored: StoredImage) -> ContainerImage:
        stored = await self._cache.within_depth(stored)
        image = await self._cache.runnable(stored)

        async def record() -> StoredImage:
            return stored

        await self._cache.image(image.id, record)
        return image

    def _stored(self, image: ContainerImage) -> StoredImage:
        """Return the layers of an image that this cache gave, with its settings as they now are."""
        if not self._cache.has_record(image.id):
            raise BadRequest("The image must come from an ImageStore with the same cache folder.")
        stored = StoredImage.from_json(self._cache.recorded(image.id))
        env = {"PATH": DEFAULT_PATH, **image.env}
        return replace(stored, env=env, workdir=image.workdir, user=image.user)


def check_dockerfile(path: Path) -> None:
    """Raise `BadRequest`, with the line, if the Dockerfile uses anything that we cannot build."""
    read_dockerfile(Path(path))


def _all_of(source: Path) -> list[tuple[str, Path]]:
    if source.is_dir():
        return find_sources(source, ["."], IgnoreRules())
    return [(f"{NAMED_FILE}/{source.name}", source.resolve(strict=True))]
