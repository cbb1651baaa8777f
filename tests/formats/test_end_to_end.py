"""Tests formats through a service: in runs, for recorded agents, and on the chat routes."""

import json
import re
from pathlib import Path

import openai
import pytest
from tests.formats.families import CALLS, FAMILIES, TOOLS, template
from tests.formats.models import assistant_message, calls_of, family_tokenizer, load
from tests.sampling.searching import choosing
from tests.sampling.test_results import gym_command, saved
from tests.support import COUNTER, ENVS, listed
from tests.tokens.chat_templates import user

from forkgym import GymError
from forkgym.engines.scripted import byte_tokenizer
from forkgym.formats.thoughts_as_text import format_that_wrote
from forkgym.tokens.tokenizer import format_of
from forkgym_envs.prompts_and_replies import after_thinking, code_blocks, fenced

SHOP = f"{ENVS / 'shop.py'}:Shop"
PAY = '<tool_call>{"name": "pay"}</tool_call>'


def case(name):
    source = (Path(__file__).with_name("cases") / f"{name}.jinja").read_text()
    tokens = re.findall(r"<\|\w+\|>|</?think>", source)
    return load(source, markers=tokens)


def buy(item):
    return f"<tool_call>{json.dumps({'name': 'buy', 'arguments': {'item': item}})}</tool_call>"


async def played(client, env, **settings):
    (group,) = await listed(await client.start_run(env, limit=1, **settings))
    return group["rollouts"][0]


async def chatted(client, **request):
    """Return the reply to a chat call, after checking that a stream gives the same one."""
    request = {"model": "any", "messages": [user("Go.")]} | request
    async with openai.AsyncOpenAI(base_url=f"{client._url}/v1", api_key="-", max_retries=0) as api:
        whole = (await api.chat.completions.create(**request)).choices[0].message.model_dump()
        stream = await api.chat.completions.create(**request, stream=True)
        deltas = [chunk.choices[0].delta.model_dump() async for chunk in stream]
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == (whole.get(key) or "")
    assert [call for delta in deltas for call in calls_of(delta)] == calls_of(whole)
    return whole


async def test_a_think_tag_that_is_spelled_in_an_argument_arrives_whole(serve, monkeypatch):
    tokenizer, code = case("thinking"), "re.sub('<think>.*</think>', '', s)"
    reply = [
        *tokenizer.encode("<think>Hm.</think>", control_tokens=True),
        *tokenizer.encode(buy(code)),
    ]
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: reply if text == "REPLY" else encode(text, **how)
    )
    async with serve(tokenizer, ["REPLY"], SHOP) as client:
        messages = (await played(client, "shop", max_turns=1))["messages"]
        assert json.loads(messages[2]["content"]) == [code]
        message = await chatted(client, tools=TOOLS)
    assert (calls_of(message), message["reasoning_content"]) == ([("buy", {"item": code})], "Hm.")


async def test_a_call_of_keys_and_values_runs(serve):
    call = "<tool_call>buy\n<arg_key>item</arg_key>\n<arg_value>tea</arg_value>\n</tool_call>"
    async with serve(case("key_value"), [call, "<tool_call>pay\n</tool_call>"], SHOP) as client:
        rollout = await played(client, "shop")
        assert calls_of(await chatted(client, tools=TOOLS)) == [("buy", {"item": "tea"})]
    assert (rollout["reward"], rollout["incidents"]) == (1, {})


async def test_a_template_without_tools_gets_them_in_the_system_prompt(serve):
    def policy(prompt, _):
        if '"name": "buy"' not in prompt or '{"name": "TOOL_NAME", "arguments"' not in prompt:
            return "I have no tools."
        return PAY if '["tea"]' in prompt else buy("tea")

    async with serve(case("plain"), policy, SHOP) as client:
        for history in ("append", "template"):
            assert (await played(client, "shop", history=history))["reward"] == 1
        tools = [{"type": "function", "function": {"name": "buy"}}]
        assert calls_of(await chatted(client, tools=tools)) == [("buy", {"item": "tea"})]


