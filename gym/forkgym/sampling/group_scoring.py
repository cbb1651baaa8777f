"""Lets an environment's `score_group` set rewards that depend on a whole group."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.endings import FailureKind, StopReason
from forkgym.environment import Task
from forkgym.episode import Failure
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import GymError
from forkgym.runtimes import return_value_checks
from forkgym.runtimes.env_adapter.plain_results import GroupScore
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.sampling.retries import with_retries
from forkgym.sampling.shaping import clear_loss_masks

log = logging.getLogger("forkgym")

SHOWN_FIELDS = (
    *("messages", "reward", "rewards", "stop_reason", "incidents", "info", "timings"),
    *("turns", "agents"),
)
"""`score_group` gets these fields of a rollout. docs/reference/credit.md lists them."""


async def score_group(
    env: ServedEnvironment, task: Task, rollouts: Sequence[Any]
) -> Failure | None:
    """Change the rewards of the scored `rollouts`. If that fails, fail them and return why."""
    if not (scored := [rollout for rollout in rollouts if not rollout["failure"]]):
        return None
    try:
        scores = await with_retries(lambda: group_rewards(env, task, scored), catch=(GymError,))
    except (GymError, OSError) as error:
        cause = error.for_log() if isinstance(error, EnvironmentFailure) else error
        log.warning("score_group of %s failed for task %r: %s", env.name, task.id, cause)
        failure = {
            "kind": error.code if isinstance(error, GymError) else FailureKind.OS_ERROR.value,
            "message": f"The group could not be scored. {error}".encode(errors="replace").decode(),
        }
        for rollout in scored:
            mark_failed(env, rollout, failure)
        return failure
    for rollout, score in zip(scored, scores, strict=True):
        set_rewards(env, rollout, *score)
    return None


async def group_rewards(
    env: ServedEnvironment, task: Task, rollouts: Sequence[Mapping[str, Any]]
) -> list[GroupScore]:
    """Call `score_group` once, and return every reward of each rollout, checked."""
    shown = [{name: each[name] for name in SHOWN_FIELDS if name in each} for each in rollouts]
    given = await env.score_group(task, shown)
    if len(given) != len(rollouts):
        raise EnvironmentFailure(
            f"score_group() must return one dict for each of the {len(rollouts)} rollouts, and "
            f"returned {len(given)}."
        )
    return [
        GroupScore(
            return_value_checks.complete(rollout["rewards"] | score.rewards, env.reward_defaults),
            _checked_agents(score.of_agents, rollout),
        )
        for rollout, score in zip(rollouts, given, strict=True)
    ]


def _checked_agents(rewards: dict[str, float], rollout: Mapping[str, Any]) -> dict[str, float]:
    names = [agent["name"] for agent in rollout.get("agents") or () if agent["parent"]]
    for name, reward in rewards.items():
        if name not in names:
            raise EnvironmentFailure(
                f"score_group() rewards {name!r:.60}, which is not one of its rollout's sub-agents "
                f"({', '.join(names) or 'it has none'})."
            )
        if not math.isfinite(reward):
            raise EnvironmentFailure(f"The reward of {name} is {reward}, not a finite number.")
    return rewards


def set_rewards(
    env: ServedEnvironment,
    rollout: Any,
    rewards: dict[str, float],
    of_subagents: Mapping[str, float],
) -> None:
    """Give a rollout new rewards, and with them its `reward` and those of all its agents."""
    rollout["rewards"], rollout["reward"] = rewards, env.total(rewards)
    if agents := rollout.get("agents"):
        own = {**of_subagents, **env.player_rewards(rewards)}
        rollout["agents"] = [agent | {"reward": own.get(agent["name"])} for agent in agents]


def mark_failed(env: ServedEnvironment, rollout: Any, failure: Failure) -> None:
    """Turn a rollout into a failed one, with the default rewards and nothing to train on."""
    defaults = dict(env.reward_defaults)
    rollout |= {"reward": env.total(defaults), "rewards": defaults, "info": {}}
    rollout |= {"stop_reason": StopReason.FAILED.value, "failure": failure}
    rollout.pop("masked", None)
    clear_loss_masks(rollout)
    if agents := rollout.get("agents"):
        rollout["agents"] = [agent | {"reward": None} for agent in agents]
