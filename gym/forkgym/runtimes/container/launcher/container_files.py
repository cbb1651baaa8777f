"""Reads and writes a container's files and users for the service, with none of its programs."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from . import file_trees
from .linux import FOLDER, closing, open_inside

MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES, MAX_TABLE_BYTES = 16 << 20, 1000, 1 << 20

User = tuple[int, int, list[int], str]
"""A user has a uid, a gid, further groups and a home folder."""


def read_file(root: int, path: str, max_bytes: int) -> bytes:
    with open(_open_regular(root, path, os.O_RDONLY), "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > max_bytes:
            raise OSError(errno.EFBIG, f"The file has more than {max_bytes:,} bytes")
        return file.read(size)


def write_file(root: int, path: str, data: bytes, mode: int, user: User) -> None:
    make_folders(root, path.rpartition("/")[0], user)
    with open(_open_regular(root, path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.truncate()
        file.write(data)
        file.flush()
        os.chown(file.fileno(), *user[:2])
        os.chmod(file.fileno(), mode)


def make_folders(root: int, path: str, user: User) -> None:
    above = "/"
    for name in filter(None, path.split("/")):
        with (
            closing(open_inside(root, above, FOLDER)) as parent,
            contextlib.suppress(FileExistsError),
        ):
            os.mkdir(name, 0o755, dir_fd=parent)
            os.chown(name, *user[:2], dir_fd=parent, follow_symlinks=False)
        above += f"{name}/"


def collect(folder: int, path: str) -> dict[str, bytes]:
    """Return the regular files below `folder` that fit, the highest and smallest first."""
    found = sorted(
        (len(cursor.names), status.st_size, "/".join([*cursor.names, name]))
        for cursor, name, status in file_trees.walk(folder)
        if status and stat.S_ISREG(status.st_mode) and len(cursor.names) < 8
    )
    files, room = {}, MAX_COLLECTED_BYTES
    for _, size, name in found[:MAX_COLLECTED_FILES]:
        with contextlib.suppress(OSError):
            files[f"{path}/{name}"] = read_file(folder, name, room)
            room -= size
    return files


def find_user(root: int, wanted: str, ids: int) -> User:
    """Look up `NAME[:GROUP]` as Docker does, or raise `LookupError`."""
    name, _, group = wanted.partition(":")
    name = "0" if name in ("", "root") else name
    groups = _table(root, "/etc/group", 4)
    rows = (row for row in _table(root, "/etc/passwd", 6) if row[3].isdecimal())
    if row := next((row for row in rows if name in (row[0], row[2])), None):
        name, uid, gid, home = row[0], int(row[2]), int(row[3]), row[5]
    elif name.isdecimal():
        uid, gid, home = int(name), 0, "/root" if name == "0" else "/"
    else:
        raise LookupError(f"The container's /etc/passwd has no user {name!r}.")
    further = [int(row[2]) for row in groups if name in row[3].split(",") and not group]
    if group:
        number = next((row[2] for row in groups if row[0] == group), group)
        if not number.isdecimal():
            raise LookupError(f"The container's /etc/group has no group {group!r}.")
        gid = int(number)
    if uid == 0 and not group:
        gid = 0  # No edit of /etc/passwd may keep root's commands from starting.
    if max(uid, gid) >= ids:
        raise LookupError(
            f"The user {wanted!r} needs the id {max(uid, gid)}, and containers here have {ids:,} "
            "id(s). Install newuidmap, and give the service's user 65,536 ids in /etc/subuid and "
            "/etc/subgid."
        )
    return uid, gid, [each for each in further if each < ids][:1000], home[:1000]


def _table(root: int, path: str, columns: int) -> list[list[str]]:
    try:
        text = os.fsdecode(read_file(root, path, MAX_TABLE_BYTES).replace(b"\0", b""))
    except OSError:
        return []
    rows = (line.split(":") for line in text.splitlines() if len(line) < 4000)
    return [row for row in rows if len(row) >= columns and row[2].isdecimal()]


def is_kernels(status: os.stat_result) -> bool:
    """Return whether a file is in /proc or /sys. If a host refuses /sys, it is a plain folder."""
    device = status.st_dev
    return device != os.stat("/").st_dev and device in (
        os.stat(p).st_dev for p in ("/proc", "/sys")
    )


def _open_regular(root: int, path: str, flags: int) -> int:
    """Open a regular file. Those in /proc and /sys are refused, as they show the init's view."""
    file = open_inside(root, path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    status = os.fstat(file)
    if stat.S_ISREG(status.st_mode) and not is_kernels(status):
        return file
    os.close(file)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    raise OSError(errno.EINVAL, "Not a regular file")
