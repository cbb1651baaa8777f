"""Tests the Messages API through Anthropic's own client."""

import json
import re

import anthropic
import pydantic
import pytest
import pytest_asyncio
from anthropic.types import Message, RawMessageStreamEvent
from tests.formats.models import load
from tests.servers.api.openai.routes import CALL, HELLO, MARKS, TOOLS

from forkgym.engines.protocol import EngineError
from forkgym.engines.scripted import CHATML, ScriptedEngine
from forkgym_servers.api.openai.fit_messages_to_template import warn_once

pytestmark = MARKS

EVENTS = pydantic.TypeAdapter(list[RawMessageStreamEvent])
ADD = {"name": "add", "input_schema": {"type": "object"}}
BODY = {"model": "any", "messages": HELLO, "max_tokens": 99}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(module_api):
    url = str(module_api.http.base_url)
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def engine(api):
    return api.engine


@pytest.fixture(params=["whole", "stream"])
def ask(client, engine, request):
    async def ask(**options):
        if request.param == "whole":
            return await client.messages.create(**BODY | options)
        async with client.messages.stream(**BODY | options) as stream:
            return await stream.get_final_message()

    return ask


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


async def test_a_message_is_the_chat_completion_of_the_same_conversation(api, ask, client):
    api.engine.reply = CALL + "Adding."
    first = await ask(system=[text("Be"), text("brief.")], tools=[ADD])
    thought, said, call = first.content
    assert (thought.thinking, said.text, call.name, call.input) == (
        "Sum.",
        "Adding.",
        "add",
        {"a": 1},
    )
    assert thought.signature and first.stop_reason == "tool_use"
    assert first.usage.output_tokens_details.thinking_tokens == 6

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "1", "is_error": True}
    reply = {"role": "assistant", "content": first.content}
    asked = {"messages": [*HELLO, reply, user(result, text("Go on."))], "tools": [ADD]}
    sampling = {"temperature": 0.5, "top_k": 3}
    second = await ask(system="Be\nbrief.", stop_sequences=["END"], extra_body=sampling, **asked)
    made = {"id": call.id, "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": "Be\nbrief."},
        *HELLO,
        {"role": "assistant", "content": "Adding.", "tool_calls": [made]},
        {"role": "tool", "content": "Error:\n1"},
        {"role": "user", "content": "Go on."},
    ]
    chat = await api.create(
        messages=messages, tools=TOOLS, max_tokens=99, stop="END", extra_body=sampling
    )
    assert api.engine.calls[1] == api.engine.calls[2]
    counted = await client.messages.count_tokens(model="any", system="Be\nbrief.", **asked)
    assert counted.input_tokens == second.usage.input_tokens == chat.usage.prompt_tokens
    assert second.usage.output_tokens == chat.usage.completion_tokens


