"""An engine with the right weights is taken back, and a trainer is never left waiting unawares."""

import asyncio
import contextlib
import logging

import httpx
import pytest
from tests.servers.model.fake_vllm import save_weights
from tests.support import COUNTER, until

from forkgym import GymError
from forkgym.client import AsyncClient
from forkgym.runs import stream
from forkgym_servers.http_server import serving
from forkgym_servers.model import supervisor
from forkgym_servers.model.weights import restart_detection
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

pytestmark = pytest.mark.timeout(60)

RUN = {"epochs": 0, "group_size": 1, "max_turns": 1, "max_tokens": 1}
RUN |= {"groups_per_version": 1, "max_staleness": 0}


@pytest.fixture
def client(server, tmp_path):
    @contextlib.asynccontextmanager
    async def client(**settings):
        folders = {"state_dir": tmp_path / "state", "cache_dir": tmp_path / "cache"}
        settings = Settings(model_url=server.url, port=0, **folders, **settings)
        async with serving(Service([str(COUNTER)], settings)) as url, AsyncClient(url) as gym:
            yield gym

    return client


@contextlib.asynccontextmanager
async def trainer_routes(gym):
    async def post(route, **body):
        (await http.post(route, json=body)).raise_for_status()

    async with httpx.AsyncClient(base_url=gym._url, trust_env=False, timeout=None) as http:
        yield post


def sampled(batch):
    return {
        (int(t), int(v))
        for t, v in zip(
            batch.token_ids[batch.loss_mask], batch.policy_versions[batch.loss_mask], strict=True
        )
    }


async def test_a_blip_shorter_than_the_health_checks_goes_unnoticed(
    serve, server, monkeypatch, caplog
):
    monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.3)

    async def blip():
        server.health = 503
        asyncio.get_running_loop().call_later(0.05, setattr, server, "health", 200)

    async with serve([server]) as gym:
        await gym.push(1, [server], 7)
        server.before["/health"] = blip
        while server.before:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        assert await gym.says() == {(7, 1)}
    assert "unhealthy" not in caplog.text


@pytest.mark.parametrize("keeps_connections", [True, False])
async def test_pushed_weights_serve_again_after_an_outage_or_a_new_service(
    serve, server, keeps_connections
):
    server.keeps_connections = keeps_connections
    async with serve([server]) as gym:
        await gym.push(1, [server], 7)
        server.health = 503
        await gym.until("unhealthy")
        server.health = 200
        assert await gym.says() == {(7, 1)}
    async with serve([server]) as gym:
        assert await gym.says() == {(7, 1)}


async def test_an_outage_during_a_push_does_not_undo_it(serve, server, tmp_path):
    async with serve([server]) as gym:
        await gym.update(1, save_weights(tmp_path / "7"))
        await gym.http.post("/pause")
        server.token, server.health = 8, 503
        await gym.until("unhealthy")
        server.health = 200
        await gym.update(2)
        await gym.http.post("/resume")
        assert await gym.says() == {(8, 2)}


async def test_a_replica_that_was_away_for_the_naming_serves_if_it_got_the_push(serve, servers):
    async with serve(servers) as gym:
        servers[1].away = True
        await gym.until(True, "503")
        await gym.push(1, servers, 7)
        servers[1].away = False
        await gym.until(True, True)
        assert await gym.says() == {(7, 1)}


async def test_a_restarted_engine_that_was_given_the_weights_is_taken_back(serve, server):
    async with serve([server]) as gym:
        await gym.push(1, [server], 7)
        await server.restart()
        server.token = 7
        assert await gym.says() == {(7, 1)}


async def test_the_iterator_says_when_the_weights_must_be_sent_again(client, server):
    async with client() as gym:
        server.token = 7
        await gym.update_weights(1)
        await server.restart()
        run = await gym.start_run("counter", **RUN)
        for _ in range(2):
            with pytest.raises(GymError, match="does not hold version 1") as caught:
                await anext(run.batches(consumer="trainer"))
            assert (caught.value.status, caught.value.code) == (409, "weights_missing")
        assert (await run.status())["status"] == "paused"
        server.token = 7
        await gym.update_weights(1)
        assert sampled(await anext(run.batches(consumer="trainer"))) == {(7, 1)}


async def test_stored_groups_are_delivered_before_that_error(client, server):
    async with client() as gym:
        server.token = 7
        await gym.update_weights(1)
        run = await gym.start_run("counter", **RUN | {"groups_per_version": None, "max_unacked": 2})
        while (await run.status())["groups_done"] < 2:
            await asyncio.sleep(0.01)
        await server.restart()
        groups = run.groups(consumer="trainer")
        assert [(await anext(groups))["seq"] for _ in range(2)] == [1, 2]
        await run.ack("trainer", 2)
        with pytest.raises(GymError, match="does not hold version 1"):
            await anext(groups)


async def test_a_pause_whose_trainer_is_gone_is_an_error_of_the_iterator(serve, client, server):
    async with serve([server]) as gym:
        await gym.http.post("/pause")
    async with client(engine_timeout=0.2) as gym:
        run = await gym.start_run("counter", **RUN)
        with pytest.raises(GymError, match="Call /resume") as caught:
            await anext(run.batches())
        assert caught.value.code == "engine_paused"


