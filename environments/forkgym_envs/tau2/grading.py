"""Gives a finished conversation the reward that tau2-bench's `evaluate_simulation` gives it.

That function builds the domain three times and hashes the gold state for every conversation. Here
the gold state is hashed once for a task, and the package's own checks do the rest.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

from tau2.data_model.message import AssistantMessage, ToolCall, ToolMessage, UserMessage
from tau2.evaluator import evaluator_nl_assertions
from tau2.evaluator.evaluator_action import ActionEvaluator
from tau2.evaluator.evaluator_communicate import CommunicateEvaluator

from forkgym import Message, Ungradable
from forkgym_envs.tau2.conversation import Turn
from forkgym_envs.tau2.domain import Domain


class Grader:
    """Grades the conversations of one task. Its `reward_basis` lists the parts that count."""

    def __init__(self, domain: str, task: Any) -> None:
        self._task, criteria = task, task.evaluation_criteria
        self._basis = {part.value for part in criteria.reward_basis} if criteria else set()
        if criteria and criteria.actions is None and criteria.env_assertions is None:
            self._basis -= {"DB", "ENV_ASSERTION"}
        self._gold = self._gold_hashes(domain) if "DB" in self._basis else None
        self.statements: list[str] = []
        """A judge must find each of these true of the conversation."""
        if "NL_ASSERTION" in self._basis:
            self.statements = criteria.nl_assertions or []

    def passes_checks(self, untouched: Domain, turns: Sequence[Turn]) -> bool:
        """Return whether all parts that need no judge are met. This changes `untouched`."""
        messages = _package_messages(turns)
        for part, evaluator in (("ACTION", ActionEvaluator), ("COMMUNICATE", CommunicateEvaluator)):
            if part in self._basis and not evaluator.calculate_reward(self._task, messages).reward:
                return False
        try:
            untouched.set_up(self._task, messages)
            if self._gold and untouched.hashes() != self._gold:
                return False
        except Exception as error:
            raise Ungradable(f"The calls left data that cannot be read: {error!r:.200}") from None
        if "ENV_ASSERTION" not in self._basis:
            return True
        check = untouched.environment.run_env_assertion
        assertions = self._task.evaluation_criteria.env_assertions or ()
        return all(check(each, raise_assertion_error=False) for each in assertions)

    def judge_request(self, turns: Sequence[Turn]) -> list[Message]:
        """Return the messages that the package would send to its judge."""
        sent: list[Message] = []

        def capture(*, messages: Sequence[Any], **_: object) -> SimpleNamespace:
            sent.extend({"role": each.role, "content": each.content} for each in messages)
            return SimpleNamespace(content="{}")

        with mock.patch.object(evaluator_nl_assertions, "generate", capture):
            evaluator = evaluator_nl_assertions.NLAssertionsEvaluator
            evaluator.evaluate_nl_assertions(_package_messages(turns), self.statements)
        return sent

    def _gold_hashes(self, name: str) -> tuple[str | None, str | None]:
        gold = Domain(name)
        gold.set_up(self._task)
        for action in self._task.evaluation_criteria.actions or ():
            with contextlib.suppress(Exception):  # Some gold actions are meant to be refused.
                gold.environment.make_tool_call(action.name, action.requestor, **action.arguments)
        return gold.hashes()


def _package_messages(turns: Sequence[Turn]) -> list[Any]:
    messages = []
    for turn in turns:
        role = turn["role"]
        calls = [
            ToolCall(name=call["name"], arguments=json.loads(call["arguments"]), requestor=role)
            for call in turn["calls"]
        ]
        kind = AssistantMessage if role == "assistant" else UserMessage
        messages.append(kind(role=role, content=turn["text"] or None, tool_calls=calls or None))
        messages += [
            ToolMessage(id="", role="tool", content=call["result"], requestor=role)
            for call in turn["calls"]
        ]
    return messages
