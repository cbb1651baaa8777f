"""A service whose model is at a provider: a mock, or another real service."""

import asyncio
import contextlib
import json
import time

import httpx
import openai
import pytest
from aiohttp import web
from tests.sample_envs.pictures import IMAGE, QUESTION
from tests.servers.model.reference import SMOL
from tests.support import COUNTER, ENVS, read_groups, run_gym, served

from forkgym.client import AsyncClient
from forkgym.engines import retries
from forkgym.errors import GymError
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

pytestmark = pytest.mark.timeout(120)

KEY = "sk-7f3a9c-do-not-leak"
PICTURES = ENVS / "pictures.py"
ASK = {"model": "any", "messages": [{"role": "user", "content": QUESTION}]}
CALL = {"id": "c1", "type": "function", "function": {"name": "answer", "arguments": '"cat"'}}


def says(content, **message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"content": content, **message}}
    return lambda request: web.json_response({"choices": [choice]})


def fails(status, message="Oh no.", headers=None, **error):
    body = {"error": {"message": message, **error}}
    return lambda request: web.json_response(body, status=status, headers=headers)


def streams(*texts, finish="stop", then=None):
    async def reply(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        choices = [{"delta": {"content": text}} for text in texts]
        for choice in choices + ([{"delta": {}, "finish_reason": finish}] if finish else []):
            await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        if then:
            await then(request)
        return response

    return reply


class Provider:
    """Gives `replies` in turn, and repeats the last."""

    def __init__(self):
        self.replies, self.bodies, self.times = [], [], []
        self.hanging, self.hung_up = asyncio.Event(), asyncio.Event()

    async def handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return fails(401)(request)
        self.bodies.append(await request.json())
        self.times.append(time.monotonic())
        reply = (self.replies.pop(0) if len(self.replies) > 1 else self.replies[0])(request)
        return await reply if asyncio.iscoroutine(reply) else reply

    async def hang(self, request):
        self.hanging.set()
        try:
            await asyncio.Future()
        finally:
            self.hung_up.set()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0.001,) * 3)


@contextlib.asynccontextmanager
async def providing():
    provider, app = Provider(), web.Application()
    app.router.add_post("/v1beta/openai/chat/completions", provider.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    provider.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1beta/openai/"
    try:
        yield provider
    finally:
        await runner.cleanup()


@pytest.fixture
async def provider():
    async with providing() as provider:
        yield provider


@contextlib.asynccontextmanager
async def hosting(url, folder, **settings):
    model = {"engine": "openai", "model_url": url, "model": "big", "model_api_key": KEY}
    folders = {"state_dir": folder / "hosted", "cache_dir": folder / "cache"}
    settings = Settings(port=0, **folders, **model, **settings)
    async with (
        serving(Service([str(COUNTER), str(PICTURES)], settings)) as url,
        AsyncClient(url) as client,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client.openai,
    ):
        yield client


@pytest.fixture
async def gym(provider, tmp_path):
    async with hosting(provider.url, tmp_path) as client:
        yield client


async def one_rollout(client, env, **settings):
    run = await client.start_run(env, limit=1, group_size=1, **settings)
    async with contextlib.aclosing(run.groups()) as groups:
        return (await anext(groups))["rollouts"][0]


async def test_a_rollout_shows_images_and_tools_and_is_marked_as_having_no_tokens(gym, provider):
    provider.replies = [says("Closer.", reasoning_content="Blurry."), says(None, tool_calls=[CALL])]
    rollout = await one_rollout(gym, "pictures", max_tokens=9, temperature=0.5)
    assert (rollout["reward"], rollout["has_tokens"], rollout["sequences"]) == (1, False, [])
    assert rollout["messages"][1]["reasoning_content"] == "Blurry."
    _, second = provider.bodies
    assert second.pop("tools")[0]["function"]["name"] == "answer"
    assert second.pop("messages") == [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "Closer."},
        {"role": "user", "content": [IMAGE]},
    ]
    assert second == {"model": "big", "max_tokens": 9, "temperature": 0.5}


def sampling_values(body):
    return {name: body[name] for name in body.keys() - {"model", "messages", "max_tokens", "seed"}}


@pytest.mark.parametrize(
    "given", [{}, {"temperature": 1}, {"top_p": 1, "seed": 0}, {"top_k": 5, "seed": 3}], ids=str
)
async def test_only_what_the_user_set_is_sent_and_a_resumed_run_sends_the_same(
    provider, tmp_path, given
):
    provider.replies = [says("4"), provider.hang]
    async with hosting(provider.url, tmp_path, drain_timeout=0) as gym:
        run = await gym.start_run("counter", limit=1, group_size=1, **given)
        await provider.hanging.wait()
    provider.replies = [says("5")]
    async with hosting(provider.url, tmp_path) as gym:
        (group,) = [group async for group in gym.run(run.id).groups()]
    assert group["rollouts"][0]["reward"] == 1
    expected = {name: value for name, value in given.items() if name != "seed"}
    assert [*map(sampling_values, provider.bodies)] == [expected] * 4
    seeds = [body["seed"] for body in provider.bodies if "seed" in body]
    assert len(seeds) == (4 if "seed" in given else 0)
    assert len({*seeds[:2]}) == len(seeds[:2])


