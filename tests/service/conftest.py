import contextlib

import pytest
from tests.support import COUNTER, served

from forkgym.client import AsyncClient
from forkgym.policy.engines.scripted import ScriptedEngine
from forkgym_servers.server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings


class ScriptedModel:
    name, status, paused, version = "scripted", "ready", False, 0

    def __init__(self, engine):
        self._engine = engine

    async def engine(self):
        return self._engine

    async def start(self):
        pass

    async def stop(self):
        pass


@pytest.fixture
def scripted(tmp_path):
    """Starts a real service in this process, whose model says what it is told to."""

    @contextlib.asynccontextmanager
    async def start(replies, env=COUNTER, max_model_len=4096, **settings):
        folders = {"state_dir": tmp_path / "state", "cache_dir": tmp_path / "cache"}
        service = Service([str(env)], Settings(port=0, no_model=True, **folders, **settings))
        service.model = ScriptedModel(ScriptedEngine(replies, max_model_len=max_model_len))
        async with serving(service) as url, AsyncClient(url) as client:
            yield client

    return start


@pytest.fixture(scope="session")
def counter():
    with served(COUNTER, "--no-model") as service:
        yield service
