"""forkgym over REST beside stock AppWorld's HTTP server, in one run.

No reply is cached: every API call runs its endpoint. See docs/reference/benchmarks.md.

Each round measures ten calls of each row. To branch, forkgym forks, while stock AppWorld resets and
replays ten steps. A fork copies memory pages when it first acts, so the last row includes that
step.

The episode makes 40 API calls, and both sides must give the same observations and a score of 1. CPU
covers the server and all its descendants. Stock AppWorld is asked only for `initialize`, `execute`
and `evaluate`. Memory totals are proportional set sizes, which count a shared page once. To
look only for leaks, over episodes in a row, give `--rounds 0 --large 0 --live 0`.

Most of stock AppWorld's reset is spent copying databases, which a fork shares. In an API call,
forkgym's patches remove threads and httpx, and bypass the ORM for reads.
"""

import argparse
import contextlib
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from tests.support import clean_environment, eventually, served, side_folder

from benchmarks.appworld_data import build_root
from benchmarks.appworld_trajectory import STEPS, TASK
from benchmarks.processes import cpu_seconds, footprint, tree
from forkgym.client import Client, Episode
from forkgym_envs.prompts_and_replies import fenced

BATCH = 10


class Stock:
    """Its own server application, bound to loopback, and asked for no more than it must do."""

    def __init__(self, root: Path, stack: contextlib.ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = ["-m", "uvicorn", "appworld.serve.environment:app", "--port", str(port)]
        variables = {"APPWORLD_ROOT": root, "IPYTHONDIR": root, "PYTHONHASHSEED": 0, "TZ": "UTC"}
        process = subprocess.Popen(
            [side_folder() / "bin/python", *command, "--log-level", "error"],
            env=clean_environment(variables),
            cwd=root,
            stdin=subprocess.DEVNULL,
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        self.pid, self._root = process.pid, root
        self._http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        sockets = psutil.Process(self.pid).net_connections
        eventually(lambda: any(s.status == psutil.CONN_LISTEN for s in sockets()), seconds=120)

    def reset(self) -> None:
        self._call("initialize")

    def replay(self, steps: int) -> list[str]:
        self.reset()
        return [self._call("execute", code=code) for code in STEPS[:steps]]

    def episode(self) -> list[str]:
        observations = self.replay(len(STEPS))
        assert self._call("evaluate")["success"]
        return observations

    def api_calls(self) -> int:
        (log,) = self._root.glob(f"experiments/outputs/*/tasks/{TASK}/logs/api_calls.jsonl")
        return len(log.read_text().splitlines())

    def _call(self, route: str, **body: str) -> Any:
        reply = self._http.post(route, json={"task_id": TASK, **body})
        return reply.raise_for_status().json()["output"]


def play(client: Client, steps: int = len(STEPS)) -> tuple[Episode, list[str]]:
    episode = client.reset("appworld", TASK)
    return episode, [episode.step(fenced(code)).text for code in STEPS[:steps]]


def whole_episode(client: Client) -> list[str]:
    episode, observations = play(client)
    assert episode.close().reward == 1.0
    return observations


class Meter:
    """For each row, the CPU and the latency of one call in every batch, in milliseconds."""

    def __init__(self) -> None:
        self.batches: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def batch(self, row: str, pid: int, call: Callable[[], Any], count: int = BATCH) -> list[Any]:
        results, latencies, before = [], [], cpu_seconds(pid)
        for _ in range(count):
            started = time.perf_counter()
            results.append(call())
            latencies.append(time.perf_counter() - started)
        cpu = (cpu_seconds(pid) - before) / count
        self.batches[row].append((1000 * cpu, 1000 * median(latencies)))
        return results

    def show(self, row: str, peer: str) -> None:
        """Ratios are taken within each round, so that a drifting machine cancels out."""
        cells = []
        for column, title in enumerate(("CPU", "latency")):
            ours, theirs = ([batch[column] for batch in self.batches[name]] for name in (row, peer))
            ratios = sorted(b / a for a, b in zip(ours, theirs, strict=True))
            cells.append(
                f"{title} {median(ours):6.1f} ms against {median(theirs):6.1f}"
                f" = {median(ratios):4.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            )
        print(f"{row:<28}" + "   ".join(cells))


def compare_speed(client: Client, pid: int, stock: Stock, rounds: int) -> None:
    assert whole_episode(client) == stock.episode(), "the two sides must do the same work"
    print(f"One episode: {len(STEPS)} steps, {stock.api_calls()} API calls. {rounds} rounds.")
    meter = Meter()
    others: Iterator[str] = itertools.cycle(t for t in client.tasks("appworld") if t != TASK)
    for _ in range(rounds):
        meter.batch("stock reset", stock.pid, stock.reset)
        opened = meter.batch("reset", pid, lambda: client.reset("appworld", TASK))
        opened += meter.batch(
            "reset, first of its task", pid, lambda: client.reset("appworld", next(others))
        )
        for episode in opened:
            episode.close()
        meter.batch("stock episode", stock.pid, stock.episode)
        meter.batch("episode, graded", pid, lambda: whole_episode(client))
    for row in ("reset", "reset, first of its task"):
        meter.show(row, "stock reset")
    meter.show("episode, graded", "stock episode")


def compare_on_large_tables(client: Client, pid: int, stock: Stock, rounds: int) -> None:
    assert whole_episode(client) == stock.episode(), "the two sides must do the same work"
    meter = Meter()
    for _ in range(rounds):
        meter.batch("stock episode", stock.pid, stock.episode, count=BATCH // 2)
        meter.batch("episode, large tables", pid, lambda: whole_episode(client))
    meter.show("episode, large tables", "stock episode")


def compare_branching(client: Client, pid: int, stock: Stock, rounds: int) -> None:
    """A branch pays for its copied pages when it first acts, so that step is measured too."""
    meter, (parent, _), action = Meter(), play(client, 10), fenced(STEPS[10])

    def branch_and_step() -> tuple[Episode, str]:
        return (twin := parent.fork()[0]), twin.step(action).text

    for _ in range(rounds):
        meter.batch("stock replay", stock.pid, lambda: stock.replay(10))
        opened = meter.batch("branch at turn 10", pid, lambda: parent.fork()[0])
        replayed = meter.batch("stock replay and step", stock.pid, lambda: stock.replay(11))
        for twin, seen in meter.batch("branch, and its first step", pid, branch_and_step):
            assert seen == replayed[0][-1], "the two sides must reach the same state"
            opened.append(twin)
        for episode in opened:
            episode.close()
    parent.close()
    meter.show("branch at turn 10", "stock replay")
    meter.show("branch, and its first step", "stock replay and step")


def is_sandboxed(process: psutil.Process) -> bool:
    """Tell an episode from a backend's worker, by the limit that forbids it to write files."""
    return process.rlimit(psutil.RLIMIT_FSIZE)[0] == 0


def compare_memory(client: Client, pid: int, stock: Stock, live: int) -> None:
    before, known = footprint(pid)["memory_mb"], {process.pid for process in tree(pid)}
    with ThreadPoolExecutor(4) as pool:
        episodes = [e for e, _ in pool.map(lambda _: play(client, len(STEPS) - 1), range(live))]
        new = [p for p in tree(pid) if p.pid not in known and p.status() != psutil.STATUS_ZOMBIE]
        private = max(p.memory_full_info().uss for p in new if is_sandboxed(p)) / 1e6
        after = footprint(pid)["memory_mb"]
        solved = sum(pool.map(lambda e: e.step(fenced(STEPS[-1])) and e.close().reward, episodes))
    print(
        f"{live} live episodes: at most {private:.1f} MB private, {(after - before) / live:.1f} MB "
        f"more for each, {after:.0f} MB in all; {solved:.0f} then solved. "
        f"Stock's one episode: {footprint(stock.pid)['memory_mb']:.0f} MB."
    )


def check_flatness(client: Client, pid: int, total: int) -> None:
    with ThreadPoolExecutor(2) as pool:
        for part in range(1, 6):
            list(pool.map(lambda _: whole_episode(client), range(total // 5)))
            cpu_seconds(pid)
            used = ", ".join(f"{name} {value:.0f}" for name, value in footprint(pid).items())
            print(f"After {part * (total // 5):>5} more episodes: {used}")


@contextlib.contextmanager
def both_sides(*, large_tables: bool) -> Iterator[tuple[Client, int, Stock]]:
    """Yield forkgym's client, its service's pid and stock's server, all on one new data root."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root = build_root(folder, large_tables=large_tables)
        flags = ("--no-model", "--require-sandbox")
        service = stack.enter_context(served("appworld", *flags, env={"APPWORLD_ROOT": root}))
        stock = Stock(root, stack)
        stock.episode()
        yield stack.enter_context(Client(service.url)), service.process.pid, stock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help=f"of {BATCH} calls a row; 0 skips")
    parser.add_argument("--large", type=int, default=3, help="rounds on large tables; 0 skips")
    parser.add_argument("--live", type=int, default=1024, help="episodes held at once; 0 skips")
    parser.add_argument("--episodes", type=int, default=2000, help="played in a row; 0 skips")
    options = parser.parse_args()
    with served("appworld", "--no-model"):  # A first start builds the starter tasks.
        print(f"{psutil.cpu_count()} cores, Python {sys.version.split()[0]}")
    with both_sides(large_tables=False) as (client, pid, stock):
        if options.rounds:
            compare_speed(client, pid, stock, options.rounds)
            compare_branching(client, pid, stock, options.rounds)
        if options.live:
            compare_memory(client, pid, stock, options.live)
        if options.episodes:
            check_flatness(client, pid, options.episodes)
    if options.large:
        with both_sides(large_tables=True) as sides:
            compare_on_large_tables(*sides, options.large)


if __name__ == "__main__":
    main()
