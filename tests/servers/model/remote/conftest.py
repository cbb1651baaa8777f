"""A service in this process, on stand-in servers that say which weights they hold."""

import asyncio
import contextlib

import httpx
import pytest
from tests.servers.model.fake_vllm import FakeVllm, save_model
from tests.support import COUNTER

from forkgym.engines import replica, retries
from forkgym.engines.protocol import Sampling
from forkgym_servers.api.app import create_app
from forkgym_servers.model import supervisor
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0.02,) * 5)
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.01)
    monkeypatch.setattr(replica, "DRAIN_SECONDS", 0.5)


@pytest.fixture(params=[True, False], ids=["labels", "no-labels"])
def labels(request):
    return request.param


@pytest.fixture
async def servers(tmp_path, labels):
    save_model(tmp_path / "base")
    servers = [await FakeVllm(tmp_path / "base", labels).start() for _ in range(2)]
    yield servers
    for server in servers:
        await server.stop()
    assert not any(server.misuse for server in servers)


class Gym:
    def __init__(self, service, http):
        self.model, self.http = service.model, http

    async def say(self, session="", max_tokens=4, **sampling):
        engine = await self.model.engine()
        sampling = Sampling(max_tokens=max_tokens, **sampling)
        return await engine.generate([1, 2, 3], sampling, session=session)

    async def says(self):
        """The token and the version of two new sessions, which go to different replicas."""
        return {(turn.token_ids[0], turn.version) for turn in [await self.say(), await self.say()]}

    async def update(self, version, path=None, status=200):
        reply = await self.http.post("/v1/weights", json={"version": version, "path": path})
        assert reply.status_code == status, reply.text
        return reply.json()

    async def transfer(self, token):
        for route in ("start_weight_update", "update_weights", "finish_weight_update", "resume"):
            (await self.http.post(f"/{route}", json={"update_info": token})).raise_for_status()

    async def push(self, version, servers, token):
        """What a trainer does that writes into the servers directly."""
        (await self.http.post("/pause")).raise_for_status()
        for server in servers:
            server.token = token
        await self.update(version)
        (await self.http.post("/resume")).raise_for_status()

    async def until(self, *states):
        """Each replica is serving, for True, or gives a reason that holds this text."""
        while True:
            found = (await self.http.get("/v1/weights")).json()["replicas"]
            if all(
                entry["serving"] if state is True else state in (entry["reason"] or "")
                for entry, state in zip(found, states, strict=True)
            ):
                return
            await asyncio.sleep(0.01)


@pytest.fixture
def serve(tmp_path):
    @contextlib.asynccontextmanager
    async def serve(servers, ready=True, **settings):
        urls = ",".join(server.url for server in servers)
        folders = {"state_dir": tmp_path / "state", "cache_dir": tmp_path / "cache"}
        service = Service([str(COUNTER)], Settings(model_url=urls, **folders, **settings))
        transport = httpx.ASGITransport(create_app(service))
        async with (
            service.running(),
            httpx.AsyncClient(transport=transport, base_url="http://gym") as http,
        ):
            gym = Gym(service, http)
            if ready:
                await gym.until(*[True] * len(servers))
            yield gym

    return serve


@pytest.fixture
async def server(servers):
    return servers[0]
