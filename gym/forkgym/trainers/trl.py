"""Provides a task dataset, a `rollout_func` and a reward function for TRL's `GRPOTrainer`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from forkgym.client import Client
from forkgym.client.rest_calls import DEFAULT_URL, checked_url
from forkgym.endings import StopReason
from forkgym.engines.protocol import Generation
from forkgym.errors import BadRequest, GymError
from forkgym.records import Rollout
from forkgym.tokens.tokenizer import vision_of
from forkgym.trainers import shared_rollout_runner, trl_images
from forkgym.trainers.batching_engine import BatchingEngine, Request
from forkgym.trainers.from_trainer_types import load_tokenizer
from forkgym.trainers.shared_rollout_runner import EpisodeFailed, TaskRef, import_from_trainer

__all__ = ["enable_images", "episode_reward", "make_rollout_func", "task_dataset"]

# The trainer controls these settings. Each value is the reason given to a user who sets one here.
TRAINER_SETTINGS = {
    **{
        name: f"GRPOConfig has {name}"
        for name in ("temperature", "top_p", "top_k", "seed", "chat_template_kwargs")
    },
    "max_response_tokens": "GRPOConfig has max_completion_length",
    "history": "TRL takes one sequence for an episode",
    "compaction": "TRL takes one sequence for an episode",
    "routed_experts": "TRL does not replay routed experts",
}
MAX_FAILED_BATCHES = 4  # By default a batch is one task, so one broken task must not stop TRL.

_failed_in_a_row: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def task_dataset(
    env: str, split: str | None = None, *, url: str = DEFAULT_URL, repeats: int = 1
) -> Any:
    """Return a dataset with a row for each task and each of `repeats` environment seeds.

    TRL gives a `rollout_func` only the prompt, so the prompt names the task, as JSON.
    """
    with Client(url) as client:
        tasks = shared_rollout_runner.task_refs(env, split, client.tasks(env, split), repeats)
    prompts = [task.model_dump_json() for task in tasks]
    return import_from_trainer("datasets").Dataset.from_dict({"prompt": prompts})


def make_rollout_func(
    url: str = DEFAULT_URL, **settings: Any
) -> Callable[[Sequence[Any], Any], dict[str, Any]]:
    """Return a `rollout_func` that runs episodes on the service at `url`.

    `settings` are a run's settings, such as `max_turns`, except those that `GRPOConfig` has.
    """
    return functools.partial(
        _rollouts,
        checked_url(url),
        settings.pop("model_format", None),
        shared_rollout_runner.check_settings(settings, TRAINER_SETTINGS),
    )


def enable_images(trainer: Any) -> None:
    """Make a `GRPOTrainer` sample and train with its episodes' images. Call it before `train`."""
    if not hasattr(trainer, trl_images.ATTRIBUTE):
        trl_images.TrlImages(trainer).patch_trainer()


def episode_reward(
    episode: Sequence[dict[str, Any]], log_metric: Callable[[str, float], None], **_: Any
) -> list[float | None]:
    """Return each episode's reward. A failed episode gets None, to stay out of the baseline."""
    for one in episode:
        log_metric("forkgym/failed", float(one["failure"] is not None))
        for key, value in one["rewards"].items():
            log_metric(f"forkgym/{key}", value)
    return [one["reward"] for one in episode]


def _rollouts(
    url: str, model_format: Any, settings: dict[str, Any], prompts: Sequence[Any], trainer: Any
) -> dict[str, Any]:
    """Return a row for each of `prompts`, which TRL has repeated `num_generations` times."""
    if trainer.tools:
        raise BadRequest("Give GRPOTrainer no tools: with them it trains on observations too.")
    if trainer.use_vllm and trainer.vllm_generation.return_sampling_mask:
        raise BadRequest(
            "A rollout_func cannot return the candidate sets that TRL's importance correction "
            "needs under top_p, top_k or min_p. Turn those off, or that correction."
        )
    tasks = [_parse_task(prompt) for prompt in prompts]
    processor, images = trainer.processing_class, getattr(trainer, trl_images.ATTRIBUTE, None)
    if images:
        tokenizer = load_tokenizer(processor, model_format, trainer.model.config.model_type)
        images.prepare(tokenizer)
    else:
        tokenizer = load_tokenizer(getattr(processor, "tokenizer", processor), model_format)
    tokenizer.end_of_turn_ids |= set(trainer.eos_token_ids)
    engine = BatchingEngine(tokenizer, _context_length(trainer), accepts_images=bool(images))
    settings = settings | {
        "max_response_tokens": trainer.args.max_completion_length,
        "chat_template_kwargs": trainer.chat_template_kwargs,
    }
    episodes = [shared_rollout_runner.play_task(url, task, engine, **settings) for task in tasks]
    results = engine.play(episodes, functools.partial(_sample_round, trainer, engine))
    failures = [result for result in results if isinstance(result, BaseException)]
    for error in failures:
        if not isinstance(error, EpisodeFailed):
            raise error
    all_failed = all(_gather_from_ranks(len(failures) == len(results)))
    _failed_in_a_row[trainer] = _failed_in_a_row.get(trainer, 0) + 1 if all_failed else 0
    if _failed_in_a_row[trainer] >= MAX_FAILED_BATCHES:
        raise GymError(
            f"Every episode of {MAX_FAILED_BATCHES} batches failed, so training stops. "
            f"{failures[0]}"
        )
    if images:
        images.rows = [
            [] if isinstance(result, BaseException) else result["sequences"][0].get("images", [])
            for result in results
        ]
    rows = [_row(result, trainer.eos_token_ids[0]) for result in results]
    columns: dict[str, Any] = {key: [row[key] for row in rows] for key in rows[0]}
    # Without vLLM the model that samples is the one that trains, and TRL has no logprobs either.
    return columns if trainer.use_vllm else columns | {"logprobs": None}


