"""`gym report`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from forkgym.errors import BadRequest
from forkgym.runs.report import Report
from forkgym_servers.cli.terminal import results


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="What `gym rollout --out` wrote.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Summarise rollouts: rewards, stop reasons, failures, and the environment's own metrics."""
    tally = Report()
    for file in files:
        tally.add_file(file)
    if not (summaries := tally.summaries()):
        raise BadRequest(f"There are no groups in {', '.join(map(str, files))}.")
    if as_json:
        print(json.dumps({"summaries": summaries}, indent=2))
    else:
        show(summaries)


def show(summaries: list[dict[str, Any]]) -> None:
    for summary in summaries:
        rows = [
            *((key, summary[key]) for key in ("tasks", "rollouts", "failed")),
            ("mean reward", summary["reward"]),
            *summary["rewards"].items(),
            ("mean turns", summary["turns"]),
            ("sampled tokens", summary["sampled_tokens"]),
            ("stop reasons", _counts(summary["stop_reasons"])),
            ("sandbox incidents", _counts(summary["incidents"]) or None),
            *((f"failed {count} times", cause) for cause, count in summary["failures"].items()),
            *summary["metrics"].items(),
        ]
        table = Table(summary["env"], f"split {summary['split']}", box=None, pad_edge=False)
        for name, value in rows:
            if value is not None:
                table.add_row(name, f"{value:.3f}" if isinstance(value, float) else str(value))
        results.print(table)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())
