"""A standby is judged by what it holds, whatever its task process is doing meanwhile."""

import contextlib
import subprocess
import sys

import pytest

from forkgym.runtimes.forkserver.backends.undone_step_leak_check import may_hold_leaks

# A task process has more sockets while it forks, and whenever the service logs to a socket.
MANY_SOCKETS = "held = [socketpair() for _ in range(3)]"
FORKING = "while True: held = [socketpair() for _ in range(3)]"
OWN_SOCKET = "own = socketpair()[0]"


@contextlib.contextmanager
def process(setup, then="signal.pause()"):
    code = f"import os, signal\nfrom _socket import socketpair\n{setup}\nos.dup2(0, 1)\n{then}"
    null, pipe = subprocess.DEVNULL, subprocess.PIPE
    argv = [sys.executable, "-S", "-c", code]
    with subprocess.Popen(argv, stdin=null, stdout=pipe, stderr=null) as child:
        try:
            child.stdout.read()
            yield child.pid
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("setup", "leaks"),
    [
        (OWN_SOCKET, False),
        (f"{OWN_SOCKET}\npair = socketpair()", True),
        (f"{OWN_SOCKET}\nown.setblocking(False)", True),
    ],
)
def test_the_other_sockets_of_the_task_process_excuse_none_of_the_standby(setup, leaks):
    with process(setup) as standby, process(MANY_SOCKETS) as task_process:
        assert may_hold_leaks(standby, task_process) is leaks


def test_a_standby_is_kept_while_its_task_process_opens_and_closes_sockets():
    with process(OWN_SOCKET) as standby, process(OWN_SOCKET, FORKING) as task_process:
        assert not any(may_hold_leaks(standby, task_process) for _ in range(200))
