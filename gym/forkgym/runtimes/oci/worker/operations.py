"""Carries out one operation on layers, as the containers' root user.

A layer is always written through an overlay of the layers under it, with that overlay as our root.
So the kernel records deletions, and no path or link in an archive can reach the host's files.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import subprocess
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from forkgym.runtimes.oci.worker.copy_instruction import place_sources
from forkgym.runtimes.oci.worker.package_index import write_package_index
from forkgym.runtimes.oci.worker.source_files import IgnoreRules, find_sources
from forkgym.runtimes.oci.worker.tar_extraction import (
    Extraction,
    apply_layer,
    decompressed,
    remove,
)
from forkgym.runtimes.oci.worker.tar_writing import layer_files, write_tar

CLONE_NEWNS, CLONE_NEWPID, SET_NO_NEW_PRIVILEGES = 0x20000, 0x20000000, 38
libc = ctypes.CDLL(None, use_errno=True)


def unpack(lower: list[str], archive: str, digest: str, target: str) -> None:
    """Make the layer `target` from an OCI layer, whose content must have the SHA-256 `digest`."""
    extraction = Extraction()
    with decompressed(Path(archive)) as stream, _inside_new_layer(lower, target):
        reader = _HashingReader(stream)
        with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r|") as tar:
            apply_layer(tar, extraction)
        while reader.read(1 << 16):
            pass
    if (found := reader.hash.hexdigest()) != digest:
        raise ValueError(f"its content has the digest {found}, and should have {digest}")
    if paths := extraction.with_unmapped_ids:
        print(f"{len(paths)} files, such as {paths[0]}, belong to root here, because their owners")
        print("are outside this user's range in /etc/subuid.")


def pack(folder: str, archive: str) -> None:
    """Write the layer `folder` as an OCI layer. `archive` stays empty if nothing has changed."""
    if os.listdir(folder):
        write_tar(Path(archive), layer_files(Path(folder)))


def export(lower: list[str], patterns: list[str], archive: str) -> None:
    """Write the files of an image that `patterns` name, for `copy`."""
    root = _mount_overlay(lower, "unused")
    write_tar(Path(archive), find_sources(root, patterns, IgnoreRules()))


def flatten(lower: list[str], archive: str) -> None:
    """Write all the files of an image as one OCI layer."""
    pack(str(_mount_overlay(lower, "unused")), archive)


def copy(lower: list[str], sources: str, target: str, archive: str, **placement: Any) -> None:
    """Make the layer `target` by copying from the archive `sources`, and pack it."""
    with tarfile.open(sources, "r:") as tar, _inside_new_layer(lower, target):
        place_sources(tar, **placement)
    pack(target, archive)


def bootstrap(command: list[str], files: dict[str, str], target: str, archive: str) -> None:
    """Run `command`, which fills `target`, add executable `files`, and pack the result."""
    _checked(libc.unshare(CLONE_NEWNS | CLONE_NEWPID))  # Its mounts and processes end with it.
    # `mount` is setuid to the host's root, who has no power in this namespace.
    _checked(libc.prctl(SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    if subprocess.call(command):
        raise ValueError(f"{command[0]} failed")
    for name in ("etc/hostname", "etc/resolv.conf"):  # These were copied from the host.
        remove(f"{target}/{name}")
    _write_scripts(target, files)
    pack(target, archive)


def assemble_mirror(
    parts: list[str], wheels: list[str], files: dict[str, str], target: str
) -> None:
    """Write executable `files` to `target`, link `parts` and `wheels` into it, and index it."""
    os.mkdir(target)
    _write_scripts(target, files)
    for source in (*filter(os.path.exists, wheels), *(f"{part}/." for part in parts)):
        subprocess.run(["cp", "-al", "--remove-destination", source, target], check=True)
    write_package_index(Path(target, "wheels"), Path(target, "simple"))


OPERATIONS: dict[str, Callable[..., None]] = {
    operation.__name__: operation
    for operation in (unpack, pack, export, flatten, copy, bootstrap, assemble_mirror)
}


class _HashingReader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.hash = stream, hashlib.sha256()

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.hash.update(data)
        return data


def _write_scripts(folder: str, files: dict[str, str]) -> None:
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
        Path(folder, name).chmod(0o755)


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount_overlay(lower: list[str], upper: str) -> Path:
    """Mount `upper` over `lower`, for this process only, and return the folder that shows both."""
    _checked(libc.unshare(CLONE_NEWNS))
    for folder in (upper, "work", "merged", "empty"):
        os.mkdir(folder)
    for number, layer in enumerate(lower):  # Short names keep the options within one page.
        os.symlink(layer, str(number))
    names = ":".join([*map(str, reversed(range(len(lower)))), "empty"])
    options = f"lowerdir={names},upperdir={upper},workdir=work,userxattr,volatile"
    if libc.mount(b"overlay", b"merged", b"overlay", 0, options.encode()):
        raise ValueError(
            f"an overlay cannot be mounted in {os.getcwd()} ({os.strerror(ctypes.get_errno())}), "
            "so set --cache-dir to a folder on a local file system that is no overlay itself"
        )
    return Path("merged").absolute()


@contextlib.contextmanager
def _inside_new_layer(lower: list[str], target: str) -> Iterator[None]:
    root = _mount_overlay(lower, "upper")
    host, here = os.open("/", os.O_PATH), os.getcwd()
    os.chroot(root)
    os.chdir("/")
    try:
        yield
    finally:
        os.chdir(host)
        os.chroot(".")
        os.chdir(here)
    _checked(libc.umount2(bytes(root), 2))
    os.rename("upper", target)


def main(request_file: str) -> None:
    """Carry out the request in this JSON file. Its folder is ours to work in."""
    request = json.loads(Path(request_file).read_text())
    os.chdir(os.path.dirname(request_file))
    os.umask(0o022)
    try:
        OPERATIONS[request.pop("operation")](**request)
    except (ValueError, OSError, EOFError, tarfile.TarError, zlib.error) as error:
        sys.exit(str(error))
    finally:
        with contextlib.suppress(OSError):
            libc.umount2(b"merged", 2)
            for name in ("work", "merged", "empty", "unused", "upper"):
                remove(name)
