import asyncio
import contextlib
import math
from collections import Counter

import pytest
import torch
from tests.servers.model.reference import forced_logits, forced_logprobs, save_tiny_model
from tests.support import until
from transformers import TopKLogitsWarper, TopPLogitsWarper

from forkgym.engines.http_connection import Connection
from forkgym.engines.protocol import ContextOverflow, EngineError, Sampling
from forkgym.engines.vllm import VllmEngine
from forkgym.errors import BadRequest, GymError
from forkgym.tokens.tokenizer import Tokenizer
from forkgym_servers.model.transformers_engine.batcher import Batcher
from forkgym_servers.model.transformers_engine.forward_pass import Network
from forkgym_servers.model.transformers_engine.request import Request
from forkgym_servers.model.transformers_engine.server import Server
from forkgym_servers.model.transformers_engine.token_sampler import Sampler

pytestmark = pytest.mark.timeout(120)

LONG = list(range(100, 700))  # More than one pass reads.


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    yield
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


@contextlib.asynccontextmanager
async def batching(folder, cache_tokens=8192):
    batcher = Batcher(Network(str(folder)), Tokenizer.load(folder), cache_tokens)
    async with running(batcher.run()):
        yield batcher


@pytest.fixture
async def batcher(tiny_model):
    async with batching(tiny_model) as batcher:
        yield batcher


@pytest.fixture
async def served(tiny_model, tmp_path_factory):
    socket = tmp_path_factory.mktemp("s") / "s"
    server = Server(str(tiny_model), "tiny", 4000)
    async with running(server.serve(str(socket))):
        await until(socket.exists)
        client = Connection("http://localhost", socket=socket)
        tokenizer = Tokenizer.load(tiny_model)
        yield server, VllmEngine(client, model="tiny", tokenizer=tokenizer, max_model_len=9999)
        await client.close()


def sample(batcher, prompt, max_tokens=12, seed=0, **options):
    sampling = Sampling(max_tokens=max_tokens, seed=seed, **options)
    return asyncio.create_task(batcher.submit(Request(prompt, sampling)).result())


def assert_exact(folder, prompt, generation, temperature=1.0):
    token_ids = prompt + generation.token_ids
    expected = forced_logprobs(folder, token_ids, range(len(prompt), len(token_ids)), temperature)
    assert generation.logprobs == pytest.approx(expected, abs=1e-3)


async def test_a_mixed_batch_has_the_logprobs_of_a_teacher_forced_pass(batcher, tiny_model):
    cases = [(LONG, 1.0), (LONG, 0.6), ([5], 0.6), ([*LONG[:300], 9, 9], 1.0), (LONG[:40], 0)]
    calls = [sample(batcher, prompt, temperature=heat) for prompt, heat in cases]
    for (prompt, heat), generation in zip(cases, await asyncio.gather(*calls), strict=True):
        assert_exact(tiny_model, prompt, generation, heat or 1.0)


async def test_a_sliding_window_is_honoured(tiny_model, tmp_path):
    folder = save_tiny_model(tmp_path, tiny_model, "mistral", sliding_window=16)
    async with batching(folder) as batcher:
        assert_exact(folder, LONG, await sample(batcher, LONG))