async def test_a_final_message_is_closed_once_and_an_endless_analysis_is_no_answer(serve):
    tokenizer, replies = case("channels"), ["<|channel|>final<|message|>1<|return|>"]
    async with serve(tokenizer, lambda *_: replies[0], COUNTER) as client:
        rollout = await played(client, "counter", task_ids=["ten"], max_turns=2)
        text = tokenizer.decode(rollout["sequences"][0]["token_ids"])
        assert "1<|return|><|start|>user" in text and "<|return|><|end|>" not in text

        for reply, reward in [("analysis<|message|>10", 0), ("final<|message|>10", 1)]:
            replies[0] = f"<|channel|>{reply}"
            rollout = await played(client, "counter", task_ids=["ten"], max_turns=1)
            assert (rollout["reward"], (await chatted(client))["content"]) == (
                reward,
                "10" * reward,
            )


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "kimi_k2", "mistral"])
async def test_a_recorded_agent_gets_parallel_calls_and_keeps_one_sequence(serve, name):
    async with serve(family_tokenizer(name), [FAMILIES[name].reply], COUNTER) as client:
        assert calls_of(await chatted(client, tools=TOOLS)) == CALLS
        episode, messages = await client.reset("counter", "ten"), [user("Go.")]
        async with openai.AsyncOpenAI(**await episode.record(), max_retries=0) as agent:
            for _ in range(2):
                reply = await agent.chat.completions.create(
                    model="m", messages=messages, tools=TOOLS
                )
                messages.append((message := reply.choices[0].message).model_dump())
                messages += [
                    {
                        "role": "tool",
                        "tool_call_id": call.id,
                        "content": f"Ran {call.function.name}",
                    }
                    for call in message.tool_calls
                ]
        (sequence,) = (await episode.rollout())["sequences"]
    text = family_tokenizer(name).decode(sequence["token_ids"])
    assert text.count("Ran say") == text.count("Ran wait") == 1
    assert name != "gpt_oss" or "<|start|>functions.wait<|message|>Ran wait" in text


async def test_unreadable_calls_are_counted_and_reported(serve, tmp_path):
    async with serve(byte_tokenizer(), ["<tool_call>{</tool_call>" * 2 + PAY], SHOP) as client:
        run = await client.start_run("shop")
        (group,) = await listed(run)
        episode = await client.reset("shop", "tea")
        async with openai.AsyncOpenAI(**await episode.record(), max_retries=0) as agent:
            await agent.chat.completions.create(model="m", messages=[user("Go.")], tools=TOOLS)
        recorded = await episode.rollout()
    assert group["rollouts"][0]["incidents"] == recorded["incidents"] == {"unreadable_call": 2}
    assert "unreadable_call" in gym_command("report", run.id, "--state-dir", tmp_path / "state")


UNKNOWN = FAMILIES["hermes"].template.replace("<tool_call>{{ c | tojson }}</tool_call>", "@{{ c }}")


async def test_calls_that_no_format_reads_refuse_only_what_needs_tools(serve):
    async with serve(load(UNKNOWN), ["10"], [SHOP, COUNTER]) as client:
        assert (await played(client, "counter", task_ids=["ten"]))["reward"] == 1
        with pytest.raises(GymError, match=r"cannot read the calls.*--model-format prompted"):
            await client.start_run("shop")

        episode = await client.reset("counter", "ten")
        async with openai.AsyncOpenAI(**await episode.record(), max_retries=0) as agent:
            await agent.chat.completions.create(model="m", messages=[user("Go.")])
            with pytest.raises(openai.BadRequestError, match="cannot read the calls"):
                await agent.chat.completions.create(model="m", messages=[user("Go.")], tools=TOOLS)
        assert (await episode.rollout())["failure"]["kind"] == "unreadable_format"

    async with serve(load(UNKNOWN, model_format="prompted"), [buy("tea"), PAY], SHOP) as client:
        assert (await played(client, "shop"))["reward"] == 1


async def test_what_a_client_sends_in_a_message_is_used_or_refused(serve):
    prompts = []
    tokenizer = family_tokenizer("hermes")
    async with serve(
        tokenizer, lambda prompt, _: prompts.append(prompt) or "Hi", COUNTER
    ) as client:
        for fields in [
            {"reasoning": "Zebra"},
            {"refusal": "Zebra", "annotations": [{"type": "url_citation"}], "audio": None},
            {"content": [{"type": "thinking", "thinking": "Zebra"}, {"type": "text", "text": "a"}]},
            {"content": [{"type": "refusal", "refusal": "Zebra"}]},
            {"role": "user", "name": "Zebra", "content": "a"},
        ]:
            await chatted(
                client, messages=[user("Go."), {"role": "assistant"} | fields, user("On.")]
            )
            assert "Zebra" in prompts[-1]
        for fields, refusal in [
            ({"function_call": {"name": "f", "arguments": "{}"}}, "Send the call in tool_calls"),
            ({"audio": {"id": "a"}}, "audio"),
            ({"content": "a", "refusal": "b"}, "refusal"),
            ({"reasoning": {"text": "a"}}, "must be text"),
            ({"content": [{"type": "text", "content": "a"}]}, "has no text"),
            ({"role": "user", "reasoning_content": "a"}, "Only an assistant"),
        ]:
            with pytest.raises(openai.BadRequestError, match=refusal):
                await chatted(client, messages=[user("Go."), {"role": "assistant"} | fields])