@pytest.mark.parametrize("reply", [CALL + "Done.", CALL + CALL[19:], "Hi é", "", "x" * 200])
async def test_a_stream_is_valid_and_adds_up_to_the_same_message(api, client, reply):
    def essence(message):
        return re.sub(r"[0-9a-f]{16,}", "", message.model_dump_json(exclude_none=True))

    api.engine.reply, body = reply, BODY | {"tools": [ADD]}
    whole = Message.model_validate((await api.http.post("/v1/messages", json=body)).json())
    sent = await api.http.post("/v1/messages?beta=true", json=body | {"stream": True})
    pairs = re.findall(r"event: (\w+)\ndata: (.*)\n\n", sent.text)
    events = EVENTS.validate_python([json.loads(data) for _, data in pairs])
    assert [event.type for event in events] == [name for name, _ in pairs]
    order = "".join(f"{event.type} " for event in events).replace("content_block_", "")
    assert re.fullmatch("message_start (start (delta )*stop )+message_delta message_stop ", order)
    async with client.messages.stream(**body) as stream:
        assert essence(await stream.get_final_message()) == essence(whole)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, ("a END b", "end_turn", None)),
        ({"stop_sequences": ["b", "END"]}, ("a ", "stop_sequence", "END")),
        ({"stop_sequences": ["STOP"]}, ("a END b", "end_turn", None)),
        ({"max_tokens": 3}, ("a E", "max_tokens", None)),
        ({"messages": [user(text("x" * 379))]}, ("a ", "model_context_window_exceeded", None)),
    ],
)
async def test_the_stop_reason(engine, ask, options, ending):
    engine.reply = "a END b"
    message = await ask(**options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


async def test_an_overflow_is_told_in_anthropic_s_words_and_can_still_be_counted(ask, client):
    messages = [user(text("x" * 381))]
    with pytest.raises(anthropic.BadRequestError) as raised:
        await ask(messages=messages)
    error = {"type": "invalid_request_error", "code": "context_length_exceeded"}
    error["details"] = {"error_code": error["code"]}
    error["message"] = "prompt is too long: 400 tokens > 399 maximum"
    assert raised.value.body == {"type": "error", "error": error}
    assert (await client.messages.count_tokens(model="any", messages=messages)).input_tokens == 400


@pytest.mark.parametrize("piece", [0, 2], ids=["before a stream", "during a stream"])
async def test_an_engine_error_is_an_api_error(engine, client, piece):
    async def die(number):
        if number == piece:
            raise EngineError("It died.")

    engine.before_piece = die
    with pytest.raises(anthropic.APIStatusError, match="It died") as raised:
        [event async for event in await client.messages.create(**BODY, stream=True)]
    assert raised.value.body["error"]["type"] == "api_error"
    assert raised.value.status_code == (200 if piece else 502)


async def test_tool_choice_limits_the_calls(engine, ask):
    engine.reply = CALL + CALL[19:]
    choices = (
        {"type": "auto"},
        {"type": "auto", "disable_parallel_tool_use": True},
        {"type": "none"},
    )
    replies = [await ask(tools=[ADD], tool_choice=choice) for choice in choices]
    assert [sum(b.type == "tool_use" for b in reply.content) for reply in replies] == [2, 1, 0]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, "||"),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, "||"),
        ({"thinking": {"type": "disabled"}}, "False||"),
        ({"thinking": {"type": "enabled", "budget_tokens": 50}}, "True|50|"),
        ({"output_config": {"effort": "low"}}, "||low"),
        ({"thinking": {"type": "disabled"}, "chat_template_kwargs": {"enable_thinking": 1}}, "1||"),
    ],
)
async def test_thinking_options_reach_the_template(api, client, options, shown):
    prompts = []
    variables = "{{ enable_thinking }}|{{ thinking_budget }}|{{ reasoning_effort }}#"
    tokenizer = load(variables + CHATML)
    api.use(ScriptedEngine(lambda text, _: prompts.append(text) or "Hi", tokenizer=tokenizer))
    await client.messages.create(**BODY, extra_body=options)
    assert prompts[0].startswith(f"{shown}#")


async def test_an_option_that_the_template_lacks_is_logged_once(engine, ask, caplog):
    warn_once.cache_clear()
    for _ in range(2):
        await ask(output_config={"effort": "max"})
    (warning,) = [r.message for r in caplog.records if r.levelname == "WARNING"]
    assert "no effect" in warning and "reasoning_effort" in warning


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("route", ["messages", "responses", "chat/completions"])
async def test_every_route_logs_a_strict_tool_that_it_does_not_enforce(
    engine, client, caplog, route, strict
):
    warn_once.cache_clear()
    function = TOOLS[0]["function"] | {"strict": strict}
    body = {
        "messages": BODY | {"tools": [ADD | {"strict": strict}]},
        "responses": {"input": "Hi", "tools": [{"type": "function", **function}]},
        "chat/completions": BODY | {"tools": [{"type": "function", "function": function}]},
    }[route]
    await client.post(f"/v1/{route}", body=body, cast_to=object)
    assert ("A tool is strict" in caplog.text) == strict


async def test_documents_examples_and_passing_system_messages_are_shown(engine, ask):
    engine.max_model_len = 2000
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Milk."}}
    passing = [{"role": "system", "content": w, "clear_at": "next_user_message"} for w in "§¶"]
    messages = [*HELLO, passing[0], {"role": "assistant", "content": "Hi"}, user(document)]
    await ask(messages=[*messages, passing[1]], tools=[ADD | {"input_examples": [{"a": 77}]}])
    ((prompt, _),) = engine.calls
    assert all(words in prompt for words in ("Notes\nMilk.", "77", "¶")) and "§" not in prompt


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [user()]}, "no content"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "already begun"),
        ({"messages": [user({"type": "server_tool_use"})]}, "server_tool_use"),
        ({"messages": [user({"type": []}, 5)]}, "messages"),
        ({"messages": [user(text("a", colour="red"))]}, "colour"),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "redacted_thinking"}]}]},
            "redac",
        ),
        ({"messages": [user({"type": "document", "source": {"type": "base64"}})]}, "source"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "built-in tool"),
        ({"tools": [ADD], "tool_choice": {"type": "any"}}, "tool_choice is not supported"),
        ({"tools": [ADD], "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": [ADD], "tool_choice": {"type": "tool", "name": "sub"}}, "add that to tools"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "output_config.for"),
        ({"output_config": {"task_budget": {"total": 5}}}, "task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "does not edit"),
        ({"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, "does not edit"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400(engine, client, option, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as raised:
        await client.messages.create(**BODY, extra_body=option)
    assert raised.value.body["type"] == "error"
    assert not engine.calls
