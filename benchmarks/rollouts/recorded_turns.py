"""The service's CPU for a turn that an outside agent makes over HTTP, beside a built-in turn.

The workload is that of `turns`. An agent sends its whole history to the chat route, and then steps
the episode. It does so in a run, where it has a process for each episode, and as a client that
resets, records, scores and deletes each episode itself.

Each figure is the CPU of the service's own process. That of the agent's processes, which depends on
the agent, is printed beside it.
"""

import contextlib
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.processes import cpu_now, own_cpu_now
from benchmarks.rollouts import servers
from benchmarks.rollouts.figures import Targets, ratio, row
from benchmarks.rollouts.turns import CONCURRENCY, Side, collector

BUILT_IN, IN_A_RUN, BY_A_CLIENT = "built-in loop", "agent in a run", "agent of a client"
MOST_TIMES = 2


def sides_of_one_service(engine: servers.Engine, stack: contextlib.ExitStack) -> dict[str, Side]:
    state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    agent = servers.SIDE / "agent.py"
    flags = ("--model-url", engine.url, "--state-dir", state, "--agent", f"{agent}:play")
    env = servers.environment("Passages")
    service = stack.enter_context(servers.forkgym(env, *flags, variables=engine.variables))
    reader, client = (
        stack.enter_context(collector([sys.executable, program, service.url], state, {}))
        for program in (servers.SIDE / "collector.py", agent)
    )
    drivers = {BUILT_IN: (reader, "builtin"), IN_A_RUN: (reader, "play"), BY_A_CLIENT: (client, "")}
    return {
        name: Side(driver, [service.pid], lambda: 0, {"agent": agent}, cpu_of=own_cpu_now)
        for name, (driver, agent) in drivers.items()
    }


def measure(options: Namespace, targets: Targets) -> None:
    cpu, agents_cpu = defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(servers.engine(options.tokenizer, options.lengths))
        sides = sides_of_one_service(engine, stack)
        (pid,) = sides[IN_A_RUN].pids
        for side in sides.values():
            for length in options.lengths:  # To warm up.
                side.collect(max(min(CONCURRENCY, options.turns) // length, 1), length)
        for number in range(1, options.rounds + 1):
            for length in options.lengths:
                rollouts, before = max(options.turns // length, 1), cpu_now(pid) - own_cpu_now(pid)
                for name, side in sides.items():
                    cpu[name, length].append(side.collect(rollouts, length)[0])
                seconds = cpu_now(pid) - own_cpu_now(pid) - before
                agents_cpu[length].append(1000 * seconds / (rollouts * length))
                each = (f"{cpu[name, length][-1]:6.2f} ms" for name in sides)
                row(f"round {number}, length {length}", *each)
    for (name, length), costs in cpu.items():
        row(f"{name}, length {length}", f"{median(costs):6.2f} ms a turn")
    for length, costs in agents_cpu.items():
        row(f"a run's agent itself, length {length}", f"{median(costs):6.2f} ms a turn")
    for name, length in cpu:
        if name != BUILT_IN:
            times = ratio(cpu[name, length], cpu[BUILT_IN, length])
            claim = f"length {length}: {name} at most {MOST_TIMES} times the {BUILT_IN}"
            targets.check(claim, times.value <= MOST_TIMES, times)
