"""Implements `gym report`, which summarizes and compares saved rollouts."""

import json
from typing import Annotated, Any

import typer

from forkgym.analysis.compare_runs import compare, comparison_warnings
from forkgym.analysis.diagnosis.run_time import run_time
from forkgym.analysis.report import Report
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.errors import BadRequest
from forkgym_servers.cli.evaluation_table import (
    evaluation_warnings,
    show_evaluations,
    stored_evaluations,
)
from forkgym_servers.cli.report_tables import (
    show_comparisons,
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
            help="Count a rollout as solved if it earned at least this reward. By default, it is "
            "solved if its reward/success is 1.",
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
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    *,
    settings: Settings,
) -> None:
    """Summarize saved rollouts: their scores, why rewards are zero, and where the time went."""
    if not sources:
        if baseline:
            raise BadRequest("Name the run to compare too: gym report NEW --baseline OLD.")
        list_runs(settings.runtime.state_dir, as_json)
        return
    groups = SavedGroups(sources, settings.runtime.state_dir)
    earlier = SavedGroups(baseline, settings.runtime.state_dir) if baseline else None
    evaluations = stored_evaluations(groups.runs, settings.runtime.state_dir)
    # A run whose groups were all pruned or dropped still has its evaluations and its time.
    has_time = any(
        run["seconds"] and (run["pruned"] or run["dropped"].get("zero_variance"))
        for run in groups.runs.values()
    )
    groups.may_be_empty = bool(evaluations or has_time) and not baseline
    tally = _add_groups(Report(min_reward, ks or (), diagnose=True), groups)
    statuses = [*groups.runs.values(), *({"run_id": str(file)} for file in groups.files)]
    output: dict[str, Any] = {
        "summaries": tally.summaries(),
        "runs": [run_time(status) for status in statuses],
        "evaluations": evaluations,
        "notes": groups.notes + tally.notes(),
    }
    if earlier:
        output["comparisons"] = compare(before := _add_groups(Report(), earlier), tally)
        output["notes"] += [f"Baseline: {note}" for note in earlier.notes + before.notes()]
        output["notes"] += comparison_warnings(output["comparisons"])
    named = [*groups.runs.values(), *(earlier.runs.values() if earlier else ())]
    output["notes"] += evaluation_warnings(named, settings.runtime.state_dir)
    if as_json:
        print(json.dumps(output, indent=2))
        return
    show_summaries(output["summaries"])
    for run in output["runs"]:
        show_run_time(run)
    show_evaluations(evaluations)
    show_comparisons(output.get("comparisons", []), output["summaries"])
    show_notes(output["notes"])


def _add_groups(tally: Report, groups: SavedGroups) -> Report:
    for group in groups:
        tally.add(group)
    mention_repeats(groups)
    return tally
