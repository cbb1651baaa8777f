"""Is the process that starts one agent for each episode, and ends it with all its descendants.

Run as `python -m forkgym_servers.agents.fork_server FD [FUNCTION]`. It imports the function once,
and says on the socket FD whether that worked. Then the service passes it a new socket for each
episode, for which it forks a keeper:

    fork server -> keeper -> the function or the command -> whatever that starts

A keeper reads one job from its socket, and runs it until it exits or the socket closes. It is a
subreaper, so even a daemon that the agent started stays its descendant. It kills them all, and
only then writes its report.

An agent gets a process because only a process can be killed, with its children, when it hangs.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Collection
from typing import Any

from forkgym.errors import GymError
from forkgym.runtimes.supervision.subreaper import PR_SET_CHILD_SUBREAPER, children, kill_children

MAX_OUTPUT_BYTES = 16 << 20
TAIL_BYTES = 2000

Job = dict[str, Any]
Start = Callable[[Job, int, int], None]
"""Runs a job in this process, given the pipes for its result and for its error messages."""

_prctl = ctypes.CDLL(None).prctl


def main(control: socket.socket, function: str | None) -> None:
    try:
        start = _starter(function)
    except GymError as error:
        control.send(str(error)[-4000:].encode(errors="replace"))
        return
    gc.freeze()  # A collection in a fork would otherwise copy the whole heap.
    sys.stdout.flush()
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    known = set(children())  # The import may have started a server for all episodes.
    woken = _wake_on_child_exit()
    control.send(b"\0")
    while True:
        ready, _, _ = select.select([control.fileno(), woken], [], [])
        if woken in ready:
            os.read(woken, 4096)
            _collect_keepers(known)
        if control.fileno() in ready:
            if not (channels := socket.recv_fds(control, 1, 1)[1]):
                return
            with socket.socket(fileno=channels[0]) as channel:
                channel.set_inheritable(False)
                try:
                    known.add(_fork(_keep, channel, start, (control.fileno(), woken)))
                except OSError as error:
                    _report(channel, {"code": 1, "tail": f"It could not be started: {error}"})


def _starter(function: str | None) -> Start:
    if function:
        from forkgym_servers.agents.function_call import FunctionCall

        return FunctionCall(function).run
    from forkgym_servers.agents.command_exec import run

    return run


def _wake_on_child_exit() -> int:
    """Return a descriptor that becomes readable whenever a child ends."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    if (earlier := signal.set_wakeup_fd(wake, warn_on_full_buffer=False)) >= 0:
        os.close(earlier)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return woken


def _collect() -> tuple[dict[int, int], bool]:
    """Return the exit codes of the children that have ended, and whether any child is left."""
    ended: dict[int, int] = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def _collect_keepers(known: set[int]) -> None:
    """Forget the keepers that have ended. One that was killed has left its agent to us."""
    ended, _ = _collect()
    known -= ended.keys()
    if any(ended.values()):  # Each of these deaths wakes us again, for the next generation.
        kill_children(spare=known)


def _fork(work: Callable[..., None], *arguments: Any) -> int:
    """Do `work` in a new process group, and return its id."""
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        work(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _keep(channel: socket.socket, start: Start, inherited: Collection[int]) -> None:
    """Run one job, end all its processes, and report."""
    for descriptor in inherited:
        os.close(descriptor)
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken = _wake_on_child_exit()
    with channel.makefile("rb") as lines:
        if not (line := lines.readline()).endswith(b"\n"):
            return  # The episode was cancelled before it began.
    job = json.loads(line)
    (result, result_end), (errors, errors_end) = os.pipe(), os.pipe()
    ours = (channel.fileno(), woken, result, errors)
    agent = _fork(_become_agent, start, job, result_end, errors_end, ours)
    os.close(result_end)
    os.close(errors_end)
    output, code = _Output(result, errors), None
    while code is None:
        ready, _, _ = select.select([channel.fileno(), woken, *output.open], [], [])
        output.read(ready)
        if woken in ready:
            os.read(woken, 4096)
            code = _collect()[0].get(agent)
        if channel.fileno() in ready:
            break
    while _collect()[1]:  # Killing a child hands its own children to us.
        kill_children()
        time.sleep(0.002)
    while ready := select.select(output.open, [], [], 0)[0]:
        output.read(ready)
    if "folder" in job:
        shutil.rmtree(job["folder"], ignore_errors=True)
    _report(channel, {"code": code, **output.report(job.get("wants_output", True))})


def _become_agent(start: Start, job: Job, result: int, errors: int, close: Collection[int]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in (*close, signal.set_wakeup_fd(-1)):
        os.close(descriptor)
    os.environ.update(job["env"])
    start(job, result, errors)


class _Output:
    """Reads an agent's two pipes, so that it never blocks, and keeps a bounded part of them."""

    def __init__(self, result: int, errors: int) -> None:
        self.open = [result, errors]
        self._result_pipe, self._result, self._tail = result, bytearray(), b""

    def read(self, ready: Collection[int]) -> None:
        for pipe in [pipe for pipe in self.open if pipe in ready]:
            if not (data := os.read(pipe, 1 << 16)):
                self.open.remove(pipe)
            self._tail = (self._tail + data)[-TAIL_BYTES:]
            if pipe == self._result_pipe and len(self._result) <= MAX_OUTPUT_BYTES:
                self._result += data

    def report(self, with_result: bool) -> dict[str, str]:
        report = {"tail": self._tail.decode(errors="replace").strip()}
        if with_result and len(self._result) <= MAX_OUTPUT_BYTES:
            report["output"] = self._result.decode(errors="replace")
        return report


def _report(channel: socket.socket, report: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # The service may be gone.
        channel.sendall(json.dumps(report).encode() + b"\n")


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as given:
        low = given.dup()  # `select` takes no descriptor above 1023.
    main(low, sys.argv[2] if sys.argv[2:] else None)
