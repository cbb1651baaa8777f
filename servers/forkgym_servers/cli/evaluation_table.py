"""Finds the evaluations of stored training runs, and prints them as tables for `gym report`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from forkgym.run_data.evaluations import Evaluation, evaluations_of
from forkgym.storage.offline_reading import runs_with_statuses
from forkgym_servers.cli.output_and_signals import results
from forkgym_servers.cli.report_tables import printable

COLUMNS = ("version", "env", "split", "tasks", "failed", "reward", "95% interval", "pass@1")


def stored_evaluations(run_ids: Collection[str], state_dir: Path) -> list[Evaluation]:
    if not run_ids:
        return []
    runs = [(run.metadata, run.progress) for run, _ in runs_with_statuses(state_dir)]
    return [evaluation for run_id in run_ids for evaluation in evaluations_of(run_id, runs)]


def evaluation_warnings(runs: Iterable[Mapping[str, Any]], state_dir: Path) -> list[str]:
    """Return the warnings of those of a report's runs that are themselves evaluations."""
    training = {run["run_id"]: of for run in runs if (of := run.get("evaluation_of"))}
    found = stored_evaluations(dict.fromkeys(training.values()), state_dir)
    return [each["warning"] for each in found if each["warning"] and each["run_id"] in training]


def show_evaluations(evaluations: Sequence[Evaluation]) -> None:
    """Print a table for each training run, and below it what the table lacks."""
    for run_id in dict.fromkeys(each["evaluation_of"] for each in evaluations):
        table, notes = Table(*COLUMNS, box=None, pad_edge=False), []
        for each in (each for each in evaluations if each["evaluation_of"] == run_id):
            version = each["version"]
            for summary in each["summaries"]:
                counts = (printable(str(summary[key])) for key in COLUMNS[1:5])
                interval = " to ".join(map(_figure, summary["reward_interval"] or ()))
                solved = _figure(summary["pass_at"].get("1", {}).get("value"))
                table.add_row(str(version), *counts, _figure(summary["reward"]), interval, solved)
            if each["status"] != "done":
                cause = each["error"] or f"Its evaluation is {each['status']}."
                notes.append(f"Version {version} has no figures. {cause}")
            notes += filter(None, [each["warning"]])
            notes += [
                f"Version {version} left out {n} tasks as {why}."
                for why, n in each["dropped"].items()
            ]
        results.print(
            f"\nEvaluations of run {run_id}. For one in full: gym report {run_id}@VERSION",
            soft_wrap=True,
        )
        results.print(table)
        waited = sum(e["trainer_waited"] for e in evaluations if e["evaluation_of"] == run_id)
        if round(waited, 1):
            results.print(
                f"Weight updates waited {waited:.1f} s for these evaluations. To wait less, raise "
                "eval_every, or evaluate fewer tasks.",
                soft_wrap=True,
            )
        for note in notes:
            results.print(printable(note), style="yellow", soft_wrap=True)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
