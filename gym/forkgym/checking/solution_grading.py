"""Plays one task's solution and the attempts that must score less, and reports what is wrong."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from forkgym.checking.environment_under_test import Broken, CheckedEpisode, EnvironmentUnderTest
from forkgym.checking.error_advice import CORRECT_IT, Failure, sandbox_advice
from forkgym.checking.group_scores import group_successes
from forkgym.checking.sample_actions import SHRUG, shown
from forkgym.environment import Action, Task
from forkgym.errors import GymError
from forkgym.runtimes.protocol import References

Cause = Literal["false_zero", "false_one", "empty_reply", "doubted", "failure"]

BAD_ROW = " If the row itself is wrong, correct or remove it."
DOUBTED = "Correct the row, or remove it."
REJECTED = "Correct solution(), or the reward that rejects it."
REJECTED_ROW = (
    "Compare the row's answer, reference program or tests with what the grader expects, and "
    "correct or remove the row. If the row is right, the grader or solution() is wrong."
)
OUTRANKED = (
    "Correct solution() or score_group(), which must return the rewards in the rollouts' order."
)
ONE_SEED = "It scores 1 with seed 0. Make solution() work with every seed."
VARIES = (
    "The same actions and seed scored 1 in another play, so something else decides the score. Look "
    "for a generator that reset() does not seed, a clock, or state that outlives an episode."
)
JUDGED = " A model takes part in the episode, so also read what that model replied."
OUT_OF_SCALE = "Scale the score so that 1 is its maximum, and the solution earns it."
ENDS_EARLY = (
    "The episode ended before the solution did. Correct solution(), or what ends the episode."
)
NO_PRIVATE = (
    "Task.private is empty in a sandboxed episode, so reward() cannot see the answer. Define "
    "evidence() and grade(task, evidence) in its place."
)
GAVE_UP = "Correct solution(), or the grader that refuses to grade it."
SLOW_PROGRAM = (
    "The reference program met a limit while it was graded. Raise the environment's limit for a "
    "test's time, or --code-memory, or use a cheaper reference."
)
ACCEPTED = (
    "Make the grader tell this attempt from the solution. If the attempt is right after all, "
    "leave it out of wrong_solutions()."
)
ACCEPTED_ROW = (
    "The row's answer or tests do not tell this attempt from the solution, so a policy can be paid "
    "for it. Make them stricter or remove the row, unless the attempt is right after all."
)
UNEARNED = "Reward only what the episode has done, and drop tasks that start out solved."
UNEARNED_REPLY = (
    "Make the grader refuse a reply that holds no answer. Look for an empty answer in the task, "
    "and for a test such as `reply in answer`."
)
PAID_BY_DEFAULT = (
    "An episode that is not scored gets reward_defaults, which already score 1. Set them to the "
    "rewards of an episode that has achieved nothing."
)
LOST_IN_FORK = (
    "A fork keeps files and the shell's state, and restarts background processes by replay. Make "
    "the solution's output the same in every play, and the tests depend on nothing else."
)
HEAD_START = "Make the tests give nothing for what the task starts with, or remove the task."


@dataclass(frozen=True)
class Finding:
    """Gives one reason not to trust the grading of a task. `detail` is a whole sentence."""

    cause: Cause
    detail: str
    fix: str


def is_full(score: float) -> bool:
    return score >= 1 or math.isclose(score, 1)


def reference_errors(subject: EnvironmentUnderTest, references: References) -> list[Finding]:
    return [
        Finding("doubted", str(error), DOUBTED)
        if method == "wrong_solutions" and error.kind == "ungradable"
        else _failed(subject, f"{method}() failed", Failure.of(method, error))
        for method, error in references.errors.items()
    ]


async def check_solution(
    subject: EnvironmentUnderTest, task: Task, actions: Sequence[Action], seed: int = 0
) -> Finding | None:
    play = await _attempt(subject, task, actions, seed, "The solution")
    if isinstance(play, Finding):
        return play
    if math.isclose(play.success, 1):
        return None
    if subject.env.scores_groups and not (play.lost_step or play.ungraded):
        return await _check_in_a_group(subject, task, actions, seed)
    scores = f"The solution scores {play.success:g}"
    if setback := play.lost_step or play.ungraded:
        what = "a step was undone" if play.lost_step else "it could not be graded"
        fix = setback.advice(sandboxed=subject.env.sandboxed, otherwise=GAVE_UP)
        return Finding("false_zero", f"{scores}, because {what}: {setback}", fix)
    if play.incidents:
        limits = ", ".join(sorted(play.incidents))
        return Finding("false_zero", f"{scores}, and met a limit: {limits}.", SLOW_PROGRAM)
    saw = f"It ended with {shown(actions[-1])}, and last saw {play.seen[-1][-1]['content']!r:.200}"
    if task.id in subject.solved and not (seed and await _wins_again(subject, task, actions)):
        fix = VARIES + (JUDGED if subject.calls_model() else "")
    else:
        fix = ONE_SEED if seed and not subject.may_vary else _rejection_advice(task, actions, play)
    return Finding("false_zero", f"{scores}. {saw}.", fix)


async def check_solution_in_fork(
    subject: EnvironmentUnderTest, task: Task, actions: Sequence[Action]
) -> Finding | None:
    """Fork the episode before the solution's last action, and finish it in the fork alone."""
    try:
        async with contextlib.AsyncExitStack() as stack:
            parent = await stack.enter_async_context(subject.episode(task))
            await parent.step(*actions[:-1])
            if parent.ended:
                return None
            twin = await stack.enter_async_context(parent.fork())
            await parent.aclose()
            await twin.finish(actions[-1:])
    except Broken as fault:
        return Finding("failure", str(fault), fault.fix)
    except GymError as error:
        return Finding("failure", f"The solution's episode cannot be forked: {error}", LOST_IN_FORK)
    if twin.failure:
        return _failed(subject, "The solution failed in a fork", twin.failure)
    if is_full(twin.success) or subject.env.scores_groups:  # Then one play has no full score.
        return None
    return Finding("false_zero", f"In a fork, the solution scores {twin.success:g}.", LOST_IN_FORK)


