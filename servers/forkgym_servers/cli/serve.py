"""Implements `gym serve`."""

import asyncio
import logging

import typer

from forkgym.errors import GymError
from forkgym_servers.cli.output_and_signals import run_until_signal, show_logs
from forkgym_servers.cli.settings_flags import SERVICE_SETTINGS, Envs, with_settings
from forkgym_servers.settings import Settings

log = logging.getLogger("forkgym")

SETTINGS = (*SERVICE_SETTINGS, "agent", "teacher", "routed_experts")
FIRST_FLAGS = (
    *("model", "model_url", "no_model", "data", "option", "host", "port", "api_key"),
    *("state_dir", "max_episodes", "ray", "config"),
)


@with_settings(*SETTINGS, first=FIRST_FLAGS)
def serve(
    envs: Envs,
    *,
    settings: Settings,
) -> None:
    """Serve environments, a model and runs over HTTP.

    Run settings in the config file, such as `group_size`, are the defaults of the service's runs.
    """
    show_logs(settings.service.log_format)
    term = asyncio.Event()
    try:
        run_until_signal(_serve(envs, settings, term), term)
    except GymError as error:
        if settings.service.log_format == "text":
            raise
        log.error("%s", error)
        raise typer.Exit(1) from None


async def _serve(specs: list[str], settings: Settings, term: asyncio.Event) -> None:
    """Serve until `term` is set, and then let the work in flight finish."""
    from forkgym_servers.http_server import serving
    from forkgym_servers.service import service_for

    async def announce() -> None:
        await service.environments_ready()
        log.info("Ready for episodes of %s.", ", ".join(service.envs))

    async with service_for(specs, settings) as service, serving(service) as url:
        log.info("Listening on %s. Open that in a browser, or /docs there for the routes.", url)
        starting, stopping = asyncio.create_task(announce()), asyncio.create_task(term.wait())
        try:
            for first in asyncio.as_completed([starting, stopping]):
                await first
                if term.is_set():
                    break
            await service.drain()
        finally:
            starting.cancel()
            stopping.cancel()
