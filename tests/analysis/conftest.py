import asyncio
import contextlib
import json
import os

import pytest
from tests.conftest import ScriptedModel
from tests.sampling.conftest import searching
from typer.testing import CliRunner

from forkgym.client import AsyncClient
from forkgym.engines.scripted import ScriptedEngine
from forkgym.errors import GymError
from forkgym_servers.cli.app import app
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

__all__ = ["searching"]


class Gym:
    """The commands, run in this process: starting Python for each would take most of the time."""

    def __call__(self, *arguments):
        done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done

    def refusal(self, *arguments):
        with pytest.raises(GymError) as caught:
            self(*arguments)
        return str(caught.value)

    def report(self, *arguments):
        return json.loads(self("report", *arguments, "--json").stdout)

    def summary(self, *arguments):
        (summary,) = self.report(*arguments)["summaries"]
        return summary


@pytest.fixture
def gym(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("GYM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GYM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")
    return Gym()


@pytest.fixture
def sample(tmp_path):
    """Plays a real run with a scripted model. It is stored in `.forkgym`; its groups come back."""

    async def play(env, replies, prune=0, images=False, **run):
        folders = {"state_dir": tmp_path / ".forkgym", "cache_dir": tmp_path / "cache"}
        service = Service([str(env)], Settings(port=0, no_model=True, **folders))
        service.model = ScriptedModel(ScriptedEngine(replies, images=images))
        async with contextlib.AsyncExitStack() as stack:
            url = await stack.enter_async_context(serving(service))
            client = await stack.enter_async_context(AsyncClient(url))
            started = await client.start_run(next(iter(service.envs)), **run)
            groups = [group async for group in started.groups()]
            if prune:
                await started.ack("trainer", prune)
                await started.prune()
            return groups

    return lambda *arguments, **run: asyncio.run(play(*arguments, **run))
