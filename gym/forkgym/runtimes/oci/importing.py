"""Imports an image from a registry, an archive or a folder."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import os
import platform
import posixpath
import re
import tarfile
from pathlib import Path
from typing import Any

from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.oci.build_subprocesses import require_program, run_program
from forkgym.runtimes.oci.layer_cache import LayerCache
from forkgym.runtimes.oci.stored_image import DEFAULT_PATH, Layer, StoredImage, key_of
from forkgym.runtimes.oci.worker.source_files import IgnoreRules, walk
from forkgym.runtimes.oci.worker.tar_writing import write_tar

log = logging.getLogger("forkgym")

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
IMAGE_NAME = re.compile(r"\w[\w.:/-]*(@sha256:[0-9a-f]{64})?")
LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?/")
SIGNATURE_POLICIES = ("/etc/containers/policy.json", "~/.config/containers/policy.json")


async def pull(cache: LayerCache, name: str) -> StoredImage:
    """Return the image that `name` had in its registry when this cache first asked for it."""
    if not IMAGE_NAME.fullmatch(name):
        raise BadRequest(f"{name!r} is not the name of an image.")

    async def make() -> StoredImage:
        log.info("Pulling the image %s. This happens once.", name)
        source = "docker://" + re.sub(r":[\w.-]+@", "@", name)  # skopeo takes no tag with a digest.
        failure = f"Could not pull {name}. If its registry is out of reach, give it an alias"
        async with cache.scratch() as scratch:
            return await _copy(cache, source, scratch, failure, tls=not LOOPBACK.match(name))

    return await cache.image(key_of("pull", name, ARCHITECTURE), make)


async def import_path(cache: LayerCache, path: Path) -> StoredImage:
    """Import an OCI folder, an OCI or docker archive, or a root file system as a folder or tar."""
    if not path.exists():
        raise BadRequest(f"There is no image at {path}.")

    async def make() -> StoredImage:
        log.info("Importing the image %s. This happens once.", path)
        transport = await asyncio.to_thread(_transport, path)
        if not transport:
            return await _root_file_system(cache, path, key)
        async with cache.scratch() as scratch:
            (link := scratch / "source").symlink_to(path)  # skopeo cuts a path at its first colon.
            return await _copy(cache, f"{transport}:{link}", scratch, f"Could not import {path}")

    version = await asyncio.to_thread(_version, path)
    key = await cache.remember(
        key_of("content", version), lambda: asyncio.to_thread(_content_key, path, version)
    )
    return await cache.image(key, make)


def _version(path: Path) -> str:
    """Return a key that changes with the files at `path`, without reading them."""
    names = walk(path, "", IgnoreRules()) if path.is_dir() else [""]
    statuses = ((name, (path / name).lstat()) for name in names)
    return key_of(str(path), [(name, s.st_size, s.st_ctime_ns) for name, s in statuses])


def _content_key(path: Path, version: str) -> str:
    """Return a key that a copy of the image has too, so that a copied cache needs no skopeo."""
    for file in (path, path / "index.json", path / "manifest.json"):
        if file.is_file():
            with file.open("rb") as content:
                return key_of("import", hashlib.file_digest(content, "sha256").hexdigest())
    return key_of("import", version)


def _transport(path: Path) -> str:
    """Return skopeo's name for the form of the image, or "" for a root file system."""
    if path.is_dir():
        names = set(os.listdir(path))
        transport = "oci" if "oci-layout" in names else "dir" if "manifest.json" in names else ""
    else:
        try:
            with tarfile.open(path) as tar:
                names = {
                    posixpath.normpath(name.lstrip("/")).partition("/")[0]
                    for name in tar.getnames()
                }
        except (tarfile.TarError, EOFError, OSError):
            raise BadRequest(
                f"{path} is not a complete tar archive, plain or with gzip, bzip2 or xz."
            ) from None
        markers = {"manifest.json": "docker-archive", "oci-layout": "oci-archive"}
        transport = next((markers[name] for name in markers if name in names), "")
    if not transport and not names & {"bin", "usr", "etc"}:
        raise BadRequest(f"{path} holds no Dockerfile, no image and no root file system.")
    return transport


