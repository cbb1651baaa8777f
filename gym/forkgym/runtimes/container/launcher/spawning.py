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

from . import linux, processes, seccomp, vfork
from .container_files import User
from .linux import closing, step
from .messages import Message, error_reply

# These are Docker's defaults without MKNOD: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID,
# SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, AUDIT_WRITE and SETFCAP.
CAPABILITIES = frozenset({0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31})
ALL_CAPABILITIES = frozenset(range(int(processes.read("sys/kernel/cap_last_cap") or 40) + 1))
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
        self.ulimits: dict[int, tuple[int, int]] = {}
        self.is_shielded = self.is_alone = False
        self.inherits_defaults = True
        self.pid = 0
        """A fork's shell asks for the pid that its parent's had."""


class SpawnFailure(Exception):
    """The new process failed in our own code, before it became the program."""

    def __init__(self, reply: Message) -> None:
        self.reply = reply


class UserNamespace:
    """Each init has its own namespace for its programs, since processes are counted in each."""

    def __init__(self, ids: int) -> None:
        self._ids, self.descriptor = ids, -1

    def make_if_missing(self) -> None:
        if self.descriptor >= 0:
            return
        # A line may not span two lines of the outer map, in which a user's own id has its own.
        extents = b"0 0 1\n" + (b"1 1 %d\n" % (self._ids - 1) if self._ids > 1 else b"")
        with step("create a container's user namespace"):
            holder = linux.clone_idle(linux.NEW_USERS)
            try:
                for name in ("uid_map", "gid_map"):
                    with closing(os.open(f"/proc/{holder}/{name}", os.O_WRONLY)) as file:
                        os.write(file, extents)
                self.descriptor = os.open(f"/proc/{holder}/ns/user", os.O_RDONLY)
            finally:
                os.kill(holder, signal.SIGKILL)
                os.waitpid(holder, 0)


class Spawner:
    """Starts the programs of one container."""

    def __init__(
        self,
        users: UserNamespace,
        confinement: seccomp.Filter,
        limits: Message,
        pid_counter: int | None,
    ) -> None:
        self._users, self._filter, self._pid_counter = users, confinement, pid_counter
        self.last_pid = 0
        """A new fork counts pids on from this, so that a replay without forks shows the same."""
        self._ulimits = {
            resource.RLIMIT_NPROC: limits["processes"],
            resource.RLIMIT_FSIZE: limits["disk"],
            resource.RLIMIT_NOFILE: 65536,
            resource.RLIMIT_CORE: 0,
        }

    def start(self, program: Program, find_user: Callable[[], User]) -> int:
        """Return the pid of the program, and close its descriptors here.

        `find_user` runs in the new process while that still has the init's powers. If the policy's
        files keep the program from starting, it prints why and ends, as under a shell.
        """
        failures, failure = os.pipe()
        try:
            with closing(failure):
                self._users.make_if_missing()
                last, self.last_pid = self.last_pid or (program.pid and processes.last_pid()), 0
                self._count_pids_from(program.pid - 1 if program.pid else last)
                pid = (vfork.start if program.is_alone and vfork.IS_AVAILABLE else _fork)(
                    lambda: self._prepare_child(program, find_user, failure)
                )
                self._count_pids_from(last if program.pid else 0)
            while (report := _read_while_running(failures, pid)) is None:
                pass
        finally:
            for descriptor in (failures, *program.descriptors.values()):
                os.close(descriptor)
        if report:
            raise SpawnFailure(marshal.loads(report))
        return pid

    def _count_pids_from(self, last: int) -> None:
        if last > 1 and self._pid_counter is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._pid_counter, b"%d" % last, 0)

    def _prepare_child(
        self, program: Program, find_user: Callable[[], User], failure: int
    ) -> vfork.Invocation | None:
        """Confine the new process, and return what it is to run. Report why if that is nothing."""
        try:
            try:
                user = find_user()
            except LookupError as error:
                os.write(program.descriptors[2], os.fsencode(f"{error}\n"))
                return None
            linux.call("setns", self._users.descriptor, linux.NEW_USERS)
            failure = _arrange(program.descriptors, failure)
            self._confine(program, user)
        except Exception as error:
            os.write(failure, marshal.dumps(error_reply(error)))
            return None
        return _invocation(program, user)

    def _confine(self, program: Program, user: User) -> None:
        os.setsid()
        os.umask(0o022)
        linux.reset_signals()
        kept = CAPABILITIES | {SHIELD} if program.is_shielded else CAPABILITIES
        linux.drop_from_bounding_set(ALL_CAPABILITIES - kept)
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


def _invocation(program: Program, user: User) -> vfork.Invocation | None:
    try:
        os.chdir(program.workdir)
    except OSError as error:
        os.write(2, os.fsencode(f"{program.workdir}: {error.strerror}\n"))
        return None
    name, env = program.argv[0], program.env
    if program.inherits_defaults:
        env = {"PATH": DEFAULT_PATH, "HOME": user[3], **env}
    if "/" not in name:
        candidates = [f"{folder or '.'}/{name}" for folder in env["PATH"].split(":")]
        name = next((each for each in candidates if os.access(each, os.X_OK)), candidates[0])
    return name, program.argv, env


def _fork(prepare: Callable[[], vfork.Invocation | None]) -> int:
    if pid := linux.clone():
        return pid
    status = CANNOT_RUN
    try:
        if invocation := prepare():
            try:
                os.execve(*invocation)
            except OSError as error:
                status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
                os.write(2, os.fsencode(f"{invocation[1][0]}: {error.strerror}\n"))
    finally:
        os._exit(status)
