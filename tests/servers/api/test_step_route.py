"""A plain step, fork or ack skips FastAPI's routing, and must not answer differently for it."""

import json

import httpx
import pytest

PLAIN, ROUTED = "application/json", "application/json; charset=utf-8"
CALL = {"function": {"name": "f", "arguments": {"n": 3**50}}}
BODIES = [
    *map(json.dumps, ({"action": "7"}, {"action": "7", "turn": 0}, {"action": "7", "turn": 4})),
    *map(json.dumps, ({"action": {"tool_calls": [CALL]}}, {"action": "\ud800"}, {"action": 7})),
    *map(json.dumps, ({"acton": "7"}, {"action": "7", "turn": -1}, ["7"], None)),
    *("", '{"action": "7"', "[" * 5000),
]


@pytest.fixture(scope="module")
def step(counter):
    def send(content, content_type):
        episode = http.post("/v1/envs/counter/reset", json={"task_id": "ten"}).json()["episode_id"]
        headers = {"Content-Type": content_type}
        reply = http.post(f"/v1/episodes/{episode}/step", content=content, headers=headers)
        http.delete(f"/v1/episodes/{episode}")
        return reply.status_code, reply.headers["Content-Type"], reply.text.replace(episode, "")

    with httpx.Client(base_url=counter.url, trust_env=False) as http:
        yield send


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body[:40])
def test_both_ways_give_the_same_reply(step, body):
    assert step(body, PLAIN) == step(body, ROUTED)


@pytest.mark.parametrize(("key", "status"), [("action", 200), ("acton", 400)])
def test_a_long_body_is_read_to_its_end(step, key, status):
    pieces = [b"{", *[b" " * 65536] * 16, f'"{key}": "7"}}'.encode()]
    reply = step(iter(pieces), PLAIN)
    assert reply[0] == status
    assert reply == step(json.dumps({key: "7"}), ROUTED)


@pytest.mark.parametrize("key", [None, "k" * 300])
@pytest.mark.parametrize("body", ["", "null", "[]", '{"count": 2}', '{"count": 257}', '{"cnt": 1}'])
def test_both_ways_fork_alike(counter, body, key):
    def fork(content_type):
        headers = {"Content-Type": content_type} | ({"Idempotency-Key": key} if key else {})
        reply = http.post(f"/v1/episodes/{episode}/fork", content=body, headers=headers)
        forks = reply.json().get("episodes", [])
        for state in forks:
            http.delete(f"/v1/episodes/{state.pop('episode_id')}").raise_for_status()
        return reply.status_code, forks or reply.json()

    with httpx.Client(base_url=counter.url, trust_env=False) as http:
        episode = http.post("/v1/envs/counter/reset", json={"task_id": "ten"}).json()["episode_id"]
        assert fork(PLAIN) == fork(ROUTED)
        http.delete(f"/v1/episodes/{episode}")


@pytest.mark.parametrize(
    "body",
    [{"consumer": "a", "seq": seq} for seq in (0, -1, 99, "x")] + [{"seq": 0}, None],
    ids=str,
)
def test_both_ways_acknowledge_alike(counter, body):
    def ack(run_id, content_type):
        headers = {"Content-Type": content_type}
        reply = http.post(f"/v1/runs/{run_id}/ack", content=json.dumps(body), headers=headers)
        return reply.status_code, reply.json()

    with httpx.Client(base_url=counter.url, trust_env=False) as http:
        settings = {"env": "counter", "policy": "reference", "task_ids": ["ten"]}
        run_id = http.post("/v1/runs", json=settings).raise_for_status().json()["run_id"]
        http.get(f"/v1/runs/{run_id}/stream").raise_for_status()
        assert ack(run_id, PLAIN) == ack(run_id, ROUTED)
        assert ack("unknown", PLAIN) == ack("unknown", ROUTED)
        assert (ack(run_id, PLAIN)[0] == 200) == (body == {"consumer": "a", "seq": 0})
