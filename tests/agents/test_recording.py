"""An unmodified agent on the stock openai client, recorded through its episode's base URL."""

import asyncio
import gc
import itertools
import json
import re
import weakref
from dataclasses import replace

import httpx
import openai
import pytest
from tests.support import ROOT

from forkgym import GymError
from forkgym.agents.outside_agent_recording import Recording
from forkgym.client import routed_experts
from forkgym.engines.protocol import EngineError
from forkgym.engines.scripted import ScriptedEngine, byte_tokenizer

decode = byte_tokenizer().decode
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<think>Hm.</think><tool_call>{"name":"add","arguments":{"n":4}}</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def trained(rollout):
    """What each sequence trains on, with a bar for the end of a turn."""
    masked = [itertools.compress(s["token_ids"], s["loss_mask"]) for s in rollout["sequences"]]
    return [decode(list(ids)).replace("<|im_end|>", "|") for ids in masked]


async def ask(endpoint, *messages, stream=False, **options):
    async with openai.AsyncOpenAI(**endpoint, max_retries=0) as client:
        request = {"model": "any", "messages": list(messages), **options}
        if not stream:
            return (await client.chat.completions.create(**request)).choices[0].message
        async with client.chat.completions.stream(**request) as events:
            return (await events.get_final_completion()).choices[0].message


async def recorded(client, **settings):
    episode = await client.reset("counter", "ten")
    return episode, await episode.record(**settings)


async def play(episode, endpoint, **options):
    messages = [*episode.state.observation]
    while not episode.state.done:
        reply = await ask(endpoint, *messages, **options)
        messages += [assistant(reply.content), *(await episode.step(reply.content)).observation]


@pytest.mark.parametrize("history", ["append", "template"])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_agent_gives_the_rollout_that_a_run_gives(scripted, history, stream):
    settings = {"history": history, "routed_experts": True}
    async with scripted(["<think>Start.</think>4", "oops", "<think>Six.</think>6"]) as client:
        run = await client.start_run("counter", task_ids=["ten"], **settings)
        ((expected,),) = [group["rollouts"] async for group in run.groups()]
        episode, endpoint = await recorded(client, **settings)
        await play(episode, endpoint, stream=stream)
        rollout = await episode.rollout()
    apart = dict.fromkeys(("id", "messages", "timings"))
    for turn in (*rollout["turns"], *expected["turns"]):
        assert turn.pop("timings").keys() == {"model", "environment"}
    assert rollout | apart == expected | apart
    said = [message["content"] for message in rollout["messages"]]
    assert (said, rollout["reward"]) == (["Reach 10.", "4", "4", "oops", "4", "6"], 1.0)
    calls = [[part["call"] for part in s["routed_experts"]["slices"]] for s in rollout["sequences"]]
    assert calls == ([[0, 1, 2]] if history == "append" else [[0], [1, 2]])
    for sequence in rollout["sequences"]:
        positions = list(range(len(sequence["token_ids"]) - 1))
        assert routed_experts(sequence)[:, 0, 0].tolist() == positions


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_that_comes_back_keeps_its_sampled_tokens(scripted, stream):
    async with scripted([CALL, "Done."]) as client:
        episode, endpoint = await recorded(client)
        tools = [{**TOOLS[0], "function": TOOLS[0]["function"] | {"strict": True}}]
        reply = await ask(endpoint, user("Go."), tools=tools, stream=stream)
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "4"}
        await ask(endpoint, user("Go."), reply, result, tools=tools, stream=stream)
        assert trained(await episode.rollout()) == [CALL + "|Done.|"]


