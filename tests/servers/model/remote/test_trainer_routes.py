"""Seeds, sleep and weight transfers, when several replicas must act as one vLLM."""

import asyncio
import base64
import json
import pickle

import pytest
from tests.servers.model.fake_vllm import NAN_WEIGHTS, save_weights

pytestmark = [pytest.mark.timeout(60), pytest.mark.parametrize("labels", [True])]

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
INIT = "/init_weight_transfer_engine"
# torch's `reduce_tensor` gives a tuple that begins like this one, with a type, a size and a dtype.
HANDLE = (
    b"(ctorch\nTensor\nctorch\nSize\n((I2\nttRctorch.storage\nTypedStorage\nctorch\nbfloat16\nt."
)


def seeds_sent(servers):
    seeds = [body["seed"] for server in servers for body in server.requests]
    for server in servers:
        server.requests.clear()
    return seeds


async def post(gym, *paths, status=200, **body):
    for path in paths:
        reply = await gym.http.post(path, json=body or None)
        assert reply.status_code == status, reply.text
    return reply.json()


async def recorded_call(gym):
    state = await post(gym, "/v1/envs/counter/reset", task_id="3")
    url = (await post(gym, f"/v1/episodes/{state['episode_id']}/record"))["base_url"]
    await post(gym, f"{url}/chat/completions", **CHAT, seed=7)


async def test_every_call_has_a_seed_of_its_own_unless_the_caller_gave_one(serve, servers):
    async with serve(servers) as gym:
        await post(gym, "/v1/chat/completions", "/v1/messages", **CHAT)
        await post(gym, "/v1/responses", model="m", input="Hi", max_output_tokens=16)
        await post(gym, "/v1/completions", model="m", prompt="Hi", n=3)
        for _ in range(2):  # To vLLM, -1 means no seed.
            await post(gym, "/v1/chat/completions", **CHAT, seed=-1, n=2)
            await recorded_call(gym)
        seeds = seeds_sent(servers)
        assert len(set(seeds)) == 12 and all(type(seed) is int and seed >= 0 for seed in seeds)

        for seed in (0, 7):
            await post(gym, "/v1/chat/completions", **CHAT, seed=seed)
            assert seeds_sent(servers) == [seed]


async def test_a_lone_server_gets_seeds_too(serve, server):
    async with serve([server]) as gym:
        await post(gym, "/v1/chat/completions", **CHAT)
        await recorded_call(gym)
    assert len({*seeds_sent([server]), None, 7}) == 4


async def test_the_rest_of_an_interrupted_turn_has_a_new_seed(serve, server):
    async with serve([server]) as gym:
        server.stall_at = 2
        call = asyncio.create_task(gym.say(seed=5))
        await server.stalled.wait()
        await post(gym, "/sleep", "/wake_up")
        assert (await call).token_ids == [100] * 4
    first, rest = (body for body in server.requests if body["temperature"])
    assert rest["prompt"] == [1, 2, 3, 100, 100] and len({first["seed"], rest["seed"], None}) == 3


@pytest.mark.parametrize(
    "steps",
    [
        ["/sleep", "/wake_up?tags=weights", "/wake_up"],
        ["/sleep", "/wake_up?tags=weights", "/wake_up?tags=weights&tags=kv_cache"],
        ["/sleep", "/wake_up?tags=weights", "/sleep", "/wake_up"],
        ["/sleep", "/sleep?level=0", "/wake_up?tags=scheduling", "/wake_up"],
        ["/pause", "/sleep", "/resume", "/wake_up"],
        ["/sleep?level=0", "/wake_up?tags=scheduling"],
    ],
    ids=" ".join,
)
async def test_calls_wait_exactly_until_all_memory_is_back(serve, servers, steps):
    async with serve(servers) as gym:
        for step in steps[:-1]:
            await post(gym, step)
            assert gym.model.paused
        await post(gym, steps[-1])
        assert not any(server.asleep for server in servers)
        assert await gym.says() == {(100, 0)}


async def test_a_turn_survives_a_sleep_that_drops_the_weights(serve, server):
    async with serve([server]) as gym:
        server.stall_at = 2
        call = asyncio.create_task(gym.say())
        await server.stalled.wait()
        await post(gym, "/sleep?level=2")
        refusal = await post(gym, "/start_weight_update", "/update_weights", status=409)
        assert refusal["error"]["code"] == "engine_asleep"
        await post(gym, "/wake_up?tags=weights")
        await gym.transfer(7)
        await gym.update(1)
        assert gym.model.paused
        await post(gym, "/wake_up?tags=kv_cache")
        assert ((await call).token_ids, (await call).version_changes) == (
            [100, 100, 7, 7],
            ((2, 1),),
        )


