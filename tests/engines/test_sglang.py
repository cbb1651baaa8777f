"""Tests the SGLang client against replies written from the source of SGLang 1.0.1."""

import json

import pytest
from aiohttp import web

from forkgym.engines.http_connection import TransientError
from forkgym.engines.protocol import ContextOverflow, EngineError, Sampling
from forkgym.engines.scripted import byte_tokenizer
from forkgym.engines.sglang import SglangEngine
from forkgym.errors import BadRequest

SAMPLED = [[-1.0, 5, None], [-0.5, 6, None], [-0.25, 7, None]]
STOP = {"type": "stop", "matched": 7}
TOO_LONG = [
    "Input length (600 tokens) exceeds the maximum allowed length (506 tokens).",
    "Requested token count exceeds the model's maximum context length. This model's maximum "
    "context length is 506 tokens on this server.",
]


def output(entries, count, finish=None, **meta):
    meta |= {"finish_reason": finish, "completion_tokens": count, "output_token_logprobs": entries}
    return {"meta_info": {"prompt_tokens": 2} | meta}


class Mock:
    def __init__(self):
        self.status, self.reply, self.calls = 200, output(SAMPLED, 3, STOP), []

    async def handle(self, request):
        body = await request.json() if request.can_read_body else None
        self.calls.append((request.path, body))
        reply = self.reply(body) if callable(self.reply) else self.reply
        if isinstance(reply, list):
            text = "".join(f"data: {json.dumps(event)}\n\n" for event in reply) + "data: [DONE]\n\n"
            return web.Response(text=text, content_type="text/event-stream")
        return web.json_response(reply, status=self.status)

    async def generate(self, **sampling):
        return await self.engine.generate([1, 2], Sampling(max_tokens=8, **sampling))


@pytest.fixture
async def sglang():
    mock, app = Mock(), web.Application()
    app.router.add_post("/{path}", mock.handle)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    mock.engine = SglangEngine(url, model="m", tokenizer=byte_tokenizer(), max_model_len=512)
    yield mock
    await mock.engine.close()
    await runner.cleanup()


async def test_a_reply_gives_ids_logprobs_and_those_of_the_prompt(sglang):
    given = [[None, 1, None], [-3.0, 2, None]]
    tops = {
        "input_top_logprobs": [None, [[-0.1, 9, None]]],
        "output_top_logprobs": [[e] for e in SAMPLED],
    }
    sglang.reply = output(SAMPLED, 3, STOP, input_token_logprobs=given, **tops)
    turn = await sglang.generate(top_logprobs=1, prompt_logprobs=True, seed=3)
    assert (turn.token_ids, turn.logprobs, turn.finish_reason) == (
        [5, 6, 7],
        [-1, -0.5, -0.25],
        "stop",
    )
    assert (turn.top_logprobs[2], turn.prompt_logprobs) == ({7: -0.25}, [{2: -3.0, 9: -0.1}])
    ((path, body),) = sglang.calls
    assert (path, body["input_ids"], body["sampling_params"]["sampling_seed"]) == (
        "/generate",
        [1, 2],
        3,
    )


@pytest.mark.parametrize("incremental", [False, True])
async def test_both_kinds_of_stream_give_each_token_once(sglang, incremental):
    sglang.reply = [output(SAMPLED[:2], 2), output(SAMPLED[2 * incremental :], 3, STOP)]
    pieces = sglang.engine.pieces([1, 2], Sampling(max_tokens=8), stream=True)
    assert [piece.token_ids async for piece in pieces] == [[5, 6], [7]]


@pytest.mark.parametrize("message", TOO_LONG)
async def test_an_overflow_is_recognised_as_an_error_an_event_or_an_abort(sglang, message):
    abort = output([], 0, {"type": "abort", "message": message, "status_code": 400})
    error = {"error": {"message": message}}
    for sglang.status, sglang.reply in [(400, error), (200, [error]), (200, [abort])]:
        with pytest.raises(ContextOverflow, match="maximum context length is 506"):
            await sglang.generate()


async def test_an_aborted_or_truncated_call_is_no_turn(sglang):
    sglang.reply = output(SAMPLED, 3, {"type": "abort", "message": "Aborted"})
    with pytest.raises(EngineError, match="aborted"):
        await sglang.generate()
    sglang.reply = output(SAMPLED, 3, STOP, prompt_tokens=1)
    with pytest.raises(EngineError, match="changed the prompt"):
        await sglang.generate()


async def test_an_abort_while_a_grammar_compiles_is_worth_another_try(sglang):
    error = {"message": "Aborted by AbortReq."}
    event = output([], 0, error | {"type": "abort", "status_code": 400}, prompt_tokens=1)
    for sglang.status, sglang.reply in [(400, {"error": error}), (200, [event])]:
        with pytest.raises(TransientError, match="aborted a reply"):
            await sglang.generate(grammar="{}")


@pytest.mark.parametrize("original", [False, True])
async def test_logprobs_that_ignore_the_sampling_values_are_refused(sglang, original):
    def reply(body):
        entry = [-1.0 if original else -min(body["sampling_params"]["temperature"], 10), 5, None]
        count = len(body["input_ids"])
        return output([entry], 1, STOP, output_top_logprobs=[[entry]], prompt_tokens=count)

    sglang.reply = reply
    with pytest.raises(BadRequest, match="before top_p and top_k"):
        await sglang.generate(top_p=0.9)
    if original:
        with pytest.raises(BadRequest, match="SGLANG_RETURN_ORIGINAL_LOGPROB"):
            await sglang.generate(temperature=0.6)
    else:
        assert (await sglang.generate(temperature=0.6)).logprobs == [-0.6]


async def test_a_failed_load_is_an_error_and_an_adapter_is_named_in_calls(sglang):
    await sglang.engine.use_adapter("tuned", "/lora")
    await sglang.generate()
    assert sglang.calls[-2] == ("/load_lora_adapter", {"lora_name": "tuned", "lora_path": "/lora"})
    assert sglang.calls[-1][1]["lora_path"] == "tuned"
    sglang.status, sglang.reply = 400, {"success": False, "message": "Failed to get weights"}
    with pytest.raises(EngineError, match="Failed to get weights"):
        await sglang.engine.load_weights("/weights")


async def test_a_grammar_is_sent_and_one_that_does_not_compile_is_a_400(sglang):
    message = "Failed to compile structural_tag grammar: Unsupported type"
    sglang.reply = output([], 0, {"type": "abort", "message": message, "status_code": 400})
    with pytest.raises(BadRequest, match="Unsupported type"):
        await sglang.generate(grammar="{}")
    assert sglang.calls[0][1]["sampling_params"]["structural_tag"] == "{}"
