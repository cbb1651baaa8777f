"""Finds what went wrong in the rollouts that earned nothing.

A cause is only something that happened in such a rollout. So that a reader can judge it, each one
is also counted in the rollouts that did earn a reward.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.analysis.diagnosis import advice
from forkgym.analysis.diagnosis.error_messages import NO_ACTION, error_in, text_of, without_numbers
from forkgym.analysis.diagnosis.examples import CommonMessages, example_of
from forkgym.endings import StopReason
from forkgym.environment import Message
from forkgym.records import MAIN_AGENT, env_reward, is_solved

REPEATS = 3
ANSWERED = "reward/answered"
LIMITS = (
    StopReason.MAX_TURNS,
    StopReason.MAX_TOKENS,
    StopReason.CONTEXT_LENGTH,
    StopReason.TRUNCATED,
)
INCIDENT_CAUSES = {
    **{
        name: name
        for name in ("unreadable_call", "no_action", "step_timeout", "rollout_timeout", "timeout")
    },
    **{name: name for name in ("memory", "disk", "grade_timeout", "ungraded", "subagent_limit")},
    **dict.fromkeys(("crash", "error", "unrestorable"), "crash"),
    **dict.fromkeys(
        ("grade_memory", "run_apart_timeout", "run_apart_memory", "run_apart_flood"), "grader_limit"
    ),
}


class ZeroRewards:
    """Accumulates scored rollouts. One is a zero if it is unsolved and its reward is 0 or less."""

    def __init__(self, min_reward: float | None = None) -> None:
        self._min_reward = min_reward
        self._scored = self._zeros = 0
        self._causes: Counter[str] = Counter()
        self._causes_in_others: Counter[str] = Counter()
        self._examples: dict[str, dict[str, Any]] = {}
        self._errors, self._errors_in_others = CommonMessages(), CommonMessages()

    def add(self, group: Mapping[str, Any]) -> None:
        for member, rollout in enumerate(group["rollouts"]):
            if rollout["failure"]:
                continue
            self._scored += 1
            example, played = example_of(group, member), _played_messages(rollout)
            errors = _distinct_errors(rollout, answers := _errors_in(played))
            causes = set(_causes(group, rollout, played, answers))
            if errors and not causes & {"only_errors", "no_call"}:
                causes.add("errors")
            is_zero = env_reward(rollout) <= 0 and not is_solved(rollout, self._min_reward)
            for error in errors:
                (self._errors if is_zero else self._errors_in_others).add(error, example)
            if not is_zero:
                self._causes_in_others.update(causes)
                continue
            self._zeros += 1
            for cause in causes or ["unexplained"]:
                self._causes[cause] += 1
                self._examples.setdefault(cause, example)

    def summary(self) -> dict[str, Any]:
        """Return the causes, commonest first. A rollout may have several."""
        found = (cause for cause in advice.CAUSES if self._causes[cause])
        return {
            "rollouts": self._zeros,
            "scored": self._scored,
            "causes": [
                {
                    "cause": cause,
                    "rollouts": self._causes[cause],
                    "rewarded": self._causes_in_others[cause],
                    "example": self._examples[cause],
                    **advice.CAUSES[cause]._asdict(),
                }
                for cause in sorted(found, key=lambda cause: -self._causes[cause])
            ],
            "errors": [
                {
                    **row,
                    "rewarded": self._errors_in_others.count(row["message"]),
                    "advice": advice.for_error(row["message"]),
                }
                for row in self._errors.commonest()
            ],
        }


def _causes(
    group: Mapping[str, Any],
    rollout: Mapping[str, Any],
    played: list[Message],
    answers: list[str | None],
) -> Iterator[str]:
    """`answers` has the error, or None, of each observation in `played`."""
    incidents, stop_reason = Counter(rollout.get("incidents", {})), rollout["stop_reason"]
    replies = [message for message in played if message["role"] == "assistant"]
    found = {cause for name, cause in INCIDENT_CAUSES.items() if incidents[name]}
    yield from found - ({"ungraded"} if found & {"grade_timeout", "grader_limit"} else set())
    # These two limits cut the last reply, whatever max_tokens is.
    if incidents["cut_off"] > (stop_reason in (StopReason.MAX_TOKENS, StopReason.CONTEXT_LENGTH)):
        yield "cut_off"
    # A reply that was cut off, and an episode that got the default rewards, lack an answer anyway.
    elif rollout["rewards"].get(ANSWERED) == 0 and stop_reason == StopReason.DONE and not found:
        yield "no_answer"
    if not (incidents["unreadable_call"] or _has_called(rollout, replies)):
        was_told = answers and all(NO_ACTION.match(answer or "") for answer in answers)
        # An environment that offers a tool may also take its action as a block of code.
        is_prose = replies and not any("```" in text_of(reply) for reply in replies)
        if was_told or (group.get("tools") and is_prose):
            yield "no_call"
    # A rollout that gets nowhere always ends at some limit, and a higher one would not help.
    if stop_reason in LIMITS:
        last = [*map(_wording, replies[-REPEATS:])]
        if len(answers) > 1 and all(answers):
            yield "only_errors"
        elif len(last) == REPEATS and last.count(last[0]) == REPEATS:
            yield "repeated_reply"
        else:
            yield str(stop_reason)


def _has_called(rollout: Mapping[str, Any], replies: list[Message]) -> bool:
    return any(turn.get("tool_names") for turn in rollout.get("turns", ())) or any(
        reply.get("tool_calls") for reply in replies
    )


def _wording(reply: Message) -> object:
    return text_of(reply), [call["function"] for call in reply.get("tool_calls") or ()]


def _played_messages(rollout: Mapping[str, Any]) -> list[Message]:
    """Return the main conversation from the policy's first reply, after examples and a prefix."""
    messages: list[Message] = rollout["messages"]
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    # The replies of an outside agent need not be turns.
    if "agent" not in rollout.get("timings", {}):
        turns = sum(turn["agent"] == MAIN_AGENT for turn in rollout.get("turns", ()))
        replies = replies[-turns:]
    return messages[replies[0] :] if replies else []


def _errors_in(messages: list[Message]) -> list[str | None]:
    return [error_in(message) for message in messages if message["role"] != "assistant"]


def _distinct_errors(rollout: Mapping[str, Any], answers: list[str | None]) -> list[str]:
    """Return each error once, from the main agent's `answers` and from the other agents."""
    found = list(answers)
    for agent in rollout.get("agents", ())[1:]:
        found += _errors_in(_played_messages({"messages": agent["messages"]}))
    errors: dict[str, str] = {}
    for error in filter(None, found):
        errors.setdefault(without_numbers(error), error)
    return list(errors.values())