def _parse_task(prompt: Any) -> TaskRef:
    try:
        return TaskRef.model_validate(json.loads(prompt))
    except (TypeError, ValueError):
        raise BadRequest(
            f"The prompt {prompt!r:.80} names no task. Make the dataset with task_dataset()."
        ) from None


def _context_length(trainer: Any) -> int:
    trained = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)
    served = trainer.args.vllm_max_model_length if trainer.use_vllm else None
    return int(served or trained or 2**31)


def _gather_from_ranks(value: Any) -> list[Any]:
    return list(import_from_trainer("accelerate.utils").gather_object([value]))


def _sample_round(trainer: Any, engine: BatchingEngine, requests: list[Request]) -> bool:
    """Sample one round as TRL does, and return False if no rank has a request left.

    Sharded weights and vLLM need every rank to join every call, with the same token limit.
    """
    asked = _gather_from_ranks([(len(r.prompt_ids), r.max_tokens) for r in requests])
    if not (sizes := [size for rank in asked for size in rank]):
        return False
    room = engine.max_model_len - max(length for length, _ in sizes)
    limit = min(max(wanted for _, wanted in sizes), room)
    holder, name = (
        (trainer.vllm_generation, "max_completion_length")
        if trainer.use_vllm
        else (trainer.generation_config, "max_new_tokens")
    )
    usual = getattr(holder, name)
    setattr(holder, name, limit)
    try:
        batch = requests or [Request(trainer.eos_token_ids[:1], 1, Future())]
        if images := getattr(trainer, trl_images.ATTRIBUTE, None):
            replies, logprobs = images.sample(batch, vision_of(engine.tokenizer))
        else:
            prompts = [request.prompt_ids for request in batch]
            replies, logprobs, *_ = trainer._generate_single_turn(prompts, None, {}, 1)
    finally:
        setattr(holder, name, usual)
    for at, (_, wanted, reply, _) in enumerate(requests):
        token_ids = list(replies[at][:wanted])
        given = list(logprobs[at][:wanted]) if trainer.use_vllm else [0.0] * len(token_ids)
        reply.set_result(Generation(token_ids=token_ids, logprobs=given, finish_reason="length"))
    return True


def _row(rollout: Rollout | BaseException, filler: int) -> dict[str, Any]:
    """Return TRL's columns for one episode. A failed one gets two masked `filler` tokens."""
    episode: dict[str, Any]
    if isinstance(rollout, BaseException):
        token_ids, mask, logprobs, start = [filler, filler], [0, 0], [0.0, 0.0], 1
        episode = {"reward": None, "rewards": {}, "messages": []}
        episode["stop_reason"] = StopReason.FAILED.value
        episode["failure"] = {"kind": getattr(rollout, "code", None), "message": str(rollout)}
    else:
        only = shared_rollout_runner.only_sequence(rollout, "TRL")
        token_ids, mask, logprobs = only["token_ids"], only["loss_mask"], only["logprobs"]
        start = shared_rollout_runner.prompt_length(only)
        kept = ("reward", "env_reward", "rewards", "messages", "stop_reason", "failure")
        episode = {key: value for key, value in rollout.items() if key in kept}
    return {
        "prompt_ids": token_ids[:start],
        "completion_ids": token_ids[start:],
        "env_mask": mask[start:],
        "logprobs": logprobs[start:],
        "episode": episode,
    }
