"""Implements `gym check`, which runs the checks of `forkgym.checking`."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from forkgym.data.settings import DataSettings
from forkgym.errors import BadRequest, suggest
from forkgym.runtimes.settings import RuntimeSettings
from forkgym_servers.cli.check_output_and_process_cleanup import cleaning_up_leaks, stdout_to_stderr
from forkgym_servers.cli.output_and_signals import run_to_end
from forkgym_servers.cli.progress_bar import ProgressBar
from forkgym_servers.cli.settings_flags import Env, with_settings
from forkgym_servers.settings import Settings

if TYPE_CHECKING:
    from forkgym.checking.dataset_grading_audit import Audit, AuditedRow
    from forkgym.checking.environment_under_test import EnvironmentUnderTest
    from forkgym_servers.cli.check_report import CheckReport

ONLY_FOR_A_SERVICE = ("state_dir", "max_episodes", "min_free_memory", "idle_timeout")


@dataclass(frozen=True)
class _CheckFlags:
    """This holds the command's own flags."""

    env: str
    tasks: int
    skip: list[str]
    rows: int | None
    calls_model: bool


@with_settings(
    "split",
    "second_models",
    *DataSettings.model_fields,
    *(name for name in RuntimeSettings.model_fields if name not in ONLY_FOR_A_SERVICE),
)
def check(
    env: Env,
    tasks: Annotated[
        int, typer.Option(min=1, metavar="N", help="Try this many tasks, spread over the split.")
    ] = 5,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHECK",
            help="Leave out the check with this name. Repeat it for several checks.",
        ),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Test the grader on the right and wrong solutions of this many tasks, spread "
            "over the split. By default, every row of --data is tested. Without --data, tasks are "
            "tested by default only if they run in containers.",
        ),
    ] = None,
    calls_model: Annotated[
        bool,
        typer.Option(
            "--calls-model",
            help="Pass this if the environment runs a model of its own, such as a local judge, so "
            "that the same actions may give different results. The checks then compare only what "
            "repeats.",
        ),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    *,
    settings: Settings,
) -> None:
    """Test an environment and its data for faults that spoil training, and say how to fix each."""
    from forkgym_servers.cli.check_report import CheckReport

    report = CheckReport(quiet=as_json)
    with cleaning_up_leaks(), stdout_to_stderr() if as_json else contextlib.nullcontext():
        run_to_end(_check(_CheckFlags(env, tasks, skip or [], rows, calls_model), settings, report))
    report.finish()
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    if not report.passed:
        raise typer.Exit(1)


async def _check(flags: _CheckFlags, settings: Settings, report: CheckReport) -> None:
    from forkgym.checking.all_checks import AUDIT, CHECKS
    from forkgym.checking.runner import run_checks, started
    from forkgym_servers.setup_from_settings import load_environments

    names = [*(each.name for each in CHECKS), AUDIT]
    for name in flags.skip:
        if name not in names:
            raise BadRequest(f"There is no check {name!r}. {suggest(name, names)}")
    (env,) = load_environments([flags.env], settings).values()
    async with started(env, settings.plan.split, flags.tasks, settings.runtime) as subject:
        subject.said_to_call_model = flags.calls_model
        reasons = dict.fromkeys(flags.skip, "Left out with --skip.")
        if subject.from_data:
            reasons["same-tasks"] = "The tasks come from --data."
        report.begin(subject)
        async for result in run_checks(subject, reasons):
            report.add(result)
        is_audited = subject.from_data or subject.runs_in_containers or flags.rows
        if is_audited and AUDIT in reasons:
            report.skip_audit(reasons[AUDIT])
        elif is_audited and subject.tasks:
            report.add_audit(await _audit(subject, flags.rows))


async def _audit(subject: EnvironmentUnderTest, rows: int | None) -> Audit:
    """Audit the grading of the split's tasks, with a progress bar."""
    from forkgym.checking.dataset_grading_audit import audit
    from forkgym.checking.runner import spread

    tasks, untrusted = spread(subject.listed.values(), rows), 0

    def count(row: AuditedRow) -> None:
        nonlocal untrusted
        untrusted += bool(row.findings)
        bar.count_one(f"{untrusted} not to be trusted")

    with ProgressBar("rows", len(tasks)) as bar:
        return await audit(subject, tasks, count)
