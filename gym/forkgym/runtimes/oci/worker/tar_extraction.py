"""Extracts tar archives into `/`. The caller has changed its root, so no link can lead out."""

from __future__ import annotations

import bz2
import contextlib
import errno
import gzip
import lzma
import os
import posixpath
import shutil
import stat
import subprocess
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from forkgym.runtimes.oci.worker.tar_writing import (
    OPAQUE_WHITEOUT,
    WHITEOUT,
    XATTR_HEADER,
    is_portable,
)

DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@contextlib.contextmanager
def decompressed(archive: Path) -> Iterator[IO[bytes]]:
    """Open an archive, whatever its compression."""
    with archive.open("rb") as file:
        start = os.pread(file.fileno(), 8, 0)
        if not start.startswith(ZSTD_MAGIC):
            opener = next((v for k, v in DECOMPRESSORS.items() if start.startswith(k)), None)
            yield opener(file) if opener else file
            return
        if not shutil.which("zstd"):
            raise ValueError("the archive is compressed with zstd, so install the program zstd")
        with subprocess.Popen(["zstd", "-dcq"], stdin=file, stdout=subprocess.PIPE) as zstd:
            assert zstd.stdout
            yield zstd.stdout


def path_inside(folder: str, name: str) -> str:
    """Return the path of the archive's entry `name` under `folder`, which it must not leave."""
    relative = posixpath.normpath(name.lstrip("/"))
    if relative.partition("/")[0] == "..":
        raise ValueError(f"the archive has the path {name}, which leaves its folder")
    return posixpath.normpath(posixpath.join(folder, relative))


class Extraction:
    """Writes the entries of one archive. Call `finish` after the last one.

    `owner` and `mode` replace those of the entries. With `follow`, a folder is merged into a link
    to a folder, as COPY does, and otherwise replaces the link, as a layer does.
    """

    def __init__(
        self, *, owner: tuple[int, int] | None = None, mode: int | None = None, follow: bool = False
    ) -> None:
        self._owner, self._mode, self._follow = owner, mode, follow
        self._folder_times: dict[str, float] = {}
        self.with_unmapped_ids: list[str] = []

    def write(self, tar: tarfile.TarFile, member: tarfile.TarInfo, path: str, link: str) -> None:
        """Write `member` at `path`. If it is a hard link, `link` is the path of its target."""
        if path == "/" or member.ischr() or member.isblk():
            return  # A container gets its own /dev.
        self.make_folder(posixpath.dirname(path))
        if member.isdir() and os.path.isdir(path) and (self._follow or not os.path.islink(path)):
            path = os.path.realpath(path)
        elif member.islnk() and link == path:
            return
        else:
            remove(path)
            _create(tar, member, path, link)
        if not member.islnk():
            self._set_attributes(member, path)

    def make_folder(self, path: str) -> None:
        """Create `path` and its parents, where they are missing."""
        if not os.path.isdir(path):
            path = os.path.realpath(path)
            self.make_folder(posixpath.dirname(path))
            os.mkdir(path, 0o755)
            self._with_ids(os.lchown, path, *self._owner or (0, 0))

    def finish(self) -> None:
        for path, time in self._folder_times.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.utime(path, (time, time), follow_symlinks=False)

    def _with_ids(self, call: Callable[..., None], path: str, *arguments: Any) -> None:
        """Make a call that names users or groups, which our id range may not reach."""
        try:
            call(path, *arguments)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.with_unmapped_ids.append(path)

    def _set_attributes(self, member: tarfile.TarInfo, path: str) -> None:
        self._with_ids(os.lchown, path, *self._owner or (member.uid, member.gid))
        if not member.issym():
            os.chmod(path, member.mode if self._mode is None else self._mode)
            for header, value in member.pax_headers.items():
                name = header.removeprefix(XATTR_HEADER)
                if name != header and is_portable(name):
                    self._with_ids(os.setxattr, path, name, os.fsencode(value))
        if member.isdir():
            self._folder_times[path] = member.mtime
        else:
            os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def apply_layer(tar: tarfile.TarFile, extraction: Extraction) -> None:
    """Apply an OCI layer. Its whiteouts delete only what lower layers hold, wherever they stand."""
    written: set[str] = set()
    for member in tar:
        path = path_inside("/", member.name)
        folder, name = posixpath.split(path)
        if name == OPAQUE_WHITEOUT:
            extraction.make_folder(folder)
            for child in os.listdir(folder):
                _remove_inherited(posixpath.join(folder, child), written)
        elif name.startswith(WHITEOUT):
            if name[len(WHITEOUT) :] in ("", ".", ".."):
                raise ValueError(f"the archive has the whiteout {member.name}, which names no file")
            _remove_inherited(posixpath.join(folder, name[len(WHITEOUT) :]), written)
            continue
        else:
            link = path_inside("/", member.linkname) if member.islnk() else ""
            extraction.write(tar, member, path, link)
        while path not in written:
            written.add(path)
            path = posixpath.dirname(path)
    extraction.finish()


def remove(path: str) -> None:
    """Remove whatever is at `path`, if anything."""
    try:
        os.unlink(path)
    except IsADirectoryError:
        shutil.rmtree(path)
    except (FileNotFoundError, NotADirectoryError):
        pass


def _remove_inherited(path: str, written: set[str]) -> None:
    if path not in written:
        remove(path)
    elif os.path.lexists(path) and stat.S_ISDIR(os.lstat(path).st_mode):
        for child in os.listdir(path):
            _remove_inherited(posixpath.join(path, child), written)


def _create(tar: tarfile.TarFile, member: tarfile.TarInfo, path: str, link: str) -> None:
    if member.isdir():
        os.mkdir(path)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        os.link(link, path, follow_symlinks=False)
    elif member.isfifo():
        os.mkfifo(path)
    elif content := tar.extractfile(member):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file)
