"""Connects `gym rollout` to the service at --url, or starts a private one."""

import contextlib
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from pydantic import SecretStr

from forkgym.client import AsyncClient
from forkgym.episodes.environment_discovery import served_name
from forkgym.errors import GymError
from forkgym_servers.settings import Settings
from forkgym_servers.trackers.settings import ROLLOUT_FLUSH_SECONDS


@contextlib.asynccontextmanager
async def connected(
    specs: list[str], url: str | None, settings: Settings
) -> AsyncIterator[tuple[AsyncClient, list[str]]]:
    """Yield a client, and the names under which its service knows the environments."""
    async with contextlib.AsyncExitStack() as stack:
        key: str | None
        if url is None:
            key = secrets.token_hex(16)
            url, names = await stack.enter_async_context(_private_service(specs, settings, key))
        else:
            key = settings.http.api_key.get_secret_value() if settings.http.api_key else None
            names = [served_name(spec) for spec in specs]
        yield await stack.enter_async_context(AsyncClient(url, api_key=key)), names


@contextlib.asynccontextmanager
async def _private_service(
    specs: list[str], settings: Settings, key: str
) -> AsyncIterator[tuple[str, list[str]]]:
    """Run a service on a free loopback port, and yield its URL and its environments' names."""
    from forkgym_servers.http_server import serving
    from forkgym_servers.service import service_for

    private = {"host": "127.0.0.1", "port": 0, "api_key": SecretStr(key)}
    private["no_model"] = settings.inference.no_model or settings.plan.policy == "reference"
    if settings.trackers.tracker_flush_timeout is None:
        private["tracker_flush_timeout"] = ROLLOUT_FLUSH_SECONDS
    with contextlib.ExitStack() as stack:
        if "state_dir" not in settings.runtime.model_fields_set:
            private["state_dir"] = stack.enter_context(_temporary_state())
        own = settings.replace(**private)
        async with service_for(specs, own, resumes_runs=False) as service, serving(service) as url:
            await service.environments_ready()
            yield url, list(service.envs)


@contextlib.contextmanager
def _temporary_state() -> Iterator[Path]:
    """Yield a temporary state folder, and keep it afterwards only if an error points into it."""
    folder = Path(tempfile.mkdtemp(prefix="forkgym-"))
    keep = False
    try:
        yield folder
    except GymError as error:
        keep = str(folder) in str(error)  # The error may name the model's log.
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
