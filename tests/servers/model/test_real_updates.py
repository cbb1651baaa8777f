"""Context errors and weight updates through the real command, on each embedded engine."""

import asyncio
import contextlib
import json
import shutil
import time
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from tests import venvs
from tests.servers.model.reference import forced_logprobs, save_tiny_model
from tests.servers.model.test_end_to_end import engine_process
from tests.support import COUNTER, GYM, eventually, served

from forkgym.client import Client
from forkgym.engines.http_connection import Connection
from forkgym.engines.protocol import ContextOverflow, Sampling
from forkgym.engines.vllm import VllmEngine
from forkgym.errors import BadRequest
from forkgym.tokens.tokenizer import Tokenizer

pytestmark = pytest.mark.timeout(1200)

ENGINES = [
    pytest.param("transformers", marks=pytest.mark.slow),
    pytest.param("vllm", marks=pytest.mark.slow),
    pytest.param("vllm-0.25", marks=pytest.mark.integration),
]
LIMIT = 512
LAYER = "model.layers.0.self_attn.o_proj"


def edited(source, folder, edit):
    shutil.copytree(source, folder)
    weights = {name: edit(name, w) for name, w in load_file(source / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


class Trainer:
    """It remembers which folder gives the logprobs of each version."""

    def __init__(self, engine, service, root, lora):
        self.engine, self.service, self.root, self.lora = engine, service, root, lora
        self.http = httpx.Client(base_url=service.url, trust_env=False, timeout=600)
        self.client = Client(service.url)
        self.folders = [root / "base"]

    def offer(self, name):
        body = {"version": len(self.folders), "path": str(self.root / name)}
        return self.http.post("/v1/weights", json=body)

    def update(self, name, equal_to=None):
        reply = self.offer(name)
        assert reply.status_code == 200, reply.text
        self.folders.append(self.root / (equal_to or name))

    def start(self, **settings):
        settings = {"max_turns": 2, "max_tokens": 24, "group_size": 2} | settings
        return self.client.start_run("counter", task_ids=["ten"], **settings)

    def checked(self, run, temperature=1.0):
        """The run's version spans, once each token's logprob is that of its version's weights."""
        (group,) = run.groups()
        spans = []
        for rollout in group["rollouts"]:
            assert rollout["failure"] is None
            (sequence,) = rollout["sequences"]
            spans += sequence["policy_versions"]
            for span in sequence["policy_versions"]:
                at, folder = range(span["start"], span["end"]), self.folders[span["version"]]
                expected = forced_logprobs(str(folder), sequence["token_ids"], at, temperature)
                assert sequence["logprobs"][at.start : at.stop] == pytest.approx(expected, abs=1e-3)
        return spans

    def serves_the_last_version(self, run=None, temperature=1.0):
        spans = self.checked(run or self.start(temperature=temperature), temperature)
        return {span["version"] for span in spans} == {len(self.folders) - 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("weights")
    (root / "base").mkdir()
    base = save_tiny_model(root / "base", tiny_model, "llama", hidden_size=64, head_dim=64)
    for name in ("a", "b"):
        edited(base, root / name, lambda _, w: w + 0.05 * torch.randn_like(w))
    edited(base, root / "nan", lambda name, w: w * torch.nan if LAYER in name else w)
    torn = shutil.copytree(base, root / "torn") / "model.safetensors"
    torn.write_bytes(torn.read_bytes()[:-100])

    down, up = torch.randn(8, 256) / 8, torch.randn(64, 8) / 8
    (root / "lora").mkdir()
    matrices = {f"base_model.model.{LAYER}.lora_{n}.weight": m for n, m in (("A", down), ("B", up))}
    save_file(matrices, root / "lora/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}
    (root / "lora/adapter_config.json").write_text(json.dumps(config))
    edited(root / "a", root / "a+lora", lambda name, w: w + 2 * up @ down if LAYER in name else w)
    return root


@pytest.fixture(scope="module", params=ENGINES)
def trainer(request, root):
    engine = request.param.partition("-")[0]
    gym = GYM
    if engine == "vllm":
        newer = request.param == engine
        gym = (request.getfixturevalue("vllm_venv") if newer else venvs.oldest_vllm()) / "bin/gym"
    flags = ["--engine", engine, "--model", root / "base", "--max-model-len", LIMIT]
    lora = request.param != "vllm-0.25"  # With enable_lora, it cannot reload whole weights.
    vllm_args = {"enable_lora": lora, "max_lora_rank": 8, "kv_cache_memory_bytes": 1 << 26}
    with served(COUNTER, *flags, gym=gym, env={"GYM_VLLM_ARGS": json.dumps(vllm_args)}) as service:
        trainer = Trainer(engine, service, root, lora)
        with trainer.http, trainer.client:
            yield trainer


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_logprobs_are_those_of_the_distribution_sampled_from(trainer, temperature):
    assert trainer.serves_the_last_version(temperature=temperature)


@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_is_clamped_and_no_room_is_a_400(trainer, stream):
    def complete(length):
        body = {"model": "m", "prompt": [100] * length, "max_tokens": 9999, "stream": stream}
        return trainer.http.post("/v1/completions", json=body)

    assert '"length"' in complete(LIMIT - 1).raise_for_status().text
    for reply in map(complete, (LIMIT, LIMIT + 1)):
        assert reply.status_code == 400
        assert reply.json()["error"]["code"] == "context_length_exceeded"


def test_a_rollout_that_fills_the_context_is_scored_and_keeps_its_turns(trainer):
    (group,) = trainer.start(max_turns=50, max_tokens=200, group_size=1).groups()
    (rollout,) = group["rollouts"]
    assert (rollout["stop_reason"], rollout["failure"]) == ("context_length", None)
    assert (
        rollout["rewards"]["reward/total"] == 0 and sum(rollout["sequences"][0]["loss_mask"]) > 400
    )


async def test_a_client_that_knows_nothing_of_the_server_reads_its_replies_and_errors(trainer):
    words = engine_process(trainer.service).cmdline()
    server = Connection("http://localhost", socket=Path(words[words.index("--uds") + 1]))
    name = str(trainer.root / "base")
    engine = VllmEngine(server, model=name, tokenizer=Tokenizer.load(name), max_model_len=9999)

    async def streamed(prompt, sampling):
        return [piece async for piece in engine.pieces(prompt, sampling, stream=True)]

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        for call in (engine.generate, streamed):
            for length, max_tokens in [(LIMIT, 1), (LIMIT + 1, 1)]:
                with pytest.raises(ContextOverflow, match=f"context length is {LIMIT}"):
                    await call([100] * length, Sampling(max_tokens=max_tokens))
            with pytest.raises(BadRequest, match="out of vocabulary"):
                await call([999999], Sampling(max_tokens=1))
            await engine.close()  # vLLM 0.25 hangs up after that error.

        asked = {"max_tokens": 5, "temperature": 0.6, "seed": 1, "top_logprobs": 2}
        whole, pieces = await asyncio.gather(
            engine.generate([5, 6, 7], Sampling(**asked, prompt_logprobs=True)),
            streamed([5, 6, 7], Sampling(**asked)),
        )
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [
        row[n] for row, n in zip(whole.top_logprobs, whole.token_ids, strict=True)
    ] == whole.logprobs
    given = [row[token] for row, token in zip(whole.prompt_logprobs, [6, 7], strict=True)]
    expected = forced_logprobs(str(trainer.folders[-1]), [5, 6, 7], [1, 2])
    assert given == pytest.approx(expected, abs=1e-3)


def test_turns_go_on_across_updates_and_each_token_has_its_version(trainer):
    run = trainer.start(max_tokens=150, temperature=0.6)
    while run.status()["status"] in ("running", "paused") and len(trainer.folders) < 20:
        trainer.update("ab"[len(trainer.folders) % 2])
        time.sleep(0.2)
    spans = trainer.checked(run, temperature=0.6)
    assert any(before["end"] == after["start"] for before, after in pairwise(spans))


def test_a_cached_prompt_is_read_again_after_an_update(trainer):
    for name in "ab":
        trainer.update(name)
        assert trainer.serves_the_last_version()


@pytest.mark.parametrize("name", ["missing", "torn", "nan"])
def test_a_bad_folder_is_a_400_and_the_old_weights_keep_serving(trainer, name):
    reply = trainer.offer(name)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_weights")
    assert trainer.serves_the_last_version()


def test_a_run_waits_while_the_engine_sleeps(trainer):
    if trainer.engine != "vllm":
        assert trainer.http.post("/sleep").status_code == 404
        assert trainer.serves_the_last_version()
        return
    trainer.http.post("/sleep?level=1").raise_for_status()
    assert trainer.http.get("/is_sleeping").json() == {"is_sleeping": True}
    run = trainer.start()
    assert run.status()["status"] == "paused"
    trainer.http.post("/wake_up").raise_for_status()
    assert trainer.serves_the_last_version(run)


def test_each_evaluation_has_the_logprobs_of_its_own_version_alone(trainer):
    def post(route):
        trainer.http.post(route).raise_for_status()

    first = len(trainer.folders) - 1
    evaluated = [{"env": "counter", "split": "train", "task_ids": ["ten"]}]
    pacing = {"epochs": 0, "groups_per_version": 1, "max_staleness": 0}
    run = trainer.start(**pacing, eval_every=1, eval_mix=evaluated, eval_group_size=2)
    trainer.update("a")
    stops, goes_on = ("/sleep", "/wake_up") if trainer.engine == "vllm" else ("/pause", "/resume")
    post(stops)
    post(goes_on)
    trainer.update("b")
    evaluations = run.evaluations(wait=True)
    run.cancel()

    assert list(evaluations) == [first, first + 1, first + 2]
    for version, evaluation in evaluations.items():
        spans = trainer.checked(trainer.client.run(evaluation["run_id"]))
        assert {span["version"] for span in spans} == {version}


def test_an_engine_killed_after_updates_comes_back_with_weights_and_adapter(trainer):
    trainer.update("a")
    if trainer.lora:
        trainer.update("lora", equal_to="a+lora")
    assert trainer.serves_the_last_version()

    engine_process(trainer.service).kill()
    eventually(lambda: trainer.http.get("/readyz").json()["model"] == "paused")
    run = trainer.start(step_timeout=5)
    assert run.status()["status"] == "paused"
    assert trainer.serves_the_last_version(run)
    assert run.status()["retries"] == 0

    trainer.update("b")
    assert trainer.serves_the_last_version()
