"""`gym serve`."""

import asyncio
from typing import Annotated

import typer

from forkgym_servers.cli.flags import with_settings
from forkgym_servers.cli.terminal import messages, run_until_signal
from forkgym_servers.settings import ServiceSettings, Settings


@with_settings(Service=[*ServiceSettings.model_fields, "routed_experts"])
def serve(
    envs: Annotated[
        list[str], typer.Argument(metavar="ENV...", help="Built-in names, or .py files.")
    ],
    *,
    settings: Settings,
) -> None:
    """Serve environments, the model and runs over HTTP."""
    run_until_signal(_serve(envs, settings))


async def _serve(specs: list[str], settings: Settings) -> None:
    from forkgym_servers.server import serving
    from forkgym_servers.service import Service

    service = Service(specs, settings)
    async with serving(service) as url:
        messages.print(f"Listening on {url}. Its routes are described at {url}/docs.")
        await service.environments_ready()
        messages.print(f"Ready for episodes of {', '.join(service.envs)}.")
        await asyncio.Future()
