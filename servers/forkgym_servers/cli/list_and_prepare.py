"""Implements `gym list` and `gym prepare`."""

import inspect
from typing import Annotated

import typer
from rich.table import Table

from forkgym.environment import overrides
from forkgym.episodes.environment_discovery import find, installed
from forkgym.errors import GymError
from forkgym_servers.cli.output_and_signals import results, run_to_end
from forkgym_servers.cli.settings_flags import Env, with_settings
from forkgym_servers.settings import Settings


def list_environments() -> None:
    """List the installed environments."""
    table = Table(box=None, show_header=False, pad_edge=False)
    for name in sorted(installed()):
        try:
            table.add_row(name, (inspect.getdoc(find(name).cls) or "").partition("\n")[0])
        except GymError as error:
            table.add_row(name, str(error))
    results.print(table)


@with_settings("data", "skip_bad_rows", "option", "cache_dir", "side_python")
def prepare(
    env: Env,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="FILE|URL",
            help="Take the data from this file or URL instead of its usual source.",
        ),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Prepare this many tasks at once.")] = 4,
    *,
    settings: Settings,
) -> None:
    """Download an environment's data, or build what its tasks need, for use without a network."""
    run_to_end(_prepare(env, source, jobs, settings))


async def _prepare(spec: str, source: str | None, jobs: int, settings: Settings) -> None:
    from forkgym_servers.cli.prepare_tasks import prepare_tasks
    from forkgym_servers.setup_from_settings import load_environments

    (env,) = load_environments([spec], settings).values()
    if source is None and overrides(env.cls, "prepare_task"):
        await prepare_tasks(env, jobs)
    else:
        await env.runtime.task_source.prepare(source)
