"""Scores an episode's calls against the gold calls, turn by turn, with BFCL's own comparisons."""

from __future__ import annotations

from collections.abc import Sequence

from forkgym import Task
from forkgym_envs.bfcl.simulated_apis import Call, SimulatedApis


def rewards(task: Task, played: Sequence[Sequence[Call]]) -> dict[str, float]:
    """Score the calls that the model made in each user turn that it reached."""
    from bfcl_eval.eval_checker.multi_turn_eval import multi_turn_checker as checker

    gold_turns = task.private["gold"]
    ours, gold = SimulatedApis(task.data), SimulatedApis(task.data)
    outputs: list[str] = []
    passed = 0
    for number, (calls, gold_calls) in enumerate(zip(played, gold_turns, strict=False)):
        outputs += [ours.run(*call) for call in calls]
        expected = [gold.run(*call) for call in gold_calls]
        if not gold_calls:  # What the model did here shows only in a later turn's state.
            continue
        if not (
            calls
            and checker.state_checker(ours.by_name, gold.by_name)["valid"]
            and checker.response_checker(outputs, expected, number)["valid"]
        ):
            break
        passed += 1
    checked = sum(map(bool, gold_turns))
    solved = passed == checked and len(played) == len(gold_turns)
    return {"reward/success": float(solved), "reward/progress": passed / checked}
