"""Learning curves of plain groups, of `tree`, and of groups that start from the middle.

See docs/reference/benchmarks.md. It takes about an hour.

All three methods get the same task, model, optimizer, group size and number of sampled tokens, and
their default settings. The learning rate is the better of 3e-5 and 2e-4 for plain groups in a
corridor of one room. The model is evaluated on 100 held-out corridors, each played once from its
first room at temperature 1. Their pairs of doors also occur in training, since there are only 72.
"""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tests.support import served
from transformers import logging

from benchmarks.learning_with_forks.training import METHODS, MODEL, Budget, Point, curve
from forkgym.client import Client

DOORS = Path(__file__).parent / "side" / "doors.py"
LABELS = {"plain": "Plain groups", "tree": "tree", "middle": "From the middle"}


def measure(methods: list[str], seeds: list[int], budget: Budget, table: Path) -> None:
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    flags = ("--model", MODEL, "--engine", "transformers")
    with (
        served(DOORS, *flags, env={"OMP_NUM_THREADS": "1"}) as service,
        Client(service.url) as gym,
        table.open("w", buffering=1) as file,
    ):
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["method", "seed", *Point._fields])
        for seed in seeds:
            for method in methods:
                for point in curve(gym, method, seed, budget):
                    rows.writerow([method, seed, *point])
                    print(f"{method}, seed {seed}: {point}", flush=True)


def draw(table: Path, picture: Path) -> None:
    """Draw each seed as a thin line, and each method's mean as a thick one."""
    curves = defaultdict(lambda: defaultdict(dict))
    for row in csv.DictReader(table.read_text().splitlines()):
        curves[row["method"]][row["seed"]][int(row["budget"])] = float(row["held_out"])
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, (method, seeds) in enumerate(curves.items()):
        for points in seeds.values():
            axes.plot(list(points), list(points.values()), f"C{number}", linewidth=0.8, alpha=0.5)
        means = [statistics.fmean(seed[budget] for seed in seeds.values()) for budget in points]
        axes.plot(list(points), means, f"C{number}o-", linewidth=2.5, label=LABELS[method])
    axes.set(xlabel="Sampled tokens", ylabel="Held-out reward from the true start", ylim=(-0.02, 1))
    axes.legend()
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tokens", type=int, default=8000, help="sampled in each training")
    parser.add_argument("--out", type=Path, default=Path(".pictures"), help="a folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    budget = Budget(options.tokens, evaluations=4, learning_rate=2e-4)
    measure(options.methods, options.seeds, budget, table := options.out / "curves.csv")
    draw(table, options.out / "learning-with-forks.png")


if __name__ == "__main__":
    main()
