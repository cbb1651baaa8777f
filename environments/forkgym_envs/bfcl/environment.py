"""Defines the BFCL environment. The service can import this module without `bfcl_eval`."""

from __future__ import annotations

import importlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forkgym import Action, Environment, GymError, Message, Step, Task, ToolCall
from forkgym_envs.bfcl import dataset_reader, grading
from forkgym_envs.bfcl.simulated_apis import API_NAMES, Call, SimulatedApis, api_class

VERSION = "2026.3.23"
MAX_STEPS_IN_A_TURN = 20
UNREADABLE = "No call was run, because the arguments of one are not a JSON object."


class Bfcl(Environment):
    """The multi-turn sets of the Berkeley Function Calling Leaderboard, on simulated APIs."""

    reward_defaults = {"reward/success": 0.0, "reward/progress": 0.0}
    splits = ("base", "miss_func", "miss_param", "long_context")
    # An argument can make an API compute for hours, and some APIs change their modules' globals.
    isolation = "sandbox"
    # The package's own requirements, which include torch, serve its other sets.
    requirements = ("--no-deps", f"bfcl-eval=={VERSION}", "mpmath==1.3.0")

    @dataclass
    class Options:
        """There are none, so that every score is comparable with the leaderboard's."""

    def tasks(self, split: str) -> list[Task]:
        return dataset_reader.tasks(split)

    @classmethod
    def task_from(cls, task_id: str, row: Mapping[str, Any]) -> Task:
        raise GymError("bfcl serves only its official tasks. Drop --data, and choose a --split.")

    def tools_for(self, task: Task) -> list[dict[str, Any]]:
        return list(task.data["tools"])

    def solution(self, task: Task) -> list[Action]:
        """Make each turn's gold calls in one reply, since some are more than a turn's steps."""
        actions, ids = [], (f"call_{number}" for number in itertools.count())
        for gold in task.private["gold"]:
            if calls := tuple(ToolCall(name, json.dumps(a), next(ids)) for name, a in gold):
                actions.append(Action(tool_calls=calls))
            actions.append(Action("That is all I can do for now."))
        return actions

    def wrong_solutions(self, task: Task) -> list[list[Action]]:
        return [[action for action in self.solution(task) if not action.tool_calls]]

    @classmethod
    def summarize(cls, split: str, rewards: Mapping[str, Any]) -> dict[str, float | str]:
        return {"BFCL's version": VERSION}

    def warm(self, zygote: str) -> None:
        importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker")
        for name in API_NAMES:
            api_class(name)

    def reset(self, task: Task, seed: int) -> list[Message]:
        self._apis, self._turns = SimulatedApis(task.data), task.data["turns"]
        self._tools = [*task.data["tools"]]
        self._played: list[list[Call]] = [[]]
        self._steps_in_turn = 0
        return list(self._turns[0]["messages"])

    def step(self, action: Action) -> Step:
        calls = _parsed(action.tool_calls)
        if not calls:
            return self._next_turn([_result(call, UNREADABLE) for call in action.tool_calls])
        outputs = [self._apis.run(*call) for call in calls]
        self._played[-1] += calls
        self._steps_in_turn += 1
        results = list(map(_result, action.tool_calls, outputs))
        return Step(results, truncated=self._steps_in_turn > MAX_STEPS_IN_A_TURN)

    def replayable(self, action: Action, step: Step) -> bool:
        return True

    def evidence(self) -> list[list[Call]]:
        return self._played

    def grade(self, task: Task, evidence: Any) -> dict[str, float]:
        return grading.rewards(task, evidence)

    def _next_turn(self, results: list[Message]) -> Step:
        """End the user's turn, as any reply without a readable call does."""
        if len(self._played) == len(self._turns):
            return Step(results or "The user has nothing more to ask.", done=True)
        turn = self._turns[len(self._played)]
        self._played.append([])
        self._steps_in_turn = 0
        self._tools += turn["new_tools"]
        return Step([*results, *turn["messages"]], tools=self._tools if turn["new_tools"] else None)


def _parsed(calls: Sequence[ToolCall]) -> list[Call]:
    """Return the calls with their arguments parsed, or none at all if one cannot be."""
    try:
        parsed = [(call.name, json.loads(call.arguments.strip() or "{}")) for call in calls]
    except (ValueError, RecursionError):
        return []
    return parsed if all(isinstance(arguments, dict) for _, arguments in parsed) else []


def _result(call: ToolCall, content: str) -> Message:
    return {"role": "tool", "tool_call_id": call.id, "content": content}
