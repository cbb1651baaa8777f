"""The wire: shapes, errors, repeats and access."""

import httpx
import orjson
import pytest
from tests.support import COUNTER, served


@pytest.fixture
def http(counter):
    with httpx.Client(base_url=counter.url, trust_env=False) as http:
        yield http
    assert "Traceback" not in counter.output()


@pytest.fixture
def episode(http):
    state = http.post("/v1/envs/counter/reset", json={"task_id": "ten"}).json()
    return f"/v1/episodes/{state['episode_id']}"


def test_the_shapes_of_the_contract(http, episode):
    (env,) = http.get("/v1/envs").json()["envs"]
    assert (env["name"], env["splits"], env["tools"]) == ("counter", ["train"], [])
    assert http.post(f"{episode}/step", json={"action": "7"}).json() == {
        "episode_id": episode.rpartition("/")[2],
        "turn": 1,
        "observation": [{"role": "user", "content": "7"}],
        "reward": 0.0,
        "rewards": env["reward_defaults"],
        "scored": False,
        "terminated": False,
        "truncated": False,
        "stop_reason": None,
        "failure": None,
        "incidents": {},
        "info": {},
        "turn_reward": None,
        "player": None,
        "player_rewards": {},
        "tools": None,
    }
    message = {"role": "assistant", "content": "3", "tool_calls": None, "refusal": None}
    assert http.post(f"{episode}/step", json={"action": message}).json()["reward"] == 1.0
    assert "/v1/runs/{run_id}/stream" in http.get("/openapi.json").json()["paths"]


def test_tasks_come_in_pages(http):
    first = http.get("/v1/envs/counter/tasks?limit=2").json()
    assert first["tasks"] == [{"id": "ten"}, {"id": "3"}]
    rest = http.get("/v1/envs/counter/tasks", params={"limit": 2, "after": first["next"]}).json()
    assert rest == {"tasks": [{"id": "5"}], "next": None}


def test_the_stream_is_ndjson_that_closes_with_an_end_line(http):
    run = http.post("/v1/runs", json={"env": "counter", "policy": "reference", "limit": 2}).json()
    reply = http.get(f"/v1/runs/{run['run_id']}/stream")
    *groups, end = map(orjson.loads, reply.text.splitlines())
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert [(group["seq"], group["rollouts"][0]["sequences"]) for group in groups] == [
        (1, []),
        (2, []),
    ]
    assert end == {"type": "end", "status": "done", "error": None}


