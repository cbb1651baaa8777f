"""CPU for a model turn and bytes for a rollout, end to end, against an engine with no latency.

A round has 160 turns of each rollout length, with at most 64 rollouts in flight. Both sides call a
mock vLLM, whose CPU is not counted. The observed passages repeat, as in a long run, so forkgym has
their words cached, and whole first prompts too. That flatters one-turn rollouts, so those are also
measured with a first prompt that no earlier group had, both in groups of 8 and singly. NeMo Gym
caches nothing and collects each rollout by itself, so its one figure serves for all three.

forkgym's figure covers the service with a blocking environment, tokenizing, the store and a client
that reads the groups. NeMo Gym's figure covers the four servers that a rollout passes through, and
its collector. It leaves out Ray and the head server. NeMo Gym leaves tokenizing to the engine, and
is set to receive token ids with each reply.
"""

import contextlib
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tests.support import clean_environment

from benchmarks.processes import cpu_now
from benchmarks.rollouts import servers
from benchmarks.rollouts.figures import Targets, ratio, row

CONCURRENCY, GROUP_SIZE = 64, 8
NO_BARS = {"TQDM_DISABLE": 1}
OURS, IDS_ON, IDS_OFF = "forkgym", "NeMo Gym", "NeMo Gym, token ids off"
NEW_GROUPS, NEW_SINGLES = "forkgym, new prompts, groups of 8", "forkgym, new prompts, singly"
TIMES_CHEAPER = {
    (OURS, IDS_ON, 1): 8,
    (NEW_GROUPS, IDS_ON, 1): 8,
    (OURS, IDS_ON, 40): 25,
    (OURS, IDS_OFF, 1): 3,
    (OURS, IDS_OFF, 40): 3,
}


@dataclass
class Side:
    collector: subprocess.Popen
    pids: Sequence[int]
    stored_bytes: Callable[[], int]
    request: Mapping[str, object]
    cpu_of: Callable[[int], float] = cpu_now

    def collect(self, rollouts: int, length: int) -> tuple[float, float]:
        """The milliseconds of CPU for a turn, and the bytes stored for a rollout."""
        rollouts += -rollouts % self.request.get("group_size", 1)  # Groups are whole.
        size, cpu = self.stored_bytes(), sum(map(self.cpu_of, self.pids))
        asked = {"rollouts": rollouts, "length": length, "concurrency": CONCURRENCY}
        print(json.dumps(asked | dict(self.request)), file=self.collector.stdin, flush=True)
        answer = next((line for line in self.collector.stdout if line.startswith("got ")), "")
        time.sleep(0.1)  # For what the servers do after the last reply.
        cpu = sum(map(self.cpu_of, self.pids)) - cpu
        turns = rollouts * length
        sampled = turns * servers.GENERATED if self.request.get("token_ids", True) else 0
        expected = f"got reward {rollouts}, {turns} turns, {sampled} sampled tokens"
        assert answer.strip() == expected, f"{answer!r}, and not {expected!r}"
        return 1000 * cpu / turns, (self.stored_bytes() - size) / rollouts


@contextlib.contextmanager
def collector(
    command: Sequence[object], folder: Path, variables: Mapping[str, object]
) -> Iterator[subprocess.Popen]:
    """A process that stays, so that its imports are not counted."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = clean_environment(variables)
    with subprocess.Popen(list(map(str, command)), env=environment, cwd=folder, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def forkgym_side(
    engine: servers.Engine, stack: contextlib.ExitStack, env: str = "Passages", group_size: int = 1
) -> Side:
    state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    flags = ("--model-url", engine.url, "--state-dir", state)
    started = servers.forkgym(servers.environment(env), *flags, variables=engine.variables)
    service = stack.enter_context(started)
    command = [sys.executable, servers.SIDE / "collector.py", service.url]
    reader = stack.enter_context(collector(command, state, {}))
    request = {"group_size": group_size}
    return Side(reader, [service.pid, reader.pid], lambda: _stored_bytes(state), request)


def _stored_bytes(state: Path) -> int:
    """Every file, with each database as it is once its write-ahead log has been folded in."""
    total = 0
    for file in filter(Path.is_file, state.rglob("*")):
        if Path(f"{file}-wal").exists():
            with contextlib.closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as database:
                query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                total += database.execute(query).fetchone()[0]
        elif not file.name.endswith(("-wal", "-shm")):
            total += file.stat().st_size
    return total


def nemo_sides(venv: Path, engine: servers.Engine, stack: contextlib.ExitStack) -> dict[str, Side]:
    nemo = stack.enter_context(servers.nemo_gym(venv, engine, {"on": True, "off": False}))
    (file := nemo.folder / "rollouts.jsonl").touch()
    port = nemo.head.url.rpartition(":")[2]
    command = [venv / "bin/python", servers.SIDE / "nemo_collector.py", port, file]
    reader = stack.enter_context(collector(command, nemo.folder, nemo.variables | NO_BARS))
    sides, running = {}, nemo.servers()
    for name, agent in ((IDS_ON, "on"), (IDS_OFF, "off")):
        # Only the servers that a rollout passes through: not Ray, and not the head server.
        path = ("passages", agent, f"{agent}_model", f"{agent}_relay")
        pids = [reader.pid, *(running[server]["pid"] for server in path)]
        request = {"agent": agent, "token_ids": agent == "on"}
        sides[name] = Side(reader, pids, lambda: file.stat().st_size, request)
    return sides


def measure(options: Namespace, targets: Targets) -> None:
    cpu, size = defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(servers.engine(options.tokenizer, options.lengths))
        sides = {OURS: forkgym_side(engine, stack)}
        sides |= nemo_sides(options.nemo_gym, engine, stack) if options.nemo_gym else {}
        by_length = {length: dict(sides) for length in options.lengths}
        if 1 in by_length:
            by_length[1][NEW_GROUPS] = forkgym_side(engine, stack, "NewPrompts", GROUP_SIZE)
            by_length[1][NEW_SINGLES] = forkgym_side(engine, stack, "NewPrompts")
        for length, sides in by_length.items():  # To warm up.
            for side in sides.values():
                side.collect(max(min(CONCURRENCY, options.turns) // length, 1), length)
        for number in range(1, options.rounds + 1):
            for length, sides in by_length.items():
                for name, side in sides.items():
                    milliseconds, stored = side.collect(max(options.turns // length, 1), length)
                    cpu[name, length].append(milliseconds)
                    size[name, length].append(stored)
                each = (f"{cpu[name, length][-1]:6.2f} ms" for name in sides)
                row(f"round {number}, length {length}", *each)
    for (name, length), costs in cpu.items():
        stored = f"{median(size[name, length]) / 1000:7.1f} KB a rollout"
        row(f"{name}, length {length}", f"{median(costs):6.2f} ms a turn", stored)
    for (ours, peer, length), least in TIMES_CHEAPER.items():
        if (peer, length) in cpu:
            times = ratio(cpu[peer, length], cpu[ours, length])
            claim = f"length {length}: {ours} takes {least} times less CPU than {peer}"
            targets.check(claim, times.value >= least, times)
    if (IDS_ON, 1) in cpu:
        row(f"{NEW_SINGLES}: times cheaper ", ratio(cpu[IDS_ON, 1], cpu[NEW_SINGLES, 1]))
    if (IDS_ON, 40) in size:
        times = ratio(size[IDS_ON, 40], size[OURS, 40])
        targets.check(f"length 40: 10 times fewer bytes than {IDS_ON}", times.value > 10, times)
