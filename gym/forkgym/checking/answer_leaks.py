"""Checks that observations do not give away a task's private answers.

A value that is also in `Task.data`, or that other tasks show too, is no leak.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.checking.environment_under_test import (
    Broken,
    EnvironmentUnderTest,
    NotApplicable,
)
from forkgym.checking.sample_actions import SHRUG
from forkgym.environment import Action, Task
from forkgym.runtimes.forkserver.pickled_tasks import unsealed

TELLING_LENGTH = 4  # A shorter value turns up by chance, so it must do so in every task.
MAX_SECRETS = 500

GIVEN_AWAY = (
    "Leave it out of observations until the episode ends, or move what is public to Task.data."
)


async def keeps_answers_private(subject: EnvironmentUnderTest) -> None:
    secrets = {task.id: _secrets(unsealed(task)) for task in subject.tasks}
    if not any(secrets.values()):
        raise NotApplicable("Its tasks have nothing in Task.private that is not also in Task.data.")
    texts = {task.id: await _text_shown_without_solving(subject, task) for task in subject.tasks}
    short: dict[str, dict[str, str]] = {}
    for task_id, own in secrets.items():
        for key, value in own.items():
            # A value that tasks with other answers also show is an instruction or a list of
            # choices.
            others = [texts[other] for other in texts if value not in secrets[other].values()]
            if _holds(texts[task_id], value) and not any(_holds(text, value) for text in others):
                found = short.setdefault(key, {})
                found[task_id] = value
                in_all = len(found) == len(texts) and len(set(found.values())) > 2
                if len(value) >= TELLING_LENGTH or in_all:
                    shows = f"Task {task_id!r} shows the model private{key}: {value!r:.80}."
                    raise Broken(shows, GIVEN_AWAY)


async def _text_shown_without_solving(subject: EnvironmentUnderTest, task: Task) -> str:
    """Return what a model sees without trying, except the last observation, which it cannot use."""
    messages = []
    for action in (Action(""), SHRUG):
        async with subject.episode(task) as play:
            await play.step(action)
        messages += play.seen[:1] if play.ended else play.seen
    return "\n".join(value for _, value in _leaves([m["content"] for o in messages for m in o]))


def _secrets(task: Task) -> dict[str, str]:
    public = "\n".join([task.id, SHRUG.text, *(value for _, value in _leaves(task.data))])
    leaves = itertools.islice(_leaves(task.private), MAX_SECRETS)
    return {key: value for key, value in leaves if not _holds(public, value)}


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _leaves(each, f"{key}[{name!r}]")
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from _leaves(each, f"{key}[{index}]")
    elif type(value) in (str, int, float) and (text := str(value).strip()):
        yield key, text


def _holds(text: str, value: str) -> bool:
    return value in text and bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text))
