"""Checks that an environment runs, scores as it should, and survives what a model may write."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable

from forkgym.checking import group_scores, solution_grading
from forkgym.checking.environment_under_test import Broken, EnvironmentUnderTest, NotApplicable
from forkgym.checking.error_advice import CORRECT_IT, Failure
from forkgym.checking.sample_actions import SHRUG, Tools, shown
from forkgym.environment import Action, Task, overrides

MAX_SHOWN = 3

NO_TASKS = "Return at least one Task from tasks() for this split, or choose another with --split."
NO_STEP = (
    "Correct the error above. step() gets an Action, with the reply in .text and its calls in "
    ".tool_calls."
)
TOO_EARLY = (
    "The reward may be asked for at any turn, even before the first action. Correct the error "
    "above, and set in reset() all that {method}() reads."
)
UNSCORED = (
    "Correct the error above, so that {method}() can score any reply, also one without an answer."
)
LEFT_OUT = (
    "An exception is a failure, which is left out of training, so the model would go unpunished."
)
UNDONE = (
    "In a sandbox, an exception undoes the step, and tells the model that it broke the environment."
)
HUGE_HINT = "Look at an action's length before you parse it."
DIGITS_HINT = (
    "A model that is stuck on a digit writes these. Limit the length before int() or float()."
)


async def resets(subject: EnvironmentUnderTest) -> None:
    if not subject.tasks:
        raise Broken(f"The split {subject.split} has no tasks.", NO_TASKS)
    for task in subject.tasks:
        for seed in (0, 2**32 - 1):
            try:
                async with subject.episode(task, seed) as play:
                    await subject.inherited.watch(play.instance)
            except Broken as fault:
                if seed:
                    fault.fix += f" It worked with seed 0 and failed with {seed}."
                raise
    subject.connects_in_reset = bool(subject.connections.addresses())


async def steps(subject: EnvironmentUnderTest) -> None:
    """Check that `step` accepts some action. The checks of bad actions cover the rest."""
    task, faults = subject.tasks[0], []
    for action in (action for script in subject.scripts(task) for action in script):
        async with subject.episode(task) as play:
            await play.step(action)
        if not (error := play.step_error or play.lost_step):
            return
        what = f"Every action failed, such as {shown(action)}"
        faults.append(
            subject.broken(what, error, NO_STEP if error.method == "step" else CORRECT_IT)
        )
    raise faults[0]


async def rewards(subject: EnvironmentUnderTest) -> None:
    for task in subject.tasks:
        async with subject.episode(task) as play:
            await play.score()
            when, fix = "before its first action", UNSCORED if subject.grades_apart else TOO_EARLY
            for turn, action in enumerate(subject.solution(task), 1):
                if not play.reward_error:
                    await play.finish([action])
                    when, fix = f"after turn {turn} of its solution", UNSCORED
        if not play.reward_error:
            if play.rewards and math.isclose(play.success, 1):
                subject.solved.add(task.id)
            play, when, fix = await subject.played(task, [SHRUG]), f"after {shown(SHRUG)}", UNSCORED
        if error := play.reward_error:
            raise subject.broken(f"Task {task.id!r} cannot be scored {when}", error, fix)
    if subject.env.scores_groups:
        await group_scores.scores_any_group(subject)


async def solution(subject: EnvironmentUnderTest) -> None:
    for task in subject.tasks:
        async for where, finding in _reference_findings(subject, task):
            if finding:
                raise Broken(f"In task {task.id!r}{where}: {finding.detail}", finding.fix)
    if any(map(subject.solution, subject.tasks)):
        return
    if overrides(subject.env.cls, "solution"):
        raise NotApplicable("solution() gives none for these tasks.")
    raise NotApplicable("It has none. Define solution(task) to prove that it can be won.")


async def doing_nothing(subject: EnvironmentUnderTest) -> None:
    for task in subject.tasks:
        for actions in ([], [Action("")], [SHRUG]):
            play = await subject.played(task, actions)
            solves = actions and actions == subject.solution(task)
            if play.rewards and solution_grading.is_full(play.success) and not solves:
                what = shown(actions[0]) if actions else "no action at all"
                fix = solution_grading.idleness_advice(subject, replied=bool(actions))
                raise Broken(f"Task {task.id!r} scores {play.success:g} for {what}.", fix)


async def survives(
    actions: Callable[[Tools], list[Action]], subject: EnvironmentUnderTest, hint: str = ""
) -> None:
    """Try each action as the first one, and in place of the solution's last one."""
    task, problems, fixes = subject.tasks[0], [], []
    for lead in dict.fromkeys([(), tuple(subject.solution(task)[:-1])]):
        before = await subject.played(task, lead)
        for action in actions(subject.env.first_tools(task)) if not before.step_error else ():
            if error := (await subject.played(task, [*lead, action])).failure:
                await _rule_out_a_bad_row(subject, task, error)
                problems.append(f"Turn {len(lead) + 1}, {shown(action)}: {error}")
                fixes.append(_survival_advice(subject, action, error, hint))
            if len(problems) == MAX_SHOWN:
                break
        if problems:
            raise Broken("\n".join(problems), " ".join(dict.fromkeys(fixes)))


async def _rule_out_a_bad_row(subject: EnvironmentUnderTest, task: Task, error: Failure) -> None:
    """Skip the check if grading a well-formed attempt at the row fails in the same way."""
    if not subject.from_data or error.method != "grade":
        return
    references = subject.references[task.id]
    attempt = references.solution or next(iter(references.wrong_solutions), [])
    if attempt and str((await subject.played(task, attempt)).failure) == str(error):
        raise NotApplicable(
            f"Task {task.id!r} cannot be graded for a well-formed reply either. Correct or remove "
            "its row, and check again."
        )


async def _reference_findings(
    subject: EnvironmentUnderTest, task: Task
) -> AsyncIterator[tuple[str, solution_grading.Finding | None]]:
    references = subject.references[task.id]
    for finding in solution_grading.reference_errors(subject, references):
        if finding.cause != "doubted" or not subject.from_data:  # The audit lists such rows.
            yield "", finding
    for seed in (0, 1) if references.solution else ():
        found = await solution_grading.check_solution(subject, task, references.solution, seed)
        yield f", with seed {seed}", found
    for attempt in references.wrong_solutions:
        yield "", await solution_grading.check_wrong_solution(subject, task, attempt)


def _survival_advice(
    subject: EnvironmentUnderTest, action: Action, error: Failure, hint: str
) -> str:
    if error.method == "grade":
        remedy = "In grade(), let such evidence score nothing, or raise forkgym.Ungradable."
    elif error.method != "step":
        remedy = "In {method}(), let such an action score nothing."
    elif action.tool_calls:
        remedy = "Answer the call with an observation. In a tool, raise forkgym.ToolError."
    else:
        remedy = "Answer such an action with an observation."
    undone = subject.env.sandboxed and error.method == "step"
    own_logic = f"{hint} {remedy} {UNDONE if undone else LEFT_OUT}".strip()
    advice = error.advice(sandboxed=subject.env.sandboxed, otherwise=own_logic)
    return f"{hint} {advice}".strip() if error.kind else advice
