"""Implements the loop of every worker process: read a command, run it, and reply.

A frame is a four-byte length and a body. Commands are pickled. Replies are JSON, because a
sandboxed process may have been taken over and the service must be able to read anything it sends.
Only a backend's trusted worker replies with bytes.
"""

from __future__ import annotations

import contextlib
import gc
import json
import random
import signal
import socket
from collections.abc import Callable
from os import (  # These names are bound now, because the policy's code may patch `os`.
    P_ALL,
    WEXITED,
    WNOHANG,
    WNOWAIT,
    _exit,
    close,
    dup2,
    get_inheritable,
    getenv,
    set_inheritable,
    waitid,
    waitpid,
)
from pathlib import Path
from pickle import dumps, loads
from typing import Any

from forkgym.backend import backend_of
from forkgym.environment import Action, Environment, Task, overrides
from forkgym.episode import message_from
from forkgym.errors import Ungradable
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.env_adapter.plain_results import (
    checked_actions,
    checked_attempts,
    checked_tasks,
    plain_error,
    plain_group_rewards,
    plain_rewards,
    plain_step,
)
from forkgym.runtimes.forkserver.worker.backend_call_cpu_clock import CallCpuClock
from forkgym.runtimes.forkserver.worker.backend_client import BackendClient
from forkgym.runtimes.forkserver.worker.backend_host import BackendHost
from forkgym.runtimes.forkserver.worker.backend_messages import BINARY
from forkgym.runtimes.forkserver.worker.connection_log import LOG_VARIABLE, log_connections
from forkgym.runtimes.forkserver.worker.freeze_heap import contiguous_heap, prepare_for_forking
from forkgym.runtimes.forkserver.worker.inherited_resources import InheritedResources
from forkgym.runtimes.forkserver.worker.merge_library_mappings import merge_library_mappings
from forkgym.runtimes.forkserver.worker.run_sync import run_sync
from forkgym.runtimes.forkserver.worker.sandbox import (
    Sandbox,
    limit_memory,
    missing_parts,
    package_paths,
)
from forkgym.runtimes.forkserver.worker.service_client import ServiceClient
from forkgym.runtimes.forkserver.worker.skip_idle_fork_handlers import fork_without_them
from forkgym.service_calls import connected

EPISODE_COMMANDS = ("reset", "step", "reward", "grade")

_encode_reply = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
_encode_evidence = json.JSONEncoder().encode

MAX_FORKS = 16  # One command can ask for this many.
ROOM_FOR_DESCRIPTORS = socket.CMSG_LEN(4 * MAX_FORKS)
CPU_LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGVTALRM, signal.SIGXCPU)


