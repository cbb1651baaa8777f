"""Reads and writes one file, link or folder with its metadata, to carry it between containers."""

from __future__ import annotations

import os
import stat

from . import container_files, file_trees
from .container_files import User
from .linux import FOLDER, closing, open_inside
from .messages import Message


def read(root: int, path: str, max_bytes: int, follows_link: bool) -> Message:
    """Describe an entry. Its content is a file's bytes, a link's target or a folder's names."""
    with closing(open_inside(root, path, os.O_PATH | os.O_NOFOLLOW * (not follows_link))) as found:
        status = os.fstat(found)
        content: bytes | str | list[str] | None = None
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink("", dir_fd=found)
        elif stat.S_ISREG(status.st_mode):
            content = container_files.read_file(root, path, max_bytes)
        elif stat.S_ISDIR(status.st_mode) and not container_files.is_kernels(status):
            with closing(os.open(".", FOLDER, dir_fd=found)) as folder:
                content = sorted(os.listdir(folder))
    owner, times = (status.st_uid, status.st_gid), (status.st_atime_ns, status.st_mtime_ns)
    return {"content": content, "mode": status.st_mode, "owner": owner, "times": times}


def write(root: int, path: str, entry: Message, user: User, follows_link: bool) -> None:
    """Put what `read` returned in the place of what is at `path`. Two folders are merged."""
    if follows_link:
        path = os.path.realpath(path)
    above, name = os.path.split(path)
    name, content = name or ".", entry["content"]
    container_files.make_folders(root, above, user)
    with closing(open_inside(root, above, FOLDER)) as parent:
        if not (isinstance(content, list) and _is_folder(parent, name)):
            file_trees.remove(parent, name)
        if isinstance(content, str):
            os.symlink(content, name, dir_fd=parent)
            os.chown(name, *entry["owner"], dir_fd=parent, follow_symlinks=False)
            return
        if isinstance(content, list):
            made = file_trees.make_folder(parent, name)
        else:
            made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
    with closing(made):
        if isinstance(content, bytes):
            with open(made, "wb", closefd=False) as file:
                file.write(content)
        os.chown(made, *entry["owner"])
        os.chmod(made, stat.S_IMODE(entry["mode"]))
        os.utime(made, ns=entry["times"])


def _is_folder(parent: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return False
