"""Converts an environment's return values to the plain data that every runtime passes on."""

from __future__ import annotations

import json
import math
import traceback
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from forkgym.delegation import Delegation, Subagent
from forkgym.environment import Action, Step, Task
from forkgym.episode import action_from
from forkgym.errors import GymError, Ungradable
from forkgym.tools.function_tool import Tool

KINDS = {"memory": MemoryError, "ungradable": Ungradable}


class GroupScore(NamedTuple):
    """Holds what `score_group` gave one rollout. `of_agents` has its sub-agents' rewards."""

    rewards: dict[str, float]
    of_agents: dict[str, float]


def plain_step(step: object) -> dict[str, Any]:
    if not isinstance(step, Step):
        raise GymError(f"step() must return a forkgym.Step, not {type(step).__name__}.")
    plain: dict[str, Any] = {
        "observation": step.observation,
        "done": bool(step.done),
        "truncated": bool(step.truncated),
        "info": dict(step.info),
    }
    if step.reward is not None:
        if not hasattr(step.reward, "__float__") or not math.isfinite(step.reward):
            raise GymError(f"Step.reward must be a finite number, not {step.reward!r:.80}.")
        plain["reward"] = float(step.reward)
    if step.player is not None:
        if not isinstance(step.player, str):
            raise GymError(f"Step.player must be one of the players, not {step.player!r:.80}.")
        plain["player"] = step.player
    if step.tools is not None:
        plain["tools"] = checked_tools(step.tools, "Step.tools")
    if step.delegation is not None:
        plain["delegation"] = _plain_delegation(step.delegation)
    return plain


def _plain_delegation(delegation: object) -> dict[str, Any]:
    if not isinstance(delegation, Delegation) or delegation.then:
        raise GymError(
            "Step.delegation must be a forkgym.Delegation without `then`, since its results come "
            f"to step() as Action.results. It is {delegation!r:.80}."
        )
    subagents = delegation.subagents
    if not isinstance(subagents, list | tuple) or not all(
        isinstance(s, Subagent) for s in subagents
    ):
        raise GymError(f"A Delegation takes a list of forkgym.Subagent, not {subagents!r:.80}.")
    return {"subagents": [dict(vars(each)) for each in subagents], "keep": delegation.keep}


def checked_tools(tools: Any, what: str) -> list[dict[str, Any]]:
    """Return copies of the schemas of `tools`, which may be functions. `what` names the list."""
    try:
        listed = [dict(Tool(tool) if callable(tool) else tool) for tool in tools]
        schemas: list[dict[str, Any]] = json.loads(json.dumps(listed, allow_nan=False))
        if all(isinstance(schema["function"]["name"], str) for schema in schemas):
            return schemas
    except (TypeError, ValueError, KeyError):
        pass
    raise GymError(
        f'{what} must be a list of schemas such as {{"type": "function", "function": {{"name": '
        f'"f", "parameters": {{}}}}}}, not {tools!r:.80}.'
    )


def plain_rewards(rewards: object) -> dict[str, float]:
    if not isinstance(rewards, Mapping):
        raise GymError(
            f"Rewards must be a dict such as {{'reward/success': 1.0}}, not {rewards!r:.80}."
        )
    for key, value in rewards.items():
        if not isinstance(value, Real) and not hasattr(value, "__float__"):
            raise GymError(f"The reward {key!r} must be a number, not {value!r:.80}.")
    return {key: float(value) for key, value in rewards.items()}


def plain_group_rewards(rewards: object) -> list[GroupScore]:
    if not isinstance(rewards, Iterable) or isinstance(rewards, Mapping | str):
        raise GymError(
            f"score_group() must return a list with a dict for each rollout, not {rewards!r:.80}."
        )
    scores = []
    for each in rewards:
        of_agents = {}
        if isinstance(each, Mapping) and isinstance(each.get("agents"), Mapping):
            each = dict(each)
            of_agents = plain_rewards(each.pop("agents"))
        scores.append(GroupScore(plain_rewards(each), of_agents))
    return scores


def checked_tasks(tasks: Any) -> list[Task]:
    task_list = list(tasks)
    for task in task_list:
        if not isinstance(task, Task) or not isinstance(task.id, str):
            raise GymError(f"tasks() must give forkgym.Task with text ids, not {task!r:.80}.")
    return task_list


def checked_actions(solution: Any) -> list[Action]:
    """Convert the result of `solution`. A bare text or action is a solution of one turn."""
    if isinstance(solution, str | Action):
        solution = [solution]
    return [action_from(action) for action in solution or ()]


def checked_attempts(attempts: Any) -> list[list[Action]]:
    """Convert the result of `wrong_solutions`. A bare text or action is an attempt of one turn."""
    if isinstance(attempts, str | Action):
        attempts = [attempts]
    return [checked_actions(attempt) for attempt in attempts or ()]


def plain_error(error: BaseException) -> dict[str, str]:
    """Return the message for the user, the traceback for the log, and the kind of an error.

    A `GymError` already explains itself, so only its cause, if any, gets a traceback.
    """
    is_explained = isinstance(error, GymError)
    traced = error.__cause__ if is_explained else error
    return {
        "error": str(error)
        if is_explained
        else "".join(traceback.format_exception_only(error)).strip(),
        "trace": "".join(traceback.format_exception(traced)) if traced else "",
        "kind": next((name for name, kind in KINDS.items() if isinstance(error, kind)), ""),
    }