async def _root_file_system(cache: LayerCache, path: Path, version: str) -> StoredImage:
    def write(archive: Path) -> None:
        if path.is_dir():
            files = ((name, path / name) for name in walk(path, "", IgnoreRules()) if name)
            write_tar(archive, files, owner=_owner_in_image)
            return
        with tarfile.open(path) as tar, archive.open("wb") as plain:
            assert tar.fileobj
            tar.fileobj.seek(0)
            while data := tar.fileobj.read(1 << 20):
                plain.write(data)

    return await cache.add_layer(
        StoredImage(), ("root", version), lambda _, archive: asyncio.to_thread(write, archive)
    )


def _owner_in_image(host_id: int) -> int:
    """Give root what the user owns, since a user who unpacks a root file system owns all of it."""
    return 0 if host_id in (os.getuid(), os.getgid()) or host_id > 65535 else host_id


async def _copy(
    cache: LayerCache, source: str, scratch: Path, failure: str, tls: bool = True
) -> StoredImage:
    """Copy an image's archives into the cache. skopeo checks them, and skips those that we have."""
    skopeo = [require_program("skopeo", "Importing an image"), "--tmpdir", str(scratch)]
    if not any(Path(file).expanduser().exists() for file in SIGNATURE_POLICIES):
        skopeo.append("--insecure-policy")  # This means no signature rules, as in Docker.
    layout = scratch / "layout"
    copy = ["copy", "--quiet", "--remove-signatures", "--retry-times=3"]
    copy += ["--dest-oci-accept-uncompressed-layers", f"--dest-shared-blob-dir={cache.blobs}"]
    # The image's own configuration has Docker's SHELL and ONBUILD, which OCI's form leaves out.
    inspect = ["inspect", "--config", "--raw", "--retry-times=3"]
    if not tls:
        copy.append("--src-tls-verify=false")
        inspect.append("--tls-verify=false")
    output = await run_program([*skopeo, *inspect, source], failure)
    config = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    if (built_for := config.get("architecture") or ARCHITECTURE) != ARCHITECTURE:
        raise BadRequest(f"{failure}: it is built for {built_for}, and this is {ARCHITECTURE}.")
    await run_program([*skopeo, *copy, source, f"oci:{layout}:image"], failure)
    index = json.loads((layout / "index.json").read_bytes())
    manifest = json.loads(
        (cache.blobs / "sha256" / _hex(index["manifests"][0]["digest"])).read_bytes()
    )
    contents = config["rootfs"]["diff_ids"] or []
    if len(contents) != len(manifest["layers"]):
        raise GymError(f"{failure}: its manifest and its configuration list different layers.")
    layers = tuple(
        Layer(_hex(layer["digest"]), _hex(content))
        for layer, content in zip(manifest["layers"], contents, strict=True)
    )
    await cache.folders(layers)  # Unpacking checks each layer, so a bad image is never recorded.
    return _with_settings(layers, config.get("config") or {})


def _hex(digest: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise BadRequest(f"The image has the digest {digest!r}. Only SHA-256 is supported.")
    return digest.removeprefix("sha256:")


def _with_settings(layers: tuple[Layer, ...], settings: dict[str, Any]) -> StoredImage:
    variables = (line.partition("=") for line in settings.get("Env") or [])
    return StoredImage(
        layers=layers,
        env={"PATH": DEFAULT_PATH} | {name: value for name, _, value in variables},
        workdir=settings.get("WorkingDir") or "/",
        user=settings.get("User") or "",
        entrypoint=tuple(settings.get("Entrypoint") or ()),
        cmd=tuple(settings.get("Cmd") or ()),
        shell=tuple(settings.get("Shell") or StoredImage.shell),
        has_onbuild=bool(settings.get("OnBuild")),
    )
