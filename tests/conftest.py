import contextlib
import gc

import pytest
from tests.support import COUNTER, PROBES, served

from forkgym.client import AsyncClient, Client
from forkgym.engines.scripted import ScriptedEngine
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

SECRETS = {"PROBE_SECRET": "the-answer-is-7f3a9c", "HF_TOKEN": "hf_do_not_leak"}
# Long files go first, so that no worker idles while the other builds AppWorld, or at the end.
FIRST_FILES = (
    "tests/environments/appworld/test_actions",
    "tests/servers/model/test_end_to_end",
    "tests/test_install",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST_FILES))


@pytest.fixture(autouse=True, scope="module")
def short_garbage_collections():
    """Keep the collector away from what the earlier files have imported.

    A full collection of this process otherwise takes over half a second. That is longer than many
    tests' time limits, so a service that runs in this process would miss a reply's deadline.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def probes():
    """One service with every probe environment, for the tests that leave it unharmed."""
    flags = ("--code-timeout", 2, "--grade-timeout", 2, "--code-memory", 128, "--require-sandbox")
    with served(*PROBES.values(), "--no-model", *flags, env=SECRETS) as service:
        yield service


@pytest.fixture
def client(probes):
    with Client(probes.url) as client:
        yield client


@pytest.fixture(scope="session")
def appworld_service():
    """Also builds the side environment and the starter split, as a user's first start does."""
    flags = ("--no-model", "--code-timeout", 8, "--backend-workers", 1)
    with served("appworld", *flags, env=SECRETS) as service:
        yield service


class ScriptedModel:
    name = origin = former_origin = "scripted"
    status, paused, version = "ready", False, 0

    def __init__(self, engine):
        self._engine = engine

    def trainer_wanted(self):
        return None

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
    async def start(replies, env=COUNTER, max_model_len=4096, images=False, **settings):
        folders = {"state_dir": tmp_path / "state", "cache_dir": tmp_path / "cache"}
        specs = [str(spec) for spec in (env if isinstance(env, list) else [env])]
        service = Service(specs, Settings(port=0, no_model=True, **folders, **settings))
        engine = ScriptedEngine(replies, max_model_len=max_model_len, images=images)
        service.model = ScriptedModel(engine)
        async with serving(service) as url, AsyncClient(url) as client:
            yield client

    return start


@pytest.fixture(scope="session")
def counter():
    with served(COUNTER, "--no-model") as service:
        yield service
