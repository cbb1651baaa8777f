"""Reinforced fine-tuning: sample, keep what passes, fine-tune on it, evaluate, and repeat.

reinforced_finetune.sh starts a service and runs this script against it.
"""

import csv
import json
import random
import shutil
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from served_model import served_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel, logging
from typer import Option

from forkgym import GymError
from forkgym.client import Client, Group, Rollout

SEEDS_PER_ROUND = 1_000_000  # Each group takes one seed, and rounds must not share seeds.
COLUMNS = ("round", "seconds", "version", "sampled", "passed", "kept", "loss")
COLUMNS += ("held_out", "low", "high", "tasks")
COLUMNS += ("unseen_held_out", "unseen_low", "unseen_high", "unseen_tasks")


def passes(rollout: Rollout, threshold: float) -> bool:
    """Say whether a rollout passes. A failed or ungraded rollout has only a default reward."""
    scored = not rollout["failure"] and "ungraded" not in rollout["incidents"]
    return scored and rollout["reward"] > threshold


def best(groups: list[Group], threshold: float, keep: int) -> list[Rollout]:
    """Return each task's best distinct passing rollouts, capped so easy tasks do not dominate."""
    by_task: dict[str, dict[object, Rollout]] = defaultdict(dict)
    played = [(group["task_id"], rollout) for group in groups for rollout in group["rollouts"]]
    for task, rollout in sorted(played, key=lambda pair: -pair[1]["reward"]):
        tokens = tuple(tuple(sequence["token_ids"]) for sequence in rollout["sequences"])
        if tokens and passes(rollout, threshold) and len(by_task[task]) < keep:
            by_task[task].setdefault(tokens, rollout)
    return [rollout for distinct in by_task.values() for rollout in distinct.values()]


def fine_tune(
    model: PreTrainedModel, optimizer: torch.optim.Optimizer, rollouts: list[Rollout], size: int
) -> float:
    """Train for one pass over the sampled token ids, and return their mean loss.

    A sequence's `weights` divide a shared prefix among all of a tree's leaves. The filter has
    removed some leaves, so the weights are ignored and every token counts once.
    """
    sequences = [one for rollout in rollouts for one in rollout["sequences"]]
    sequences = [one for one in sequences if any(one["loss_mask"])]
    random.shuffle(sequences)
    total = 0.0
    for start in range(0, len(sequences), size):
        rows = sequences[start : start + size]
        # Padding is on the right, where no real token attends to it.
        ids = pad_sequence([torch.tensor(row["token_ids"]) for row in rows], batch_first=True)
        mask = pad_sequence([torch.tensor(row["loss_mask"]) for row in rows], batch_first=True)
        first = min(row["loss_mask"].index(1) for row in rows)  # Earlier tokens need no logits.
        ids, trained = ids.to(model.device), mask[:, first:].to(model.device, torch.bool)
        logits = model(ids[:, :-1], logits_to_keep=ids.shape[1] - first).logits
        loss = torch.nn.functional.cross_entropy(logits[trained], ids[:, first:][trained])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item() * int(trained.sum())
    return total / sum(sum(one["loss_mask"]) for one in sequences)


def question(rollout: Rollout) -> str:
    """Return the messages before the model's first reply, as JSON."""
    roles = [message["role"] for message in rollout["messages"]]
    return json.dumps(rollout["messages"][: [*roles, "assistant"].index("assistant")])


def share(outcomes: list[bool], prefix: str = "") -> dict[str, float]:
    """Return the share that passed, and Wilson's 95% interval around it."""
    figures: dict[str, float] = {"tasks": len(outcomes)}
    if outcomes:
        mean, pull = statistics.fmean(outcomes), 1.96**2 / len(outcomes)
        middle = (mean + pull / 2) / (1 + pull)
        half = (pull * mean * (1 - mean) + pull**2 / 4) ** 0.5 / (1 + pull)
        figures |= {"held_out": mean, "low": abs(middle - half), "high": middle + half}
    return {prefix + name: value for name, value in figures.items()}


