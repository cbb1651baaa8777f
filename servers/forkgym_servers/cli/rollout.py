"""`gym rollout`."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated

import orjson
import typer
from pydantic import SecretStr

from forkgym.client import AsyncClient, AsyncRun
from forkgym.errors import BadRequest, GymError
from forkgym.runs.report import Report
from forkgym.runs.settings import RunSettings
from forkgym_servers.cli.flags import with_settings
from forkgym_servers.cli.output import OutputFile
from forkgym_servers.cli.progress import RunProgress
from forkgym_servers.cli.report import show
from forkgym_servers.cli.terminal import messages, run_until_signal
from forkgym_servers.settings import ServiceSettings, Settings

OWN_SERVICE = [n for n in ServiceSettings.model_fields if n not in ("host", "port", "allow_no_key")]


@with_settings(Run=RunSettings.model_fields, Service=OWN_SERVICE)
def rollout(
    context: typer.Context,
    env: Annotated[str, typer.Argument(metavar="ENV", help="A built-in name, or a .py file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one group a line, as JSON.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Use the service running there.")] = None,
    *,
    settings: Settings,
) -> None:
    """Collect rollouts, with progress and a summary. Starts a service unless given --url."""
    ignored = [name for name in OWN_SERVICE if name != "api_key" and context.params.get(name)]
    if url and ignored:
        flag = ignored[0].replace("_", "-")
        raise BadRequest(f"--{flag} cannot change the service at --url. Give it to `gym serve`.")
    report = Report()
    try:
        if signal := run_until_signal(_collect(env, out, url, settings, report)):
            raise typer.Exit(128 + signal)
    finally:
        if summaries := report.summaries():
            show(summaries)
            messages.print(f"The groups are in {out}." if out else "Pass --out FILE to keep them.")


async def _collect(
    env: str, out: Path | None, url: str | None, settings: Settings, report: Report
) -> None:
    with contextlib.closing(OutputFile(out)) if out else contextlib.nullcontext() as file:
        async with _connected(env, url, settings) as (client, name):
            run = await client.start_run(name, **settings.run_defaults())
            try:
                await _read(run, file, report)
            except BaseException:
                with contextlib.suppress(GymError, TimeoutError):  # Leave no run that nobody reads.
                    await asyncio.wait_for(run.cancel(), 5)
                raise


async def _read(run: AsyncRun, file: OutputFile | None, report: Report) -> None:
    began = time.monotonic()
    with RunProgress(await run.status()) as progress:
        async for group in run.groups():
            if file:
                file.write(orjson.dumps(group, option=orjson.OPT_APPEND_NEWLINE))
            report.add(group)
            progress.advance(group)
    messages.print(f"Run {run.id} took {time.monotonic() - began:.1f} s.")


@contextlib.asynccontextmanager
async def _connected(
    env: str, url: str | None, settings: Settings
) -> AsyncIterator[tuple[AsyncClient, str]]:
    """A client of the service at `url`, or else of a private one, and the environment's name."""
    async with contextlib.AsyncExitStack() as stack:
        if url is None:
            url, env, settings = await _start_service(env, settings, stack)
        elif env.endswith(".py"):
            env = Path(env).stem
        key = settings.api_key.get_secret_value() if settings.api_key else None
        yield await stack.enter_async_context(AsyncClient(url, api_key=key)), env


async def _start_service(
    env: str, settings: Settings, stack: contextlib.AsyncExitStack
) -> tuple[str, str, Settings]:
    from forkgym_servers.server import serving
    from forkgym_servers.service import Service

    private = {"host": "127.0.0.1", "port": 0, "api_key": SecretStr(secrets.token_hex(16))}
    private["no_model"] = settings.no_model or settings.policy == "reference"
    if "state_dir" not in settings.model_fields_set:
        private["state_dir"] = stack.enter_context(_temporary_state())
    settings = settings.model_copy(update=private)
    service = Service([env], settings)
    url = await stack.enter_async_context(serving(service))
    await service.environments_ready()
    return url, next(iter(service.envs)), settings


@contextlib.contextmanager
def _temporary_state() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="forkgym-"))
    keep = False
    try:
        yield folder
    except GymError as error:
        keep = str(folder) in str(error)  # It points the user to the model's log.
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