class Commands:
    """Each public method is one command, which the service sends by name."""

    environment: Environment
    sandbox: Sandbox | None = None
    inherited: InheritedResources
    backend_client: BackendClient | None = None
    backend_host: BackendHost

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def open(self, env_spec: EnvSpec) -> None:
        self.environment = env_spec.build()
        cls = type(self.environment)
        self.has_grader = overrides(cls, "grade") and not backend_of(cls)

    def install(self) -> None:
        run_sync(self.environment.install())

    def prepare(self, source: str | None) -> None:
        run_sync(self.environment.prepare(source))

    def missing_sandbox_parts(self) -> list[str]:
        return missing_parts()

    def tasks(self, split: str) -> list[Any]:
        tasks = checked_tasks(run_sync(self.environment.tasks(split)))
        return [[t.id, dumps(dict(t.data)).hex(), dumps(dict(t.private)).hex()] for t in tasks]

    def solutions(self, tasks: list[Task]) -> list[Any]:
        found = [run_sync(self.environment.solution(task)) for task in tasks]
        return [[message_from(action) for action in checked_actions(each)] for each in found]

    def references(self, tasks: list[Task]) -> list[Any]:
        return [self._references(task) for task in tasks]

    def score_group(self, task: Task, rollouts: list[dict[str, Any]]) -> list[Any]:
        scores = plain_group_rewards(run_sync(self.environment.score_group(task, rollouts)))
        return [[self._rewards(part) for part in score] for score in scores]

    def warm(self, zygote: str, sandbox: tuple[list[str], list[Path], int] | None) -> None:
        """Warm up the zygote, and prepare the sandbox that its forks will enter."""
        if sandbox and (backend := backend_of(type(self.environment))):
            sandbox[1].extend(package_paths(backend.hidden_packages))
            self.backend_client = BackendClient(self._worker.channel)
            vars(self.environment)["call_backend"] = self.backend_client.call
            with contiguous_heap():
                run_sync(self.environment.warm(zygote))
            merge_library_mappings()  # The backend grades, so no grader descends from here.
        else:
            run_sync(self.environment.warm(zygote))
        self.sandbox = Sandbox(*sandbox) if sandbox else None
        prepare_for_forking()

    def warm_backend(self, zygote: str) -> None:
        """Warm up the zygote of the backend's workers. No sandbox descends from it."""
        self.backend_host = BackendHost(self.environment, zygote)
        prepare_for_forking()

    def start_backend(self, memory_mb: int) -> None:
        """Make this fork a worker of the backend. The file of its clock follows this command."""
        (descriptor,) = socket.recv_fds(self._worker.channel, 1, 1)[1]
        self.backend_host.start_worker(CallCpuClock(descriptor))
        close(descriptor)
        limit_memory(memory_mb << 20)

    def run_backend(self, *arguments: Any) -> bytes | None:
        result = self.backend_host.serve(*arguments)
        return result.pickled() if result else None

    def load(self, task: Task) -> list[str]:
        """Load a task into its task process, and return warnings for the log."""
        run_sync(self.environment.load(task))
        channel = self._worker.channel.fileno()
        self.inherited = InheritedResources(self.environment, channel, sandboxed=bool(self.sandbox))
        if connection_log := getenv(LOG_VARIABLE):
            log_connections(connection_log)
        gc.freeze()
        return self.inherited.warnings()

    def replace_file(self, number: int) -> None:
        """Use the descriptor that follows this command in place of `number`."""
        (descriptor,) = socket.recv_fds(self._worker.channel, 1, 1)[1]
        dup2(descriptor, number, get_inheritable(number))
        close(descriptor)

    def holdings(self, began_ns: int) -> dict[str, list[str]]:
        """Return the resources that this episode holds, which a fork of it would share."""
        channel, forks = self._worker.channel.fileno(), self._worker.children
        return vars(self.inherited.holdings(self.environment, began_ns, channel, forks))

    def reset(self, task: Task, seed: int) -> dict[str, Any]:
        # The policy's draws must not repeat those from which a backend makes its secrets.
        random.seed(f"sandbox {seed}" if self.backend_client else seed)
        observation = self._run_with_backend(self.environment.reset, task, seed)
        return {"observation": observation, "evidence": self._evidence()}

    def step(self, action: Action) -> dict[str, Any]:
        step = self._run_with_backend(self.environment.step, action)
        return plain_step(step) | {
            "evidence": self._evidence(),
            "replayable": bool(run_sync(self.environment.replayable(action, step))),
        }

    def reward(self) -> dict[str, str]:
        return self._rewards(self.environment.reward())

    def grade(self, task: Task, evidence: str) -> dict[str, str]:
        try:
            decoded = json.loads(evidence)
        except (ValueError, RecursionError):
            raise Ungradable("The evidence is not JSON.") from None
        return self._rewards(self.environment.grade(task, decoded))

    def close(self) -> None:
        run_sync(self.environment.close())

    def _run_with_backend(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self.backend_client is None:
            return run_sync(method(*arguments))
        return self.backend_client.run_connected(method, *arguments)

    def _references(self, task: Task) -> list[Any]:
        """Return the task's solution, its wrong solutions, and any error from either method."""
        solution, wrong, errors = [], [], {}
        try:
            (solution,) = self.solutions([task])
        except Exception as error:
            errors["solution"] = plain_error(error)
        try:
            attempts = checked_attempts(run_sync(self.environment.wrong_solutions(task)))
            wrong = [list(map(message_from, attempt)) for attempt in attempts]
        except Exception as error:
            errors["wrong_solutions"] = plain_error(error)
        return [solution, wrong, errors]

    def _evidence(self) -> str:
        """Return the episode's evidence as JSON, or nothing if the environment has no `grade`."""
        return _encode_evidence(run_sync(self.environment.evidence())) if self.has_grader else ""

    def _rewards(self, result: Any) -> dict[str, str]:
        """Encode rewards as text, so that a NaN survives JSON and the service can report it."""
        return {key: repr(value) for key, value in plain_rewards(run_sync(result)).items()}


class Worker:
    """A worker serves the service's commands over one socket, and forks new workers on request."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.commands = Commands(self)
        self.children: set[int] = set()
        self.out_of_cpu: set[int] = set()

    def serve(self) -> None:
        self.channel.sendall(b"!")  # The kernel attaches this process's pid to the message.
        while True:
            head, attached, _, _ = self.channel.recvmsg(4, ROOM_FOR_DESCRIPTORS)
            fds = memoryview(attached[0][2]).cast("i").tolist() if attached else []
            if not head:
                return
            name, arguments = loads(self._read(int.from_bytes(head + self._read(4 - len(head)))))
            if name == "fork":
                self._fork(fds, *arguments)
            elif name == "ran_out_of_cpu":
                self._send(_encode_reply({"value": self._ran_out_of_cpu(*arguments)}))
            elif fds:  # The command may call the service.
                client = ServiceClient(fds[0])
                with contextlib.closing(client), connected(self.commands.environment, client):
                    self._run(name, arguments)
            else:
                self._run(name, arguments)

    def _run(self, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            command = getattr(self.commands, name)
            if name in EPISODE_COMMANDS and not self.commands.sandbox:
                with self.commands.inherited.guarded():
                    value = command(*arguments)
            else:
                value = command(*arguments)
            reply = BINARY + value if isinstance(value, bytes) else _encode_reply({"value": value})
        except BaseException as error:
            reply = _encode_reply(plain_error(error))
        self._send(reply)

    def _fork(self, sockets: list[int], confine: bool) -> None:
        """Fork one process to serve each of `sockets`, and reply with the pid of the last."""
        self._reap()
        generator = random.getstate()
        try:
            while pid := fork_without_them():
                self.children.add(pid)
                close(sockets.pop())
                if not sockets:
                    break
        except OSError as error:
            _close_all(sockets)
            self._send(_encode_reply({"error": f"Could not fork: {error.strerror}."}))
            return
        if pid:
            self._send(b'{"value":%d}' % pid)  # The encoder would copy 30 more pages each time.
            return
        descriptor = sockets.pop()
        _close_all(sockets)  # These lead to other episodes.
        random.setstate(generator)  # A fork handler may have reseeded it.
        self.children = set()
        dup2(descriptor, self.channel.fileno(), inheritable=False)  # This closes the parent's.
        close(descriptor)
        fork_gate = self.commands.sandbox.enter() if confine and self.commands.sandbox else None
        if fork_gate is None:
            self.channel.sendall(b"!")
        else:
            socket.send_fds(self.channel, [b"!"], [fork_gate])
            close(fork_gate)

    def _reap(self) -> None:
        """Collect the forks that have ended, and leave the environment's own children to it."""
        with contextlib.suppress(ChildProcessError):
            while ended := waitid(P_ALL, 0, WEXITED | WNOHANG | WNOWAIT):
                if ended.si_pid not in self.children:  # It hides the others, so ask about each.
                    for pid in list(self.children):
                        self._collect(pid, WNOHANG)
                    return
                self._collect(ended.si_pid, WNOHANG)

    def _collect(self, pid: int, options: int) -> None:
        """Reap a child if it has ended, and record whether a CPU limit killed it."""
        with contextlib.suppress(ChildProcessError):
            ended, status = waitpid(pid, options)
            if not ended:
                return
            if status & 0x7F in CPU_LIMIT_SIGNALS:
                self.out_of_cpu.add(pid)
        self.children.remove(pid)

    def _ran_out_of_cpu(self, pid: int) -> bool:
        """Return whether a dead child was killed by a CPU limit that it set itself."""
        if pid in self.children:
            self._collect(pid, 0)
        found = pid in self.out_of_cpu
        self.out_of_cpu.discard(pid)
        return found

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self.channel.recv(size - len(data))):
                _exit(0)
            data += chunk
        return data

    def _send(self, reply: str | bytes) -> None:
        # A lone surrogate is not valid text, so it is replaced.
        body = reply if isinstance(reply, bytes) else reply.encode(errors="replace")
        self.channel.sendall(len(body).to_bytes(4) + body)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        close(descriptor)


def socket_from(descriptor: int) -> socket.socket:
    set_inheritable(descriptor, False)
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