async def _check_in_a_group(
    subject: EnvironmentUnderTest, task: Task, actions: Sequence[Action], seed: int
) -> Finding | None:
    """Check that a solution whose score comes from `score_group` beats a reply without one."""
    try:
        scores = await group_successes(subject, task, "two rollouts", [[SHRUG], actions], seed)
    except Broken as fault:
        return Finding("failure", str(fault), fault.fix)
    if not scores or scores[1] > scores[0]:
        return None
    detail = f"In one group, the solution scores {scores[1]:g} and {shown(SHRUG)} {scores[0]:g}."
    return Finding("false_zero", detail, OUTRANKED)


async def check_wrong_solution(
    subject: EnvironmentUnderTest, task: Task, actions: Sequence[Action]
) -> Finding | None:
    who = f"The wrong solution {shown(actions[-1]) if actions else 'with no action'}"
    play = await _attempt(subject, task, actions, 0, who)
    if isinstance(play, Finding):
        return play
    if not is_full(play.success):
        return None
    fix = _unearned_advice(subject, ACCEPTED_ROW if subject.from_data else ACCEPTED)
    return Finding("false_one", f"{who} scores {play.success:g}.", fix)


async def check_empty_reply(subject: EnvironmentUnderTest, task: Task) -> Finding | None:
    play = await _attempt(subject, task, [Action("")], 0, "An empty reply")
    if isinstance(play, Finding):
        return play
    if not is_full(play.success):
        if play.success > 0 and subject.runs_in_containers:
            return Finding("empty_reply", f"An empty reply scores {play.success:g}.", HEAD_START)
        return None
    idle = await _attempt(subject, task, [], 0, "No action")
    fix = idleness_advice(
        subject, replied=not (isinstance(idle, CheckedEpisode) and is_full(idle.success))
    )
    return Finding("empty_reply", f"An empty reply scores {play.success:g}.", fix)


def idleness_advice(subject: EnvironmentUnderTest, *, replied: bool) -> str:
    """Return advice for a full score earned by no action or, if `replied`, by an empty answer."""
    return _unearned_advice(subject, UNEARNED_REPLY if replied else UNEARNED)


async def _wins_again(subject: EnvironmentUnderTest, task: Task, actions: Sequence[Action]) -> bool:
    play = await _attempt(subject, task, actions, 0, "The solution")
    return isinstance(play, CheckedEpisode) and is_full(play.success)


def _unearned_advice(subject: EnvironmentUnderTest, advice: str) -> str:
    if is_full(subject.success(subject.env.reward_defaults)):
        return PAID_BY_DEFAULT
    return advice + (JUDGED if subject.calls_model() else "")


def _rejection_advice(task: Task, actions: Sequence[Action], play: CheckedEpisode) -> str:
    subject = play.subject
    if play.success > 1:
        return OUT_OF_SCALE
    if subject.env.sandboxed:
        if ban := sandbox_advice(str(play.seen[1:])):  # The environment may have caught the error.
            return ban
        if not subject.grades_apart and subject.private_keys(task):
            return NO_PRIVATE
    if len(play.seen) <= len(actions):
        advice = ENDS_EARLY
    else:
        advice = REJECTED_ROW if subject.from_data else REJECTED
    return advice + (JUDGED if subject.calls_model() else "")


async def _attempt(
    subject: EnvironmentUnderTest, task: Task, actions: Sequence[Action], seed: int, who: str
) -> CheckedEpisode | Finding:
    """Return a scored episode, or the failure that it ended in."""
    try:
        play = await subject.played(task, actions, seed)
    except Broken as fault:
        return Finding("failure", str(fault), fault.fix)
    return _failed(subject, f"{who} failed", play.failure) if play.failure else play


def _failed(subject: EnvironmentUnderTest, what: str, failure: Failure) -> Finding:
    otherwise = CORRECT_IT + (BAD_ROW if subject.from_data else "")
    fault = subject.broken(what, failure, otherwise=otherwise)
    return Finding("failure", str(fault), fault.fix)
