"""Gives one command mounts that no other process of its container can see, as a verifier needs."""

from __future__ import annotations

import contextlib
import os

from . import container_files, file_trees, linux, mounts
from .container_files import User
from .linux import FOLDER, closing
from .messages import Message


class PrivateMounts:
    """Holds what an `execute` request asks for. It is false if that is nothing."""

    def __init__(self, request: Message, host_mounts: int, size: int) -> None:
        self._request, self._host_mounts, self._size = request, host_mounts, size
        self._collected = {path: linux.detached_tmpfs(size) for path in request["collect"]}

    @staticmethod
    def paths_in(request: Message) -> list[str]:
        return [path for key in ("mounts", "copies", "collect") for path in request[key]]

    def __bool__(self) -> bool:
        return bool(self.paths_in(self._request) or self._request["files_of"])

    def enter(self, ids: int, default_user: User) -> User:
        """Move the new process into its own mount namespace, and return its user."""
        request, detached, sources = self._request, dict(self._collected), {}
        if self:
            namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
            if request["files_of"]:
                detached |= _binds_of(["/proc", *request["share"]])
            linux.call("setns", self._host_mounts, linux.NEW_MOUNTS)
            detached |= {to: mounts.read_only_bind(path) for to, path in request["mounts"].items()}
            sources = {to: os.open(path, FOLDER) for to, path in request["copies"].items()}
            if request["files_of"]:
                namespace = os.open(f"/proc/{request['files_of']}/ns/mnt", os.O_RDONLY)
            linux.call("setns", namespace, linux.NEW_MOUNTS)
            linux.call("unshare", linux.NEW_MOUNTS)
        root, name = os.open("/", FOLDER), request["user"]
        user = default_user if name is None else container_files.find_user(root, name, ids)
        for path, source in sources.items():
            detached[path] = linux.detached_tmpfs(self._size)
            file_trees.copy_into(source, detached[path], user[:2])
        mounts.attach_all(root, detached)
        return user

    def finish(self) -> dict[str, bytes]:
        """Return the collected files, and let go of their folders."""
        files: dict[str, bytes] = {}
        while self._collected:
            path, folder = self._collected.popitem()
            with closing(folder):
                files |= container_files.collect(folder, path)
        return files


def _binds_of(paths: list[str]) -> dict[str, int]:
    binds = {}
    with closing(os.open("/", FOLDER)) as root:
        for path in paths:
            with contextlib.suppress(OSError):  # The policy may have left no folder there.
                folder = linux.open_inside(root, path, FOLDER, linux.NO_LINKS)
                binds[path] = linux.detached_bind(folder)
    return binds
