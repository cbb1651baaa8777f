"""Tests the Messages API under an episode's base URL."""

import anthropic
import httpx
import pytest
from tests.agents.test_recording import CALL, ask, assistant, decode, recorded, trained, user
from tests.images import samples
from tests.servers.api.anthropic.test_messages import ADD, BODY, text

CACHED = {"cache_control": {"type": "ephemeral"}}
# These are the options that Claude Code 2.1.358 sends.
CLAUDE_CODE = {
    "model": "any",
    "max_tokens": 32000,
    "metadata": {"user_id": "a"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}


def result_of(reply, content):
    return user([{"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": content}])


@pytest.mark.parametrize("suffix", ["", "/v1"], ids=["root", "as given"])
async def test_a_conversation_in_the_manner_of_claude_code_is_one_sequence(scripted, suffix):
    replies = [CALL, '<tool_call>{"name": "late", "arguments": {}}</tool_call>', "Done."]
    late = {"name": "late", "description": "Found later.", "input_schema": {"type": "object"}}
    async with scripted(replies) as client:
        episode, model = await recorded(client)
        model["base_url"] = model["base_url"].removesuffix("/v1") + suffix
        async with anthropic.AsyncAnthropic(**model) as agent:

            async def call(*messages, tools=(ADD, late | {"defer_loading": True})):
                billing = text(f"x-anthropic-billing-header: cch={len(messages)};")
                asked = {"system": [billing, text("Help.", **CACHED)], "messages": messages}
                count = await agent.beta.messages.count_tokens(model="any", tools=tools, **asked)
                async with agent.beta.messages.stream(
                    **CLAUDE_CODE, tools=tools, **asked
                ) as events:
                    reply = await events.get_final_message()
                assert reply.usage.input_tokens == count.input_tokens
                return reply

            system = {"role": "system", "content": [text("On Linux.", **CACHED)]}
            first = await call(user([text("Go.")]), system, tools=[ADD])
            found = result_of(first, [{"type": "tool_reference", "tool_name": "late"}])
            history = [user("Go."), system | {"content": "On Linux."}]
            history += [assistant(first.content), found]
            second = await call(*history)
            await call(*history, assistant(second.content), result_of(second, "ok"))
        rollout = await episode.rollout()
    assert rollout["failure"] is None
    assert trained(rollout) == ["|".join(replies) + "|"]
    top, _, rest = decode(rollout["sequences"][0]["token_ids"]).partition("Go.")
    assert "billing" not in top and "Found later." not in top and "Found later." in rest


async def test_images_of_a_user_and_of_a_tool_are_recorded(scripted):
    urls = [samples.url(samples.noise(seed=seed)) for seed in (1, 2)]
    sources = [{"type": "base64", "media_type": "image/png", "data": u.split(",")[1]} for u in urls]
    one, two = ({"type": "image", "source": source} for source in sources)
    async with scripted([CALL, "Done."], images=True) as client:
        episode, model = await recorded(client)
        async with anthropic.AsyncAnthropic(**model) as agent:
            body = BODY | {"messages": [user([text("Look."), one])], "tools": [ADD]}
            reply = await agent.messages.create(**body)
            body["messages"] += [assistant(reply.content), result_of(reply, [two])]
            await agent.messages.create(**body)
        (sequence,) = (await episode.rollout())["sequences"]
    assert [image["url"] for image in sequence["images"]] == urls


@pytest.mark.parametrize("path", ["messages", "messages/count_tokens"])
@pytest.mark.parametrize("option", [{"container": "a"}, {"tools": [5]}])
async def test_a_refused_call_fails_the_rollout(scripted, path, option):
    async with scripted(["Hi"]) as client, httpx.AsyncClient(trust_env=False) as http:
        episode, model = await recorded(client)
        await ask(model, user("Go."))
        refusal = await http.post(f"{model['base_url']}/{path}", json=BODY | option)
        failure = (await episode.rollout())["failure"]
    assert failure["message"] == refusal.json()["error"]["message"]


async def test_text_that_comes_back_as_parts_continues_the_sequence(scripted):
    async with scripted(["a", "b"]) as client:
        episode, model = await recorded(client)
        await ask(model, user([text("Go.", **CACHED)]))
        await ask(model, user("Go."), assistant("a"), user("More."))
        assert trained(await episode.rollout()) == ["a|b|"]


async def test_the_key_is_sent_in_either_header(scripted, monkeypatch):
    monkeypatch.setenv("GYM_API_KEY", key := "k" * 32)
    async with scripted(["Hi"], api_key=key) as client:
        (_, model), (_, other) = await recorded(client), await recorded(client)
        for header in ("api_key", "auth_token"):
            agent = anthropic.AsyncAnthropic(
                base_url=model["base_url"], **{header: model["api_key"]}
            )
            async with agent:
                assert (await agent.messages.create(**BODY)).content[0].text == "Hi"
        async with anthropic.AsyncAnthropic(**model | {"api_key": other["api_key"]}) as agent:
            with pytest.raises(anthropic.AuthenticationError) as raised:
                await agent.messages.create(**BODY)
    assert (raised.value.body["type"], raised.value.type) == ("error", "authentication_error")


async def test_the_tool_runner_goes_on_without_a_thread(scripted):
    @anthropic.beta_async_tool
    async def add(n: int) -> str:
        """Add."""
        return str(n)

    async with scripted([CALL, "Done."]) as client:
        episode, model = await recorded(client)
        async with anthropic.AsyncAnthropic(**model) as agent:
            await agent.beta.messages.tool_runner(**BODY, tools=[add]).until_done()
        rollout = await episode.rollout()
    assert (rollout["failure"], trained(rollout)) == (None, [CALL + "|Done.|"])