async def test_nan_weights_loaded_in_a_sleep_give_no_token_and_no_score(serve, server, tmp_path):
    async with serve([server]) as gym:
        await post(gym, "/sleep?level=2", "/wake_up?tags=weights")
        await gym.update(1, save_weights(tmp_path / str(NAN_WEIGHTS)))
        await post(gym, "/wake_up?tags=kv_cache")
        refusal = await post(gym, "/v1/chat/completions", status=502, **CHAT)
        assert refusal["error"]["code"] == "invalid_logprobs"
        run = {"env": "counter", "limit": 1, "group_size": 1, "max_tokens": 2}
        run_id = (await gym.http.post("/v1/runs", json=run)).json()["run_id"]
        stream = await gym.http.get(f"/v1/runs/{run_id}/stream")
        (rollout,) = json.loads(stream.text.split("\n")[0])["rollouts"]
        assert rollout["failure"]["kind"] == "invalid_logprobs"
        assert not any(any(sequence["loss_mask"]) for sequence in rollout["sequences"])
        await gym.update(2, save_weights(tmp_path / "7"))
        assert await gym.says() == {(7, 2)}


async def test_a_sleep_that_fails_after_dropping_the_weights_reloads_them(serve, server):
    async def drop():
        server.token = 0

    async with serve([server]) as gym:
        server.before["/sleep"], server.refused["/sleep"] = drop, 500
        await post(gym, "/sleep?level=2", status=503)
        assert await gym.says() == {(100, 0)}


async def test_a_level_or_tag_that_vllm_would_misread_is_refused(serve, server):
    async with serve([server]) as gym:
        await post(gym, "/sleep?level=3", "/sleep?level=02", "/wake_up?tags=kv", status=400)
        assert not server.controls and await gym.says() == {(100, 0)}


async def test_a_paused_server_is_not_taken_for_a_sleeping_one(serve, server, tmp_path):
    async with serve([server]) as gym:
        await post(gym, "/pause")
    async with serve([server], ready=False) as gym:
        await gym.until("may be sending weights")
        await gym.update(1, save_weights(tmp_path / "7"))
        assert await gym.says() == {(7, 1)}


async def test_the_replicas_join_a_group_as_one_engine(serve, servers):
    servers[0].workers, servers[1].workers = 2, 4
    async with serve(servers) as gym:
        for query, size in [("", 6), ("?replica=0", 2), ("?include_dp=false", 4)]:
            assert (await gym.http.get(f"/get_world_size{query}")).json() == {"world_size": size}

        info = {"master_address": "trainer", "master_port": 1, "rank_offset": 1, "world_size": 7}
        refusal = await post(gym, INIT, init_info=info | {"world_size": 3}, status=400)
        assert "make 7" in refusal["error"]["message"] and not servers[0].controls
        # A rendezvous ends only once every rank has entered it.
        rendezvous = asyncio.Barrier(2)
        for server in servers:
            server.before[INIT] = rendezvous.wait
        await post(gym, INIT, init_info=info)
        assert [s.bodies[INIT]["init_info"] for s in servers] == [info, info | {"rank_offset": 3}]

        await post(gym, "/update_weights", update_info=[*"abcde"], status=400)
        await post(gym, "/update_weights", update_info=[*"abcdef"])
        assert [server.token for server in servers] == [[*"ab"], [*"cdef"]]

        await post(gym, f"{INIT}?replica=1", init_info=info)
        assert servers[1].bodies[INIT]["init_info"] == info
        await post(gym, "/shutdown_weight_transfer_engine")
        assert {server.controls[-1] for server in servers} == {"/shutdown_weight_transfer_engine"}


async def test_no_broadcast_begins_in_a_group_that_has_lost_a_member(serve, servers):
    async with serve(servers) as gym:
        await post(gym, INIT, init_info=(info := {"rank_offset": 1, "world_size": 3}))
        await servers[0].stop()
        await gym.until("did not answer", True)
        refusal = await post(gym, "/start_weight_update", status=409)
        assert refusal["error"]["code"] == "transfer_group_changed"
        assert await gym.says() == {(100, 0)}

        await post(gym, INIT, init_info=info, status=400)
        assert (await gym.http.get("/get_world_size")).json() == {"world_size": 1}
        await post(gym, INIT, init_info=info | {"world_size": 2})
        assert servers[1].bodies[INIT]["init_info"]["rank_offset"] == 1
        await gym.transfer(7)
        await gym.update(1)
        assert await gym.says() == {(7, 1)}


async def test_a_replica_whose_checksums_differ_is_reported_and_left_out(serve, servers):
    servers[0].answers["/finish_weight_update"] = {"match": True}
    servers[1].answers["/finish_weight_update"] = {"match": False}
    async with serve(servers) as gym:
        await post(gym, "/start_weight_update", "/update_weights", update_info=7)
        servers[1].token = 8
        assert await post(gym, "/finish_weight_update") == {"match": False}
        await gym.update(1)
        assert await gym.says() == {(7, 1)}


async def test_only_a_pickle_of_ipc_handles_reaches_an_engine(serve, server):
    def info(pickled):
        return {"names": ["w"], "ipc_handles_pickled": base64.b64encode(pickled).decode()}

    others = [pickle.dumps(print), b"ctorch\nload\n.", b"ctorch\nTensor\n(tR.", b"", HANDLE[:-1]]
    async with serve([server]) as gym:
        for pickled in others:
            for update_info in (info(pickled), [info(pickled)]):
                await post(gym, "/update_weights", update_info=update_info, status=400)
        assert not server.controls and await gym.says() == {(100, 0)}
        await post(gym, "/update_weights", update_info=info(HANDLE))
        assert server.token == info(HANDLE)
