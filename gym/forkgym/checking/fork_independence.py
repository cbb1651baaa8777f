"""Checks that a fork continues as its parent would, and changes neither its parent nor siblings."""

from __future__ import annotations

import os
import tempfile
from collections.abc import AsyncGenerator
from functools import partial

from forkgym.checking.determinism import cases
from forkgym.checking.environment_under_test import Broken, EnvironmentUnderTest, NotApplicable
from forkgym.checking.episode_comparison import Baseline, Comparison, verify
from forkgym.checking.error_advice import Failure
from forkgym.environment import Action, Task
from forkgym.runtimes.forking.copy_or_replay import SharedState
from forkgym.runtimes.forking.file_change_detection import Snapshot
from forkgym.runtimes.forking.replay import ADVICE, Diverged
from forkgym.runtimes.forking.shared_file_guard import OWN_PATH, list_some
from forkgym.runtimes.protocol import EnvironmentFailure, ForkDiagnostics
from forkgym.runtimes.service_calls.instance_wrapper import unwrapped

COPIED_IN_SERVICE = (
    "A copy shares files, sockets, programs, globals and closures with its parent. Keep the state "
    "in memory on self, give the class a __deepcopy__ that copies the rest, or set "
    'branching = "replay" and have each reset() make its own.'
)
COPIED_PROCESS = (
    "A forked process shares files, sockets and programs with its parent, and loses its threads. "
    'Keep the state in memory, or set branching = "replay" and have each reset() make its own.'
)
COPIED_SANDBOX = (
    "A sandbox is always forked by copying its process. The copy shares pipes and shared memory "
    "with its parent, has another process id, and loses its threads. Keep the state in memory."
)
REPLAYED = (
    "A fork of this environment is a new episode that replays the actions. Have each reset() make "
    "its own files and sessions, and have close() remove only those."
)
REPLAYED_MODEL = (
    "A fork by replay asks the model again, and gets other replies. Let the episode be copied: "
    "leave branching at its default, keep the state in memory, and open the model's client inside "
    "each call instead of keeping it on self. Or ask the model with ask_model, whose replies "
    "are recorded for replays."
)
COPIED_MODEL = " A replay works only if the model's replies repeat."


async def forks(subject: EnvironmentUnderTest) -> None:
    fix = _sharing_advice(subject)
    for task, script in cases(subject):
        alone = await Baseline.of(subject, task, script)
        turns = len(alone.plays[0].seen) - 1
        for turn in sorted({0, turns // 2, max(turns - 1, 0)}):
            refused = f"Task {task.id!r} cannot be forked at turn {turn}"
            try:
                await verify(
                    subject,
                    partial(_compare_when_all_play, subject, task, script, turn, alone),
                    fix,
                )
                so_far = await Baseline.of(subject, task, script[:turn])
                await verify(
                    subject,
                    partial(_compare_when_one_plays, subject, task, script, turn, so_far),
                    fix,
                )
            except SharedState as error:
                raise Broken(f"{refused}: {_without(OWN_PATH, error)}", OWN_PATH) from None
            except Diverged as error:
                found = f"{refused}: {_without(ADVICE, error)}"
                if subject.calls_model() and not subject.env.models.names:
                    raise Broken(found, REPLAYED_MODEL) from None
                if subject.varies:
                    raise NotApplicable(
                        "Its forks are replays, so it needs same-seed to pass."
                    ) from None
                raise Broken(found, REPLAYED if _always_replays(subject) else fix) from None
            except EnvironmentFailure as error:
                raise subject.broken(refused, Failure.of("fork", error), otherwise=fix) from None


def _always_replays(subject: EnvironmentUnderTest) -> bool:
    return subject.env.cls.branching == "replay"


def _sharing_advice(subject: EnvironmentUnderTest) -> str:
    if subject.env.sandboxed:
        return COPIED_SANDBOX
    if _always_replays(subject):
        return REPLAYED
    advice = COPIED_PROCESS if subject.env.needs_processes else COPIED_IN_SERVICE
    return advice + (COPIED_MODEL if subject.calls_model() else "")


def _without(advice: str, error: Exception) -> str:
    return str(error).removesuffix(advice).strip()


async def _compare_when_all_play(
    subject: EnvironmentUnderTest, task: Task, script: list[Action], turn: int, alone: Baseline
) -> AsyncGenerator[Comparison, None]:
    async with subject.episode(task) as parent:
        await parent.step(*script[:turn])
        if parent.ended:  # A model may end the episode earlier than it did before.
            return
        async with parent.fork() as early, parent.fork() as stray, parent.fork() as late:
            await stray.step(*reversed(subject.scripts(task)[-1]))
            for play, who in (
                (early, "a fork whose sibling has played"),
                (parent, "the parent, after its forks have played,"),
                (late, "a fork whose parent has closed"),
            ):
                await play.finish(script[turn:])
                await play.aclose()
                yield Comparison(alone, play, f"In task {task.id!r}, forked at turn {turn}, {who}")


async def _compare_when_one_plays(
    subject: EnvironmentUnderTest, task: Task, script: list[Action], turn: int, so_far: Baseline
) -> AsyncGenerator[Comparison, None]:
    """Let one branch play and close while its relatives stand still.

    Relatives that went on to play the same actions would hide a shared change, such as a deletion.
    """
    where, older = f"In task {task.id!r}, forked at turn {turn},", _temporary_files()
    async with subject.episode(task) as parent:
        await parent.step(*script[:turn])
        if parent.ended:
            return
        own_files = _temporary_files() - older
        async with parent.fork() as sibling:
            snapshot = Snapshot(own_files, 0)
            for actions in dict.fromkeys(map(tuple, (script[turn:], subject.scripts(task)[0]))):
                async with parent.fork() as branch:
                    await branch.finish(actions)
            changes = snapshot.changes()
            for play, who in ((sibling, "a fork"), (parent, "the parent")):
                await play.score()
                who = f"{where} after another fork has played and closed, {who}"
                yield Comparison(so_far, play, who)
        if not isinstance(instance := unwrapped(parent.instance), ForkDiagnostics):
            return
        fix = _sharing_advice(subject)
        for path, change in () if instance.was_replayed else changes.items():
            if change != "appended to":
                raise Broken(f"{where} the parent's {path} was {change} by a fork.", fix)
        if instance.copy_obstacles and await instance.can_be_copied():
            raise Broken(
                f"{where} a copy would share or lose {list_some(instance.copy_obstacles)}. "
                "The service noticed that, and replayed the episode instead, but it cannot always "
                "notice.",
                fix,
            )


def _temporary_files() -> set[str]:
    return {entry.path for entry in os.scandir(tempfile.gettempdir())}
