"""Runs one task of a service inside a trainer's process. All trainer adapters share this."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from pydantic import BaseModel

from forkgym.agents.rollout import rollout
from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.client import AsyncClient, AsyncEpisode
from forkgym.endings import FailureKind
from forkgym.engines.protocol import Engine
from forkgym.episode import ONLY_IN_RUNS, check_one_reward
from forkgym.errors import BadRequest, Full, GymError
from forkgym.images.parts import image_urls
from forkgym.records import Rollout, TokenSequence
from forkgym.sampling.advantages.agents_and_turns import has_own_rewards
from forkgym.sampling.retries import PERMANENT, with_retries
from forkgym.sampling.shaping import ShapingSettings, shape
from forkgym.user_input_validation import validated

__all__: list[str] = []

log = logging.getLogger("forkgym")

NOT_RETRIED = (*PERMANENT, FailureKind.ABORTED)
SHAPING = ("reward_weights", "length_penalty")
ONLY_FOR_RUNS = {
    "mask_truncated": "the trainer computes the baseline and the loss, so use its own setting for "
    "truncated replies, or train on a run's stream",
    "teacher": "only a run asks a teacher, so use the trainer's own distillation, or train on a "
    "run's stream",
}
SETTINGS = (*RolloutSettings.model_fields, *SHAPING, *ONLY_FOR_RUNS, "turn_rewards")
"""`check_settings` takes or refuses each of these, so none may be ignored in another place."""
NO_IMAGES = "Train with TRL, verl or a loop of your own, or use tasks without images."


class TaskRef(BaseModel):
    """Names the task and the environment seed of a dataset row. A whole group shares both."""

    env: str
    task_id: str
    split: str | None = None
    seed: int = 0


class EpisodeFailed(GymError):
    """The episode failed through no fault of the policy. `code` is the failure's kind."""


def task_refs(env: str, split: str | None, task_ids: Sequence[str], repeats: int) -> list[TaskRef]:
    """List every task with seed 0, then every task with seed 1, and so on."""
    if repeats < 1:
        raise BadRequest(f"repeats must be at least 1, not {repeats}.")
    if not task_ids:
        raise BadRequest(f"{env} has no tasks in that split. Choose another.")
    return [
        TaskRef(env=env, split=split, task_id=task_id, seed=seed)
        for seed in range(repeats)
        for task_id in task_ids
    ]


def task_from_row(row: object, where: str) -> TaskRef:
    """Read the task from a dataset row. `where` names the row in an error message."""
    try:
        return validated(TaskRef, row if isinstance(row, Mapping) else {}, where=where)
    except BadRequest as error:
        raise BadRequest(f"{error} Write the dataset with `forkgym tasks`.") from None


def check_settings(given: Mapping[str, Any], reserved: Mapping[str, str]) -> dict[str, Any]:
    """Validate and return `given`. `reserved` gives the reason for each setting it must omit."""
    reserved = {**ONLY_FOR_RUNS, **reserved}
    for name in given.keys() & reserved.keys():
        raise BadRequest(f"Remove {name} from forkgym's settings: {reserved[name]}.")
    if (choice := given.get("turn_rewards")) not in (None, "sum", "ignore"):
        raise BadRequest(f"turn_rewards must be sum or ignore, not {choice!r:.40}.")
    others = {name: value for name, value in given.items() if name != "turn_rewards"}
    _take_shaping(others)
    validated(RolloutSettings, others, where="forkgym's settings")
    return dict(given)


def _take_shaping(settings: dict[str, Any]) -> ShapingSettings:
    """Remove the shaping settings from `settings`, and return them."""
    own = {name: settings.pop(name) for name in SHAPING if name in settings}
    return validated(ShapingSettings, own, where="forkgym's settings")


def import_from_trainer(module: str) -> Any:
    """Import a module that only the trainer's Python environment has."""
    try:
        return import_module(module)
    except ImportError as error:
        raise GymError(
            f"Cannot import {module} ({error}). Install forkgym in the trainer's environment, "
            "and run it there."
        ) from error


