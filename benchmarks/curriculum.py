"""The tokens that a run samples for the same number of useful groups, with and without curriculum.

See docs/reference/benchmarks.md.

Both sides set `drop_zero_variance` and stop at the same `max_groups`, so both deliver equally many
groups whose rewards differ. Tokens are counted from the store, which has those of dropped groups.
The scripted policy solves each task with a fixed chance, in replies that all have the same length.
"""

import argparse
import asyncio
import contextlib
import random
import re
import sqlite3
import statistics
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

from tests.conftest import ScriptedModel
from tests.support import ROOT

from forkgym import Action, Environment, Sampling, ScriptedEngine, Step, Task
from forkgym.client import AsyncClient
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings_loading import load_settings

GROUP_SIZE = 8
CHANCES: dict[str, Callable[[random.Random], float]] = {
    "mostly-hard": lambda draw: draw.betavariate(0.1, 1),
    "hard-or-easy": lambda draw: draw.betavariate(0.2, 0.2),
    "uniform": lambda draw: draw.random(),
}
"""Each of these draws a task's chance of being solved."""


class Chances(Environment):
    """Has a split of 1,000 tasks for each distribution. A task tells the policy its chance."""

    splits = tuple(CHANCES)

    async def tasks(self, split: str) -> list[Task]:
        draw = random.Random(split)
        return [Task(str(n), {"chance": CHANCES[split](draw)}) for n in range(1000)]

    async def reset(self, task: Task, seed: int) -> str:
        return f"Chance {task.data['chance']:.6f}"

    async def step(self, action: Action) -> Step:
        self.solved = action.text == "right"
        return Step("", done=True)

    async def reward(self) -> dict[str, float]:
        return {"reward/success": float(self.solved)}


def by_chance(prompt: str, sampling: Sampling) -> str:
    (chance,) = re.findall(r"Chance ([\d.]+)", prompt)
    return "right" if random.Random(sampling.seed).random() < float(chance) else "wrong"


@contextlib.asynccontextmanager
async def service(state: Path, real: bool) -> AsyncIterator[AsyncClient]:
    flags: dict[str, Any] = {"port": 0, "state_dir": state}
    if real:
        flags["engine"] = "transformers"
        served = Service(["reasoning_gym"], load_settings(flags, ROOT / "examples/sums.yaml"))
    else:
        served = Service([f"{__file__}:Chances"], load_settings(flags | {"no_model": True}))
        served.model = ScriptedModel(ScriptedEngine(by_chance))
    async with serving(served) as url, AsyncClient(url) as client:
        yield client


class Cost(NamedTuple):
    tokens: int
    dropped: int
    tasks: int
    """This counts the different tasks among the useful groups."""


async def cost(client: AsyncClient, state: Path, **settings: Any) -> Cost:
    (env,) = await client.envs()
    fixed = {"drop_zero_variance": True, "epochs": 0, "shuffle": True, "group_size": GROUP_SIZE}
    run = await client.start_run(env["name"], **fixed, **settings)
    tasks = [group["task_id"] async for group in run.groups()]
    status = await run.status()
    assert len(tasks) == settings["max_groups"] and not status["rollouts_failed"]
    with contextlib.closing(sqlite3.connect(state / "runs.sqlite")) as store:
        ((tokens,),) = store.execute("SELECT sum(new_tokens) FROM summaries")
    await run.delete()
    return Cost(tokens, status["dropped"].get("zero_variance", 0), len(set(tasks)))


async def compare(cases: dict[str, dict[str, Any]], seeds: int, real: bool) -> None:
    sides: dict[str, dict[str, Any]] = {"no curriculum": {}, "curriculum": {"curriculum": True}}
    if not real:
        sides["explore 0.5"] = {"curriculum": True, "curriculum_explore": 0.5}
    with tempfile.TemporaryDirectory() as folder:
        async with service(state := Path(folder), real) as client:
            for name, settings in cases.items():
                print(f"{name}: {settings['max_groups']} useful groups, {seeds} seeds")
                plain: list[Cost] = []
                for side, own in sides.items():
                    asked = [settings | own | {"seed": n * 10**6} for n in range(seeds)]
                    costs = [await cost(client, state, **each) for each in asked]
                    print(f"  {side:<15}{describe(costs, plain)}", flush=True)
                    plain = plain or costs


def describe(costs: list[Cost], plain: list[Cost]) -> str:
    """Give the medians over the seeds, and the share saved of the `plain` runs' tokens."""
    tokens, dropped, tasks = map(statistics.median, zip(*costs, strict=True))
    line = f"{tokens:.0f} tokens, {dropped:.0f} groups dropped, {tasks:.0f} different tasks"
    if saved := [1 - own.tokens / other.tokens for own, other in zip(costs, plain, strict=False)]:
        line += f", saved {statistics.median(saved):.0%} ({min(saved):.0%} to {max(saved):.0%})"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="SmolLM2-135M does sums, and no script")
    parser.add_argument("--seeds", type=int, help="default: 3, or 1 with --real")
    parser.add_argument("--case", help="run only the case with this name")
    options = parser.parse_args()
    cases: dict[str, dict[str, Any]]
    if options.real:
        sums: dict[str, Any] = {"limit": 200, "max_groups": 40, "concurrency": 32}
        right_only = sums | {"reward_weights": {"reward/success": 1.0}}
        cases = {"right-only": right_only, "also-answered": sums}
    else:
        cases = {split: {"split": split, "max_groups": 500} for split in CHANCES}
    cases = {options.case: cases[options.case]} if options.case else cases
    asyncio.run(compare(cases, options.seeds or (1 if options.real else 3), options.real))


if __name__ == "__main__":
    main()
