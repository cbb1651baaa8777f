"""Walks, copies and removes trees of files that the policy made.

Everything here works on descriptors and without recursion, so no link is followed and no tree is
too deep. A tree that broke a fork would let the policy turn its zero into a failure.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Container, Iterator

from .linux import FOLDER, closing

KEPT_OPEN = 64  # Deeper folders are reopened through "..", so that descriptors cannot run out.
OPAQUE = "user.overlay.opaque"
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
BLOCK = 4096


class Cursor:
    """A cursor is an open folder that moves down and up a tree."""

    def __init__(self, top: int) -> None:
        self.folder = os.open(".", FOLDER, dir_fd=top)
        self.names: list[str] = []
        self._parents: list[int] = []  # These are descriptors, and beyond KEPT_OPEN inode numbers.

    def down(self, name: str) -> None:
        parent, self.folder = self.folder, open_folder(self.folder, name)
        self.names.append(name)
        if len(self._parents) < KEPT_OPEN:
            self._parents.append(parent)
        else:
            with closing(parent):
                self._parents.append(os.fstat(parent).st_ino)

    def up(self) -> str:
        """Go to the parent, and return the name of the folder that was left."""
        parent = self._parents.pop()
        if len(self._parents) >= KEPT_OPEN:
            inode, parent = parent, os.open("..", FOLDER, dir_fd=self.folder)
            if os.fstat(parent).st_ino != inode:
                os.close(parent)
                raise FileNotFoundError(errno.ENOENT, "A folder was moved while it was read")
        os.close(self.folder)
        self.folder = parent
        return self.names.pop()

    def close(self) -> None:
        for folder in (self.folder, *self._parents[:KEPT_OPEN]):
            os.close(folder)


def open_folder(parent: int, name: str) -> int:
    return os.open(name, FOLDER | os.O_NOFOLLOW, dir_fd=parent)


def walk(top: int) -> Iterator[tuple[Cursor, str, os.stat_result | None]]:
    """Yield each entry below `top` with its status, while the cursor is at the entry's parent.

    A folder is yielded before its entries, and again after them with the status None.
    """
    with contextlib.closing(Cursor(top)) as cursor:
        pending = [os.listdir(cursor.folder)]
        while pending:
            if not pending[-1]:
                pending.pop()
                if pending:
                    yield cursor, cursor.up(), None
                continue
            name = pending[-1].pop()
            try:
                status = os.lstat(name, dir_fd=cursor.folder)
                yield cursor, name, status
                if stat.S_ISDIR(status.st_mode):
                    cursor.down(name)
                    pending.append(os.listdir(cursor.folder))
            except OSError as error:
                if error.errno not in GONE:
                    raise


def removal(parent: int, name: str) -> Iterator[None]:
    """Remove an entry and all below it, and yield after each, so that a caller can stop early."""
    try:
        os.unlink(name, dir_fd=parent)
    except FileNotFoundError:
        return
    except IsADirectoryError:
        with closing(open_folder(parent, name)) as top:
            for cursor, entry, status in walk(top):
                if status is None:
                    os.rmdir(entry, dir_fd=cursor.folder)
                elif not stat.S_ISDIR(status.st_mode):
                    os.unlink(entry, dir_fd=cursor.folder)
                yield
        os.rmdir(name, dir_fd=parent)


def remove(parent: int, name: str) -> None:
    for _ in removal(parent, name):
        pass


class Survey:
    """A survey measures a tree. Each entry counts as at least one block of disk space."""

    def __init__(self, top: int) -> None:
        self.entries = self.bytes = self.kept_entries = self.kept_bytes = 0
        self.kept: set[int] = set()
        """This holds the inodes of the files that must not be frozen, and of their folders.

        In a lower layer, the names of one file would come apart. A new link to a lower file also
        shows another inode, for which `git clone` of a local repository gives up.
        """
        self.has_git_index = False
        above: list[int] = []
        for cursor, name, status in walk(top):
            if status is None:
                continue
            self.entries += 1
            size = max(status.st_blocks * 512, BLOCK)
            if stat.S_ISDIR(status.st_mode):
                above[len(cursor.names) :] = [status.st_ino]
            elif not stat.S_ISCHR(status.st_mode) and (
                status.st_nlink > 1 or _holds_git_objects(cursor.names)
            ):
                folders = set(above[: len(cursor.names)]) - self.kept
                self.kept_entries += len(folders) + 1
                self.kept |= folders
                if status.st_ino in self.kept:
                    continue
                self.kept.add(status.st_ino)
                self.kept_bytes += size
            elif name == "index" and ".git" in cursor.names:
                self.has_git_index = True
            self.bytes += size


def _holds_git_objects(folder: list[str]) -> bool:
    return "objects" in folder and any(name.endswith(".git") for name in folder)


def mirror(
    source: int,
    target: int,
    place: Callable[[int, str, os.stat_result, int], None],
    only: Container[int] | None = None,
    owner: tuple[int, int] | None = None,
) -> None:
    """Repeat the folders of `source` in `target`, and have `place` put each other entry there.

    With `only`, just those inodes are repeated, for a layer above `source` that hides none of it.
    """
    skipped_below: int | None = None
    statuses = [os.fstat(source)]
    with contextlib.closing(Cursor(target)) as to:
        for cursor, name, status in walk(source) if only is None or only else ():
            if skipped_below is not None:
                if status is None and len(cursor.names) == skipped_below:
                    skipped_below = None
            elif status is None:
                with closing(open_folder(cursor.folder, name)) as original:
                    copy_metadata(original, statuses.pop(), to.folder, owner, only is None)
                to.up()
            elif only is not None and status.st_ino not in only:
                skipped_below = len(cursor.names) if stat.S_ISDIR(status.st_mode) else None
            elif stat.S_ISDIR(status.st_mode):
                os.mkdir(name, 0o700, dir_fd=to.folder)
                to.down(name)
                statuses.append(status)
            else:
                place(cursor.folder, name, status, to.folder)
        with closing(os.open(".", FOLDER, dir_fd=source)) as original:
            copy_metadata(original, statuses[0], to.folder, owner, only is None)


def copy_tree(source: int, parent: int, name: str, only: Container[int] | None = None) -> None:
    """Copy the folder `source` to the new folder `name`, with owners, times and hard links."""
    linked: set[int] = set()

    def place(folder: int, entry: str, status: os.stat_result, to: int) -> None:
        if status.st_nlink == 1 or stat.S_ISCHR(status.st_mode):
            copy_entry(folder, entry, status, to)
        elif status.st_ino in linked:
            os.link(
                str(status.st_ino), entry, src_dir_fd=links, dst_dir_fd=to, follow_symlinks=False
            )
        else:
            copy_entry(folder, entry, status, to)
            os.link(
                entry, str(status.st_ino), src_dir_fd=to, dst_dir_fd=links, follow_symlinks=False
            )
            linked.add(status.st_ino)

    with closing(make_folder(parent, f"{name}.links")) as links:
        try:
            with closing(make_folder(parent, name)) as target:
                mirror(source, target, place, only)
        finally:
            remove(parent, f"{name}.links")


def copy_into(source: int, target: int, owner: tuple[int, int] | None = None) -> None:
    """Copy the entries of `source` into the folder `target`. Hard links become separate files."""
    mirror(source, target, functools.partial(copy_entry, owner=owner), owner=owner)


def restore_into(source: int, target: int) -> None:
    """Copy a few entries into a folder that may have no room for more than the originals took."""
    first_copies: dict[int, int] = {}

    def place(folder: int, name: str, status: os.stat_result, to: int) -> None:
        if first := first_copies.get(status.st_ino):
            os.link(f"/proc/self/fd/{first}", name, dst_dir_fd=to)
            return
        copy_entry(folder, name, status, to)
        if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
            first_copies[status.st_ino] = opened.enter_context(
                closing(os.open(name, os.O_PATH, dir_fd=to))
            )

    with contextlib.ExitStack() as opened:
        mirror(source, target, place)


def make_folder(parent: int, name: str) -> int:
    """Open a folder, after making it if it is missing."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, 0o755, dir_fd=parent)
    return open_folder(parent, name)


