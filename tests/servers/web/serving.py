"""A viewer and a service in this process. The service's model can be given new versions."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

from tests.conftest import ScriptedModel
from tests.support import listed

from forkgym import ScriptedEngine
from forkgym.client import AsyncClient
from forkgym.storage.sqlite_store import Store
from forkgym_servers.http_server import listen, serving, serving_app
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings
from forkgym_servers.web.rollout_files import FileCatalog
from forkgym_servers.web.run_catalog import StoreCatalog
from forkgym_servers.web.site import viewer


class Versioned(ScriptedEngine):
    version = 0

    async def generate(self, *arguments, **options):
        version = self.version
        return dataclasses.replace(await super().generate(*arguments, **options), version=version)


@dataclasses.dataclass
class Site:
    service: Service
    gym: AsyncClient
    url: str

    async def finished(self, env, **settings):
        """A run's id, and its groups by their numbers."""
        groups = await listed(run := await self.gym.start_run(env, **settings))
        return run.id, {int(group["group_id"].split("-")[1]): group for group in groups}

    def update(self):
        model = self.service.model
        model.version = model._engine.version = model.version + 1
        self.service.runs.note_version()


@contextlib.asynccontextmanager
async def site(state_dir, specs, replies=None, images=False, **settings):
    """Without `replies`, the settings choose a real model."""
    checked = Settings(port=0, state_dir=state_dir, no_model=bool(replies), **settings)
    service = Service([*map(str, specs)], checked)
    if replies:
        service.model = ScriptedModel(Versioned(replies, images=images))
    async with serving(service) as url, AsyncClient(url, api_key=settings.get("api_key")) as gym:
        yield Site(service, gym, url)


@contextlib.asynccontextmanager
async def viewing(path):
    """The address of `gym view`'s page for a state folder, or for a file that has been loaded."""
    settings = Settings(port=0)
    with (
        listen(settings.http) as port,
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Store(Path(folder))) as store,
    ):
        if path.is_dir():
            catalog = StoreCatalog(path)
        else:
            await (catalog := FileCatalog(store)).load(path)
        async with serving_app(viewer(settings, [catalog], None), port, settings) as url:
            yield url
