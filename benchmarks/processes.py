"""Starting a server, and what it and all its descendants use."""

import contextlib
import http.client
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from tests.support import clean_environment

READY_SECONDS = 300


@dataclass
class Server:
    pid: int
    url: str
    seconds_to_ready: float


@contextlib.contextmanager
def started(
    command: Sequence[object],
    port: int,
    ready_path: str,
    *,
    variables: Mapping[str, object] | None = None,
    cwd: Path | None = None,
) -> Iterator[Server]:
    """Run `command`, from when `ready_path` answers 200. Nothing of it outlives the block."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            env=clean_environment(variables),
            cwd=cwd or folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            while not _answers(port, ready_path):
                waited = time.perf_counter() - began
                if process.poll() is not None or waited > READY_SECONDS:
                    raise RuntimeError(f"{command[0]} did not get ready.")
                time.sleep(max(waited / 100, 0.005))
            yield Server(process.pid, f"http://127.0.0.1:{port}", time.perf_counter() - began)
        except Exception as error:
            error.add_note(f"{command[0]} said:\n{Path(log.name).read_text()[-3000:]}")
            raise
        finally:
            _stop(process)


def _answers(port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as server:
        try:
            server.request("GET", path)
            return server.getresponse().status == 200
        except OSError:
            return False


def _stop(process: subprocess.Popen) -> None:
    if process.poll() is not None:
        return
    family = tree(process.pid)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(20)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """User and system time, that of ended processes included, once the tree has gone quiet."""
    readings = [-1.0, cpu_now(pid)]
    while abs(readings[-1] - readings[-2]) > 0.001:
        time.sleep(0.15)
        readings.append(cpu_now(pid))
    return readings[-1]


def cpu_now(pid: int) -> float:
    # A live process has a clock of nanoseconds; its collected children are counted in ticks.
    total = 0.0
    for process in tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            total += times.children_user + times.children_system
            total += own_cpu_now(process.pid)
    return total


def own_cpu_now(pid: int) -> float:
    """That of one process with its threads, without its children."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_mb(pid: int) -> float:
    """For one process. Unlike `footprint`, it does not fall when others map the same libraries."""
    return psutil.Process(pid).memory_info().rss / 1e6


def footprint(pid: int) -> dict[str, float]:
    """`memory_mb` divides shared pages among their users, so that the sum is the true one."""
    live = [process for process in tree(pid) if process.status() != psutil.STATUS_ZOMBIE]
    return {
        "processes": len(live),
        "descriptors": sum(process.num_fds() for process in live),
        "memory_mb": sum(process.memory_full_info().pss for process in live) / 1e6,
    }
