"""Implements `gym rollout`, which starts a run and reads its stream."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import orjson
import typer

from forkgym.analysis.diagnosis.run_time import run_time
from forkgym.analysis.report import Report
from forkgym.client import AsyncRun
from forkgym.client.rest_calls import RestCall
from forkgym.errors import BadRequest, GymError
from forkgym.storage import dropped_groups
from forkgym_servers.agents.settings import function_name
from forkgym_servers.cli.output_and_signals import messages, run_to_end
from forkgym_servers.cli.output_file import OutputFile
from forkgym_servers.cli.progress_bar import RunProgress
from forkgym_servers.cli.report_tables import (
    show_dropped,
    show_notes,
    show_run_time,
    show_summaries,
)
from forkgym_servers.cli.service_connection import connected
from forkgym_servers.cli.settings_flags import (
    FIRST_PANEL,
    SERVICE_SETTINGS,
    Envs,
    is_given,
    with_settings,
)
from forkgym_servers.settings import Settings

PRIVATE_SERVICE_SETTINGS = [
    name
    for name in SERVICE_SETTINGS
    if name not in ("host", "port", "allow_no_key", "envs", "drain_timeout", "log_format")
]
"""These flags configure the service that the command starts when it is given no --url."""
RUN_SETTINGS = [name for name in Settings.fields() if name not in SERVICE_SETTINGS]
FIRST_FLAGS = (
    *("model", "model_url", "policy", "data", "split", "limit", "group_size"),
    *("max_turns", "max_tokens", "temperature", "out", "url"),
)


@dataclass
class _Findings:
    """Holds what is known of the run so far, which is shown however the run ends."""

    report: Report
    status: dict[str, Any] = field(default_factory=dict)
    dropped: dict[str, Any] = field(default_factory=dict)
    """This is the diagnosis of the latest dropped groups, which never reach the stream."""


@with_settings(*RUN_SETTINGS, *PRIVATE_SERVICE_SETTINGS, first=FIRST_FLAGS)
def rollout(
    context: typer.Context,
    envs: Envs,
    weight: Annotated[
        list[float] | None,
        typer.Option(
            metavar="N",
            help="Sample the environments in proportion to these weights. Repeat it once for each "
            "environment, in their order.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            rich_help_panel=FIRST_PANEL,
            help="Write the groups to this file, as one JSON object on each line.",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            rich_help_panel=FIRST_PANEL,
            help="Use the service that is running at this URL, instead of starting one.",
        ),
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(
            metavar="RUN",
            help="Continue the stored run with this id, from --state-dir or at --url.",
        ),
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Collect rollouts from one or more environments, and print a summary.

    The command starts a private service, unless --url names one that is already running. To try an
    environment without a model, run `gym rollout math --policy reference --limit 5`.
    """
    ignored = [
        name
        for name in PRIVATE_SERVICE_SETTINGS
        if name != "api_key" and is_given(context.params.get(name))
    ]
    if function_name(context.params.get("agent") or ""):  # Only a name can go to a service.
        ignored.append("agent")
    if url is not None and ignored:
        flag = ignored[0].replace("_", "-")
        raise BadRequest(f"--{flag} cannot change the service at --url. Give it to `gym serve`.")
    uses_files = settings.adaptive.uses_successes or resume is not None
    if is_given(context.params.get("success_files")) and not uses_files:
        raise BadRequest("--success-files does nothing without --start-from successes or both.")
    if weight and len(weight) != len(envs):
        raise BadRequest(f"Give --weight once for each of the {len(envs)} environments.")
    if resume is not None and url is None and "state_dir" not in settings.runtime.model_fields_set:
        raise BadRequest("--resume needs the --state-dir or --url that the run was started with.")
    if resume == "":
        raise BadRequest("--resume is empty. Give the id of a run; `gym report` lists them.")
    found = _Findings(Report(settings.sampling.search.min_reward, diagnose=True))
    try:
        run_to_end(_collect(envs, weight, out, url, resume, settings, found))
    finally:
        _show(found, out)


def _show(found: _Findings, out: Path | None) -> None:
    summaries, notes = found.report.summaries(), found.report.notes()
    show_summaries(summaries, brief=True)
    if count := found.dropped.get("groups"):
        show_dropped(found.dropped, with_time=False)
        total = dropped_groups.count(found.status["dropped"])
        notes.append(f"The diagnosis of dropped groups reads the latest {count} of {total}.")
    if found.status and (summaries or count):
        show_run_time(run_time(found.status), brief=True)
    show_notes(notes)
    if summaries:
        messages.print(f"The groups are in {out}." if out else "Pass --out FILE to keep them.")


async def _collect(
    envs: list[str],
    weights: list[float] | None,
    out: Path | None,
    url: str | None,
    resume: str | None,
    settings: Settings,
    found: _Findings,
) -> None:
    """Start or resume the run, write its groups to the file, and fill in `found`."""
    with contextlib.closing(OutputFile(out)) if out else contextlib.nullcontext() as file:
        async with connected(envs, url, settings) as (client, names):
            # A file must hold the routed experts themselves.
            asked: dict[str, Any] = {**settings.run_defaults(), "routes_by_ref": False}
            if resume:
                run = await _resume(client.run(resume), settings)
            elif len(names) == 1:
                run = await client.start_run(names[0], **asked)
            else:
                mix = [{"env": n, "weight": w} for n, w in zip_longest(names, weights or ())]
                run = await client.start_run(mix=mix, **asked)
            try:
                await _read_groups(run, file, found.report)
            except BaseException:
                with contextlib.suppress(GymError, TimeoutError):  # Leave no run that nobody reads.
                    await asyncio.wait_for(run.cancel(), 5)
                    await asyncio.wait_for(_ask_about_end(run, found), 15)
                raise
            await _ask_about_end(run, found)


async def _resume(run: AsyncRun, settings: Settings) -> AsyncRun:
    """Resume a stored run, unless the user gave a setting that differs from the run's."""
    stored = (await run.status())["settings"]
    for name, value in settings.run_defaults().items():
        if stored[name] != value:
            raise BadRequest(
                f"Run {run.id} has {name} {stored[name]!r}, and cannot go on with {value!r}. "
                "Leave that setting out, or start a new run."
            )
    await run.resume()
    return run


async def _read_groups(run: AsyncRun, file: OutputFile | None, report: Report) -> None:
    began = time.monotonic()
    with RunProgress(await run.status()) as progress:
        async for group in run.groups(include_stale=True):
            if file:
                file.write(orjson.dumps(group, option=orjson.OPT_APPEND_NEWLINE))
            report.add(group)
            progress.advance(group)
    messages.print(f"Run {run.id} took {time.monotonic() - began:.1f} s.")


async def _ask_about_end(run: AsyncRun, found: _Findings) -> None:
    """Fetch the run's last status, and the service's diagnosis of any groups that it dropped."""
    found.status |= await run.status()
    for reason, count in found.status["dropped"].items():
        messages.print(f"Dropped {count} of its groups as {reason}.")
    if dropped_groups.count(found.status["dropped"]):
        call = RestCall("GET", f"/page/diagnosis?{urlencode({'run': run.id})}")
        with contextlib.suppress(GymError):  # An older service lacks this route.
            found.dropped = (await run._transport.send(call)).get("dropped", {})
