"""What is too large, too deep or too many gets a 4xx, and changes nothing."""

import json

import pytest
import pytest_asyncio
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.servers.api.access.serving import every_route, new_episode, raw_status, service_in
from websockets.asyncio.client import connect

from forkgym_servers.api.request_limits import too_deep

pytestmark = pytest.mark.timeout(60)
shared = pytest.mark.asyncio(loop_scope="module")

MIB = 2**20
JSON = {"Content-Type": "application/json"}
USER = {"role": "user", "content": "Hi"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def http(tmp_path_factory):
    async with service_in(tmp_path_factory.mktemp("limits"), max_body_size=1) as http:
        yield http


def nested(depth, inner=0):
    for _ in range(depth):
        inner = {"a": inner}
    return inner


def call(depth):
    """A step whose JSON is `depth` deep."""
    return {"action": {"tool_calls": [{"function": {"name": "f", "arguments": nested(depth - 5)}}]}}


@shared
async def test_every_route_refuses_a_declared_size_before_the_body_is_sent(http):
    for method, path in every_route(http):
        headers = JSON | {"Content-Length": MIB + 1}
        assert await raw_status(http, f"{method} {path}", headers) == 413, path


@shared
@pytest.mark.parametrize("path", ["/v1/episodes/x/step", "/tokenize", "/agents/x/mcp", "/pause"])
async def test_chunks_are_refused_without_waiting_for_the_last(http, path):
    chunks = (b"10000\r\n" + b" " * 2**16 + b"\r\n") * 16 + b"1\r\n \r\n"
    headers = JSON | {"Transfer-Encoding": "chunked"}
    assert await raw_status(http, f"POST {path}", headers, chunks) == 413


@shared
async def test_a_step_may_be_as_large_and_deep_as_the_limits_and_no_more(http):
    step = f"/v1/episodes/{await new_episode(http)}/step"
    large = await http.post(step, content='{"action": "1"}'.ljust(4 * MIB), headers=JSON)
    assert "1 MiB. Send a shorter one, or raise --max-body-size" in large.text
    for encoding in ("utf-8", "utf-16"):
        text = json.dumps({"turn": "\u2200"} | call(129), ensure_ascii=False)
        deep = await http.post(step, content=text.encode(encoding), headers=JSON)
        assert deep.status_code == 400 and "more than 128 levels" in deep.text
    await http.post(step, content='{"action": "1"}'.ljust(MIB), headers=JSON)
    await http.post(step, json={"action": '"[{' * 999})
    assert (await http.post(step, json=call(128))).json()["turn"] == 3


@shared
@pytest.mark.parametrize("place", ["messages", "metadata"])
async def test_a_recorded_chat_may_be_as_deep_as_the_limit_in_any_turn(http, place):
    async def send(depth):
        # An agent's own notes on a message are not shown to the model.
        extra = {"messages": [*messages, USER | {"annotations": nested(depth - 3)}]}
        if place == "metadata":
            extra = {"messages": [*messages, USER], "metadata": nested(depth - 1)}
        return await http.post(f"/agents/{episode}/v1/chat/completions", json=extra), extra

    episode, messages = await new_episode(http), []
    (await http.post(f"/v1/episodes/{episode}/record", json={})).raise_for_status()
    for _ in range(2):
        for depth in (129, 220):
            refused, _ = await send(depth)
            assert refused.status_code == 400 and "128 levels" in refused.text
        reply, sent = await send(128)
        messages = [*sent["messages"], reply.raise_for_status().json()["choices"][0]["message"]]


@shared
async def test_every_route_and_the_socket_refuse_deep_nesting(http):
    for method, path in every_route(http):
        if method == "POST":
            reply = await http.post(path, json=nested(129))
            assert reply.status_code == 400 and "128 levels" in reply.text, path
    url = f"ws://{http.base_url.netloc.decode()}/openenv/counter/ws"
    async with connect(url, proxy=None) as socket:
        for depth in (129, 128):
            await socket.send(json.dumps({"type": "state", "data": nested(depth - 1)}))
            assert ("128 levels" in await socket.recv()) == (depth == 129)


@shared
async def test_what_a_model_nests_in_a_nemo_tool_call_is_still_its_move(http):
    row = (await http.get("/nemo/counter/rows?prompts=true&limit=1")).json()
    episode = (await http.post("/seed_session", json=row)).cookies["forkgym_tools"]
    for tool in ("add", "verify"):
        assert (await http.post(f"/{tool}", json=row | nested(500))).status_code == 200
    http.cookies.clear()
    assert http.service.pool.get(episode).state.turn == 2


@shared
@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/v1/episodes/{}/fork", {"count": 257}, "256"),
        ("/v1/episodes/{}/step", {"action": {"tool_calls": [0] * 65537}}, "tool_calls"),
        ("/v1/runs", {"env": "counter", "group_size": 1025}, "1024"),
        ("/v1/runs", {"env": "counter", "sampler": "mcts", "width": 1025}, "1024"),
        ("/v1/runs", {"env": "counter", "sampler": "tree", "max_forks": 1025}, "1024"),
        ("/v1/runs", {"env": "counter", "stop": ["a"] * 65}, "at most 64"),
        ("/v1/runs", {"env": "counter", "sampler": "tree", "step_stop": ["a"] * 65}, "at most 64"),
        ("/v1/runs", {"mix": [{"env": "counter"}] * 1025}, "at most 1024"),
        ("/v1/chat/completions", {"messages": [USER], "stop": ["a"] * 65}, "64"),
        ("/v1/responses", {"input": "a", "stop": ["a"] * 65}, "64"),
        ("/v1/chat/completions", {"messages": [USER], "n": 129}, "128"),
        ("/v1/chat/completions", {"messages": [USER], "tools": [{}] * 65537}, "65536"),
        ("/v1/completions", {"prompt": ["a"] * 1025}, "1024"),
        ("/v1/completions", {"prompt": "a", "stop": ["a"] * 65}, "64"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_too_many_is_refused(http, path, body, said):
    path, live = path.format(await new_episode(http)), len(http.service.pool)
    reply = await http.post(path, json=body)
    assert reply.status_code == 400 and said in reply.json()["error"]["message"]
    assert (len(http.service.pool), http.service.runs.states) == (live, {})


TEXT = st.text('[]{}"\\a', max_size=6)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@shared
@pytest.mark.parametrize("value", ["\ud800", {"\udfff": 1}, float("nan"), [float("inf")]])
async def test_a_run_takes_no_variable_that_it_would_store_as_another(http, value):
    body = json.dumps({"env": "counter", "chat_template_kwargs": {"a": value}})
    reply = await http.post("/v1/runs", content=body, headers=JSON)
    assert reply.status_code == 400
    assert "which a run cannot store" in reply.text


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(VALUES)
def test_depth_is_exact_whatever_the_strings_hold(value):
    room = 128 - depth_of(value)
    assert not too_deep(json.dumps(nested(room, value)))
    assert too_deep(json.dumps(nested(room + 1, value)))