@pytest.mark.parametrize("labels", [True])
async def test_a_reader_outwaits_a_long_pause_and_is_told_what_a_restarted_trainer_must_do(
    client, server, monkeypatch, caplog
):
    monkeypatch.setattr(stream, "HEARTBEAT_SECONDS", 0.02)
    async with client(engine_timeout=0.01) as gym, trainer_routes(gym) as post:
        await post("/pause")
        run = await gym.start_run("counter", **RUN)
        prefetching = asyncio.ensure_future(anext(run.batches(consumer="trainer")))
        await until(lambda: prefetching.done() or "If the trainer has restarted" in caplog.text)
        server.token = 7
        await gym.update_weights(1)
        await post("/resume")
        assert sampled(await prefetching) == {(7, 1)}


@pytest.mark.parametrize("labels", [True])
@pytest.mark.parametrize(
    "steps",
    [
        ["/pause"],
        ["/pause", "write"],
        ["/pause", "write", "name"],
        ["/sleep?level=1"],
        ["/sleep?level=2"],
        ["/pause", "/start_weight_update", "/update_weights"],
    ],
    ids=" ".join,
)
async def test_a_trainer_that_died_in_an_update_recovers_by_repeating_it(client, server, steps):
    async with client() as gym, trainer_routes(gym) as post:
        run = await gym.start_run("counter", **RUN)
        await run.ack("trainer", (await anext(run.batches(consumer="trainer"))).seq)
        for step in steps:
            if step == "write":
                server.token = 6
            else:
                await (gym.update_weights(1) if step == "name" else post(step, update_info=6))

        if "/sleep" in steps[0]:
            await post("/wake_up")
        await post("/pause")
        if "/update_weights" in steps:
            for route in ("/start_weight_update", "/update_weights", "/finish_weight_update"):
                await post(route, update_info=7)
        else:
            server.token = 7
        await gym.update_weights(version := 1 + steps.count("name"))
        await post("/resume")
        assert sampled(await anext(run.batches(consumer="trainer"))) == {(7, version)}


async def test_the_iterator_warns_once_while_it_waits_for_the_next_version(
    client, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(stream, "HEARTBEAT_SECONDS", 0.02)
    async with client() as gym:
        batches = (await gym.start_run("counter", **RUN)).batches()
        await anext(batches)
        waiting = asyncio.ensure_future(anext(batches))
        while "POST /v1/weights with version 1" not in caplog.text:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        await gym.update_weights(1, save_weights(tmp_path / "7"))
        assert sampled(await waiting) == {(7, 1)}
    assert [r.levelno for r in caplog.records if "waits for" in r.message] == [logging.WARNING]


STEPS = ["/pause", "/collective_rpc", "/reset_prefix_cache", "/resume", "/v1/completions"]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("fault", ["dies", "hangs"])
async def test_the_client_gets_an_update_through_whatever_befalls_the_engine(
    client, server, tmp_path, step, fault
):
    async def come_back():
        if fault == "dies":
            await server.stop()
        server.health = 503
        await asyncio.sleep(0.15)
        server.health = 200
        if fault == "dies":
            await server.start()

    async def befall():
        outage.append(asyncio.create_task(come_back()))
        await asyncio.Future()

    outage = []
    async with client(engine_timeout=0.05) as gym:
        await gym.policy_version()
        server.before[step] = befall
        await gym.update_weights(1, save_weights(tmp_path / "7"))
        await outage[0]
    assert server.token == 7


@pytest.mark.parametrize("route", ["pause", "resume", "sleep", "update_weights"])
async def test_a_dead_replica_does_not_leave_the_others_paused(serve, servers, route):
    async with serve(servers) as gym:
        servers[1].refused[f"/{route}"] = 503
        if route == "update_weights":
            reply = await gym.http.post("/update_weights", json={"update_info": 7})
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "engine_unavailable")
            await gym.until("Name their version", "with POST /v1/weights")
            await gym.transfer(7)
            await gym.update(1)
            assert await gym.says() == {(7, 1)}
            return
        first, second = ("sleep", "wake_up") if route == "sleep" else ("pause", "resume")
        assert (await gym.http.post(first)).status_code == (503 if route == "sleep" else 200)
        assert (await gym.http.post(second)).status_code == 200
        await gym.until(True, True)
        assert await gym.says() == {(100, 0)}


@pytest.mark.parametrize("labels", [False])
async def test_a_load_may_outlast_the_servers_keepalive(serve, server, tmp_path, monkeypatch):
    monkeypatch.setattr(restart_detection, "PING_SECONDS", 0.02)
    async with serve([server]) as gym:
        await gym.update(1, save_weights(tmp_path / "7"))
        server.keepalive, server.controls = 0.7, []
        server.before["/collective_rpc"] = lambda: asyncio.sleep(1.6)
        await server.restart()
        assert await gym.says() == {(7, 1)}
    assert server.controls.count("/collective_rpc") == 1


@pytest.mark.parametrize("labels", [True])
async def test_a_label_that_cannot_be_set_is_done_without(serve, server):
    async with serve([server]) as gym:
        server.refused["/update_weight_version"] = 404
        await gym.push(1, [server], 7)
        assert await gym.says() == {(7, 1)}


async def test_a_pause_that_changes_nothing_costs_nothing(serve, servers):
    async with serve(servers) as gym:
        for version, token in [(0, 100), (1, 7)]:
            await gym.http.post("/pause")
            await gym.http.post("/resume")
            await gym.until(True, True)
            assert await gym.says() == {(token, version)}
            await gym.push(version + 1, servers, 7)  # The second push repeats the weights.
        await gym.until(True, True)