async def test_the_responses_api_is_recorded_alike(scripted):
    options = {"model": "any", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    async with scripted([CALL, "Done."]) as client:
        episode, endpoint = await recorded(client)
        async with openai.AsyncOpenAI(**endpoint) as agent:
            items = [user("Go.")]
            items += (await agent.responses.create(input=items, **options)).output
            items += [{"type": "function_call_output", "call_id": items[-1].call_id, "output": "4"}]
            await agent.responses.create(input=items, **options)
        assert trained(await episode.rollout()) == [CALL + "|Done.|"]


async def test_sub_agents_retries_and_rewrites_are_sequences_of_their_own(scripted):
    async with scripted(list("abcdefg")) as client:
        episode, endpoint = await recorded(client, routed_experts=True)
        main = [user("Go."), assistant("a"), user("More.")]
        await ask(endpoint, main[0])
        await ask(endpoint, user("Help."))
        await ask(endpoint, *main)
        await ask(endpoint, *main)
        await ask(endpoint, *main, assistant("d"), user("Last."))
        await ask(endpoint, main[0], assistant("a, edited"), main[2])
        await ask(endpoint, *main, tools=TOOLS)
        rollout = await episode.rollout()
    assert trained(rollout) == ["b|", "a|c|", "d|e|", "f|", "g|"]
    assert "a, edited" in decode(rollout["sequences"][3]["token_ids"])
    assert [part["call"] for part in rollout["sequences"][2]["routed_experts"]["slices"]] == [
        0,
        3,
        4,
    ]
    assert (rollout["stop_reason"], rollout["rewards"]["reward/total"]) == ("closed", 0.0)


@pytest.mark.parametrize(
    ("echo", "expected"),
    [
        ({}, ["<think>x</think>4|", "<think>y</think>4|z|"]),
        ({"reasoning_content": "x"}, ["<think>y</think>4|", "<think>x</think>4|z|"]),
        ({"reasoning_content": "edited"}, ["<think>x</think>4|", "<think>y</think>4|", "z|"]),
    ],
)
async def test_thinking_tells_apart_choices_that_read_the_same(scripted, echo, expected):
    async with scripted(["<think>x</think>4", "<think>y</think>4", "z"]) as client:
        episode, endpoint = await recorded(client)
        await ask(endpoint, user("Go."), n=2)
        await ask(endpoint, user("Go."), assistant("4\n", **echo), user("More."))
        assert trained(await episode.rollout()) == expected


async def test_the_trainer_and_not_the_agent_chooses_the_distribution(scripted):
    def reply(_, s):
        seeds.append(s.seed)
        return f"{s.temperature} {s.top_p} {s.top_k} {s.max_tokens} {s.logprobs}"

    seeds = []
    async with scripted(reply, temperature=0.7) as client:
        asked = {"temperature": 0, "top_p": 0.9, "seed": 1, "max_tokens": 99}
        for settings, used in (({}, "0.7 1.0 -1"), ({"top_k": 20}, "0.7 1.0 20")):
            _, endpoint = await recorded(client, **settings)
            said = await ask(endpoint, user("Go."), **asked, extra_body={"top_k": 5})
            assert said.content == f"{used} 99 True"
    assert len({*seeds, asked["seed"], None}) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("retried", [False, True])
async def test_an_engine_error_fails_the_rollout_unless_a_retry_succeeds(
    scripted, monkeypatch, stream, retried
):
    whole = ScriptedEngine.stream

    async def broken(*arguments, **options):
        async for piece in whole(*arguments, **options):
            if piece.finish_reason:
                raise EngineError("The engine died.")
            yield piece

    def dead(*_, **__):
        raise EngineError("The engine died.")

    async with scripted(["10"]) as client:
        episode, endpoint = await recorded(client)
        await episode.step((await ask(endpoint, user("Go."))).content)
        with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="engine died"):
            patch.setattr(ScriptedEngine, *(("stream", broken) if stream else ("generate", dead)))
            await ask(endpoint, user("Sum up."), stream=stream)
        if retried:
            await ask(endpoint, user("Sum up."), stream=stream)
        rollout = await episode.rollout()
    failure = {"kind": "engine_error", "message": "The engine died."}
    expected = (None, 1.0, ["10|", "10|"]) if retried else (failure, 0.0, [""])
    assert (rollout["failure"], rollout["reward"], trained(rollout)) == expected


