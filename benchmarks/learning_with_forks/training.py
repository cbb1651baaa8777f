"""Trains one model with one way of sampling groups, and measures it from the true start."""

import itertools
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.learning_with_forks.learner import Learner
from forkgym.client import Client
from forkgym.records import Group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS: dict[str, dict[str, Any]] = {
    "plain": {},
    "tree": {"sampler": "tree"},
    "middle": {"start_from": "reference"},
}
SAMPLING = {"temperature": 1.0, "max_tokens": 2}
GROUPS, GROUP_SIZE = 8, 8


@dataclass
class Budget:
    tokens: int
    evaluations: int
    learning_rate: float


class Point(NamedTuple):
    """`budget` is the evaluation's place on the curve, and `tokens` were really sampled by then."""

    budget: int
    tokens: int
    batches: int
    updates: int
    held_out: float


def curve(gym: Client, method: str, seed: int, budget: Budget) -> Iterator[Point]:
    """Yield evenly spaced points. Each is of the last weights that its budget had paid for."""
    learner, first = Learner(MODEL, budget.learning_rate), gym.policy_version() + 1
    due = [budget.tokens * n // budget.evaluations for n in range(budget.evaluations + 1)]
    tokens = updates = 0
    with tempfile.TemporaryDirectory() as folder:
        _publish(gym, learner, first, Path(folder))
        run = gym.start_run(
            "doors",
            split="train",
            epochs=0,
            shuffle=True,
            seed=seed * 10**6,
            group_size=GROUP_SIZE,
            groups_per_version=GROUPS,
            max_staleness=0,
            **SAMPLING | METHODS[method],
        )
        for done, batch in enumerate(run.batches(consumer="trainer")):
            cost = sum(map(_sampled_tokens, batch.groups))
            while tokens + cost > due[0]:
                yield Point(due.pop(0), tokens, done, updates, _held_out(gym, seed))
                if not due:
                    run.cancel()
                    return
            tokens += cost
            updates += learner.learn(batch)
            _publish(gym, learner, first + done + 1, Path(folder))
            run.ack("trainer", batch.seq)


def _sampled_tokens(group: Group) -> int:
    """Count each token once, although several leaves of a tree share it."""
    assert not any(rollout["failure"] for rollout in group["rollouts"]), group
    if group.get("tree"):
        return group["tree"]["tokens"]
    sequences = itertools.chain.from_iterable(rollout["sequences"] for rollout in group["rollouts"])
    return sum(int(sequence["loss_mask"].sum()) for sequence in sequences)


def _publish(gym: Client, learner: Learner, version: int, folder: Path) -> None:
    learner.save(folder / str(version))
    gym.update_weights(version, folder / str(version))
    shutil.rmtree(folder / str(version - 1), ignore_errors=True)


def _held_out(gym: Client, seed: int) -> float:
    run = gym.start_run("doors", split="test", seed=seed * 10**6, **SAMPLING)
    rollouts = [rollout for group in run.groups() for rollout in group["rollouts"]]
    assert not any(rollout["failure"] for rollout in rollouts)
    return statistics.fmean(rollout["reward"] for rollout in rollouts)