async def test_preference_pairs_for_swift_think_in_the_models_own_markers(serve, tmp_path):
    policy = choosing(["[THINK]Hm.[/THINK]1", "[THINK]Hm.[/THINK]9"])
    async with serve(family_tokenizer("mistral"), policy, ENVS / "walk.py") as client:
        run = await client.start_run("walk", sampler="mcts", limit=1, width=8, value_gap=0.01)
        await listed(run)
    export = ["export", run.id, "--state-dir", tmp_path / "state", "--format", "swift", "--out"]
    for flags, start in [((), "[THINK]Hm.[/THINK]"), (("--model-format", "gemma4"), "<|channel>")]:
        gym_command(*export, file := tmp_path / f"{len(flags)}.jsonl", *flags)
        assert json.loads(file.read_text().splitlines()[0])["rejected_response"].startswith(start)


OWN_FORMAT = """
from forkgym import ModelFormat

class Own(ModelFormat):
    thought = {}
"""


@pytest.mark.parametrize("markers", [("<ponder>", "</ponder>"), ("<think>", "<done>")])
async def test_swift_pairs_need_the_format_that_the_tokens_show(serve, tmp_path, markers):
    (source := tmp_path / "own.py").write_text(OWN_FORMAT.format(markers))
    thought, own = "Hm.".join(markers), f"{source}:Own"
    tokenizer = load(template("", thought=markers), model_format=own)
    async with serve(tokenizer, choosing([f"{thought}1", f"{thought}9"]), ENVS / "walk.py") as gym:
        run = await gym.start_run("walk", sampler="mcts", limit=1, width=8, value_gap=0.01)
        groups = await listed(run)
    out = tmp_path / "pairs.jsonl"
    export = ["export", "--state-dir", tmp_path / "state", "--format", "swift", "--out", out]
    with pytest.raises(GymError, match="Give the --model-format"):
        gym_command(*export, run.id)
    assert not out.exists()
    assert "<think>" not in gym_command(*export, run.id, "--model-format", own)
    assert json.loads(out.read_text().splitlines()[0])["rejected_response"].startswith(thought)
    two = [*groups, groups[0] | {"group_id": "other"}]
    assert gym_command(*export, saved(tmp_path, two)).count("<think>") == 1


@pytest.mark.parametrize("name", [name for name in FAMILIES if "Hm." in FAMILIES[name].reply])
def test_each_familys_markers_are_found_in_whole_and_cut_off_thoughts(name):
    tokenizer, whole = family_tokenizer(name), FAMILIES[name].reply
    for reply in (whole, whole.partition("Hm.")[0] + "Hm."):
        if "reasoning_content" in (message := assistant_message(reply, tokenizer, tools=TOOLS)):
            assert format_that_wrote([message], reply).thought == format_of(tokenizer).thought
        else:
            assert reply != whole


DRAFT, CODE = fenced("draft()"), fenced("real('<think>.*</think>')")


@pytest.mark.parametrize(
    "name", ["hermes", "gpt_oss", "gemma4", "kimi_k3", "minimax_m3", "mistral"]
)
async def test_appworld_never_runs_code_from_a_thought(serve, name):
    """The environment here shows what AppWorld, which runs the first of `code_blocks`, is given."""
    reply = FAMILIES[name].reply.partition("On it.")[0].replace("Hm.", DRAFT)
    replies = [reply.partition(DRAFT)[0] + DRAFT, reply + CODE]
    async with serve(family_tokenizer(name), replies, COUNTER) as client:
        messages = (await played(client, "counter", task_ids=["ten"], max_turns=2))["messages"]
    blocks = [code_blocks(m["content"]) for m in messages if m["role"] == "assistant"]
    assert blocks == [[], ["real('<think>.*</think>')"]]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"<think>{DRAFT}</think>{CODE}", CODE),
        (f"{DRAFT}\n</think>{CODE}", CODE),
        (f"```python\ndraft(\n</think>{CODE}", CODE),
        (f"{CODE}<think>{DRAFT}", CODE),
        ("Use `<think>` here.", "Use `<think>` here."),
    ],
)
def test_an_environment_drops_the_thought_of_a_whole_reply_but_no_tag_in_code(reply, answer):
    assert after_thinking(reply) == answer
