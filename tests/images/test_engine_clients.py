"""A server that would drop an image, or expand it in another way, is never trusted."""

import pytest
from aiohttp import web
from tests.images.samples import noise, user

from forkgym import GymError, Sampling
from forkgym.engines.scripted import byte_tokenizer
from forkgym.engines.sglang import SglangEngine
from forkgym.engines.vllm import VllmEngine
from forkgym.tokens.prompt import images_of
from forkgym.tokens.tokenizer import vision_of

SEEING = byte_tokenizer(images=True)
PROMPT = SEEING.prompt([user(noise(), "What?")])
SAMPLING = Sampling(max_tokens=4, images=images_of(PROMPT))
ENTRY = {"token_id": 7, "logprob": -0.5, "top_logprobs": []}
CHOICE = {"finish_reason": "stop", "token_ids": [7], "logprobs": {"content": [ENTRY]}}


class Server:
    """Answers every POST with `status` and `reply`, and notes each request's path and body."""

    status, reply = 200, {}

    async def handle(self, request):
        self.requests[request.path] = await request.json() if request.can_read_body else None
        return web.json_response(self.reply, status=self.status)

    def client(self, kind=VllmEngine):
        self.engine = kind(self.url, model="m", tokenizer=SEEING, max_model_len=99)
        return self.engine


@pytest.fixture
async def server():
    server, app = Server(), web.Application()
    app.router.add_post("/{path:.*}", server.handle)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url, server.requests = f"http://127.0.0.1:{runner.addresses[0][1]}", {}
    yield server
    await server.engine.close()
    await runner.cleanup()


async def test_vllm_gets_one_marker_and_may_sample_no_placeholder(server):
    server.reply = {"choices": [CHOICE], "prompt_token_ids": PROMPT.token_ids}
    turn = await server.client().generate(PROMPT.token_ids, SAMPLING)
    assert (turn.token_ids, turn.logprobs) == ([7], [-0.5])
    body = server.requests["/inference/v1/generate"]
    assert "<|vision_start|><|image_pad|><|vision_end|>What?" in SEEING.decode(body["token_ids"])
    assert [part["url"] for part in body["content_parts"]] == [SAMPLING.images[0].url]
    assert {*map(int, body["sampling_params"]["logit_bias"])} == vision_of(SEEING).reserved_ids


@pytest.mark.parametrize("kind", [VllmEngine, SglangEngine])
async def test_no_placeholder_may_be_sampled_after_a_prompt_of_text(server, kind):
    async def banned(tokenizer, **sampling):
        engine.tokenizer = tokenizer
        with pytest.raises(GymError, match="without token ids"):
            await engine.generate([5, 6], Sampling(max_tokens=1, **sampling))
        (body,) = server.requests.values()
        return body.get("sampling_params", body).get("logit_bias")

    engine = server.client(kind)
    assert await banned(SEEING) == {str(token): -100 for token in vision_of(SEEING).reserved_ids}
    assert await banned(byte_tokenizer()) is None
    assert await banned(SEEING, prompt_logprobs=True) is None  # A teacher only scores a prompt.


@pytest.mark.parametrize(
    ("status", "reply", "message"),
    [
        (200, {"choices": [CHOICE]}, "Use vLLM 0.32 or newer"),
        (403, {"error": "Forbidden"}, "pass --enable-scale-out"),
        (200, {"choices": [CHOICE], "prompt_token_ids": PROMPT.token_ids[1:]}, "other tokens"),
    ],
)
async def test_a_vllm_that_did_not_see_our_prompt_is_refused(server, status, reply, message):
    server.status, server.reply = status, reply
    with pytest.raises(GymError, match=message):
        await server.client().generate(PROMPT.token_ids, SAMPLING)


async def test_clearing_vllms_cache_drops_the_features_of_images(server):
    await server.client().clear_cache()
    assert list(server.requests) == ["/reset_prefix_cache", "/reset_encoder_cache"]


async def test_sglang_is_never_sent_a_prompt_without_its_images(server):
    with pytest.raises(GymError, match="cannot give images"):
        await server.client(SglangEngine).generate(PROMPT.token_ids, SAMPLING)
    assert server.requests == {}
