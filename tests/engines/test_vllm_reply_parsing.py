"""Only a part of vLLM's reply is parsed, and that must change no result."""

import json
import random
import struct

import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from forkgym.engines.http_connection import TransientError
from forkgym.engines.protocol import ContextOverflow, EngineError, Sampling
from forkgym.engines.scripted import byte_tokenizer
from forkgym.engines.vllm import VllmEngine

PROMPT = [1, 2, 3]


async def generate(echo, logprobs=(-1, -2, -3), dumps=orjson.dumps):
    choice = {
        "text": '"prompt_token_ids":[1,2,3]',  # What the model says is no echo.
        "prompt_token_ids": echo,
        "token_ids": list(range(1, len(logprobs) + 1)),
        "logprobs": {
            "token_logprobs": logprobs,
            "tokens": ['"token_logprobs":[-9]'],
            "top_logprobs": [{"token_logprobs": [-9], "token_ids": [9]}],
        },
        "finish_reason": "stop",
    }
    return await generate_from(dumps({"choices": [choice]}))


async def generate_from(body, status=200):
    async def reply(_):
        return web.Response(body=body, status=status)

    app = web.Application()
    app.router.add_post("/v1/completions", reply)
    async with TestServer(app) as server:
        url = str(server.make_url(""))
        engine = VllmEngine(url, model="m", tokenizer=byte_tokenizer(), max_model_len=8192)
        try:
            return await engine.generate(PROMPT, Sampling(max_tokens=4096))
        finally:
            await engine.close()


async def test_an_exact_echo_leaves_the_rest_of_the_reply_as_it_is():
    generation = await generate(PROMPT)
    assert (generation.token_ids, generation.logprobs) == (PROMPT, [-1, -2, -3])


@pytest.mark.parametrize("echo", [[2, 3], [1, 2], [1, 2, 30], [1, 2, 3, 4], [1, 9, 3], []])
async def test_any_other_echo_is_refused(echo):
    with pytest.raises(EngineError, match="changed the prompt"):
        await generate(echo)


@pytest.mark.parametrize("dumps", [orjson.dumps, json.dumps])
async def test_each_logprob_arrives_with_every_bit(dumps):
    chance = random.Random(0)
    doubles = [-chance.random() * 10 ** chance.randint(-30, 2) for _ in range(2000)]
    singles = struct.unpack("2000f", struct.pack("2000f", *doubles))
    logprobs = [*doubles, *singles, -5e-324, 0.0]
    assert (await generate(PROMPT, logprobs, dumps)).logprobs == logprobs


@pytest.mark.parametrize("broken", [float("nan"), float("-inf"), -9999.0, 0.5, None, "-1"])
async def test_a_broken_logprob_is_named(broken):
    with pytest.raises(EngineError, match=f"gave {broken} as the logprob"):
        await generate(PROMPT, [-1.0, broken], json.dumps)


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (400, b'{"error": {"message": "The maximum context length is 2 tokens"}}', ContextOverflow),
        (502, b"<html>Bad Gateway \xff</html>", TransientError),
        (503, b"", TransientError),
    ],
)
async def test_a_refusal_keeps_its_meaning(status, body, error):
    with pytest.raises(error):
        await generate_from(body, status)