@pytest.mark.parametrize(
    ("route", "body", "status", "said"),
    [
        ("POST /v1/envs/countr/reset", '{"task_id": "ten"}', 404, "Did you mean 'counter'"),
        ("POST /v1/envs/counter/reset", '{"task_id": "tenn"}', 404, "Did you mean 'ten'"),
        ("POST /v1/envs/counter/reset", '{"task_id": "3", "split": "x"}', 404, "splits: train"),
        ("POST /v1/envs/counter/reset", '{"taskid": "ten"}', 400, "Did you mean 'task_id'"),
        ("POST /v1/envs/counter/reset", '{"task_id": "3", "seed": -1}', 400, "seed"),
        ("POST /v1/envs/counter/reset", '{"task_id": ', 400, "not valid JSON"),
        ("POST /v1/envs/counter/reset", "", 400, "Send a JSON object"),
        ("POST /v1/envs/counter/reset", "[]", 400, "Send a JSON object"),
        ("POST /v1/envs/counter/reset", b"\xff\xfe\xfd", 400, "body"),
        ("POST /v1/envs/counter/reset", "[" * 100_000, 400, "body"),
        ("POST /v1/episodes/nope/step", '{"action": "1"}', 404, "Reset a new one"),
        ("DELETE /v1/episodes/nope", "", 404, "no episode 'nope'"),
        ("POST {episode}/step", "{}", 400, "'action' is required"),
        ("POST {episode}/step", '{"action": 7}', 400, "assistant's text"),
        ("POST {episode}/step", '{"action": {"code": "1"}}', 400, "content or tool_calls"),
        ("POST {episode}/step", '{"action": {"tool_calls": [{}]}}', 400, "function"),
        ("POST {episode}/step", r'{"action": "\ud800"}', 400, "surrogate"),
        ("POST {episode}/step", '{"action": "1", "turn": 5}', 409, "is at turn 0"),
        ("POST {episode}/fork", '{"count": 0}', 400, "count"),
        ("POST /v1/runs", '{"env": "counter"}', 400, "--no-model"),
        ("POST /v1/runs", '{"env": "counter", "groupsize": 2}', 400, "Did you mean 'group_size'"),
        ("POST /v1/runs", '{"env": "counter", "temperature": NaN}', 400, "temperature"),
        ("POST /v1/runs", r'{"env": "counter", "stop": ["\ud800"]}', 400, "stop"),
        ("POST /v1/runs", '{"env": "counter", "policy": "reference", "limit": 1e30}', 400, "limit"),
        ("GET /v1/runs/nope/stream", "", 404, "no run 'nope'"),
        ("GET /v1/envs/counter/tasks?limit=x", "", 400, "limit"),
        ("GET /v1/envs/counter/reset", "", 405, "/docs"),
        ("GET /nowhere", "", 404, "/docs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_its_cause_and_changes_nothing(http, episode, route, body, status, said):
    method, path = route.format(episode=episode).split()
    reply = http.request(method, path, content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"message", "type", "code"}
    assert said in reply.json()["error"]["message"]
    assert http.delete(episode).json()["turn"] == 0


def test_curls_default_content_type_is_told_what_to_send(http):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = http.post("/v1/envs/counter/reset", content='{"task_id": "3"}', headers=form)
    assert "Content-Type: application/json" in reply.json()["error"]["message"]


def test_a_turn_sent_again_returns_its_first_reply(http, episode):
    def step(action, turn):
        return http.post(f"{episode}/step", json={"action": action, "turn": turn})

    first, last = step("4", 0).json(), step("6", 1).json()
    assert (step("4", 0).json(), step("6", 1).json()) == (first, last)
    assert step("5", 0).json()["error"]["code"] == "turn_conflict"
    assert http.get(f"{episode}/reward").json()["rewards"]["reward/total"] == 10


def test_an_idempotency_key_repeats_a_reply_and_refuses_another_body(http, episode):
    for path, body, other in [
        ("/v1/envs/counter/reset", {"task_id": "3"}, {"task_id": "5"}),
        (f"{episode}/fork", {"count": 1}, {"count": 2}),
        ("/v1/runs", {"env": "counter", "policy": "reference"}, {"env": "counter"}),
    ]:
        key = {"Idempotency-Key": path}
        first = http.post(path, json=body, headers=key).raise_for_status().json()
        assert http.post(path, json=body, headers=key).json() == first
        assert http.post(path, json=body).json() != first
        assert http.post(path, json=other, headers=key).status_code == 409


def test_a_reset_refuses_an_idempotency_key_that_is_too_long(http):
    for length, status in [(256, 200), (257, 400)]:
        key = {"Idempotency-Key": "k" * length}
        reply = http.post("/v1/envs/counter/reset", json={"task_id": "3"}, headers=key)
        assert reply.status_code == status


def test_only_its_own_pages_may_call_a_service_without_a_key(http, counter):
    assert http.get("/v1/envs", headers={"Origin": counter.url}).status_code == 200
    for headers in (
        {"Origin": "https://example.com"},
        {"Origin": "http://example.com", "Host": "example.com"},
        {"Origin": "null"},
    ):
        assert http.get("/v1/envs", headers=headers).status_code == 403


def test_with_a_key_every_route_but_health_needs_it():
    with served(COUNTER, "--no-model", env={"GYM_API_KEY": "sesame"}) as service:
        for given, status in [("", 401), ("Bearer wrong", 401), ("Bearer sesame", 200)]:
            reply = httpx.get(f"{service.url}/v1/envs", headers={"Authorization": given})
            assert reply.status_code == status
        assert "sesame" not in service.output()