async def test_a_value_of_the_service_is_sent_by_its_runs_and_its_page(provider, tmp_path):
    provider.replies = [says("10")]
    async with hosting(provider.url, tmp_path, top_p=1.0) as gym, httpx.AsyncClient() as http:
        await one_rollout(gym, "counter")
        about = (await http.get(f"{gym._url}/page/service")).json()
    assert [*map(sampling_values, provider.bodies)] == [{"top_p": 1}]
    assert about["sampling"] == {"top_p": 1, "max_tokens": 4096}


async def test_messages_and_tool_calls_go_back_as_they_came(gym, provider):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = {"id": "c1", "type": "function", "index": 0, **signed}
    call["function"] = {"name": "look", "arguments": '{"at":  1}', "mark": "x"}
    details = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "ZW5j"}]}
    provider.replies = [
        says("One.", reasoning_content="A", refusal=None, annotations=[], tool_calls=[], **signed),
        says(None, reasoning_content="", tool_calls=[call], **details),
        says("Three.", reasoning_content="C"),
    ]
    rollout = await one_rollout(gym, "counter", max_turns=4)
    assert [m for m in provider.bodies[-1]["messages"] if m["role"] == "assistant"] == [
        {"role": "assistant", "content": "One.", **signed},
        {"role": "assistant", "content": None, "reasoning_content": "", "tool_calls": [call]}
        | details,
        {"role": "assistant", "content": "Three.", "reasoning_content": "C"},
    ]
    assert "c2ln" not in json.dumps(rollout)


async def test_the_limit_is_renamed_for_a_model_that_asks_for_that(gym, provider):
    provider.replies = [fails(400, "Use 'max_completion_tokens' instead."), says("5")]
    assert (await one_rollout(gym, "counter", max_tokens=9))["reward"] == 1
    assert [body.get("max_completion_tokens") for body in provider.bodies] == [None, 9, 9]


async def test_overflow_ends_a_rollout_only_when_the_prompt_alone_is_too_long(gym, provider):
    too_long = fails(400, code="context_length_exceeded")
    provider.replies = [too_long, says("4"), too_long]
    rollout = await one_rollout(gym, "counter")
    assert (rollout["stop_reason"], rollout["failure"]) == ("context_length", None)
    assert rollout["rewards"]["reward/total"] == 4
    assert ["max_tokens" in body for body in provider.bodies] == [True, False, True, False]


async def test_a_reply_that_cannot_be_played_is_a_failure_and_not_a_zero(gym, provider):
    provider.replies = [says(None, tool_calls=[{"id": "c1"}])]
    assert "cannot be played" in (await one_rollout(gym, "counter"))["failure"]["message"]


async def test_what_needs_tokens_is_refused(gym):
    for name, value in {"max_response_tokens": 9, "length_penalty": 0.1, "teacher": "big"}.items():
        with pytest.raises(GymError, match=f"{name} needs"):
            await gym.start_run("counter", **{name: value})
    with pytest.raises(GymError, match="needs tokens"):
        await (await gym.reset("counter", "ten")).record()
    with pytest.raises(openai.BadRequestError, match="needs tokens"):
        await gym.openai.responses.create(model="big", input="Hi")


@pytest.mark.parametrize(
    ("extra", "limit"),
    [({"stop": ["a"] * 65}, "64"), ({"n": 129}, "128"), ({"tools": [{}] * 65537}, "65536")],
    ids=["stop", "n", "tools"],
)
async def test_the_limits_on_a_chat_request_hold_for_a_hosted_model(gym, extra, limit):
    async with httpx.AsyncClient() as http:
        body = {"messages": [{"role": "user", "content": "Hi"}]} | extra
        reply = await http.post(f"{gym._url}/v1/chat/completions", json=body)
    assert reply.status_code == 400 and limit in reply.json()["error"]["message"]


async def test_chat_is_passed_through_after_the_wait_that_the_provider_asks_for(gym, provider):
    provider.replies = [fails(429, headers={"Retry-After": "0.3"}), fails(500), says("A cat.")]
    reply = await gym.openai.chat.completions.create(**ASK, reasoning_effort="low")
    assert reply.choices[0].message.content == "A cat."
    assert provider.bodies == [ASK | {"model": "big", "reasoning_effort": "low"}] * 3
    assert provider.times[1] - provider.times[0] >= 0.25
    assert [model.id async for model in gym.openai.models.list()] == ["big"]


