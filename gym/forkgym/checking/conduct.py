"""Checks that an environment runs, scores as it should, and survives what a model may write."""

from __future__ import annotations

import math
from collections.abc import Callable

from forkgym.checking.actions import SHRUG, Tools, shown
from forkgym.checking.subject import Broken, NotApplicable, Subject, located
from forkgym.environment import Action
from forkgym.hosting.host import EnvironmentFailure

MAX_SHOWN = 3


async def resets(subject: Subject) -> None:
    if not subject.tasks:
        raise Broken(f"The split {subject.split} has no tasks.")
    for task in subject.tasks:
        for seed in (0, 2**32 - 1):
            async with subject.episode(task, seed):
                pass


async def steps(subject: Subject) -> None:
    """Only a `step` that takes no action at all: the checks of bad actions cover the rest."""
    task, errors = subject.tasks[0], []
    for action in (action for script in subject.scripts(task) for action in script):
        async with subject.episode(task) as play:
            await play.step(action)
        if not play.step_error:
            return
        errors.append(f"{shown(action)}: {play.step_error}")
    raise Broken(f"Every action failed, such as {errors[0]}")


async def rewards(subject: Subject) -> None:
    for task in subject.tasks:
        solution = subject.solutions.get(task.id, [])
        async with subject.episode(task) as play:
            await play.score()
            when = "before its first action"
            for turn, action in enumerate(solution, 1):
                if not play.reward_error:
                    await play.finish([action])
                    when = f"after turn {turn} of its solution"
        if not play.reward_error:
            play, when = await subject.played(task, [SHRUG]), f"after {shown(SHRUG)}"
        if play.reward_error:
            raise Broken(f"Task {task.id!r} cannot be scored {when}: {play.reward_error}")


async def solution(subject: Subject) -> None:
    try:
        found = await subject.env.host.solutions(subject.tasks)
    except EnvironmentFailure as error:
        raise Broken(f"solution() failed: {located(error)}") from None
    if not any(found):
        raise NotApplicable("It has none. Define solution(task) to prove that it can be won.")
    for task, actions in zip(subject.tasks, found, strict=True):
        for seed in (0, 1) if actions else ():
            play = await subject.played(task, actions, seed)
            which = f"The solution of task {task.id!r}, with seed {seed},"
            if error_text := play.step_error or play.reward_error:
                raise Broken(f"{which} failed: {error_text}")
            assert play.rewards is not None
            if not math.isclose(score := subject.success(play.rewards), 1):
                last = play.seen[-1][-1]["content"]
                raise Broken(f"{which} scores {score:g}. It last saw {last!r:.200}.")


async def doing_nothing(subject: Subject) -> None:
    for task in subject.tasks:
        for actions in ([], [Action("")], [SHRUG]):
            play = await subject.played(task, actions)
            solves = actions and actions == subject.solutions.get(task.id)
            if play.rewards and (score := subject.success(play.rewards)) >= 1 and not solves:
                what = shown(actions[0]) if actions else "no action at all"
                raise Broken(f"Task {task.id!r} scores {score:g} for {what}.")


async def survives(actions: Callable[[Tools], list[Action]], subject: Subject) -> None:
    """Each action is tried as the first, and in place of the solution's last."""
    task, problems = subject.tasks[0], []
    leads = dict.fromkeys([(), tuple(subject.solutions.get(task.id, [])[:-1])])
    for lead in leads:
        before = await subject.played(task, lead)
        for action in actions(subject.env.tools) if not before.step_error else ():
            play = await subject.played(task, [*lead, action])
            if error := play.step_error or play.reward_error:
                problems.append(f"Turn {len(lead) + 1}, {shown(action)}: {error}")
            if len(problems) == MAX_SHOWN:
                break
        if problems:
            raise Broken("\n".join(problems))
