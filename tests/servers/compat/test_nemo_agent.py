"""`/run`, with a stand-in for NeMo Gym's model server and NeMo RL's engine behind it."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from tests.servers.compat.nemo_support import (
    SHOP,
    TOKENIZER,
    TrainerEngine,
    call,
    listening,
    routes_of,
    row,
    service_for,
    trained_turns,
)
from tests.support import COUNTER

from forkgym import ScriptedEngine
from forkgym.sampling import retries
from forkgym_servers.compat.nemo import episode_results

NO_ROOM = {"choices": [{"finish_reason": "length", "message": {"role": "assistant"}}]}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0.001, 0.001))

    @contextlib.asynccontextmanager
    async def start(engine, env=COUNTER, **settings):
        async with listening(engine.handle) as url:
            model = {"engine": "openai", "model": "policy_model", "model_url": url}
            async with service_for(tmp_path, env, **model, **settings) as http:
                yield http

    return start


async def run(http, *task, **params):
    return (await http.post("/run", json=row(*task, **params))).raise_for_status().json()


def assert_withheld(result, kind):
    assert result["mask_sample"] is result["instance_config"]["mask_sample"] is True
    assert result["failure_kind"] == f"forkgym:{kind}"
    assert result["rewards"] == {"reward/success": 0.0, "reward/total": -1.0}
    (turn,) = trained_turns(result)
    assert turn["prompt_token_ids"] == [0]


async def test_a_rollout_has_the_engines_own_tokens_and_routes(start):
    engine = TrainerEngine(lambda _: "4")
    async with start(engine, max_tokens=32, top_k=5) as http:
        metadata = {"chat_template_kwargs": '{"enable_thinking": false}'}
        asked = row("ten", temperature=0.7, top_p=0.9, max_output_tokens=64, metadata=metadata)
        result = (await http.post("/run", json=asked | {"_rowidx": 3})).json()
    assert trained_turns(result) == engine.turns
    assert [item["role"] for item in result["response"]["output"]] == ["assistant", "user"] * 3
    assert result["responses_create_params"]["input"] == [{"role": "user", "content": "Reach 10."}]
    assert (result["_rowidx"], result["reward"], result["reward/total"]) == (3, 0.0, 12)
    assert result["mask_sample"] is result["instance_config"]["mask_sample"] is False
    last = engine.requests[-1]
    assert (last["temperature"], last["top_p"], last["max_tokens"]) == (0.7, 0.9, 32)
    assert last["metadata"] == metadata | {"extra_body": '{"top_k": 5}'}
    assert not last.keys() & {"seed", "top_k", "chat_template_kwargs"}
    assert ["prompt_token_ids" in m for m in last["messages"]] == [False] * 3 + [True, False]


@pytest.mark.parametrize(
    ("name", "value"),
    [("length_penalty", 0.01), ("mask_truncated", True), ("reward_weights", {"reward/total": 1})],
)
async def test_a_services_shaping_is_refused_and_not_ignored(start, name, value):
    async with start(TrainerEngine(lambda _: "10"), **{name: value}) as http:
        refused = await http.post("/run", json=row("ten"))
    assert refused.status_code == 400 and f"serve without {name}." in refused.text


async def test_settings_that_only_runs_can_use_are_named_once(start, caplog):
    applied = {"max_turns": 3, "temperature": 0.5, "shuffle": False}
    async with start(TrainerEngine(lambda _: "10"), **applied) as http:
        await run(http, "ten")
    assert "ignores" not in caplog.text
    ignored = {"teacher": "big", "curriculum": True, "start_from": "successes", "group_size": 3}
    engine = TrainerEngine(lambda _: "10")
    async with (
        listening(engine.handle) as url,
        start(
            engine, second_models={"big": {"url": url, "model": "big"}}, **ignored, **applied
        ) as http,
    ):
        assert [(await run(http, "ten"))["reward"] for _ in range(2)] == [1, 1]
    named = (
        "/run ignores these settings of the service: curriculum, group_size, start_from, teacher."
    )
    assert caplog.text.count(named) == 1


async def test_each_episode_keeps_to_its_own_replica(start):
    engine = TrainerEngine(lambda _: "4")
    async with start(engine) as http:
        await run(http, "ten")
        await run(http, "ten")
    first, second = engine.cookies[1], engine.cookies[4]
    assert engine.cookies == [None, first, first, None, second, second]
    assert len({None, first, second}) == 3


async def test_only_the_last_item_of_a_turn_has_its_tokens(start):
    reply = f"<think>Tea first.</think>Here.{call('buy', item='tea')}{call('pay')}"
    async with start(TrainerEngine(lambda _: reply), SHOP) as http:
        result = await run(http, "tea")
    output = result["response"]["output"]
    kinds = ["reasoning", "message", *["function_call"] * 2, *["function_call_output"] * 2]
    assert [item["type"] for item in output] == kinds
    assert [at for at, item in enumerate(output) if "generation_token_ids" in item] == [3]
    assert (output[4]["call_id"], output[4]["output"]) == (output[2]["call_id"], '["tea"]')
    assert result["reward"] == 1.0


async def test_thinking_goes_back_to_the_model_and_not_to_the_environment(start):
    engine = TrainerEngine(lambda _: "<think>Half.</think>5")
    async with start(engine) as http:
        assert (await run(http, "ten"))["reward"] == 1.0
    assert engine.requests[1]["messages"][1]["content"] == "<think>Half.</think>5"


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda m: m["prompt_token_ids"].insert(1, 7), "tokens_not_contiguous"),
        (lambda m: m["generation_log_probs"].pop(), "engine_error"),
        (lambda m: m.update(generation_log_probs=[float("nan"), -1]), "invalid_logprobs"),
        (lambda m: m.pop("routed_experts"), "engine_error"),
        (lambda m: m.update(routed_experts="nrlre1:int8:1x1x2:AAE="), "bad_routed_experts"),
    ],
)
async def test_tokens_that_would_mislead_the_trainer_are_withheld(start, change, kind):
    async with start(TrainerEngine(lambda _: "5", lambda m, turn: turn and change(m))) as http:
        result = await run(http, "ten")
    assert_withheld(result, kind)
    assert routes_of(trained_turns(result)[0]).tolist() == [[[-1, -1]], [[0, 1]]]


async def test_a_model_server_without_tokens_can_still_evaluate(start):
    def strip(message, turn):
        for name in message.keys() - {"role", "content"}:
            del message[name]

    async with start(TrainerEngine(lambda _: "5", strip)) as http:
        result = await run(http, "ten")
    assert (result["reward"], result["mask_sample"]) == (1.0, False)
    assert "token_ids" not in json.dumps(result)


async def test_a_failure_is_played_again_before_it_is_masked(start):
    replies = iter([web.json_response({}, status=404), "10"])
    async with start(TrainerEngine(lambda _: next(replies))) as http:
        assert (await run(http, "ten"))["reward"] == 1.0


@pytest.mark.parametrize(
    ("body", "status"),
    [(NO_ROOM, 200), ("Prompt length (9) fills or exceeds max_model_len (8).", 500)],
)
async def test_a_full_context_is_a_scored_end_unless_the_first_prompt_fills_it(start, body, status):
    def script(messages):
        fits = messages == [{"role": "user", "content": "Reach 10."}]
        return "4" if fits else web.json_response(body, status=status)

    async with start(TrainerEngine(script)) as http:
        later, first = await run(http, "ten"), await run(http, "3")
    assert (later["stop_reason"], later["reward/total"]) == ("context_length", 4)
    assert not later["mask_sample"]
    assert_withheld(first, "context_length_exceeded")


async def test_failures_without_end_become_errors(start, monkeypatch):
    monkeypatch.setattr(episode_results, "MAX_FAILURES_IN_A_ROW", 1)

    def script(messages):
        return "3" if "3" in messages[0]["content"] else web.Response(status=404)

    async with start(TrainerEngine(script)) as http:
        replies = [await http.post("/run", json=row(task)) for task in ("5", "3", "5", "5")]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 502]
    assert "--model-url" in replies[-1].text


async def test_a_batch_waits_for_room_and_a_caller_that_leaves_frees_its_place(start):
    async def script(messages):
        await asyncio.sleep(600 if "10" in messages[0]["content"] else 0)
        return "3"

    engine = TrainerEngine(script)
    async with start(engine, max_episodes=1) as http:
        stuck = asyncio.create_task(run(http, "ten"))
        while not engine.requests:
            await asyncio.sleep(0.01)
        batch = asyncio.gather(*(run(http, "3") for _ in range(4)))
        stuck.cancel()
        assert [result["reward"] for result in await asyncio.wait_for(batch, 60)] == [1.0] * 4


async def test_the_services_own_model_gives_the_same_fields(tmp_path):
    seeds = []

    def script(prompt, sampling):
        seeds.append(sampling.seed)
        return "5"

    engine = ScriptedEngine(script)
    async with service_for(tmp_path, COUNTER, engine, no_model=True, routed_experts=True) as http:
        result, _ = await run(http, "ten"), await run(http, "ten")
        refused = await http.post("/run", json=row("ten") | {"_rowidx": 0})
    first, second = trained_turns(result)
    assert TOKENIZER.decode(first["generation_token_ids"]) == "5<|im_end|>"
    *real, filler = routes_of(second).tolist()
    assert real == [[[at, at + 1]] * 2 for at in range(len(real))]
    assert filler == routes_of(first)[-1].tolist() == [[0, 1]] * 2
    assert len(set(seeds)) == 4
    assert refused.status_code == 400 and "--engine openai" in refused.text


async def test_rows_name_their_tasks_and_a_bad_one_is_refused(start):
    async with start(TrainerEngine(lambda _: "10"), [COUNTER, SHOP]) as http:
        lines = (await http.get("/nemo/counter/rows?limit=2")).text.splitlines()
        ten, three = map(json.loads, lines)
        assert ten["agent_ref"]["name"] == "forkgym"
        rewards = [(await http.post("/run", json=r)).json()["reward"] for r in (ten, three)]
        assert rewards == [1.0, 0.0]
        for bad, status, words in [
            (row("ten"), 400, "counter, shop"),
            (ten | {"task_id": "tan"}, 404, "Did you mean 'ten'"),
            ({"responses_create_params": {"input": "Hi"}}, 400, "'task_id' is required"),
            (ten | row("ten", top_p=7), 400, "top_p"),
        ]:
            reply = await http.post("/run", json=bad)
            assert reply.status_code == status and words in reply.text


async def test_metrics_count_failures_and_leave_them_out_of_means(tmp_path):
    given = [
        {"_ng_task_index": 0, "reward": 1.0, "rewards": {"reward/total": 4}},
        {"_ng_task_index": 0, "reward": 0.0, "rewards": {"reward/total": -1}, "mask_sample": True},
        {"_ng_task_index": 1, "reward": 0.0, "rewards": {"reward/total": 2}},
    ]
    async with service_for(tmp_path, COUNTER, no_model=True) as http:
        metrics = (await http.post("/aggregate_metrics", json={"verify_responses": given})).json()
        assert "--engine openai" in (await http.post("/run", json=row("ten"))).text
    means = {"mean/reward": 0.5, "mean/reward/total": 3}
    assert metrics["key_metrics"] == means | {"rollouts": 3, "failed": 1}
    assert [group["mean/reward"] for group in metrics["group_level_metrics"]] == [1.0, 0.0]
