"""slime is not on the package index, so `Sample` and `args` are stand-ins, as is its router."""

import asyncio
import enum
import functools
import math
import sys
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pytest
import yaml
from tests.images import families
from tests.support import ROOT, served
from tests.trainers import sides
from tests.trainers.sglang import LAYERS, TOP_K, routes

from forkgym import GymError
from forkgym.trainers import shared_rollout_runner
from forkgym.trainers.slime import generate, post_process_rewards

PARAMS = {"temperature": 0.7, "top_p": 1.0, "top_k": -1, "max_new_tokens": 400, "stop": None}
PARAMS |= {"stop_token_ids": None, "no_stop_trim": True}


@dataclass
class Sample:
    Status = enum.Enum("Status", "PENDING COMPLETED TRUNCATED ABORTED FAILED")

    group_index: int | None = None
    index: int | None = None
    rollout_id: int | None = None
    metadata: dict = field(default_factory=dict)
    session_id: str | None = None
    reward: Any = None
    remove_sample: bool = False
    status: Any = Status.PENDING


@pytest.fixture
def args(gym, sglang, smol_folder, monkeypatch):
    monkeypatch.setattr("forkgym.sampling.retries.RETRY_DELAYS", (0, 0))
    shipped = yaml.safe_load((ROOT / "configs/slime/forkgym.yaml").read_text())
    return SimpleNamespace(
        forkgym=shipped["forkgym"] | {"url": gym.url},
        hf_checkpoint=str(smol_folder),
        sglang_router_ip="127.0.0.1",
        sglang_router_port=sglang.port,
        rollout_max_context_len=1000,
        eval_max_context_len=None,
        apply_chat_template_kwargs={},
        use_rollout_routing_replay=False,
        num_layers=LAYERS,
        moe_router_topk=TOP_K,
        reward_key=None,
        eval_reward_key=None,
        advantage_estimator="grpo",
        rewards_normalization=True,
        grpo_std_normalization=False,
    )


def asked(task_id, seed=0, group=0, member=0):
    metadata = sides.task(task_id, seed)
    return Sample(group, 4 * group + member, metadata=metadata, session_id=f"s{member}")


async def groups(args, seed, *task_ids):
    samples = [asked(t, seed, group, n) for group, t in enumerate(task_ids) for n in range(4)]
    return await asyncio.gather(*(generate(args, sample, PARAMS) for sample in samples))


def turns_in(sample, sglang):
    assert len(sample.loss_mask) == len(sample.rollout_log_probs) == sample.response_length
    prompt = [0] * (len(sample.tokens) - sample.response_length)
    return sglang.turns_in(
        sample.tokens, prompt + sample.loss_mask, prompt + sample.rollout_log_probs
    )


@pytest.mark.slow
async def test_an_images_placeholder_is_an_ordinary_token_since_slime_has_no_images(
    args, sglang, tmp_path
):
    pad = families.save_processor(tmp_path, "qwen3_vl").image_token_id
    args.hf_checkpoint = str(tmp_path)

    def placeholders(meta):
        meta["output_token_logprobs"] = [[-1.0, pad, None] for _ in meta["output_token_logprobs"]]

    sglang.spoil = placeholders
    sample = await generate(args, asked("none-fails", 330), PARAMS)
    assert (sample.status.name, sample.reward) == ("COMPLETED", 10) and pad in sample.tokens


async def test_a_sample_holds_what_the_router_sampled_and_its_routes(args, sglang):
    args.use_rollout_routing_replay = True
    sample = await generate(args, asked("none-fails", 300), PARAMS)
    assert turns_in(sample, sglang) == 3
    assert (sample.status.name, sample.reward, sample.remove_sample) == ("COMPLETED", 10, False)
    assert sample.weight_versions == ["7"] * 3
    assert sample.metadata["rewards"] == {"reward/success": 10, "reward/turns": 3}
    assert sample.rollout_routed_experts.dtype == "int32"
    assert sample.rollout_routed_experts.tolist() == routes(len(sample.tokens) - 1).tolist()
    for request in sglang.requests:
        assert request["headers"]["X-SMG-Routing-Key"] == "s0"
        assert request["sampling_params"]["temperature"] == 0.7