async def play_task(url: str, task: TaskRef, engine: Engine, **settings: Any) -> Rollout:
    """Return a scored rollout with tokens, or raise `EpisodeFailed` after a few attempts.

    A task that the service refuses is a mistake in the setup, and raises the service's error.
    So are rewards that a trainer, which takes one number for an episode, would get wrong.
    """
    turn_rewards, shaping = settings.pop("turn_rewards", None), _take_shaping(settings)
    timeout = validated(RolloutSettings, settings).rollout_timeout
    async with AsyncClient(url) as client:

        async def attempt() -> Rollout:
            result = await _run_episode(await reset(client, task, timeout), engine, settings)
            if fitted := shaping.for_environment(task.env, result["rewards"]):
                shape(result, fitted)
            return _with_one_reward(result, task.env, turn_rewards)

        try:
            return await with_retries(attempt, permanent=NOT_RETRIED, catch=(EpisodeFailed,))
        except EpisodeFailed as failed:
            message = f"An episode of {task.env} task {task.task_id!r} failed: {failed}"
            log.log(
                logging.DEBUG if failed.code == FailureKind.ABORTED else logging.WARNING, message
            )
            raise EpisodeFailed(message, code=failed.code) from None


def only_sequence(rollout: Rollout, trainer: str) -> TokenSequence:
    """Return the rollout's sequence, for a trainer that cannot take several for one episode."""
    if len(sequences := rollout["sequences"]) != 1:
        raise BadRequest(
            f"An episode has {len(sequences)} sequences, as when its tools change, and {trainer} "
            "takes one. Train with verl or on a run's stream."
        )
    return sequences[0]


def prompt_length(sequence: TokenSequence) -> int:
    """Return the position of the first sampled token, where a trainer's response begins."""
    return sequence["loss_mask"].index(1)


async def reset(client: AsyncClient, task: TaskRef, timeout: float) -> AsyncEpisode:
    """Start an episode of `task`, and wait up to `timeout` seconds if the service is full.

    A trainer starts a whole batch at once, so a full service is expected and is not a failure.
    """
    deadline, envs = time.monotonic() + timeout, None
    while True:
        try:
            for env in (envs := envs or await client.envs()):  # A reset would ask for them too.
                if env["name"] == task.env:
                    check_one_reward(task.env, env.get("players"), env.get("scores_groups"))
            return await client.reset(task.env, task.task_id, split=task.split, seed=task.seed)
        except GymError as error:
            if error.status < 500 and error.status != Full.status:
                raise
            if error.status != Full.status or time.monotonic() > deadline:
                raise EpisodeFailed(str(error), code=error.code) from None


def _with_one_reward(result: Rollout, env: str, turn_rewards: str | None) -> Rollout:
    """Return the rollout with the `reward` to train on, or refuse if that would drop a reward."""
    if has_own_rewards(result):
        raise BadRequest(f"The agents of {env} have rewards of their own. {ONLY_IN_RUNS}")
    earned = [turn["reward"] for turn in result["turns"] if turn["reward"] is not None]
    if earned and not turn_rewards:
        raise BadRequest(
            f"{env} rewards single turns, and this trainer takes one reward for an episode. In "
            "forkgym's settings, set turn_rewards to sum to add them to it, or to ignore."
        )
    if turn_rewards == "sum":
        result["reward"] += math.fsum(earned)
    return result


async def _run_episode(episode: AsyncEpisode, engine: Engine, settings: dict[str, Any]) -> Rollout:
    """Run one attempt, and raise `EpisodeFailed` unless it gives tokens to train on."""
    try:
        result = await rollout(episode, engine, **settings)
    except asyncio.CancelledError:  # Trainers cancel surplus episodes, which must not pile up.
        with contextlib.suppress(GymError):
            await episode.close()
        raise
    if failure := result["failure"]:
        refused = failure["kind"] == FailureKind.INVALID_REQUEST
        blind = not getattr(engine, "accepts_images", False)
        if refused and blind and any(map(image_urls, result["messages"])):
            # Every task with an image would fail, so this is a mistake in the setup.
            advice = getattr(engine, "image_advice", NO_IMAGES)
            raise BadRequest(f"The episode shows an image, which this trainer cannot get. {advice}")
        raise EpisodeFailed(failure["message"], code=failure["kind"])
    if not result["has_tokens"]:
        raise EpisodeFailed(
            "The episode ended before the model's first turn.",
            code=FailureKind.INVALID_REQUEST.value,
        )
    return result
