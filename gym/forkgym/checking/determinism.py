"""Checks that an episode depends on nothing but its task, its seed and its actions."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from functools import partial

from forkgym.checking.environment_under_test import Broken, EnvironmentUnderTest
from forkgym.checking.episode_comparison import (
    Baseline,
    Comparison,
    differing_part,
    mismatch,
    verify,
)
from forkgym.checking.shared_file_writes import OPEN_IN_RESET
from forkgym.environment import Action, Task

COMPARED_TASKS = 3

UNSEEDED = (
    "Draw from a random.Random(seed) that reset() makes. Show no clock, address or temporary "
    "path, or list such text in volatile_patterns. Keep nothing from earlier episodes {where}."
)
UNSEEN_MODEL = " If a model that it runs without a network is the cause, pass --calls-model."
MODEL = (
    "It calls {server}, whose replies may vary. If so, training works, and so do forks that are "
    "copies. Whatever replays an episode does not: a fork by replay, `gym rescore`, and recovery "
    "from a timeout or a lost Ray node. Ask a model with ask_model, whose replies are recorded, "
    "to have all but `gym rescore`. If the replies already repeat, look for a clock or a "
    "generator that reset() does not seed."
)
SECOND_MODEL = (
    "It asks a second model, whose replies may vary. If so, everything works but `gym rescore`, "
    "which asks the model again. If the replies already repeat, look for a clock or a generator "
    "that reset() does not seed."
)
IMPURE = "Change state only in reset() and step(). Have {method}() only report on that state."
SHARED_IN_SERVICE = (
    "Keep state on self, made in reset(): not in a global, on the class, in the `random` module, "
    "at a fixed path or in one session of a server. For a library with globals, set "
    'isolation = "process".'
)
SHARED_OUTSIDE = (
    "Each episode has its own process, so they share something outside it. Have each reset() make "
    "its own file, folder or session on a server, and change nothing that warm() or load() opened."
)
SHARED_IN_BACKEND = (
    "One backend serves many episodes. Keep an episode's state in its self.world, and not on the "
    "backend, in a global or in the `random` module. Have enter() replace whatever it loads, and "
    "show no clock or address."
)


async def same_seed(subject: EnvironmentUnderTest) -> None:
    for task, script in cases(subject):
        for seed in (0, 1):
            first, *others = [await subject.played(task, script, seed) for _ in range(3)]
            for other in others:
                if part := differing_part(first, other):
                    subject.varies = True
                    by_model = subject.calls_model(in_reset=part == "the first observation")
                    who = f"Task {task.id!r}, played again with seed {seed},"
                    fault = mismatch(first, other, part, who, _variation_advice(subject, by_model))
                    fault.only_warns = by_model and bool(first.failure) == bool(other.failure)
                    raise fault


async def episodes(subject: EnvironmentUnderTest) -> None:
    # What varies from play to play is left out of the comparison, which would hide this cause.
    if subject.varies and (written := subject.inherited.finding()):
        fault = Broken(written, OPEN_IN_RESET)
        fault.only_warns = subject.calls_model()
        raise fault
    fix = SHARED_OUTSIDE if subject.env.needs_processes else SHARED_IN_SERVICE
    fix = SHARED_IN_BACKEND if subject.has_backend else fix
    for task, script in cases(subject):
        alone = await Baseline.of(subject, task, script)
        await verify(subject, partial(_compare_beside_others, subject, task, script, alone), fix)


async def pure_reward(subject: EnvironmentUnderTest) -> None:
    fix = IMPURE.format(method="evidence" if subject.grades_apart else "reward")
    fix = SHARED_IN_BACKEND if subject.has_backend else fix
    for task, script in cases(subject):
        unasked = await Baseline.of(subject, task, script)
        await verify(
            subject, partial(_compare_when_scored_each_turn, subject, task, script, unasked), fix
        )


def cases(subject: EnvironmentUnderTest) -> Iterator[tuple[Task, list[Action]]]:
    return ((task, s) for task in subject.tasks[:COMPARED_TASKS] for s in subject.scripts(task))


def _variation_advice(subject: EnvironmentUnderTest, by_model: bool) -> str:
    if by_model and subject.env.models.names:
        return SECOND_MODEL
    if by_model:
        addresses = subject.connections.addresses()
        return MODEL.format(server=f"the server at {addresses[0]}" if addresses else "a model")
    if subject.has_backend:
        return f"Draw only from generators that reset() seeds. {SHARED_IN_BACKEND}"
    where = "in a file" if subject.env.needs_processes else "in a global, on the class or in a file"
    return UNSEEDED.format(where=where) + ("" if subject.env.sandboxed else UNSEEN_MODEL)


async def _compare_beside_others(
    subject: EnvironmentUnderTest, task: Task, script: list[Action], alone: Baseline
) -> AsyncGenerator[Comparison, None]:
    other_task = subject.tasks[[each.id for each in subject.tasks].index(task.id) - 1]
    noise = subject.scripts(other_task)[0]
    async with (
        subject.episode(task) as play,
        subject.episode(task) as same,
        subject.episode(other_task, seed=1) as other,
    ):
        for turn, action in enumerate(script):
            await same.step(action)
            await other.step(noise[turn % len(noise)])
            await play.step(action)
        await other.aclose()
        for each, order in ((same, "before"), (play, "after")):
            await each.score()
            await each.aclose()
            who = f"Task {task.id!r}, stepped {order} its twin and beside other episodes,"
            yield Comparison(alone, each, who)


async def _compare_when_scored_each_turn(
    subject: EnvironmentUnderTest, task: Task, script: list[Action], unasked: Baseline
) -> AsyncGenerator[Comparison, None]:
    async with subject.episode(task) as play:
        for action in script:
            await play.score()
            await play.step(action)
        await play.score()
    yield Comparison(unasked, play, f"Task {task.id!r}, scored at every turn,")