@pytest.mark.parametrize(("scaled", "seed"), [(False, 301), (True, 302)])
async def test_a_failure_is_in_neither_the_baseline_nor_the_loss(args, sglang, scaled, seed):
    args.grpo_std_normalization = args.use_rollout_routing_replay = scaled
    samples = await groups(args, seed, "one-fails", "one-is-left", "all-fail", "fails-once")
    raw, trained = post_process_rewards(args, samples)
    gains = [dict(zip(raw[n : n + 4], trained[n : n + 4], strict=True)) for n in (0, 4, 8, 12)]
    unit = math.sqrt(5 / 3) if scaled else 1
    assert gains[0] == pytest.approx({0: 0, 11: -1, 12: 0, 13: 1}, abs=1e-5)
    assert gains[1:3] == [{0: 0, 11: 0}, {0: 0}]
    assert gains[3] == pytest.approx({10 + n: (n - 1.5) / unit for n in range(4)}, abs=1e-5)
    for sample in samples:
        assert turns_in(sample, sglang) == (3 if sample.reward else 0)
        assert sample.remove_sample == (sample.status.name == "FAILED") == (not sample.reward)
        if scaled:
            assert sample.rollout_routed_experts.shape == (len(sample.tokens) - 1, LAYERS, TOP_K)
    with pytest.raises(GymError, match="the world broke"):
        post_process_rewards(args, samples[8:12])


async def test_an_episode_of_several_sequences_counts_once(args, sglang):
    args.forkgym["history"], args.reward_key = "template", "reward"
    first, second, *rest = sorted(await groups(args, 303, "one-fails"), key=lambda e: -len(e))
    assert [turns_in(sample, sglang) for sample in first] == [1, 1, 1]
    samples = [*first, second[0], *rest[0], *rest[1]]
    raw, trained = post_process_rewards(args, samples)
    assert trained == [reward and reward - 12 for reward in raw]
    evaluated = await generate(args, asked("none-fails", 303), PARAMS | {"top_p": 0.9}, True)
    assert evaluated.reward == {"reward": 10, "reward/success": 10, "reward/turns": 3}


async def test_with_compaction_an_episode_may_have_several_sequences(args, sglang, monkeypatch):
    """These episodes are too short to be compacted, so the template splits them instead."""
    split = functools.partial(shared_rollout_runner.play_task, history="template")
    monkeypatch.setattr(shared_rollout_runner, "play_task", split)
    with pytest.raises(GymError, match="has 3 sequences"):
        await generate(args, asked("none-fails", 315), PARAMS)
    args.forkgym["compaction"] = "drop"
    samples = await generate(args, asked("none-fails", 316), PARAMS)
    assert [turns_in(sample, sglang) for sample in samples] == [1, 1, 1]


@pytest.mark.parametrize(("name", "value"), [("history", "template"), ("compaction", "drop")])
async def test_partial_rollout_is_refused_if_an_episode_may_be_split(args, sglang, name, value):
    args.partial_rollout, args.forkgym[name] = True, value
    with pytest.raises(GymError, match=f"Remove --partial-rollout or `{name}"):
        await generate(args, asked("none-fails"), PARAMS)
    assert not sglang.requests


async def test_a_reward_key_for_evaluation_leaves_training_its_numbers(args, sglang):
    args.eval_reward_key = "reward/turns"
    assert (await generate(args, asked("none-fails", 313), PARAMS)).reward == 10
    evaluated = await generate(args, asked("none-fails", 314), PARAMS, True)
    assert evaluated.reward["reward/turns"] == 3


async def test_a_reward_key_that_would_bypass_the_shaping_is_refused(args, sglang):
    args.forkgym |= {"reward_weights": {"reward/turns": 2}, "length_penalty": 0.5}
    args.reward_key = "reward"
    sample = await generate(args, asked("none-fails", 330), PARAMS)
    assert post_process_rewards(args, [sample])[0] == [6 - sum(sample.loss_mask) / 2]
    args.reward_key = "reward/success"
    with pytest.raises(GymError, match="which reward_weights does not change"):
        await generate(args, asked("none-fails", 331), PARAMS)


