"""Runs one container after another in the same first process.

Forking Python is a third of the CPU time of a container's start, since the new process must copy
each page that it touches (`benchmarks.containers`). So an init whose container has closed waits a
while for another. It keeps the namespaces in which a container leaves nothing once its processes
have ended: those of pids and users, and the network if no packet has crossed it. Each container
gets new mounts and shared memory.
"""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import select
import signal

from . import linux, messages, processes
from .init import Inherited, Init
from .linux import closing, step

NAMESPACES = linux.NEW_MOUNTS | linux.NEW_IPC | linux.NEW_HOSTNAME
SPARE_SECONDS = 30
MAX_GROWTH_KILOBYTES = 8192  # Python rarely gives memory back, so an init that has grown ends.


def main(channel: int, inherited: Inherited) -> None:
    """Run containers until the service closes `channel`. The last message says what went wrong."""
    try:
        linux.close_all_but(0, 1, 2, channel, *inherited.descriptors())
        linux.prctl(linux.SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        # If the host runs out of memory, the kernel then kills a command and not the service.
        with closing(os.open("/proc/self/oom_score_adj", os.O_WRONLY)) as file:
            os.write(file, b"1000")
        most_memory = _peak_memory() + MAX_GROWTH_KILOBYTES
        while _run_container(channel, inherited) and _peak_memory() < most_memory:
            _leave_container(channel, inherited)
            messages.send(channel, {})
            waiting = select.poll()
            waiting.register(channel, select.POLLIN)
            if not waiting.poll(SPARE_SECONDS * 1000):
                return
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        with contextlib.suppress(OSError):
            messages.send(channel, messages.error_reply(error) | {"ended": True})


def _run_container(channel: int, inherited: Inherited) -> bool:
    """Serve a container until it is closed. Return whether this process can run another."""
    config = messages.receive(channel)
    linux.set_title("init")
    os.fchdir(inherited.state)
    has_network = config["network"] or inherited.has_unused_network
    with step("create a container's namespaces"):
        linux.call("unshare", NAMESPACES | (0 if has_network else linux.NEW_NETWORK))
    init = Init(channel, inherited, config)
    init.serve()
    return init.end_processes()


def _leave_container(channel: int, inherited: Inherited) -> None:
    """Let go of the container's files and shared memory."""
    inherited.has_unused_network = processes.is_network_unused()
    linux.close_all_but(0, 1, 2, channel, *inherited.descriptors())
    linux.call("setns", inherited.host_mounts, linux.NEW_MOUNTS)
    linux.call("unshare", linux.NEW_IPC)
    linux.set_title("forkgym-spare")
    gc.collect()


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
