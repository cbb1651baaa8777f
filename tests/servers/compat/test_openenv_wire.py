"""What an OpenEnv client sends to the service, and what it gets."""

import asyncio
import contextlib
import json

import httpx
import pytest
from tests.support import COUNTER, ENVS, PROBES
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

SPECS = [str(COUNTER), PROBES["plain"], f"{ENVS / 'shop.py'}:Shop"]


@pytest.fixture
def start(tmp_path):
    @contextlib.asynccontextmanager
    async def start(specs=SPECS, **settings):
        folders = {"state_dir": tmp_path, "cache_dir": tmp_path}
        service = Service(specs, Settings(port=0, no_model=True, **folders, **settings))
        async with serving(service) as url:
            await service.environments_ready()
            async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as http:
                yield http

    return start


def socket(http, env, query="", **options):
    return connect(f"ws://{http.base_url.netloc.decode()}/openenv/{env}/ws{query}", **options)


async def ask(ws, kind, **data):
    await ws.send(json.dumps({"type": kind, "data": data}))
    return json.loads(await ws.recv())["data"]


async def test_an_episode_pays_its_total_once(start):
    async with start() as http, socket(http, "counter") as ws:
        first = await ask(ws, "reset", task_id="ten", episode_id="mine")
        assert (first["observation"]["text"], first["reward"]) == ("Reach 10.", None)
        assert await ask(ws, "step", text="4", metadata={}) == {
            "observation": {
                "text": "4",
                "messages": [{"role": "user", "content": "4"}],
                "metadata": {},
            },
            "reward": 0.0,
            "done": False,
        }
        state = await ask(ws, "state")
        assert (state["step_count"], state["reward"]) == (1, None)
        assert state["episode_id"] == first["metadata"]["episode_id"]
        last = await ask(ws, "step", text="6")
        assert (last["reward"], last["done"], last["metadata"]["terminated"]) == (1.0, True, True)
        assert (await ask(ws, "step", text="0"))["reason"] == "episode_ended"
        await ws.send('{"type": "close"}')
        await ws.wait_closed()
        assert ws.close_code == 1000


async def test_a_score_on_the_way_is_not_paid_twice_and_a_turn_limit_pays_it(start):
    async with start() as http, socket(http, "plain") as ws:
        about = (await ask(ws, "reset", task_id="a", max_turns=2))["metadata"]
        assert (await ask(ws, "step", text="self.rewards = {'reward/success': .5}"))["reward"] == 0
        assert (await http.get(f"/v1/episodes/{about['episode_id']}/reward")).json()[
            "reward"
        ] == 0.5
        last = await ask(ws, "step", text="'é'")
        assert (last["reward"], last["done"], last["observation"]["text"]) == (0.5, True, "é")
        assert last["metadata"]["stop_reason"] == "max_turns"


async def test_the_seed_chooses_the_task(start):
    async with start() as http, socket(http, "counter") as ws:
        chosen = [(await ask(ws, "reset", seed=n))["metadata"]["task_id"] for n in range(4)]
        assert chosen == ["ten", "3", "5", "ten"]
        drawn = (await ask(ws, "reset"))["metadata"]
        assert drawn["task_id"] == chosen[drawn["seed"] % 3]


@pytest.mark.parametrize("action", ["1 / 0", "self.rewards = lambda: 1 / 0"])
async def test_a_failure_is_an_error_and_never_a_reward(start, action):
    async with start() as http, socket(http, "plain") as ws:
        assert "no such world" in (await ask(ws, "reset", task_id="broken"))["message"]
        await ask(ws, "reset", task_id="a", max_turns=1)
        for _ in range(2):
            error = await ask(ws, "step", text=action)
            assert (error["code"], error["reason"]) == ("EXECUTION_ERROR", "environment_error")
        state = await ask(ws, "state")
        assert state["reward"] is None and "ZeroDivisionError" in state["failure"]["message"]


async def test_a_failed_episode_is_not_blamed_on_a_malformed_action(start):
    async with start([f"{ENVS / 'team.py'}:Team"]) as http, socket(http, "team") as ws:
        await ask(ws, "reset")
        call = {"tool_name": "ask", "arguments": {"goals": ["a"], "worlds": ["shared"]}}
        error = await ask(ws, "step", type="call_tool", **call)
        assert (error["code"], error["reason"]) == ("EXECUTION_ERROR", "invalid_request")


