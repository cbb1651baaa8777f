"""Checks this machine's disks, limits and port. It only looks at folders, and writes to none."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from forkgym.checking.environment_under_test import Broken
from forkgym.episodes.free_memory import CGROUPS, free_megabytes
from forkgym.storage.sqlite_store import RESERVED_BYTES
from forkgym_servers.doctor import gpus
from forkgym_servers.doctor.protocol import Check, warning
from forkgym_servers.doctor.setup_under_test import SetupUnderTest
from forkgym_servers.http_server import listen
from forkgym_servers.model import hardware

NAMES = ("disk", "limits", "port")

SHARED_MEMORY = Path("/dev/shm")
SHARED_MEMORY_BYTES = 10**9
COMFORTABLE_BYTES = 5 * 10**9
FILES_FOR_AN_EPISODE, PROCESSES_FOR_AN_EPISODE, FOR_THE_SERVICE = 4, 2, 256


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("disk", _disk, "Check that every mounted file system answers.")
    yield Check("limits", _limits, "Check that /proc and /sys/fs/cgroup can be read.")
    if not setup.is_ray_node:
        yield Check("port", _port, "Correct --host, --port or the key, as the error says.")


def existing_parent(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


async def _disk(setup: SetupUnderTest) -> str:
    runtime = setup.settings.runtime
    folders = {"--state-dir": runtime.state_dir, "--cache-dir": runtime.cache_dir}
    folders["TMPDIR"] = existing_parent(setup.scratch.parent)
    free = {
        flag: await asyncio.to_thread(_free_bytes, flag, folder) for flag, folder in folders.items()
    }
    is_local = not setup.settings.cluster.ray and hardware.has_gpu()
    visible = len(hardware.visible_gpus()) if is_local else 0
    if setup.starts_engines and gpus.gpus_of_a_replica(setup.settings.inference, visible) > 1:
        _check_shared_memory()
    seen = ", ".join(f"{count / 1e9:.1f} GB for {flag}" for flag, count in free.items())
    if low := [flag for flag, count in free.items() if count < COMFORTABLE_BYTES]:
        raise warning(f"There is only {seen}.", f"Free some room, or move {' and '.join(low)}.")
    return f"There is {seen}."


def _free_bytes(flag: str, folder: Path) -> int:
    parent = existing_parent(folder)
    if not parent.is_dir():
        raise Broken(f"{parent} is not a folder.", f"Choose another {flag}.")
    if not os.access(parent, os.W_OK | os.X_OK):
        # A cache that already holds everything may be read-only.
        is_usable = flag == "--cache-dir" and parent == folder
        raise (warning if is_usable else Broken)(
            f"This user cannot write to {parent}.", f"Allow that, or choose another {flag}."
        )
    disk = shutil.disk_usage(parent)
    if disk.free < min(RESERVED_BYTES, disk.total // 4):
        raise Broken(
            f"The disk of {folder} is nearly full, with {disk.free / 1e6:.0f} MB left.",
            f"Free some room, or choose another {flag}.",
        )
    return disk.free


def _check_shared_memory() -> None:
    """An engine with several GPUs passes messages between its processes through /dev/shm."""
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < SHARED_MEMORY_BYTES:
        raise Broken(
            f"{SHARED_MEMORY} has {free / 1e6:.0f} MB, too little for an engine on several GPUs.",
            "In Docker, pass --shm-size 16g. In Kubernetes, mount an emptyDir with the medium "
            "Memory there.",
        )


async def _limits(setup: SetupUnderTest) -> str:
    runtime = setup.settings.runtime
    episodes = min(setup.settings.plan.concurrency, runtime.max_episodes)
    if setup.settings.cluster.ray:  # The episodes are spread over nodes whose number may change.
        episodes = min(episodes, 64)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The service raises its soft limit.
    processes, memory = _process_limit(), free_megabytes()
    faults = {}
    if 0 <= files < (needed := FILES_FOR_AN_EPISODE * episodes + FOR_THE_SERVICE):
        faults[f"A process may open {files} files, and {episodes} episodes can need {needed}."] = (
            "Lower concurrency, or raise the hard limit: `--ulimit nofile` in Docker, LimitNOFILE "
            "in systemd, or nofile in /etc/security/limits.conf."
        )
    if processes and processes < (needed := PROCESSES_FOR_AN_EPISODE * episodes + FOR_THE_SERVICE):
        faults[f"{processes} processes are allowed, and {episodes} episodes can need {needed}."] = (
            "Lower concurrency, or raise the limit: `--pids-limit` in Docker, TasksMax in systemd, "
            "or `ulimit -u`."
        )
    if memory < runtime.min_free_memory:
        faults[f"{memory} MB of memory are free, so no episode's process would start."] = (
            f"Free some memory, or lower --min-free-memory from {runtime.min_free_memory}."
        )
    if faults:
        raise Broken("\n".join(faults), " ".join(faults.values()))
    return (
        f"{files} open files, {processes or 'unlimited'} processes and {memory / 1024:.0f} GB of "
        f"free memory allow {episodes} episodes to start."
    )


def _process_limit() -> int | None:
    """Return the lowest limit of this user and of this process's control groups, if any."""
    own = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    limits = [own] if own > 0 and os.geteuid() else []  # It does not bind root.
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents) if controllers in ("", "pids") else ():
            with contextlib.suppress(OSError, ValueError):  # The limit may be "max".
                limits.append(int((CGROUPS / controllers / level / "pids.max").read_text()))
    return min(limits, default=None)


async def _port(setup: SetupUnderTest) -> str:
    http = setup.settings.http
    (await asyncio.to_thread(listen, http)).close()
    return f"The service can listen on {http.host}:{http.port}."
