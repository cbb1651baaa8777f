"""An environment's return values as plain data, the form in which every host hands them on."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from numbers import Real
from typing import Any

from forkgym.environment import Step, Task
from forkgym.errors import GymError


def plain_step(step: object) -> dict[str, Any]:
    if not isinstance(step, Step):
        raise GymError(f"step() must return a forkgym.Step, not {type(step).__name__}.")
    return {
        "observation": step.observation,
        "done": bool(step.done),
        "truncated": bool(step.truncated),
        "info": dict(step.info),
    }


def plain_rewards(rewards: object) -> dict[str, float]:
    if not isinstance(rewards, Mapping):
        raise GymError(
            f"Rewards must be a dict such as {{'reward/success': 1.0}}, not {rewards!r:.80}."
        )
    for key, value in rewards.items():
        if not isinstance(value, Real) and not hasattr(value, "__float__"):
            raise GymError(f"The reward {key!r} must be a number, not {value!r:.80}.")
    return {key: float(value) for key, value in rewards.items()}


def checked_tasks(tasks: Any) -> list[Task]:
    listed = list(tasks)
    for task in listed:
        if not isinstance(task, Task) or not isinstance(task.id, str):
            raise GymError(f"tasks() must give forkgym.Task with text ids, not {task!r:.80}.")
    return listed


def plain_error(error: BaseException) -> dict[str, str]:
    """What to tell the user, and for anything but a `GymError` the traceback for the log."""
    if isinstance(error, GymError):
        return {"error": str(error), "trace": ""}
    summary = "".join(traceback.format_exception_only(error)).strip()
    return {"error": summary, "trace": "".join(traceback.format_exception(error))}