async def test_zero_routes_fail_a_run_and_a_recording_by_name(scripted, monkeypatch):
    whole = ScriptedEngine.generate

    async def zeroed(*arguments, **options):
        generation = await whole(*arguments, **options)
        routes = replace(generation.routes, data=bytes(len(generation.routes.data)))
        return replace(generation, routes=routes)

    monkeypatch.setattr(ScriptedEngine, "generate", zeroed)
    monkeypatch.setattr("forkgym.sampling.retries.RETRY_DELAYS", ())
    async with scripted(["10"], routed_experts=True) as client:
        group = await anext((await client.start_run("counter", limit=1)).groups())
        episode, endpoint = await recorded(client)
        with pytest.raises(openai.InternalServerError, match="all zero"):
            await ask(endpoint, user("Go."))
        for rollout in (*group["rollouts"], await episode.rollout()):
            assert rollout["failure"]["kind"] == "bad_routed_experts"


async def test_overflow_is_a_scored_ending_that_keeps_earlier_calls(scripted):
    async with scripted(["4"], max_model_len=64) as client:
        episode, endpoint = await recorded(client)
        await episode.step((await ask(endpoint, user("Go."))).content)
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await ask(endpoint, user("Go."), assistant("4"), user("x" * 64))
        rollout = await episode.rollout()
    assert (rollout["stop_reason"], rollout["failure"]) == ("context_length", None)
    assert (trained(rollout), rollout["rewards"]["reward/total"]) == (["4|"], 4.0)


@pytest.mark.parametrize("answered", [0, 1])
async def test_giving_up_on_the_engine_is_a_failure_and_not_a_zero(scripted, answered):
    stalled = asyncio.Event()

    async def reply(prompt, _):
        if "Stall." in prompt:
            stalled.set()
            await asyncio.Future()
        return "4"

    async with scripted(reply) as client:
        episode, endpoint = await recorded(client)
        for _ in range(answered):
            await ask(endpoint, user("Go."))
        waiting = asyncio.create_task(ask(endpoint, user("Stall.")))
        await stalled.wait()
        waiting.cancel()
        await asyncio.wait([waiting])
        rollout = await episode.rollout()
    ending = rollout["stop_reason"], rollout["failure"] and rollout["failure"]["kind"]
    assert ending == ("failed", "engine_timeout")


async def test_a_first_prompt_that_is_refused_is_a_failure_unless_another_is_answered(scripted):
    async with scripted(["4"], max_model_len=64) as client:
        for recovers, expected in [(False, "context_length_exceeded"), (True, None)]:
            episode, endpoint = await recorded(client)
            with pytest.raises(openai.BadRequestError):
                await ask(endpoint, user("x" * 64))
            if recovers:
                await ask(endpoint, user("Go."))
            assert ((await episode.rollout())["failure"] or {}).get("kind") == expected


async def test_a_call_that_we_do_not_support_fails_the_rollout_and_lowers_no_reward(scripted):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    cases = [
        ("chat/completions", {"presence_penalty": 1}, "unsupported_parameter"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, "unsupported_parameter"),
        ("chat/completions", {"top_logprobs": 50}, "invalid_request"),
        ("chat/completions", {"messages": [assistant("", audio={"id": "a"})]}, "invalid_request"),
        ("chat/completions", {"messages": [user([picture])]}, "invalid_request"),
        ("responses", {"input": 5}, "invalid_request"),
        ("completions", {}, "unknown_route"),
    ]
    async with scripted(["4"]) as client, httpx.AsyncClient(trust_env=False) as http:
        for (route, options, kind), answered in itertools.product(cases, [False, True]):
            episode, endpoint = await recorded(client)
            if answered:
                await ask(endpoint, user("Go."))
            body = {"messages": [user("Plan.")]} | options
            error = (await http.post(f"{endpoint['base_url']}/{route}", json=body)).json()["error"]
            if answered:  # An agent that goes on without its plan has still been held back.
                await ask(endpoint, user("Act."))
            (fork,) = await episode.fork()
            for each in (episode, fork):
                failure = (await each.rollout())["failure"]
                assert failure == {"kind": kind, "message": error["message"]}


