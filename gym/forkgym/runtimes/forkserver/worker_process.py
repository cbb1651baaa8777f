"""Calls, forks and kills worker processes from the service."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from forkgym.runtimes.forkserver.backend_relay_interface import Relay, UsageWithRelay
from forkgym.runtimes.forkserver.file_offsets import reopen_files
from forkgym.runtimes.forkserver.sandbox_fork_permissions import SandboxGroup
from forkgym.runtimes.forkserver.service_call_sockets import serving_calls
from forkgym.runtimes.forkserver.worker_socket import WorkerLost, WorkerSocket
from forkgym.runtimes.protocol import BackendFailure, EnvironmentFailure
from forkgym.runtimes.service_calls.call_scope_and_replay import call_scope
from forkgym.runtimes.service_calls.deadline import timeout_apart_from_calls
from forkgym.runtimes.service_calls.handler import Command
from forkgym.runtimes.supervision.supervised_process import SupervisedProcess
from forkgym.runtimes.time_limits import wait_reasons
from forkgym.runtimes.time_limits.fair_timeout import FairTimeout, StepBudget, Usage
from forkgym.runtimes.time_limits.lock_waits import CallsByLoop, QueuePosition
from forkgym.runtimes.time_limits.process_usage import ConfinedUsage, TreeUsage

BOOT = Path(__file__).with_name("worker") / "boot.py"
FORK_TIMEOUT = 60
MAX_CONFINED_REPLY = 32 << 20
MAX_REPLY = 1 << 32
RELAYED_COMMANDS = ("reset", "step")
CALLING_COMMANDS: dict[str, Command] = {
    "reset": "reset",
    "step": "step",
    "reward": "reward",
    "score_group": "grade",
}

_CALLS = CallsByLoop()  # It holds the unconfined calls, which can share a file lock.


class TimedOut(WorkerLost):
    """The process was killed because it took too long."""


class ProcessTree:
    """Tracks one worker process that the service started, and every process forked from it."""

    def __init__(self, program: SupervisedProcess) -> None:
        self.program = program
        self.members: dict[int, WorkerProcess] = {}
        self._suspects: set[int] = set()

    @classmethod
    async def start(
        cls, python: Path, mounts: Sequence[str], env: Mapping[str, str]
    ) -> WorkerProcess:
        """Start a worker process as the root of a new process tree."""
        channel = WorkerSocket()
        async with contextlib.AsyncExitStack() as on_error:
            on_error.callback(channel.close)
            with channel.theirs as theirs:
                argv = [str(python), "-P", str(BOOT), str(theirs.fileno()), *mounts]
                program = await SupervisedProcess.start(argv, env=env, pass_fds=[theirs.fileno()])
            on_error.push_async_callback(program.stop)
            pid, _ = await asyncio.wait_for(channel.greeting(), FORK_TIMEOUT)
            on_error.pop_all()
        return WorkerProcess(cls(program), channel, pid, None)

    def kill_strays(self) -> None:
        """Kill confined processes that nobody holds. A new fork gets one round to report."""
        groups = {
            member.sandbox_group.group for member in self.members.values() if member.sandbox_group
        }
        unknown = set()
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc") if groups else ())):
            with contextlib.suppress(OSError):
                if pid not in self.members and os.getpgid(pid) in groups:
                    unknown.add(pid)
        for pid in unknown & self._suspects:
            self.signal(pid, signal.SIGKILL)
        self._suspects = unknown

    def signal(self, pid: int, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == self.program.subreaper_pid:  # Otherwise the pid was reused.
                os.kill(pid, number)

    async def stop(self) -> None:
        await self.program.stop()
        for member in list(self.members.values()):
            member.release(for_all=True)


class WorkerProcess:
    """Controls one worker process.

    A confined process is frozen between commands, so that an idle episode can run nothing.
    """

    def __init__(
        self,
        process_tree: ProcessTree,
        channel: WorkerSocket,
        pid: int,
        sandbox_group: SandboxGroup | None,
    ):
        self.process_tree, self.pid, self.sandbox_group = process_tree, pid, sandbox_group
        self.output_is_full: Callable[[], bool] | None = None
        """A reader of the process's output sets this, as the process may have to wait for it."""
        self.relay: Relay | None = None
        self._channel = channel
        self._lock = asyncio.Lock()
        self._holders = 1
        process_tree.members[pid] = self
        if sandbox_group:
            sandbox_group.members.add(pid)

    @property
    def alive(self) -> bool:
        return self._holders > 0 and (self._lock.locked() or self._channel.alive)

    async def call(
        self,
        name: str,
        *arguments: Any,
        timeout: float | None,
        files: Sequence[int] = (),
        budget: StepBudget | None = None,
        call_socket: Sequence[int] | None = None,
    ) -> Any:
        """Run a command in the process, and return its result.

        Raises `WorkerLost` if the process is gone, and `EnvironmentFailure` if the command raised.
        For a confined process, `timeout` counts only the time that it used, and the call draws on
        `budget`. `call_socket` is what `serving_calls` yields, if the caller has entered it.
        """
        if call_socket is None and (scope := call_scope.get()) and name in CALLING_COMMANDS:
            trusted = name == "reset" or not self.sandbox_group
            async with serving_calls(scope, CALLING_COMMANDS[name], trusted=trusted) as fds:
                return await self.call(
                    name, *arguments, timeout=timeout, budget=budget, call_socket=fds
                )
        async with self._exclusive_use(name, timeout, budget):
            limit = MAX_CONFINED_REPLY if self.sandbox_group else MAX_REPLY
            serve = None
            if self.relay and name in RELAYED_COMMANDS:
                self.relay.begin_command()
                serve = self.relay.serve
            return await self._channel.request(
                name,
                arguments,
                limit,
                call_socket or (),
                files,
                serve=serve,
                trusted=not self.sandbox_group,
            )

    async def fork(self, *, confine: bool = False) -> WorkerProcess:
        """Return a copy of this process. A cancel leaves the parent, which others share, alive."""
        return (await self.fork_batch(1, confine=confine))[0]

    async def fork_batch(self, count: int, *, confine: bool) -> list[WorkerProcess]:
        """Make `count` copies in one command. A confined process is permitted only one."""
        forking = asyncio.ensure_future(self._fork(count, confine))
        try:
            return await asyncio.shield(forking)
        except asyncio.CancelledError:
            forking.add_done_callback(_discard)
            raise

    def tree_usage(self) -> TreeUsage:
        """Observe an unconfined process from now on, with the programs that it runs."""
        return TreeUsage(
            self.pid,
            self._waits_for_service,
            self.process_tree.members,
            QueuePosition(_CALLS.current()),
        )

    def hold(self) -> WorkerProcess:
        """Count one more holder, who must call `release` later."""
        self._holders += 1
        return self

    def release(self, *, for_all: bool = False) -> None:
        """Count one holder less, or none with `for_all`. Kill the process if none is left."""
        if self._holders <= 0:
            return
        self._holders = 0 if for_all else self._holders - 1
        if self._holders:
            return
        self.process_tree.signal(self.pid, signal.SIGKILL)
        self._forget()

    def _forget(self) -> None:
        self._holders = 0
        del self.process_tree.members[self.pid]
        if not self._lock.locked():  # Otherwise a command is waiting on it, and will close it.
            self._channel.close()
        if self.sandbox_group:
            self.sandbox_group.members.remove(self.pid)
            if not self.sandbox_group.members:
                self.sandbox_group.end(self.process_tree.program.subreaper_pid)

    async def _fork(self, count: int, confine: bool) -> list[WorkerProcess]:
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as on_error:
            files = reopen_files(self.pid, cleanup)  # Most processes have none.
            own_files = [files]
            own_files += [reopen_files(self.pid, cleanup) if files else {} for _ in range(1, count)]
            channels = [
                on_error.enter_context(contextlib.closing(WorkerSocket())) for _ in own_files
            ]
            async with self._exclusive_use("fork", FORK_TIMEOUT):
                with self._permit_fork():
                    sockets = [channel.theirs.fileno() for channel in channels]
                    claimed_pid = await self._channel.request("fork", (confine,), 1024, sockets)
            for channel in channels:
                channel.theirs.close()
            children = []
            for channel, files in zip(channels, own_files, strict=True):
                children.append(child := await self._adopt(channel, claimed_pid, confine))
                on_error.callback(child.release)
                for number, file in files.items():
                    await child.call("replace_file", number, timeout=FORK_TIMEOUT, files=[file])
            on_error.pop_all()
        return children

    async def _adopt(
        self, channel: WorkerSocket, claimed_pid: object, confine: bool
    ) -> WorkerProcess:
        """Wait for a new fork to report on `channel`, and return it."""
        try:
            async with self._greeting_timeout(claimed_pid):
                pid, listener = await channel.greeting()
        except TimeoutError:
            raise TimedOut(f"A fork was not ready within {FORK_TIMEOUT} s.") from None
        if listener is not None and not confine:
            os.close(listener)
        if namesake := self.process_tree.members.get(pid):
            if namesake is self or namesake.alive:
                raise WorkerLost("The process answered in place of its fork.")
            namesake._forget()  # It died unnoticed, and its pid was given out again.
        child = WorkerProcess(
            self.process_tree,
            channel,
            pid,
            SandboxGroup(pid, listener) if confine else self.sandbox_group,
        )
        child.relay = self.relay and self.relay.fork()
        if self.sandbox_group:
            self.process_tree.signal(pid, signal.SIGSTOP)
        return child

    def _greeting_timeout(self, pid: object) -> contextlib.AbstractAsyncContextManager[Any]:
        """Return the deadline for a new fork to report.

        A sandbox's fork runs the policy's fork handlers, so it is timed as the policy's code is.
        The sandbox may lie about `pid`.
        """
        if (
            self.sandbox_group
            and isinstance(pid, int)
            and pid > 0
            and pid not in self.process_tree.members
        ):
            with contextlib.suppress(OSError, OverflowError):
                if os.getpgid(pid) == self.sandbox_group.group:
                    usage = ConfinedUsage(pid, lambda: False, not self.sandbox_group.has_listener)
                    return FairTimeout(usage, FORK_TIMEOUT)
        return asyncio.timeout(FORK_TIMEOUT)

    def _usage(self, group: SandboxGroup) -> Usage:
        own = ConfinedUsage(self.pid, self._waits_for_service, not group.has_listener)
        return UsageWithRelay(own, self.relay) if self.relay else own

    def _waits_for_service(self) -> bool:
        return (
            self._channel.holds_up_worker
            or bool(self.sandbox_group and self.sandbox_group.admits_waiting(self.pid))
            or bool(self.output_is_full and self.output_is_full())
        )

    @contextlib.contextmanager
    def _permit_fork(self) -> Iterator[None]:
        permits = self.sandbox_group.may_fork if self.sandbox_group else set()
        permits.add(self.pid)
        try:
            yield
        finally:
            permits.discard(self.pid)

    @contextlib.asynccontextmanager
    async def _exclusive_use(
        self, name: str, timeout: float | None, budget: StepBudget | None = None
    ) -> AsyncIterator[None]:
        """Hold the process for one exchange, and kill the process if the exchange breaks off."""
        async with self._lock:
            if self._holders <= 0:
                raise WorkerLost("The process is gone.")
            blocked_on = functools.partial(wait_reasons.of_process, self.pid)
            call = None if self.sandbox_group else _CALLS.current().begin(blocked_on)
            try:
                self._signal_if_confined(signal.SIGCONT)
                if self.sandbox_group and timeout:
                    async with FairTimeout(self._usage(self.sandbox_group), timeout, budget):
                        yield
                else:
                    async with timeout_apart_from_calls(timeout):
                        yield
            except BaseException as error:
                if call:
                    call.abandoned = True
                broke_off = isinstance(error, WorkerLost | BackendFailure)
                if broke_off or not isinstance(error, EnvironmentFailure):
                    self.release(for_all=True)
                if isinstance(error, TimeoutError):
                    raise TimedOut(f"{name}() did not return within {timeout:g} s.") from None
                raise
            finally:
                if call:
                    call.calls.end(call)
                if self._holders:
                    self._signal_if_confined(signal.SIGSTOP)
                else:
                    self._channel.close()

    def _signal_if_confined(self, number: int) -> None:
        if self.sandbox_group:
            self.process_tree.signal(self.pid, number)


def _discard(forking: asyncio.Future[list[WorkerProcess]]) -> None:
    if not forking.cancelled() and not forking.exception():
        for process in forking.result():
            process.release()
