"""Writes files as a tar archive, and an overlay's changes as an OCI layer."""

from __future__ import annotations

import os
import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from forkgym.runtimes.oci.worker.source_files import IgnoreRules, walk

WHITEOUT, OPAQUE_WHITEOUT = ".wh.", ".wh..wh..opq"
XATTR_HEADER = "SCHILY.xattr."


def is_portable(xattr: str) -> bool:
    """Return whether an extended attribute belongs to the file, and not to this machine."""
    kept = ("user.", "security.capability", "system.posix_acl_")
    return xattr.startswith(kept) and not xattr.startswith("user.overlay.")


def write_tar(
    archive: Path,
    files: Iterable[tuple[str, Path | None]],
    *,
    owner: Callable[[int], int] = int,
    xattrs: bool = True,
) -> None:
    """Write each path under its name, and None as an empty file. `owner` translates ids."""
    with tarfile.TarFile(archive, "w", copybufsize=1 << 20) as tar:
        for name, path in files:
            if path is None:
                tar.addfile(tarfile.TarInfo(name))
                continue
            member = tar.gettarinfo(path, name)
            member.uid, member.gid = owner(member.uid), owner(member.gid)
            member.uname = member.gname = ""
            member.mtime = int(member.mtime)
            if xattrs:
                member.pax_headers = _xattr_headers(path)
            if member.isreg():
                with path.open("rb") as content:
                    tar.addfile(member, content)
            else:
                tar.addfile(member)


def layer_files(changes: Path) -> Iterator[tuple[str, Path | None]]:
    """Yield the entries of an overlay's upper folder, with its deletions as OCI's whiteouts."""
    for name in filter(None, walk(changes, "", IgnoreRules())):
        path = changes / name
        status, (folder, last) = path.lstat(), posixpath.split(name)
        if last.startswith(WHITEOUT):
            raise ValueError(f"a layer cannot hold /{name}, since {WHITEOUT} marks a deletion")
        if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:
            yield posixpath.join(folder, WHITEOUT + last), None
            continue
        yield name, path
        if stat.S_ISDIR(status.st_mode) and _is_opaque(path):
            yield f"{name}/{OPAQUE_WHITEOUT}", None


def _is_opaque(folder: Path) -> bool:
    marker = "user.overlay.opaque"
    return marker in os.listxattr(folder) and os.getxattr(folder, marker) == b"y"


def _xattr_headers(path: Path) -> dict[str, str]:
    return {
        XATTR_HEADER + name: os.fsdecode(os.getxattr(path, name, follow_symlinks=False))
        for name in filter(is_portable, os.listxattr(path, follow_symlinks=False))
    }