class Curve:
    """The learning curve. Each round rewrites its file, because fewer questions remain unseen."""

    def __init__(self, path: Path) -> None:
        self.seen: set[str] = set()
        self._path, self._began = path, time.monotonic()
        self._rounds: list[tuple[dict[str, float], list[tuple[str, bool]]]] = []

    def add(self, row: dict[str, float], results: list[tuple[str, bool]]) -> None:
        self._rounds.append((row | {"seconds": round(time.monotonic() - self._began)}, results))
        rows = [self._figures(*each) for each in self._rounds]
        with self._path.open("w") as file:
            (writer := csv.DictWriter(file, COLUMNS, lineterminator="\n")).writeheader()
            writer.writerows(rows)
        print(", ".join(f"{name} {value}" for name, value in rows[-1].items()), flush=True)

    def _figures(self, row: dict[str, float], results: list[tuple[str, bool]]) -> dict[str, float]:
        row = row | share([passed for _, passed in results])
        row |= share([passed for asked, passed in results if asked not in self.seen], "unseen_")
        return {name: round(value, 3) for name, value in row.items()}


def main(
    env: str,
    url: str = "http://127.0.0.1:8000",
    model_name: Annotated[
        str, Option("--model", help="By default, train the service's model.")
    ] = "",
    sampler: Annotated[str, Option(help="Sample the training data this way.")] = "linear",
    rounds: Annotated[int, Option(min=1)] = 3,
    groups: Annotated[int, Option(min=1, help="Draw this many tasks in a round.")] = 32,
    group_size: Annotated[int, Option(min=1)] = 6,
    threshold: Annotated[float, Option(help="A reward above this passes.")] = 0.5,
    keep: Annotated[int, Option(min=1, help="Keep this many rollouts of a task.")] = 2,
    batch_size: Annotated[int, Option(min=1)] = 4,
    learning_rate: Annotated[float, Option(min=0)] = 2e-5,
    split: str = "train",
    eval_split: str = "test",
    seed: Annotated[int, Option(min=0)] = 0,
    out: Path = Path("finetune"),
) -> None:
    if split == eval_split:
        sys.exit(
            f"Split {split} cannot be both trained on and held out. Give another --eval-split."
        )
    if (out / "curve.csv").exists():
        sys.exit(f"{out} holds an earlier run. Move it, or give another --out.")
    logging.disable_progress_bar()
    random.seed(seed)
    gym, curve = Client(url), Curve(out / "curve.csv")
    version = gym.policy_version()
    model = AutoModelForCausalLM.from_pretrained(
        model_name or served_model(url), dtype=torch.float32
    )
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0, fused=True)

    def publish(version: int) -> None:
        model.save_pretrained(folder := out / f"version-{version}")
        gym.update_weights(version, folder)
        shutil.rmtree(out / f"version-{version - 1}", ignore_errors=True)

    def sample(number: int, **settings: Any) -> list[Group]:
        first_seed = (seed * (rounds + 1) + number) * SEEDS_PER_ROUND
        run = gym.start_run(env, seed=first_seed, temperature=1.0, **settings)
        return sorted(run.groups(), key=lambda group: group["seed"])

    def evaluate() -> list[tuple[str, bool]]:
        """Try each held-out task once, without a search, which would see the rewards."""
        tries = [g["rollouts"][0] for g in sample(0, split=eval_split, sampler="linear")]
        return [(question(one), passes(one, threshold)) for one in tries if not one["failure"]]

    publish(version := version + 1)  # The service may hold other weights until now.
    curve.add({"round": 0, "version": version}, results := evaluate())
    draw = {"split": split, "epochs": 0, "shuffle": True, "max_groups": groups}
    for number in range(1, rounds + 1):
        sampled = sample(number, sampler=sampler, group_size=group_size, **draw)
        rollouts = [rollout for group in sampled for rollout in group["rollouts"]]
        curve.seen.update(map(question, rollouts))
        kept = best(sampled, threshold, keep)
        (out / f"kept-{number}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in kept))
        row: dict[str, float] = {"round": number, "sampled": len(rollouts), "kept": len(kept)}
        row["passed"] = sum(passes(rollout, threshold) for rollout in rollouts)
        if kept:
            row["loss"] = fine_tune(model, optimizer, kept, batch_size)
            publish(version := version + 1)
            results = evaluate()
        else:
            print(f"Nothing passed in round {number}, so version {version} and its figures stand.")
        curve.add(row | {"version": version}, results)
    if not optimizer.state:
        sys.exit(
            f"No reward was above {threshold} in any round, so nothing was trained. Lower "
            "--threshold, raise --group-size, or begin with easier tasks."
        )
    print(f"The weights are in {out / f'version-{version}'}.")


if __name__ == "__main__":
    try:
        typer.run(main)
    except GymError as error:
        sys.exit(str(error))
