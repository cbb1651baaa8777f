"""The CPU of starting and forking a container through the REST routes, beside buildah's.

A start lasts until the shell has answered. A fork is the first one of its parent, and lasts until
the shells of both sides have answered. buildah, with its overlay driver and chroot isolation,
starts by `from` and `run`, and forks by `commit` and a start. Run this as root, with buildah.

As in a run, our containers get the inits of those that have just closed. The idle episodes are the
service's first, so their start shows the cost without that.
"""

import argparse
import contextlib
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tests.sample_envs.bash_session import PROGRAMS
from tests.support import CACHE, ENVS

from benchmarks.processes import cpu_now, cpu_seconds, footprint
from benchmarks.rollouts import servers
from benchmarks.rollouts.__main__ import positive
from benchmarks.rollouts.figures import Targets, ratio, row
from forkgym import ContainerImage
from forkgym.client import Client

# Each case has the command that makes its changes (none for a start), our episodes in a round,
# and how many times less CPU than buildah it must take.
CASES = {
    "start": (None, 32, 25),
    "fork, 1 MB changed": ("head -c 1M /dev/urandom > /file", 16, 15),
    "fork, 100 MB changed": ("head -c 100M /dev/urandom > /file", 3, 10),
    "fork, 10,000 files changed": (
        "for d in {1..100}; do mkdir /d$d; for f in {1..100}; do echo $f > /d$d/$f; done; done",
        3,
        10,
    ),
}
IDLE_MEGABYTES = 5


@dataclass
class Cost:
    """Milliseconds for one episode."""

    cpu: float = 0.0
    wall: float = 0.0


@contextlib.contextmanager
def measured(cpu_so_far: Callable[[], float], episodes: int) -> Iterator[Cost]:
    cost, cpu, began = Cost(), cpu_so_far(), time.perf_counter()
    yield cost
    cost.wall = 1000 * (time.perf_counter() - began) / episodes
    cost.cpu = 1000 * (cpu_so_far() - cpu) / episodes


def answering(episode):
    assert episode.step("echo ready").text == "ready\n"
    return episode


def ours(gym: Client, pid: int, change: str | None, count: int) -> Cost:
    parents = [gym.reset("bash", "only") for _ in range(count if change else 0)]
    for parent in parents:
        assert parent.step(f"{change}; echo $?").text == "0\n"
    with measured(lambda: cpu_seconds(pid), count) as cost:
        if change:
            made = [answering(parent.fork()[0]) for parent in parents]
            list(map(answering, parents))
        else:
            made = [answering(gym.reset("bash", "only")) for _ in range(count)]
    for episode in made + parents:
        episode.close()
    return cost


class Buildah:
    def __init__(self, folder: str, layer: Path) -> None:
        places = ["--root", f"{folder}/store", "--runroot", f"{folder}/run"]
        self._command = ["buildah", *places, "--storage-driver", "overlay"]
        empty = self("from", "scratch")
        self("add", "--quiet", "--chown", "0:0", empty, str(layer), "/")
        self._image = self("commit", "--quiet", "--rm", empty, "localhost/base")

    def __call__(self, *arguments: str) -> str:
        return subprocess.check_output([*self._command, *arguments], text=True).strip()

    def start(self, image: str, command: str = "true") -> str:
        name = self("from", "--pull-never", image)
        answer = self(
            "run", "--isolation", "chroot", name, "/bin/bash", "-c", f"{command}; echo $?"
        )
        assert answer == "0"
        return name

    def measure(self, change: str | None) -> Cost:
        parent = change and self.start(self._image, change)
        with measured(children_cpu, 1) as cost:
            image = self("commit", "--quiet", parent) if parent else self._image
            made = self.start(image)
        self("rm", made)
        if parent:
            self("rm", parent)
            self("rmi", image)
        return cost


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def kernel_megabytes() -> float:
    """The whole machine's, so other work on it disturbs this figure."""
    fields = r"(?m)^(?:Slab|KernelStack|PageTables|Percpu): +(\d+)"
    return sum(map(int, re.findall(fields, Path("/proc/meminfo").read_text()))) * 1024 / 1e6


def idle_episodes(gym: Client, pid: int, count: int, targets: Targets) -> None:
    before, kernel = footprint(pid)["memory_mb"], kernel_megabytes()
    with measured(lambda: cpu_seconds(pid), count) as start:
        episodes = [answering(gym.reset("bash", "only")) for _ in range(count)]
    kernel = (kernel_megabytes() - kernel) / count
    processes = (footprint(pid)["memory_mb"] - before) / count
    cpu, began = cpu_now(pid), time.perf_counter()
    time.sleep(2)
    share = (cpu_now(pid) - cpu) / (time.perf_counter() - began)
    print(f"\n{count} idle episodes")
    row("a start, with a new init", f"{start.cpu:.1f} ms of CPU")
    row("processes' memory, each", f"{processes:.2f} MB")
    row("kernel's memory, each", f"{kernel:.2f} MB")
    row("CPU, in all", f"{share:.1%} of a core")
    total = processes + kernel
    targets.check(f"under {IDLE_MEGABYTES} MB each", total < IDLE_MEGABYTES, f"{total:.2f} MB")
    for episode in episodes:
        answering(episode).close()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.containers", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="in which the sides take turns")
    parser.add_argument("--episodes", type=positive, default=512, help="that are idle at once")
    options = parser.parse_args()
    if not shutil.which("buildah"):
        sys.exit("This benchmark needs buildah. Install it, as with `apt-get install buildah`.")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Python {sys.version.split()[0]}")
    targets, image = Targets(), ContainerImage.from_host(PROGRAMS, CACHE / "host-images")
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        servers.forkgym(f"{ENVS / 'bash_session.py'}:Bash", "--no-model") as service,
        Client(service.url) as gym,
    ):
        buildah = Buildah(folder, image.layers[0])
        print(buildah("--version"))
        idle_episodes(gym, service.pid, options.episodes, targets)
        for title, (change, count, wanted) in CASES.items():
            sides = {"forkgym": [], "buildah": []}
            for _ in range(options.rounds):
                sides["forkgym"].append(ours(gym, service.pid, change, count))
                sides["buildah"].append(buildah.measure(change))
            print(f"\n{title}")
            for name, costs in sides.items():
                cpu, wall = median(each.cpu for each in costs), median(each.wall for each in costs)
                row(name, f"{cpu:6.1f} ms of CPU, {wall:6.1f} ms of wall time")
            times = ratio(*([each.cpu for each in sides[name]] for name in ("buildah", "forkgym")))
            targets.check(f"{title}: {wanted} times less CPU", times.value >= wanted, times)
    sys.exit(f"\nMissed: {'; '.join(targets.missed)}" if targets.missed else 0)


if __name__ == "__main__":
    main()