def copy_entry(
    folder: int, name: str, status: os.stat_result, to: int, owner: tuple[int, int] | None = None
) -> None:
    """Copy an entry that is not a folder."""
    if stat.S_ISREG(status.st_mode):
        reading = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with (
            closing(os.open(name, reading, dir_fd=folder)) as original,
            closing(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=to)) as copy,
        ):
            _copy_data(original, status, copy)
            copy_metadata(original, status, copy, owner)
        return
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=folder), name, dir_fd=to)
    else:
        os.mknod(name, status.st_mode, status.st_rdev, dir_fd=to)
    os.chown(name, *(owner or (status.st_uid, status.st_gid)), dir_fd=to, follow_symlinks=False)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=to, follow_symlinks=False)


def copy_metadata(
    original: int,
    status: os.stat_result,
    copy: int,
    owner: tuple[int, int] | None = None,
    may_hide: bool = True,
) -> None:
    """Copy the owner, attributes, mode and times. `may_hide` keeps a replaced folder's mark."""
    os.chown(copy, *(owner or (status.st_uid, status.st_gid)))
    try:
        attributes = os.listxattr(original)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        attributes = []
    for name in attributes:
        if name == OPAQUE and may_hide:  # Without it, deleted files would come back.
            os.setxattr(copy, name, os.getxattr(original, name))
        elif not name.startswith("user.overlay."):
            with contextlib.suppress(OSError):  # The target or the host's policy may not allow it.
                os.setxattr(copy, name, os.getxattr(original, name))
    os.chmod(copy, stat.S_IMODE(status.st_mode))
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_data(original: int, status: os.stat_result, copy: int) -> None:
    if status.st_blocks * 512 >= status.st_size:
        _copy_range(original, copy, 0, status.st_size)
        return
    end = 0
    while True:  # The holes of a sparse file are skipped, as it may be far larger than the disk.
        try:
            start = os.lseek(original, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(original, start, os.SEEK_HOLE)
        _copy_range(original, copy, start, end)
    os.ftruncate(copy, status.st_size)


def _copy_range(original: int, copy: int, start: int, end: int) -> None:
    while start < end:
        try:  # On XFS and Btrfs, this shares the blocks.
            copied = os.copy_file_range(original, copy, end - start, start, start)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EINVAL, errno.ENOTSUP):
                raise
            os.lseek(copy, start, os.SEEK_SET)
            copied = os.sendfile(copy, original, start, end - start)
        if not copied:
            return
        start += copied