async def test_an_agent_may_probe_at_first_and_may_retry_without_a_refused_option(scripted):
    async with scripted(["10"]) as client:
        episode, endpoint = await recorded(client)
        for refused, answered in [("Probe.", "Go."), ("Plan.", "Plan.")]:
            for option in ({"presence_penalty": 1}, {"top_logprobs": 50}):
                with pytest.raises(openai.BadRequestError):
                    await ask(endpoint, user(refused), **option)
            reply = await ask(endpoint, user(answered))
        await episode.step(reply.content)
        rollout = await episode.rollout()
    assert (rollout["failure"], rollout["reward"]) == (None, 1)


async def test_arguments_nested_without_end_do_not_break_the_next_turn(scripted):
    deep = CALL.replace("4", "[" * 600 + "]" * 600)
    async with scripted([deep, "4"], max_model_len=8192) as client:
        episode, endpoint = await recorded(client, history="template")
        reply = await ask(endpoint, user("Go."), tools=TOOLS)
        assert not reply.tool_calls
        await ask(endpoint, user("Go."), assistant(reply.content), user("No."), tools=TOOLS)
        assert (await episode.rollout())["failure"] is None


async def test_a_fork_goes_on_from_the_sampled_tokens_and_trains_only_its_own(scripted):
    async with scripted(lambda prompt, _: "6" if "4" in prompt else "<think>x</think>4") as client:
        episode, endpoint = await recorded(client, routed_experts=True)
        await episode.step((await ask(endpoint, user("Go."))).content)
        (twin,) = await episode.fork()
        original = await episode.rollout()
        reply = await ask(await twin.record(), user("Go."), assistant("4"), user("More."))
        await twin.step(reply.content)
        rollout = await twin.rollout()
    assert (trained(original), trained(rollout)) == (["<think>x</think>4|"], ["6|"])
    assert (original["reward"], rollout["reward"], rollout["id"]) == (0, 1, twin.state.episode_id)
    (before,), (after,) = original["sequences"], rollout["sequences"]
    assert after["token_ids"][: len(before["token_ids"])] == before["token_ids"]
    assert len(routed_experts(after)) == len(after["token_ids"]) - 1


async def test_an_agents_key_opens_its_own_base_url_and_nothing_else(scripted, monkeypatch):
    monkeypatch.setenv("GYM_API_KEY", "the-service-key")
    async with scripted(["4"], api_key="the-service-key") as client:
        (_, own), (_, other) = await recorded(client), await recorded(client)
        assert (await ask(own, user("Go."))).content == "4"
        async with openai.AsyncOpenAI(**own) as agent:
            assert [model.id async for model in agent.models.list()] == ["scripted"]
        plain = own["base_url"].partition("/agents/")[0] + "/v1"
        for change in ({"base_url": other["base_url"]}, {"base_url": plain}, {"api_key": "none"}):
            with pytest.raises(openai.AuthenticationError):
                await ask(own | change, user("Go."))


async def test_mistakes_are_named(scripted, monkeypatch):
    async with scripted(["4"]) as client:
        episode = await client.reset("counter", "ten")
        with pytest.raises(GymError, match="not being recorded"):
            await episode.rollout()
        with pytest.raises(GymError, match="Did you mean 'temperature'"):
            await episode.record(temprature=1)
        endpoint = await episode.record(top_k=5)
        assert await episode.record(top_k=5) == endpoint
        with pytest.raises(GymError, match="already recorded"):
            await episode.record(top_k=6)
        monkeypatch.setattr("forkgym.agents.outside_agent_recording.MAX_TOKENS", 5)
        await ask(endpoint, user("Go."))
        with pytest.raises(openai.BadRequestError, match="its limit"):
            await ask(endpoint, user("Go."))


