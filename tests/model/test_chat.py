import asyncio
import json
import socket
from types import SimpleNamespace

import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI

from forkgym.policy.engine import EngineError
from forkgym.policy.scripted import ScriptedEngine
from forkgym_servers.api import chat, errors

pytestmark = pytest.mark.timeout(60)

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<think>Sum.</think><tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


@pytest.fixture
async def api():
    """The chat routes on loopback. The model says `api.reply`, and `api.calls` has its prompts."""

    async def script(prompt, sampling):
        api.calls.append((prompt, sampling))
        return await api.reply() if callable(api.reply) else api.reply

    async def engine():
        return ScriptedEngine(script, max_model_len=400)

    def create(**options):
        return api.client.chat.completions.create(**{"model": "any", "messages": HELLO} | options)

    app = FastAPI()
    app.include_router(chat.router)
    errors.install(app)
    app.state.model = SimpleNamespace(name="scripted", status="ready", engine=engine)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        serving = asyncio.create_task(server.serve([listener]))
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            api = SimpleNamespace(app=app, url=url, client=client, create=create, calls=[])
            api.reply = "Hi é"
            yield api
        server.should_exit = True
        await serving


async def test_a_reply_has_its_text_logprobs_and_usage(api):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    reply = await api.create(messages=[{"role": "developer", "content": parts}], logprobs=True)
    (choice,) = reply.choices
    assert api.calls[0][0] == "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n"
    assert (reply.model, choice.message.content, choice.finish_reason) == (
        "scripted",
        "Hi é",
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (24, 6)
    assert [entry.token for entry in choice.logprobs.content][::5] == ["H", "<|im_end|>"]


async def test_sampling_values_reach_the_engine_and_choices_differ_in_seed(api):
    reply = await api.create(n=2, seed=7, temperature=0, top_p=0.5, stop="i", max_tokens=9)
    await api.create(seed=8)
    first, second, other = (sampling for _, sampling in api.calls)
    assert (first.temperature, first.top_p, first.seed, first.max_tokens) == (0, 0.5, 7, 9)
    assert len({first.seed, second.seed, other.seed}) == 3
    assert [(c.index, c.message.content) for c in reply.choices] == [(0, "H"), (1, "H")]


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
async def test_either_token_limit_cuts_the_reply(api, name):
    (choice,) = (await api.create(**{name: 2})).choices
    assert (choice.message.content, choice.finish_reason) == ("Hi", "length")


async def test_a_tool_call_goes_out_and_comes_back_with_its_result(api):
    api.reply = CALL
    (choice,) = (await api.create(tools=TOOLS)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})

    result = {"role": "tool", "tool_call_id": call.id, "content": "1"}
    history = [*HELLO, choice.message, result]
    (choice,) = (await api.create(messages=history, tools=TOOLS, tool_choice="none")).choices
    assert '"arguments": {"a": 1}}</tool_call>' in api.calls[1][0]
    assert "<tool_response>1</tool_response>" in api.calls[1][0]
    assert choice.message.tool_calls is None


async def test_a_stream_adds_up_to_the_same_reply(api):
    def essence(reply):
        return reply.usage, [
            (
                (c.message.content, c.message.reasoning_content, c.finish_reason),
                [call.function.arguments for call in c.message.tool_calls],
                [entry.logprob for entry in c.logprobs.content],
            )
            for c in reply.choices
        ]

    api.reply = CALL + "Done."
    options = {"tools": TOOLS, "n": 2, "logprobs": True}
    async with api.client.chat.completions.stream(
        model="any", messages=HELLO, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = await stream.get_final_completion()
    assert essence(streamed) == essence(await api.create(**options))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_that_leaves_no_room_is_a_400(api, stream):
    def of_length(tokens):
        return [{"role": "user", "content": "x" * (tokens - 19)}]

    assert (await api.create(messages=of_length(399), max_tokens=999)).usage.total_tokens == 400
    for tokens in (400, 401):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 400") as raised:
            await api.create(messages=of_length(tokens), stream=stream)
        assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "option",
    [
        {"presence_penalty": 1},
        {"top_logprobs": 3},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"guided_regex": "a+"},
        {"temperature": -1},
        {"max_tokens": 0},
        {"messages": []},
        {"chat_template_kwargs": {"messages": []}},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_an_option_that_cannot_be_honoured_is_a_400_that_names_it(api, option):
    with pytest.raises(openai.BadRequestError, match=next(iter(option))):
        await api.create(extra_body=option)
    assert not api.calls


async def test_an_image_is_refused_and_harmless_options_are_not(api):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(openai.BadRequestError, match="text parts"):
        await api.create(messages=[{"role": "user", "content": [image]}])
    assert await api.create(presence_penalty=0, user="me", logit_bias=None, tool_choice="auto")


async def test_an_engine_failure_is_a_5xx(api):
    async def fail():
        raise EngineError("The engine is down.")

    api.reply = fail
    with pytest.raises(openai.InternalServerError, match="engine is down"):
        await api.create(n=2)


async def test_a_client_that_leaves_stops_its_generation(api):
    began, stopped = asyncio.Event(), asyncio.Event()

    async def hang():
        began.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    api.reply = hang
    async with httpx.AsyncClient() as client:
        call = asyncio.create_task(
            client.post(f"{api.url}/chat/completions", json={"messages": HELLO})
        )
        await began.wait()
        call.cancel()
    await stopped.wait()


async def test_the_model_is_listed_unless_it_is_loading_or_absent(api):
    assert [(m.id, m.max_model_len) async for m in api.client.models.list()] == [("scripted", 400)]
    api.app.state.model.status = "loading"
    with pytest.raises(openai.APIStatusError, match="still loading") as raised:
        await api.create()
    assert raised.value.status_code == 503
    api.app.state.model = None
    with pytest.raises(openai.NotFoundError, match="--no-model"):
        await api.create()
