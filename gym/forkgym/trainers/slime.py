"""Provides slime's hooks: a generate function over its SGLang router, and a reward hook."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.client import routed_experts
from forkgym.client.rest_calls import DEFAULT_URL
from forkgym.endings import FailureKind, StopReason
from forkgym.errors import BadRequest, GymError
from forkgym.records import Rollout, TokenSequence
from forkgym.sampling.advantages.group_baselines import advantages
from forkgym.trainers import shared_rollout_runner
from forkgym.trainers.shared_rollout_runner import EpisodeFailed
from forkgym.trainers.slime_engine import SlimeEngine

__all__ = ["generate", "post_process_rewards"]

# The trainer controls these settings. Each value is the reason given to a user who sets one here.
TRAINER_SETTINGS = {
    "temperature": "slime has --rollout-temperature",
    "top_p": "slime has --rollout-top-p",
    "top_k": "slime has --rollout-top-k",
    "seed": "slime has --rollout-seed",
    "stop": "slime has --rollout-stop",
    "max_response_tokens": "slime has --rollout-max-response-len",
    "chat_template_kwargs": "slime has --apply-chat-template-kwargs",
    "routed_experts": "slime has --use-rollout-routing-replay",
}
# slime scales and centers rewards only for these advantage estimators.
SCALED = ("grpo", "gspo", "cispo")
CENTERED = (*SCALED, "reinforce_plus_plus_baseline")


async def generate(
    args: Any, sample: Any, sampling_params: Mapping[str, Any], evaluation: bool = False
) -> Any:
    """Run one episode, as slime's --custom-generate-function-path, and return its sample.

    With `history: template` or `compaction`, training gets a list: a sample for each sequence.
    """
    given = dict(getattr(args, "forkgym", None) or {})
    url, model_format = given.pop("url", DEFAULT_URL), given.pop("model_format", None)
    task = shared_rollout_runner.task_from_row(
        sample.metadata, "The sample's metadata (--metadata-key extra_info)"
    )
    if sampling_params["top_p"] != 1 and not evaluation:
        raise BadRequest(
            "Set --rollout-top-p 1: below that slime wants each token's candidates, which "
            "forkgym does not record."
        )
    shaping = [name for name in shared_rollout_runner.SHAPING if given.get(name)]
    shaping += ["turn_rewards"] * (given.get("turn_rewards") == "sum")
    if shaping and args.reward_key not in (None, "", "reward"):
        raise BadRequest(
            f"--reward-key {args.reward_key} trains on one score, which {shaping[0]} does not "
            "change. Set --reward-key reward, and choose the scores in reward_weights."
        )
    routed = bool(args.use_rollout_routing_replay) and not evaluation
    settings = shared_rollout_runner.check_settings(given, TRAINER_SETTINGS) | {
        **{name: sampling_params[name] for name in ("temperature", "top_p", "top_k")},
        "stop": sampling_params.get("stop") or [],
        "max_response_tokens": sampling_params["max_new_tokens"],
        "chat_template_kwargs": args.apply_chat_template_kwargs or {},
        "routed_experts": routed,
    }
    splits = given.get("history") == "template" or given.get("compaction")
    # slime's buffer of aborted groups takes one sample for an episode, and crashes on a list.
    if splits and getattr(args, "partial_rollout", False):
        setting = "compaction" if given.get("compaction") else "history: template"
        raise BadRequest(
            f"Remove --partial-rollout or `{setting}`. That setting splits an episode into "
            "several samples, which slime cannot set aside for a later step."
        )
    router = SlimeEngine(args, sampling_params, sample.session_id, evaluation, model_format)
    try:
        rollout = await shared_rollout_runner.play_task(url, task, router, **settings)
    except EpisodeFailed as failed:
        samples = [
            _placeholder_sample(args, sample, failed, min(router.tokenizer.end_of_turn_ids), routed)
        ]
    else:
        if not splits and not evaluation:
            shared_rollout_runner.only_sequence(rollout, "slime, without `history: template`,")
        samples = [
            _training_sample(args, sample, rollout, part, router) for part in rollout["sequences"]
        ]
    finally:
        await router.close()
    if not (args.reward_key or (evaluation and args.eval_reward_key)):
        for one in samples:
            one.reward = one.reward["reward"]
    # An evaluation averages over samples, so each of its episodes must be one sample.
    return samples if splits and not evaluation else samples[-1]


def post_process_rewards(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """Return the samples' raw rewards and training rewards, for --custom-reward-post-process-path.

    An episode counts once in its group, however many samples it has. A removed one does not count.
    """
    if samples and all(sample.remove_sample for sample in samples):
        cause = (samples[0].metadata.get("failure") or {}).get("message", "")
        raise GymError(f"Every sample of the batch was removed, so training stops. {cause}")
    raw = [s.reward[args.reward_key] if args.reward_key else s.reward for s in samples]
    if not (args.rewards_normalization and args.advantage_estimator in CENTERED):
        return raw, [0.0 if s.remove_sample else r for s, r in zip(samples, raw, strict=True)]
    if any(sample.group_index is None for sample in samples):
        raise BadRequest("A sample has no group_index. Set one in the data source.")
    groups: dict[int, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, sample in enumerate(samples):
        if not sample.remove_sample:
            episode = (row,) if sample.rollout_id is None else sample.rollout_id
            groups[sample.group_index][episode].append(row)
    scaled = args.grpo_std_normalization and args.advantage_estimator in SCALED
    trained = [0.0] * len(samples)
    for episodes in groups.values():
        rewards = [raw[rows[0]] for rows in episodes.values()]
        gains = advantages(rewards, "std" if scaled else "centered")
        for rows, gain in zip(episodes.values(), gains, strict=True):
            for row in rows:
                trained[row] = gain
    return raw, trained


def _training_sample(
    args: Any, asked: Any, rollout: Rollout, part: TokenSequence, router: SlimeEngine
) -> Any:
    start = shared_rollout_runner.prompt_length(part)
    sample = _new_sample(asked, rollout["rewards"], rollout["stop_reason"], None)
    sample.status = asked.Status[
        "COMPLETED" if rollout["stop_reason"] == StopReason.DONE else "TRUNCATED"
    ]
    sample.reward = {**rollout["rewards"], "reward": rollout["reward"]}
    sample.tokens, sample.response_length = part["token_ids"], len(part["token_ids"]) - start
    sample.response = router.tokenizer.decode(part["token_ids"][start:])
    sample.loss_mask, sample.rollout_log_probs = part["loss_mask"][start:], part["logprobs"][start:]
    sample.weight_versions = list(router.versions[rollout["id"]])
    sample.non_generation_time = rollout["timings"]["environment"]
    if part["routed_experts"]:
        sample.rollout_routed_experts = routed_experts(part).astype("int32")
    return sample


def _placeholder_sample(
    args: Any, asked: Any, failed: EpisodeFailed, filler: int, routed: bool
) -> Any:
    """Return a placeholder for a failed episode, with every field that a trained sample has.

    slime needs a whole group, and reads from the first sample which fields all samples have.
    """
    sample = _new_sample(
        asked, {}, StopReason.FAILED.value, {"kind": failed.code, "message": str(failed)}
    )
    sample.status = asked.Status["ABORTED" if failed.code == FailureKind.ABORTED else "FAILED"]
    keys = [key for key in (args.reward_key, args.eval_reward_key) if key]
    sample.reward = dict.fromkeys(["reward", *keys], 0.0)
    sample.tokens, sample.response_length, sample.response = [filler, filler], 1, ""
    sample.loss_mask, sample.rollout_log_probs, sample.weight_versions = [0], [0.0], []
    if routed:  # A router cannot replay a token that names one expert twice.
        import numpy

        experts = numpy.arange(args.moe_router_topk, dtype="int32")
        sample.rollout_routed_experts = numpy.tile(experts, (1, args.num_layers, 1))
    return sample


def _new_sample(asked: Any, rewards: dict[str, float], stop_reason: str, failure: object) -> Any:
    """Copy and reset `asked`, which under --partial-rollout may be an earlier placeholder."""
    sample = copy.copy(asked)
    sample.rollout_id = asked.index if asked.rollout_id is None else asked.rollout_id
    sample.remove_sample, sample.rollout_routed_experts = failure is not None, None
    outcome = {"rewards": rewards, "stop_reason": stop_reason, "failure": failure}
    sample.metadata = asked.metadata | outcome
    return sample
