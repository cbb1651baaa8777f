"""Implements `gym rescore`, which grades saved rollouts again by replaying them."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

from forkgym.analysis.export.atomic_files import check_not_a_source, line, replacing
from forkgym.analysis.report import Report
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.data.settings import DataSettings
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.errors import BadRequest
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.sampling.sampler_settings import CREDIT_SETTINGS, RESCORED_ADVANTAGES
from forkgym.sampling.shaping import ShapingSettings
from forkgym_servers.cli.output_and_signals import messages, run_to_end
from forkgym_servers.cli.replay_support import ProgressLines, running_environment
from forkgym_servers.cli.report_tables import show_summaries
from forkgym_servers.cli.saved_group_inputs import Sources, list_runs, mention_gaps
from forkgym_servers.cli.settings_flags import ENV_HELP, with_settings
from forkgym_servers.settings import Settings
from forkgym_servers.setup_from_settings import load_environments


@with_settings(
    *CREDIT_SETTINGS,
    *ShapingSettings.model_fields,
    "concurrency",
    "second_models",
    *DataSettings.model_fields,
    *RuntimeSettings.model_fields,
)
def rescore(
    env: Annotated[str | None, typer.Argument(metavar="ENV", help=ENV_HELP)] = None,
    sources: Sources = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the groups to this file, as one JSON object on each line."
        ),
    ] = None,
    keep_going: Annotated[
        bool,
        typer.Option(
            "--keep-going",
            help="Mark a rollout as failed if it cannot be replayed, instead of stopping.",
        ),
    ] = False,
    new_last_observation: Annotated[
        bool,
        typer.Option(
            "--new-last-observation",
            help="Accept a replay in which the observation after the last action has changed.",
        ),
    ] = False,
    saved_as: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Give the name that the environment had in the run, if it has another now.",
        ),
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Replay saved rollouts and score them with the current grader. This needs no model."""
    if not env or not sources:
        if env or out:
            raise BadRequest(
                "Name the environment, then a file or run: gym rescore ENV SOURCE --out FILE. "
                "`gym report` lists the stored runs."
            )
        list_runs(settings.runtime.state_dir)
        return
    groups, report = SavedGroups(sources, settings.runtime.state_dir), Report()
    if out:
        check_not_a_source(out, groups.files)
    choices: dict[str, Any] = {
        "keep_going": keep_going,
        "new_last_observation": new_last_observation,
    }
    group = settings.sampling.group
    if group.advantage not in RESCORED_ADVANTAGES:
        kinds = ", ".join(RESCORED_ADVANTAGES)
        raise BadRequest(f"Only a run can compute {group.advantage}. Use {kinds}.")
    choices["credit"] = group.model_dump(include=group.model_fields_set & {*CREDIT_SETTINGS})
    choices["shaping"] = settings.sampling.shaping.model_dump(exclude_unset=True)
    run_to_end(_rescore(env, saved_as, groups, out, settings, report, choices))
    show_summaries(report.summaries())
    mention_gaps(groups)
    messages.print(f"The groups are in {out}." if out else "Pass --out FILE to keep them.")


async def _rescore(
    spec: str,
    saved_as: str | None,
    groups: SavedGroups,
    out: Path | None,
    settings: Settings,
    report: Report,
    choices: dict[str, Any],
) -> None:
    from forkgym.analysis.rescore import Rescorer

    (env,) = load_environments([spec], settings).values()
    rest = iter(groups)
    first = next(rest)
    saved_as = saved_as or env.name
    with replacing(out) if out else contextlib.nullcontext() as file:
        async with running_environment(env, first["split"] if first["env"] == saved_as else None):
            rescorer = Rescorer(
                env=env,
                pool=EpisodeRegistry(settings.runtime),
                saved_as=saved_as,
                concurrency=settings.plan.concurrency,
                runs=groups.runs,
                **choices,
            )
            progress = ProgressLines("rollouts")
            async with contextlib.aclosing(
                rescorer.rescored(itertools.chain([first], rest))
            ) as new:
                async for group in new:
                    if file:
                        file.write(line(group))
                    report.add(group)
                    progress.show(rescorer.counts.total())
    counts = ", ".join(f"{count} {what}" for what, count in sorted(rescorer.counts.items()))
    messages.print(f"Rollouts: {counts}.")