async def test_over_rest_a_rollout_is_final_and_can_be_fetched_again(scripted):
    async with scripted(["4"]) as client:
        episode, endpoint = await recorded(client)
        await ask(endpoint, user("Go."))
        url = endpoint["base_url"].partition("/agents/")[0]
        async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
            path = f"/v1/episodes/{episode.state.episode_id}"
            assert (await http.post(path + "/record")).json()["base_url"] == endpoint["base_url"]
            first = await http.post(path + "/rollout")
        with pytest.raises(openai.ConflictError, match="has been taken"):
            await ask(endpoint, user("Go."))
        assert await episode.rollout() == first.json()


async def test_whatever_an_agent_sent_comes_out_as_a_runs_messages_do(scripted):
    function = {"name": "add", "arguments": f'{{"n": {10**30}}}'}
    calls = [{"id": "1", "type": "function", "function": function}]
    messages = [user([{"type": "text", "text": "Go."}]), assistant(None, tool_calls=calls)]
    body = json.dumps({"messages": [*messages, user("Half: \ud83d")]})
    async with scripted(["4"]) as client, httpx.AsyncClient(trust_env=False) as http:
        episode, endpoint = await recorded(client)
        url, headers = endpoint["base_url"], {"Content-Type": "application/json"}
        (
            await http.post(f"{url}/chat/completions", content=body, headers=headers)
        ).raise_for_status()
        rollout = await episode.rollout()
    expected = [user("Go."), assistant("", tool_calls=calls), user("Half: ?"), assistant("4")]
    assert rollout["messages"] == expected


@pytest.mark.parametrize("expires", [False, True])
async def test_a_recording_is_released_with_its_episode(scripted, monkeypatch, expires):
    held = weakref.WeakSet()
    add = Recording.add
    monkeypatch.setattr(Recording, "add", lambda self, *more: (held.add(self), add(self, *more)))
    async with scripted(["4"], idle_timeout=1 if expires else 600) as client:
        episode, endpoint = await recorded(client)
        await ask(endpoint, user("Go."))
        assert held
        if not expires:
            await episode.close()
        async with asyncio.timeout(30):
            while held:
                await asyncio.sleep(0.5 if expires else 0)
                gc.collect()


async def test_the_manuals_example_trains_a_blocking_agent(scripted):
    guide = (ROOT / "docs/guides/outside-agent.md").read_text()
    code = re.findall(r"```python\n(.*?)```", guide, re.S)[-1]
    async with scripted(["4", "6"]) as client:
        _, endpoint = await recorded(client)
        url, names = endpoint["base_url"].partition("/agents/")[0], {}
        await asyncio.to_thread(exec, code.replace("http://127.0.0.1:8000", url), names)
    assert (names["rollout"]["reward"], trained(names["rollout"])) == (1.0, ["4|6|"])


async def test_a_history_that_was_checked_before_is_not_taken_on_trust(scripted):
    """The chat route checks only the messages that the previous request lacked."""
    async with scripted(list("abcd")) as client:
        episode, endpoint = await recorded(client)
        history = [user("Go."), assistant("a"), user("More.")]
        await ask(endpoint, history[0])
        await ask(endpoint, *history)
        with pytest.raises(openai.BadRequestError, match=r"messages\W+3"):
            await ask(endpoint, *history, {"role": "nobody"})
        await ask(endpoint, user("Stop."), *history[1:], assistant("b"), user("End."))
        await ask(endpoint, user("Stop."))
        sequences = (await episode.rollout())["sequences"]
    said = [re.findall(r"\n([^<]*)<\|im_end", decode(s["token_ids"])) for s in sequences]
    assert said == [
        ["Go.", "a", "More.", "b"],
        ["Stop.", "a", "More.", "b", "End.", "c"],
        ["Stop.", "d"],
    ]