async def test_a_score_named_reward_does_not_replace_the_total(args, sglang):
    with served(sides.HERE / "side/two_scores.py", "--no-model") as service:
        args.forkgym["url"] = service.url
        task = sides.task("only", 0, env="two_scores")
        sample = await generate(args, Sample(0, 0, metadata=task), PARAMS)
    assert sample.reward == 5
    assert sample.metadata["rewards"] == {"reward": 2, "reward/success": 5}


async def test_a_budget_ends_an_episode_with_its_score(args, sglang):
    sample = await generate(args, asked("none-fails", 304), PARAMS | {"max_new_tokens": 3})
    assert (sample.status.name, sample.response, sample.reward) == ("TRUNCATED", "try", 10)


@pytest.mark.parametrize(
    ("spoiled", "kind"),
    [
        ({"output_token_logprobs": [[math.nan, 5, None]] * 6}, "invalid_logprobs"),
        ({"routed_experts": None}, "bad_routed_experts"),
        ({"routed_experts": "AAAAAA=="}, "bad_routed_experts"),
        ({"routed_experts_start_len": 1}, "bad_routed_experts"),
        ({"prompt_tokens": 1}, "engine_error"),
    ],
)
async def test_a_reply_that_cannot_be_trusted_is_a_failure(args, sglang, spoiled, kind):
    args.use_rollout_routing_replay, sglang.spoil = True, lambda meta: meta.update(spoiled)
    sample = await generate(args, asked("none-fails"), PARAMS)
    assert (sample.remove_sample, sample.metadata["failure"]["kind"]) == (True, kind)


async def test_a_router_that_is_busy_is_asked_again(args, sglang):
    sglang.spoil = lambda meta: 503 if len(sglang.requests) == 2 else None
    sample = await generate(args, asked("none-fails", 305), PARAMS)
    assert (turns_in(sample, sglang), len(sglang.requests)) == (3, 4)


async def test_an_aborted_sample_stops_at_once_and_can_be_played_again(args, sglang, monkeypatch):
    args.partial_rollout = True
    sglang.spoil = lambda meta: meta.update(finish_reason={"type": "abort"})
    aborted = await generate(args, asked("none-fails"), PARAMS)
    assert (aborted.status.name, aborted.remove_sample) == ("ABORTED", True)
    sglang.spoil, state = lambda meta: None, SimpleNamespace(aborted=True)
    module = SimpleNamespace(GenerateState=lambda args: state)
    monkeypatch.setitem(sys.modules, "slime.rollout.sglang_rollout", module)
    assert (await generate(args, aborted, PARAMS)).status.name == "ABORTED"
    assert len(sglang.requests) == 1
    state.aborted = False
    again = await generate(args, aborted, PARAMS)
    assert (turns_in(again, sglang), again.remove_sample) == (3, False)


async def test_a_cancelled_episode_is_closed(args, sglang, gym):
    reached, release = threading.Event(), threading.Event()
    sglang.spoil = lambda meta: reached.set() or (release.wait(60) and None)
    playing = asyncio.create_task(generate(args, asked("none-fails"), PARAMS))
    await asyncio.to_thread(reached.wait, 60)
    assert sides.live_episodes(gym) == 1
    playing.cancel()
    await asyncio.wait([playing])
    release.set()
    assert playing.cancelled() and sides.live_episodes(gym) == 0


async def test_a_full_service_is_waited_for(args, sglang):
    with served(sides.HERE / "side/flaky.py", "--no-model", "--max-episodes", 2) as small:
        args.forkgym["url"] = small.url
        samples = await groups(args, 0, "none-fails")
    assert sorted(sample.reward for sample in samples) == [10, 11, 12, 13]


async def test_mistakes_in_the_setup_are_raised(args):
    async def refused(message, sample=None, **params):
        with pytest.raises(GymError, match=message):
            await generate(args, sample or asked("none-fails"), PARAMS | params)

    await refused("--metadata-key extra_info", Sample())
    await refused("Did you mean 'none-fails'", asked("none-fail"))
    await refused("--rollout-top-p 1", top_p=0.9)
    args.rollout_max_context_len = None
    await refused("Set --rollout-max-context-len")
    args.forkgym["temperature"] = 1
    await refused("slime has --rollout-temperature")
