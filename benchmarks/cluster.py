"""CPU for a turn in each part of a two-node cluster, beside one process.

See docs/reference/benchmarks.md.

The service's figure is all the CPU of its process, including Ray's threads in it and what it uses
while it waits. The exit status is 1 if that misses a target.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.servers.cluster.local import local_cluster
from tests.servers.model.reference import SMOL
from tests.support import eventually, metric

from benchmarks.peers import loopback
from benchmarks.processes import cpu_now
from benchmarks.rollouts import servers, turns
from benchmarks.rollouts.figures import Targets, ratio, row
from forkgym.tokens.model_files import TOKENIZER_FILES, model_folder

TURNS = {1: 1280, 40: 2560}
SERVICE_MS_A_TURN = {1: 0.5, 40: 0.05}
KEY = "benchmark"


def on_cluster(
    engine: servers.Engine, stack: contextlib.ExitStack
) -> tuple[turns.Side, dict[str, list[int]]]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    os.environ |= {name: str(value) for name, value in engine.variables.items()}
    cluster = stack.enter_context(local_cluster())
    for _ in range(2):
        cluster.add()
    command = [sys.executable, servers.SIDE / "engine_proxy.py", KEY, engine.socket]
    gate = stack.enter_context(turns.collector(command, folder, {}))
    flags = ["--model-url", f"http://127.0.0.1:{int(gate.stdout.readline())}"]
    flags += ["--model-api-key", KEY, "--ray", cluster.address]
    env = servers.environment("Passages")
    service = stack.enter_context(servers.forkgym(env, *flags, variables=cluster.variables))
    eventually(lambda: metric(service, "workers") == 2, seconds=120)
    command = [sys.executable, servers.SIDE / "collector.py", service.url]
    reader = stack.enter_context(turns.collector(command, folder, {}))
    parts = {
        "service": [service.pid],
        "workers": [p.pid for p in cluster.processes() if p.name().startswith("ray::Worker")],
        "gate": [gate.pid],
        "reader": [reader.pid],
        "all of Ray": [cluster.pid],
    }
    return turns.Side(reader, [], lambda: 0, {}), parts


def measure(tokenizer: Path, rounds: int, group_size: int, targets: Targets) -> None:
    costs = defaultdict(list)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(servers.engine(tokenizer, list(TURNS)))
        alone = turns.forkgym_side(engine, stack)
        sides = [on_cluster(engine, stack), (alone, {"service alone": alone.pids[:1]})]
        for side, _ in sides:
            side.request = {"group_size": group_size}
        for _ in range(rounds + 1):
            for length, count in TURNS.items():
                for side, parts in sides:
                    before = {name: sum(map(cpu_now, pids)) for name, pids in parts.items()}
                    side.collect(count // length, length)
                    used = {name: sum(map(cpu_now, parts[name])) - before[name] for name in parts}
                    if "workers" in used:
                        used["Ray itself"] = used.pop("all of Ray") - used["workers"]
                    for name, seconds in used.items():
                        costs[length, name].append(1000 * seconds / count)
    for (length, name), (_, *each) in costs.items():  # The first round warms up.
        times = ratio(each, costs[length, "service alone"][1:])
        row(f"length {length}, {name}", f"{median(each):6.3f} ms a turn", f"{times} times alone")
    for length, most in SERVICE_MS_A_TURN.items():
        cost = median(costs[length, "service"][1:])
        claim = f"length {length}: the service uses at most {most} ms a turn"
        targets.check(claim, cost <= most, f"{cost:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--group-size", type=int, default=1, choices=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--tokenizer", default=SMOL, help="a name or a folder")
    options = parser.parse_args()
    tokenizer = model_folder(options.tokenizer, TOKENIZER_FILES)
    if not loopback.is_isolated():
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--tokenizer", tokenizer]
        os.execvp("unshare", loopback.isolated(again))
    measure(tokenizer, options.rounds, options.group_size, targets := Targets())
    sys.exit(f"Missed: {'; '.join(targets.missed)}" if targets.missed else 0)


if __name__ == "__main__":
    main()
