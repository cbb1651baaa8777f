"""Holds what the commands that read saved groups have in common.

Those are `gym report`, `gym export`, `gym rescore` and `gym view`. A source is a file of groups or
the id of a stored run.
"""

import json
import math
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from forkgym.analysis.saved_groups import SavedGroups, source_name
from forkgym.errors import BadRequest
from forkgym.storage.offline_reading import stored_runs
from forkgym_servers.cli.output_and_signals import messages, results

Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE",
        help="Give files that `gym rollout --out` wrote, or ids of stored runs. RUN@VERSION names "
        "one evaluation of a training run, and RUN@dropped the latest groups that "
        "drop_zero_variance dropped. Without any, the command lists the stored runs.",
        show_default=False,
    ),
]
RUN_COLUMNS = {"groups": "groups_done", "rollouts": "rollouts_done", "failed": "rollouts_failed"}


def check_finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("It must be a finite number.")
    return value


def no_runs_error(state_dir: Path) -> BadRequest:
    """Return the error for a state folder that has no runs."""
    return BadRequest(
        f"There are no stored runs in {state_dir}. Give a file that `gym rollout --out` wrote, or "
        "the --state-dir of a service."
    )


def list_runs(state_dir: Path, as_json: bool = False) -> None:
    """Print the stored runs, with any damage that has been found in them."""
    runs = stored_runs(state_dir)
    if as_json:
        print(json.dumps({"runs": runs}, indent=2))
        return
    if not runs:
        raise no_runs_error(state_dir)
    table = Table("run", "env", "status", *RUN_COLUMNS, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for run in runs:
        parts = run["settings"].get("mix") or [run["settings"]]
        env = ", ".join(dict.fromkeys(part["env"] for part in parts))
        counts = (str(dict(run)[key]) for key in RUN_COLUMNS.values())
        table.add_row(source_name(run), env, run["status"], *counts)
    results.print(table)
    for note in dict.fromkeys(run["damage"] for run in runs if run["damage"]):
        messages.print(note, style="yellow")


def mention_repeats(groups: SavedGroups) -> None:
    if groups.repeats:
        messages.print(f"{groups.repeats} groups came more than once, and count once.")


def mention_gaps(groups: SavedGroups) -> None:
    """Tell the user about groups that were repeated or are missing from the sources."""
    mention_repeats(groups)
    for note in groups.notes:
        messages.print(note, style="yellow")