def test_a_model_with_state_outside_attention_is_refused(tiny_model, tmp_path):
    folder = save_tiny_model(tmp_path, tiny_model, "lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(GymError, match="cannot run a lfm2 model: batching changes its logits"):
        Network(str(folder))


async def test_top_k_and_top_p_renormalise_the_logprobs(batcher, tiny_model):
    generation = await sample(batcher, LONG[:9], temperature=0.7, top_k=20, top_p=0.6)
    logits = forced_logits(tiny_model, LONG[:9] + generation.token_ids, range(9, 21)) / 0.7
    rows = TopPLogitsWarper(0.6)(None, TopKLogitsWarper(20)(None, logits)).log_softmax(-1)
    expected = [float(row[token]) for row, token in zip(rows, generation.token_ids, strict=True)]
    assert generation.logprobs == pytest.approx(expected, abs=1e-3)


def test_tokens_are_drawn_as_often_as_their_logprobs_say():
    sampler = Sampler(Sampling(max_tokens=1, temperature=0.6, seed=1))
    logits = torch.tensor([0.0, 1.0, -0.5])
    draws = Counter(sampler.draw(logits)[1].popitem() for _ in range(5000))
    assert len(draws) == 3
    for (_, logprob), count in draws.items():
        assert count / 5000 == pytest.approx(math.exp(logprob), abs=0.02)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error(temperature):
    with pytest.raises(GymError, match="NaN"):
        Sampler(Sampling(max_tokens=1, temperature=temperature)).draw(torch.tensor([0, math.nan]))


async def test_a_seed_gives_the_same_tokens_alone_and_in_company(batcher):
    alone = await sample(batcher, LONG[:20], seed=7)
    together = await asyncio.gather(
        *(sample(batcher, LONG[:20], seed=s) for s in (7 + 2**32, 7, 8))
    )
    assert [reply.token_ids == alone.token_ids for reply in together] == [False, True, False]


async def test_a_request_joins_one_that_is_decoding(batcher):
    first = sample(batcher, [5], max_tokens=3000)
    await until(lambda: batcher.counts["tokens_sampled"] > 3)
    await sample(batcher, [6], max_tokens=20)
    assert not first.done()
    assert batcher.counts["tokens_sampled"] >= batcher.counts["passes"] + 19
    first.cancel()


async def test_a_shared_prompt_and_an_earlier_turn_are_read_once(batcher, tiny_model):
    group = await asyncio.gather(*(sample(batcher, LONG, seed=seed) for seed in range(4)))
    second_turn = [*LONG, *group[2].token_ids, 30, 31]
    assert_exact(tiny_model, second_turn, await sample(batcher, second_turn))
    assert batcher.counts["tokens_read"] < len(LONG) + 5 * 12 + 10


async def test_the_cache_stays_within_its_budget_and_everyone_is_served(tiny_model):
    prompts = [LONG[start : start + 40] for start in range(10)]
    async with batching(tiny_model, cache_tokens=120) as batcher:
        calls = asyncio.gather(*(sample(batcher, prompt) for prompt in prompts))
        held = []
        await until(lambda: held.append(batcher.tokens_held) or calls.done())
    assert 100 < max(held) <= 120
    assert_exact(tiny_model, prompts[-1], calls.result()[-1])


async def test_a_stop_string_or_token_ends_the_reply_and_is_kept(batcher, tiny_model):
    free = (await sample(batcher, [5])).token_ids
    across_two_tokens = Tokenizer.load(tiny_model).decode(free[3:5])[1:]
    by_string = await sample(batcher, [5], stop=(across_two_tokens,))
    by_token = await batcher.submit(
        Request([5], Sampling(max_tokens=12, seed=0), {free[4]})
    ).result()
    for reply in (by_string, by_token):
        assert (reply.token_ids, reply.finish_reason) == (free[:5], "stop")


async def test_a_client_that_hangs_up_stops_its_generation(served):
    server, engine = served
    call = asyncio.create_task(engine.generate([5], Sampling(max_tokens=3900, seed=0), session=""))
    await until(lambda: server.batcher.counts["tokens_sampled"] > 3)
    call.cancel()
    await until(lambda: not server.batcher.running)
    assert server.batcher.counts["tokens_sampled"] < 1000


async def test_bad_requests_are_refused_and_the_server_goes_on(served):
    _, engine = served
    with pytest.raises(ContextOverflow, match="is 4000 tokens"):
        await engine.generate([5] * 4000, Sampling(max_tokens=1), session="")
    with pytest.raises(BadRequest, match="out of vocabulary"):
        await engine.generate([49152], Sampling(max_tokens=1), session="")
    with pytest.raises(EngineError, match="top_p"):
        await engine.generate([5], Sampling(max_tokens=1, top_p=0), session="")
    reply = await engine.generate([5] * 3998, Sampling(max_tokens=9, seed=0), session="")
    assert (len(reply.token_ids), reply.finish_reason) == (2, "length")
