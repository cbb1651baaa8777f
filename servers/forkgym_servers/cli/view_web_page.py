"""Implements `gym view`, which serves the web page without a service."""

import asyncio
import contextlib
import logging
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from forkgym.analysis.saved_groups import SavedGroups
from forkgym.errors import BadRequest
from forkgym.storage.offline_reading import stored_runs
from forkgym.storage.sqlite_store import Store
from forkgym.tokens.tokenizer import Tokenizer
from forkgym_servers.cli.output_and_signals import run_until_signal
from forkgym_servers.cli.saved_group_inputs import no_runs_error
from forkgym_servers.cli.settings_flags import with_settings
from forkgym_servers.settings import Settings

log = logging.getLogger("forkgym")

PORT = 8001  # A service may be running beside the viewer, on its default port of 8000.


@with_settings("state_dir", "host", "api_key", "allow_no_key")
def view(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE...",
            help="Give files that `gym rollout --out` wrote, or ids of stored runs. Without any, "
            "all stored runs are shown.",
            show_default=False,
        ),
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, metavar="N", help="Listen on this port. 0 picks a free one."
        ),
    ] = PORT,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Show a file's tokens as text with this tokenizer, given as a model's name or a "
            "folder.",
        ),
    ] = None,
    *,
    settings: Settings,
) -> None:
    """Browse stored runs and files of rollouts in a web page, without a model or environment."""
    if not sources and not stored_runs(settings.runtime.state_dir):
        raise no_runs_error(settings.runtime.state_dir)
    saved = SavedGroups(sources or [], settings.runtime.state_dir)
    if tokenizer is not None and not (saved.files or saved.dropped):
        raise BadRequest("Stored runs have the text of their own tokens. Leave out --tokenizer.")
    spellings = Tokenizer.load(tokenizer).spellings() if tokenizer is not None else None
    only = set(saved.runs) if sources else None
    run_until_signal(_view(saved, only, spellings, settings.replace(port=port)))


async def _view(
    saved: SavedGroups, only: set[str] | None, spellings: list[bytes] | None, settings: Settings
) -> None:
    from forkgym_servers.http_server import listen, serving_app
    from forkgym_servers.web.rollout_files import FileCatalog
    from forkgym_servers.web.run_catalog import Catalog, StoreCatalog
    from forkgym_servers.web.site import viewer

    with (
        listen(settings.http) as port,
        tempfile.TemporaryDirectory(prefix="forkgym-") as folder,
        contextlib.closing(Store(Path(folder))) as store,
    ):
        files = FileCatalog(store)
        catalogs: list[Catalog] = [files]
        if only != set():
            catalogs.insert(0, StoreCatalog(settings.runtime.state_dir, only))
        async with serving_app(viewer(settings, catalogs, spellings), port, settings) as url:
            log.info("Listening on %s. Open that in a browser; Ctrl-C stops it.", url)
            for path in dict.fromkeys(saved.files):
                await files.load(path)
            for name in dict.fromkeys(saved.dropped):
                groups = SavedGroups([name], settings.runtime.state_dir)
                await files.load_groups(name, time.time(), groups)
            await asyncio.Event().wait()
