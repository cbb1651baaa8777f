"""SGLang renames its model at each update, and must be known for the same server all along."""

import asyncio
import functools
import shutil

import pytest
from tests.servers.model.fake_sglang import FakeSglang
from tests.servers.model.fake_vllm import save_adapter, save_model, save_weights

from forkgym.engines.http_connection import Connection
from forkgym.engines.vllm import VllmEngine
from forkgym_servers.model import served_model

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
async def servers(tmp_path, request):
    base, options = save_model(tmp_path / "base"), getattr(request, "param", {})
    servers = [await FakeSglang(base, **options).start() for _ in range(2)]
    yield servers
    for server in servers:
        await server.stop()


@pytest.fixture
def serve(serve):
    return functools.partial(serve, engine="sglang")


either_name = pytest.mark.parametrize(
    "servers", [{}, {"alias": "policy"}], ids=["path", "alias"], indirect=True
)


async def outage(gym, server):
    server.away = True
    await gym.until("503", True)
    server.away = False


@either_name
async def test_an_updated_server_is_taken_back_after_an_outage_or_a_restart(
    serve, servers, tmp_path
):
    async with serve(servers) as gym:
        await gym.update(7, save_weights(tmp_path / "7"))
        await outage(gym, servers[0])
        await gym.until(True, True)
        assert await gym.says() == {(7, 7)}
        await servers[0].restart()
        assert await gym.says() == {(7, 7)}


@either_name
async def test_a_restarted_service_goes_on_with_its_version(serve, servers, tmp_path):
    async with serve(servers) as gym:
        names = gym.model.name, gym.model.origin
        await gym.update(7, save_weights(tmp_path / "7"))
        await gym.update(8, save_adapter(tmp_path / "9"))
    await servers[1].restart()
    async with serve(servers) as gym:
        assert (gym.model.name, gym.model.origin) == names
        assert await gym.says() == {(9, 8)}


@either_name
async def test_a_failed_first_update_is_rolled_back_to_the_models_own_folder(
    serve, servers, tmp_path
):
    async with serve(servers) as gym:
        servers[1].refused["/update_weights_from_disk"] = 400
        await gym.update(7, save_weights(tmp_path / "7"), status=400)
        assert await gym.says() == {(100, 0)}
        await outage(gym, servers[0])
        await gym.until(True, True)
        assert await gym.says() == {(100, 0)}


async def test_a_checkpoint_is_not_version_0_for_a_service_that_lost_its_state(
    serve, servers, tmp_path
):
    async with serve(servers) as gym:
        await gym.update(7, folder := save_weights(tmp_path / "7"))
    shutil.rmtree(tmp_path / "state")
    await servers[1].restart()
    async with serve(servers, ready=False) as gym:
        await gym.until(f"It has loaded {folder} in place of", True)
        assert await gym.says() == {(100, 0)}
        await gym.update(7, folder)
        await gym.until(True, True)
        assert await gym.says() == {(7, 7)}


async def test_a_trainer_may_load_a_checkpoint_itself_during_a_pause(serve, servers):
    async with serve(servers) as gym:
        (await gym.http.post("/pause")).raise_for_status()
        for server in servers:
            server.load("/elsewhere/7")
        await gym.update(7)
        (await gym.http.post("/resume")).raise_for_status()
    async with serve(servers) as gym:
        assert await gym.says() == {(7, 7)}


async def test_a_checkpoint_that_another_program_loaded_is_not_served(serve, servers):
    async with serve(servers) as gym:
        servers[0].load("/elsewhere/7")
        await outage(gym, servers[0])
        await gym.until("It has loaded /elsewhere/7", True)
        assert await gym.says() == {(100, 0)}


async def test_a_server_that_a_killed_service_left_paused_is_resumed(serve, server):
    server.pause()
    async with serve([server]) as gym:
        assert await gym.says() == {(100, 0)}


@pytest.mark.parametrize("servers", [{"kv_tokens": 50}], indirect=True)
async def test_a_reply_is_limited_to_what_the_kv_cache_holds(serve, server):
    async with serve([server]) as gym:
        assert len((await gym.say(max_tokens=100)).token_ids) == 47


@pytest.mark.parametrize("servers", [{"alias": "policy"}], indirect=True)
async def test_a_run_that_knew_only_the_alias_goes_on_and_learns_the_folder(
    serve, server, tmp_path, monkeypatch
):
    async def goes_on(gym, groups):
        await gym.http.post(f"{url}/ack", json={"seq": groups - 1, "consumer": "default"})
        while (run := (await gym.http.get(url)).json())["groups_done"] < groups:
            if run["error"]:
                return False
            await asyncio.sleep(0.01)
        return True

    serve = functools.partial(serve, [server], model=server.root)
    with monkeypatch.context() as patch:
        patch.setattr(served_model, "SglangConnection", Connection)  # As in the first release.
        patch.setattr(served_model.SglangEngine, "loaded_checkpoint", VllmEngine.loaded_checkpoint)
        async with serve() as gym:
            run = {"env": "counter", "epochs": 0, "max_unacked": 1, "max_turns": 1, "max_tokens": 1}
            url = "/v1/runs/" + (await gym.http.post("/v1/runs", json=run)).json()["run_id"]
            assert await goes_on(gym, 1)
    async with serve() as gym:
        assert await goes_on(gym, 2)
    server.root = str(save_model(tmp_path / "other"))
    await server.restart()
    async with serve() as gym:
        assert not await goes_on(gym, 3)


async def test_the_alias_names_the_tokenizer_if_the_folder_is_on_another_machine(
    serve, server, tmp_path
):
    server.alias, server.root = server.root, str(tmp_path / "elsewhere")
    await server.restart()
    async with serve([server]) as gym:
        assert await gym.says() == {(100, 0)}
        await gym.update(7, save_weights(tmp_path / "7"))
        assert await gym.says() == {(7, 7)}