async def test_bad_messages_are_explained_and_lose_nothing(start):
    frames = {
        "{": ("INVALID_JSON", "not valid JSON"),
        "[" * 9999: ("INVALID_JSON", "not valid JSON"),
        b"\xff": ("INVALID_JSON", "not valid JSON"),
        "[]": ("VALIDATION_ERROR", "Send an object"),
        '{"type": "jump"}': ("UNKNOWN_TYPE", "'jump'"),
        '{"type": "step", "data": {"txt": "1"}}': ("VALIDATION_ERROR", "Did you mean 'text'?"),
        '{"type": "step", "data": {"text": 1}}': ("VALIDATION_ERROR", "text: "),
        '{"type": "reset", "data": {"task_id": "tem"}}': ("VALIDATION_ERROR", "'ten'?"),
    }
    async with start() as http, socket(http, "counter") as ws:
        assert "Call reset() first" in (await ask(ws, "step", text="1"))["message"]
        await ask(ws, "reset", task_id="ten")
        for frame, (code, words) in frames.items():
            await ws.send(frame)
            error = json.loads(await ws.recv())["data"]
            assert error["code"] == code and words in error["message"]
        assert (await ask(ws, "step", text="10"))["reward"] == 1
        async with socket(http, "countre") as other:
            assert "Did you mean 'counter'?" in await other.recv()


@pytest.mark.parametrize("how", ["dropped", "dropped in a step", "oversized"])
async def test_a_lost_connection_frees_its_episode(start, how):
    async with start(max_episodes=1) as http, socket(http, "plain") as waiting:
        ws = await socket(http, "plain")
        await ask(ws, "reset", task_id="a")
        about = (await ask(ws, "reset", task_id="b"))["metadata"]  # In the first one's place.
        assert (await ask(waiting, "reset", task_id="a"))["code"] == "CAPACITY_REACHED"
        if how == "oversized":
            with pytest.raises(ConnectionClosedError):
                await ask(ws, "step", text="1" * 2**24)
        elif how == "dropped in a step":
            await ws.send('{"type": "step", "data": {"text": "__import__(\'time\').sleep(.1)"}}')
        ws.transport.abort()
        async with asyncio.timeout(30):
            while "code" in await ask(waiting, "reset", task_id="a"):
                await asyncio.sleep(0.01)
        assert (await http.get(f"/v1/episodes/{about['episode_id']}/reward")).status_code == 404


async def test_tools_are_called_in_each_of_three_ways(start):
    async with start() as http, socket(http, "shop", "?session_id=s") as ws:
        assert len((await ask(ws, "reset"))["observation"]["tools"]) == 3
        call = {"id": "c", "function": {"name": "price", "arguments": {"item": "tea"}}}
        assert (await ask(ws, "step", tool_calls=[call]))["observation"]["messages"] == [
            {"role": "tool", "tool_call_id": "c", "content": "3"}
        ]
        params = {"name": "buy", "arguments": {"item": "tea"}, "session_id": "s"}
        rpc = {"id": 1, "method": "tools/call", "params": params}
        assert (await http.post("/openenv/shop/mcp", json=rpc)).json()["result"][
            "data"
        ] == '["tea"]'
        assert len((await ask(ws, "mcp", id=1, method="tools/list"))["result"]["tools"]) == 3
        last = await ask(ws, "step", type="call_tool", tool_name="pay")
        assert (last["observation"]["result"], last["reward"]) == ("Paid.", 1.0)
        assert last["metadata"]["info"] == {"items": 1}
        assert (await http.get("/openenv/shop/health")).json() == {"status": "healthy"}
        assert "text" in (await http.get("/openenv/shop/schema")).json()["action"]["properties"]


@pytest.mark.parametrize(
    ("settings", "refused", "status", "admitted"),
    [
        ({"api_key": "k"}, {}, 401, {"Authorization": "Bearer k"}),
        ({"api_key": "k"}, {"Authorization": "Bearer x"}, 401, {"Authorization": "Bearer k"}),
        ({}, {"Origin": "https://elsewhere.example"}, 403, {}),
    ],
)
async def test_the_key_and_the_origin_guard_hold(start, settings, refused, status, admitted):
    async with start(**settings) as http:
        with pytest.raises(InvalidStatus, match=str(status)):
            await socket(http, "counter", additional_headers=refused)
        assert (await http.post("/openenv/counter/mcp", headers=refused)).status_code == status
        async with socket(http, "counter", additional_headers=admitted) as ws:
            assert (await ask(ws, "reset"))["done"] is False
