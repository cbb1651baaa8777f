"""Starts a program in a container: in its user namespace, with few capabilities and a filter."""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import resource
import select
import signal
import struct
from collections.abc import Callable

from . import linux, processes, seccomp
from .container_files import User
from .linux import closing, step
from .messages import Message, error_reply

# These are Docker's defaults without MKNOD: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID,
# SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, AUDIT_WRITE and SETFCAP.
CAPABILITIES = frozenset({0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31})
# WAKE_ALARM allows nothing in a user namespace. But a process that lacks it may neither trace one
# that has it nor look into its mounts through /proc.
SHIELD = 35
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CANNOT_RUN, NOT_FOUND = 126, 127


class Program:
    """Describes a program to start. `descriptors` maps its numbers to the init's."""

    def __init__(
        self, argv: list[str], env: dict[str, str], workdir: str, descriptors: dict[int, int]
    ) -> None:
        self.argv, self.env, self.workdir, self.descriptors = argv, env, workdir, descriptors
        self.search_path = env.get("PATH", DEFAULT_PATH)
        self.ulimits: dict[int, tuple[int, int]] = {}
        self.is_shielded = False
        self.inherits_defaults = True


class SpawnFailure(Exception):
    """The new process failed in our own code, before it became the program."""

    def __init__(self, reply: Message) -> None:
        self.reply = reply


class Spawner:
    """Starts the programs of one container."""

    def __init__(self, ids: int, confinement: seccomp.Filter, limits: Message) -> None:
        self._ids, self._filter = ids, confinement
        self._ulimits = {
            resource.RLIMIT_NPROC: limits["processes"],
            resource.RLIMIT_FSIZE: limits["disk"],
            resource.RLIMIT_NOFILE: 65536,
            resource.RLIMIT_CORE: 0,
        }
        self._users = -1

    def start(self, program: Program, prepare: Callable[[], User]) -> int:
        """Return the pid of the program, and close its descriptors here.

        `prepare` runs in the new process while that still has the init's powers. If the policy's
        files keep the program from starting, it prints why and ends, as under a shell.
        """
        failures, failure = os.pipe()
        try:
            with closing(failure):
                if self._users < 0:
                    self._users = self._make_user_namespace()
                if not (pid := linux.clone()):
                    self._become(program, prepare, failure)
            while (report := _read_while_running(failures, pid)) is None:
                pass
        finally:
            for descriptor in (failures, *program.descriptors.values()):
                os.close(descriptor)
        if report:
            raise SpawnFailure(marshal.loads(report))
        return pid

    def _make_user_namespace(self) -> int:
        """Return a namespace for this container alone, since processes are counted in each."""
        with step("create a container's user namespace"):
            if not (holder := linux.clone(linux.NEW_USERS)):
                while True:
                    signal.pause()
            try:
                for name in ("uid_map", "gid_map"):
                    with closing(os.open(f"/proc/{holder}/{name}", os.O_WRONLY)) as file:
                        # A line may not span two of the outer map, where 0 has its own.
                        others = b"\n1 1 %d" % (self._ids - 1) if self._ids > 1 else b""
                        os.write(file, b"0 0 1" + others)
                return os.open(f"/proc/{holder}/ns/user", os.O_RDONLY)
            finally:
                os.kill(holder, signal.SIGKILL)
                os.waitpid(holder, 0)

    def _become(self, program: Program, prepare: Callable[[], User], failure: int) -> None:
        complaints = program.descriptors[2]
        try:
            try:
                user = prepare()
            except LookupError as error:
                os.write(complaints, os.fsencode(f"{error}\n"))
                os._exit(CANNOT_RUN)
            # If the host runs out of memory, the kernel then kills a command and not the service.
            with closing(os.open("/proc/self/oom_score_adj", os.O_WRONLY)) as file:
                os.write(file, b"1000")
            linux.call("setns", self._users, linux.NEW_USERS)
            failure = _arrange(program.descriptors, failure)
            self._confine(program, user)
            os.close(failure)
            _execute(program, user)
        except Exception as error:
            os.write(failure, marshal.dumps(error_reply(error)))
        finally:
            os._exit(CANNOT_RUN)

    def _confine(self, program: Program, user: User) -> None:
        os.setsid()
        os.umask(0o022)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        kept = CAPABILITIES | {SHIELD} if program.is_shielded else CAPABILITIES
        for capability in range(LAST_CAPABILITY + 1):
            if capability not in kept:
                linux.prctl(linux.DROP_FROM_BOUNDING_SET, capability)
        with step("install a seccomp filter"):
            self._filter.install()
        uid, gid, groups, _ = user
        linux.prctl(linux.KEEP_CAPABILITIES, 1)
        with contextlib.suppress(PermissionError):  # An outer user namespace may forbid it.
            os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        inherited = 1 << SHIELD if program.is_shielded else 0
        _set_capabilities(sum(1 << each for each in kept) if uid == 0 else inherited, inherited)
        if program.is_shielded:
            linux.prctl(linux.AMBIENT, 2, SHIELD)
        for limit, value in self._ulimits.items():
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (value, value) if hard < 0 else (min(value, hard),) * 2)
        for limit, values in program.ulimits.items():
            resource.setrlimit(limit, values)


LAST_CAPABILITY = int(processes.read("sys/kernel/cap_last_cap") or 40)


def _read_while_running(pipe: int, pid: int) -> bytes | None:
    """Read the pipe, or return None after a while. A process that stops `pid` cannot hang us."""
    waiting = select.poll()
    waiting.register(pipe, select.POLLIN)
    if waiting.poll(200):
        return os.read(pipe, 65536)
    processes.send(pid, signal.SIGCONT)
    return None


def _arrange(descriptors: dict[int, int], failure: int) -> int:
    """Give each descriptor its number, close all others but `failure`, and return that one."""
    floor = max(descriptors) + 1
    failure = fcntl.fcntl(failure, fcntl.F_DUPFD_CLOEXEC, floor)
    moved = {
        number: fcntl.fcntl(each, fcntl.F_DUPFD, floor) for number, each in descriptors.items()
    }
    for number, descriptor in moved.items():
        os.dup2(descriptor, number)
    linux.close_all_but(*descriptors, failure)
    return failure


def _set_capabilities(held: int, inherited: int) -> None:
    words = (each >> shift & 0xFFFFFFFF for shift in (0, 32) for each in (held, held, inherited))
    linux.call("capset", struct.pack("Ii", 0x20080522, 0), struct.pack("6I", *words))


def _execute(program: Program, user: User) -> None:
    name, env = program.argv[0], program.env
    if program.inherits_defaults:
        env = {"PATH": DEFAULT_PATH, "HOME": user[3], **env}
    subject, status = program.workdir, CANNOT_RUN
    try:
        os.chdir(program.workdir)
        subject, status = name, NOT_FOUND
        folders = program.search_path.split(":")
        candidates = [name] if "/" in name else [f"{each or '.'}/{name}" for each in folders]
        path = next((each for each in candidates if os.access(each, os.X_OK)), candidates[0])
        status = CANNOT_RUN if os.path.exists(path) else NOT_FOUND
        os.execve(path, program.argv, env)
    except OSError as error:
        os.write(2, os.fsencode(f"{subject}: {error.strerror}\n"))
        os._exit(status)
