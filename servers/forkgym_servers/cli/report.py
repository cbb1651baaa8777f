"""Implements `gym report`, which summarizes and compares saved rollouts."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from forkgym.analysis.compare_runs import compare, comparison_warnings
from forkgym.analysis.diagnosis.run_time import run_time
from forkgym.analysis.diagnosis_without_scores import diagnose
from forkgym.analysis.report import Report
from forkgym.analysis.saved_groups import DROPPED, SavedGroups
from forkgym.errors import BadRequest
from forkgym.storage import dropped_groups
from forkgym_servers.cli.evaluation_table import (
    evaluation_warnings,
    show_evaluations,
    stored_evaluations,
)
from forkgym_servers.cli.report_tables import (
    show_comparisons,
    show_dropped,
    show_notes,
    show_run_time,
    show_summaries,
)
from forkgym_servers.cli.saved_group_inputs import Sources, check_finite, list_runs, mention_repeats
from forkgym_servers.cli.settings_flags import with_settings
from forkgym_servers.settings import Settings


@with_settings("state_dir")
def report(
    sources: Sources = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="Compare with this earlier file or run, task by task."),
    ] = None,
    min_reward: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            callback=check_finite,
            help="Count a rollout as solved if it earned at least this reward. By default, its "
            "reward/success must be at least 1, or without that score, its reward.",
        ),
    ] = None,
    ks: Annotated[
        list[int] | None,
        typer.Option(
            "--k",
            min=1,
            metavar="N",
            help="Report pass@k and majority@k for this k. Repeat it for several.",
        ),
    ] = None,
    reward_range: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="LOW HIGH",
            help="Give the lowest and the highest reward that is possible. Rewards outside 0 to 1 "
            "need it for an interval over fewer than 10 tasks.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    *,
    settings: Settings,
) -> None:
    """Summarize saved rollouts: their scores, why rewards are zero, and where the time went."""
    if reward_range and not 0 < reward_range[1] - reward_range[0] < math.inf:
        raise BadRequest("Give --reward-range two finite numbers, the lower one first.")
    if not sources:
        if baseline:
            raise BadRequest("Name the run to compare too: gym report NEW --baseline OLD.")
        list_runs(settings.runtime.state_dir, as_json)
        return
    groups = SavedGroups(sources, settings.runtime.state_dir)
    earlier = SavedGroups(baseline, settings.runtime.state_dir) if baseline else None
    evaluations = stored_evaluations(groups.runs, settings.runtime.state_dir)
    # A run without a stored group still has its error, its drops, its evaluations and its time.
    groups.may_be_empty = bool(groups.runs) and not baseline
    tally = Report(min_reward, ks or (), diagnose=True, reward_range=reward_range)
    _add_groups(tally, groups)
    dropped = [*_diagnose_dropped(groups, settings.runtime.state_dir, min_reward)]
    statuses = [*groups.runs.values(), *({"run_id": str(file)} for file in groups.files)]
    output: dict[str, Any] = {
        "summaries": tally.summaries(),
        "runs": [run_time(status) for status in statuses],
        "dropped": dropped,
        "evaluations": evaluations,
        "notes": groups.notes + tally.notes(),
    }
    if not output["summaries"]:
        output["notes"].insert(0, f"There are no groups in {', '.join(sources)}, and so no scores.")
    if earlier:
        before = _add_groups(Report(reward_range=reward_range), earlier)
        output["comparisons"] = compare(before, tally)
        output["notes"] += [f"Baseline: {note}" for note in earlier.notes + before.notes()]
        output["notes"] += comparison_warnings(output["comparisons"])
    named = [*groups.runs.values(), *(earlier.runs.values() if earlier else ())]
    output["notes"] += evaluation_warnings(named, settings.runtime.state_dir)
    if as_json:
        print(json.dumps(output, indent=2))
        return
    show_summaries(output["summaries"])
    for each in dropped:
        show_dropped(each, with_time=not output["summaries"])
    for run in output["runs"]:
        show_run_time(run)
    show_evaluations(evaluations)
    show_comparisons(output.get("comparisons", []), output["summaries"])
    show_notes(output["notes"])


def _diagnose_dropped(
    groups: SavedGroups, state_dir: Path, min_reward: float | None
) -> Iterator[dict[str, Any]]:
    """Diagnose the latest dropped groups of each run, and add a note on how to read them."""
    for run_id, run in groups.runs.items():
        source, total = run_id + DROPPED, dropped_groups.count(run["dropped"])
        if not total or source in groups.dropped:
            continue
        latest = SavedGroups([source], state_dir)
        latest.may_be_empty = True  # An older forkgym kept none.
        if (found := diagnose(latest, min_reward))["groups"]:
            groups.notes.append(
                f"The diagnosis of dropped groups reads the latest {found['groups']} of {total}. "
                f"To see them, give {source} to `gym view` or `gym report`."
            )
            yield {"run_id": run_id, **found}


def _add_groups(tally: Report, groups: SavedGroups) -> Report:
    for group in groups:
        tally.add(group)
    mention_repeats(groups)
    return tally
