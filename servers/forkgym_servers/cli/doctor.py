"""Implements `gym doctor`, which runs the checks of `forkgym_servers.doctor`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from forkgym_servers.cli.check_output_and_process_cleanup import cleaning_up_leaks, stdout_to_stderr
from forkgym_servers.cli.output_and_signals import results, run_to_end
from forkgym_servers.cli.serve import FIRST_FLAGS, SETTINGS
from forkgym_servers.cli.settings_flags import Envs, with_settings
from forkgym_servers.settings import Settings

if TYPE_CHECKING:
    from forkgym_servers.doctor.protocol import Line


@with_settings(*SETTINGS, first=FIRST_FLAGS)
def doctor(
    envs: Envs,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help="Leave out this check. Repeat it for several checks."),
    ] = None,
    tasks: Annotated[
        int, typer.Option(min=1, metavar="N", help="Play this many tasks of each environment.")
    ] = 3,
    check_timeout: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="SECONDS", help="Give every check this deadline, in place of its own."
        ),
    ] = None,
    disturb_servers: Annotated[
        bool,
        typer.Option(
            "--disturb-servers",
            help="Also load-test, update, pause and sleep the servers at --model-url. They lose "
            "any weights that a trainer has sent them.",
        ),
    ] = False,
    shared_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            writable=True,
            resolve_path=True,
            help="Write the checkpoint that tests a weight update below this folder. Every engine "
            "must be able to read it.",
        ),
    ] = None,
    keep_logs: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", file_okay=False, help="Copy the logs of this machine's engines here."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    *,
    settings: Settings,
) -> None:
    """Test this machine and a service's settings from end to end, and say how to fix each fault.

    Give it the arguments of `gym serve`. It exits with status 1 if a check fails.
    """
    from forkgym_servers.cli.check_report import VERDICT_WORDS, tally
    from forkgym_servers.doctor.ray_nodes import keep_finding_ray
    from forkgym_servers.doctor.runner import examine
    from forkgym_servers.doctor.setup_under_test import Options

    options = Options(skip or (), tasks, check_timeout, disturb_servers, shared_dir, keep_logs)
    lines: list[Line] = []
    concurrency = None

    def on_line(line: Line) -> None:
        lines.append(line)
        _print_line(line)

    async def run() -> None:
        nonlocal concurrency
        concurrency = await examine(envs, settings, options, on_line)

    keep_finding_ray()
    # With --json, the lines still show the progress, on standard error.
    with cleaning_up_leaks(), stdout_to_stderr() if as_json else contextlib.nullcontext():
        run_to_end(run())
        results.print(tally(line.verdict for line in lines))
    passed = all(line.verdict != "FAIL" for line in lines)
    if as_json:
        checks = [dataclasses.asdict(x) | {"verdict": VERDICT_WORDS[x.verdict]} for x in lines]
        print(
            json.dumps({"passed": passed, "concurrency": concurrency, "checks": checks}, indent=2)
        )
    if not passed:
        raise typer.Exit(1)


def _print_line(line: Line) -> None:
    from forkgym_servers.cli.check_report import STYLES

    text = f"{line.detail}\nFix: {line.fix}" if line.fix else line.detail
    first, _, rest = text.encode(errors="replace").decode().partition("\n")
    verdict = (f"{line.verdict:<4}", STYLES[line.verdict])
    results.print(Text.assemble(verdict, f"  {line.label:<18} {first}"), soft_wrap=True)
    if rest:
        results.print(textwrap.indent(rest, " " * 6), soft_wrap=True)