async def test_errors_are_translated_and_only_some_retried(gym, provider):
    overflow = (400, "context_length_exceeded", 1)
    for reply, (status, code, calls) in [
        (fails(400, "prompt is too long: 210000 tokens > 200000 maximum"), overflow),
        (fails(400, "The input token count (9) exceeds the maximum number of tokens"), overflow),
        (fails(500, "Input length (300) exceeds model's maximum context length (256)."), overflow),
        (fails(200, "This endpoint's maximum context length is 8 tokens.", code=400), overflow),
        (fails(400, "max_tokens must be at least 1, got 0."), (400, "invalid_request", 1)),
        (fails(401, f"Incorrect API key provided: {KEY}."), (502, "engine_error", 1)),
        (fails(429, code="insufficient_quota"), (502, "engine_error", 1)),
        (fails(429, headers={"Retry-After": "9000"}), (502, "engine_error", 1)),
        (fails(503), (502, "engine_error", 4)),
        (lambda request: web.Response(text="<html>"), (502, "engine_error", 1)),
    ]:
        for stream in (False, True):
            provider.replies, provider.bodies = [reply], []
            with pytest.raises(openai.APIStatusError) as raised:
                await gym.openai.chat.completions.create(**ASK, stream=stream)
            error = raised.value
            assert (error.status_code, error.code, len(provider.bodies)) == (status, code, calls)
            assert KEY not in error.message
            recognised = error.body["message"].startswith("This model's maximum context length is")
            assert recognised == (code == "context_length_exceeded")


async def test_a_stream_is_retried_only_until_it_has_begun(gym, provider):
    async def read():
        async for chunk in await gym.openai.chat.completions.create(**ASK, stream=True):
            texts.append(chunk.choices[0].delta.content)

    texts = []
    provider.replies = [fails(503), streams("A ", "cat."), streams("A ", finish=None)]
    await read()
    with pytest.raises(openai.APIError, match="ended its stream"):
        await read()
    assert (texts, len(provider.bodies)) == (["A ", "cat.", None, "A "], 3)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_hangs_up_on_the_provider(gym, provider, stream):
    provider.replies = [streams("A ", finish=None, then=provider.hang) if stream else provider.hang]
    call = asyncio.create_task(gym.openai.chat.completions.create(**ASK, stream=stream))
    await provider.hanging.wait()
    if stream:
        await (await call).close()
    call.cancel()
    await provider.hung_up.wait()


async def test_another_service_can_be_the_provider(scripted, tmp_path):
    async with (
        scripted(lambda prompt, _: "6" if "4" in prompt else "4", max_model_len=200) as inner,
        hosting(inner._url, tmp_path) as gym,
    ):
        assert (await one_rollout(gym, "counter"))["reward"] == 1
        ask = gym.openai.chat.completions.create
        chunks = await ask(model="any", messages=[{"role": "user", "content": "Hi"}], stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "4"
        with pytest.raises(openai.BadRequestError, match="length is 200 tokens"):
            await ask(model="any", messages=[{"role": "user", "content": "Hi" * 200}])


async def test_an_engine_of_tokens_refuses_an_image(scripted):
    async with scripted(["4"], env=PICTURES) as client:
        rollout = await one_rollout(client, "pictures")
    assert rollout["failure"]["kind"] == "invalid_request"
    assert "--engine openai" in rollout["failure"]["message"]


async def test_the_command_takes_the_key_from_a_variable_and_never_writes_it(provider, tmp_path):
    provider.replies = [says("10"), fails(401, f"The key {KEY} has expired.")]
    flags = f"--engine openai --model-url {provider.url} --model big --limit 1 --group-size 2"
    flags += " --state-dir state --out out.jsonl"
    options = {"env": {"GYM_MODEL_API_KEY": KEY}, "cwd": tmp_path}
    done = await asyncio.to_thread(run_gym, "rollout", COUNTER, *flags.split(), **options)
    (group,) = read_groups(tmp_path / "out.jsonl")
    failed, won = sorted(group["rollouts"], key=lambda rollout: rollout["reward"])
    assert won["reward"] == 1
    assert provider.bodies[0].keys() == {"model", "messages", "max_tokens"}
    assert "The key *** has expired. Set GYM_MODEL_API_KEY" in failed["failure"]["message"]
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.encode() not in written + (done.stdout + done.stderr).encode()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_real_model_plays_the_same_when_another_service_hosts_it(tmp_path):
    flags = "--limit 1 --group-size 1 --max-turns 1 --max-tokens 12 --temperature 0 --out out.jsonl"

    def messages(*arguments, **env):
        done = run_gym("rollout", *arguments, *flags.split(), env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        (rollout,) = read_groups(tmp_path / "out.jsonl")[0]["rollouts"]
        (tmp_path / "out.jsonl").unlink()
        return rollout["has_tokens"], rollout["messages"]

    model = ("--model", SMOL, "--engine", "transformers")
    with served(COUNTER, *model, env={"GYM_API_KEY": KEY}) as inner:
        has_tokens, direct = messages("counter", "--url", inner.url, GYM_API_KEY=KEY)
        hosted = ("--engine", "openai", "--model-url", inner.url, "--model", SMOL)
        assert messages(COUNTER, *hosted, GYM_MODEL_API_KEY=KEY) == (False, direct)
    assert has_tokens and direct[1]["content"]


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(GymError, match="--model-url and --model"):
        Service([str(COUNTER)], Settings(engine="openai"))
    named = {"engine": "openai", "model_url": "http://127.0.0.1:1", "model": "big"}
    with pytest.raises(GymError, match="Drop --max-model-len"):
        Service([str(COUNTER)], Settings(**named, max_model_len=99))
