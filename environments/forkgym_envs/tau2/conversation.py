"""Passes the turn between the policy, the simulated user and the tools, by tau2-bench's rules.

The package's own orchestrator calls the agent, so it could be stepped only from a thread, which a
fork would lose.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypedDict

from forkgym import Action, GymError, Message, ModelError, ModelReply, Observation, ToolCall

STOP_WORDS = ("###STOP###", "###TRANSFER###", "###OUT-OF-SCOPE###")
HARMLESS = "Please go on."
NOT_AN_OBJECT = "Error: The arguments must be a JSON object."

Role = Literal["assistant", "user"]
Ending = Literal[
    "user_stop", "max_steps", "too_many_errors", "agent_error", "rejected_by_user_model"
]


class Call(TypedDict):
    name: str
    arguments: str
    result: str


class Turn(TypedDict):
    """Holds one message of either side. A call whose arguments could not be read is left out."""

    role: Role
    text: str
    calls: list[Call]


class ToolsBroke(Exception):
    """A call left the domain's data in a state that its own code cannot handle."""


class World(Protocol):
    """Holds a domain's data, and runs the tools of both sides."""

    def call(self, role: Role, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Return the tool's result, and whether that is an error."""
        ...

    def sync(self) -> None:
        """Let each side's data follow the changes of the other side."""
        ...


AskUser = Callable[[list[Message], bool], ModelReply]
"""Gets the simulated user's conversation and `may_fail`, as `ask_model` does."""


@dataclass(frozen=True)
class Limits:
    steps: int
    errors: int


class Conversation:
    """Counts a step for each message, and one for the results of a message's calls."""

    def __init__(self, world: World, user_prompt: str, ask_user: AskUser, limits: Limits) -> None:
        self._world, self._ask_user, self._limits = world, ask_user, limits
        self._seen_by_user: list[Message] = [{"role": "system", "content": user_prompt}]
        self._steps = self._errors = 0
        self.turns: list[Turn] = []
        self.ending: Ending | None = None

    def open(self, greeting: str) -> str:
        """Return the user's answer to the agent's fixed greeting."""
        self.turns.append({"role": "assistant", "text": greeting, "calls": []})
        answer = self._tell_user(greeting, by_policy=False)
        if self.ending:
            raise GymError(
                f"The conversation ended ({self.ending}) before the policy's first turn, and the "
                f"simulated user's last words were {answer!r:.200}. Use a stronger model as user."
            )
        return answer

    def play(self, action: Action) -> Observation:
        """Take the policy's turn, and return what it sees next."""
        text = _valid_text(action.text)
        try:
            if action.tool_calls:
                return self._run_calls("assistant", text, action.tool_calls)
            if not text.strip():
                self.ending = "agent_error"
                return "The message was empty, so the conversation has ended."
            self._say("assistant", text)
            return "The conversation has ended." if self.ending else self._tell_user(text)
        except ToolsBroke:
            self.ending = "agent_error"
            return "The tools can no longer be used, so the conversation has ended."

    def _tell_user(self, text: str, *, by_policy: bool = True) -> str:
        """Let the user call its tools until it says something, and return that."""
        self._seen_by_user.append({"role": "user", "content": text})
        while reply := self._next_reply(by_policy):
            self._seen_by_user.append(reply.message)
            if not reply.tool_calls:
                if not reply.text.strip():
                    raise GymError("The simulated user said nothing. Check its model and request.")
                if any(word in reply.text for word in STOP_WORDS):
                    self.ending = "user_stop"
                self._say("user", reply.text)
                return reply.text
            self._seen_by_user += self._run_calls("user", reply.text, reply.tool_calls)
            if self.ending:
                break
        return "The conversation has ended."

    def _next_reply(self, by_policy: bool) -> ModelReply | None:
        """Return None if the policy's words, and nothing else, keep the user's model from replying.

        A failure would let the policy avoid a zero by overflowing that model's context.
        """
        try:
            return self._ask_user(self._seen_by_user, by_policy)
        except ModelError as error:
            if error.fault != "rejected":
                raise
        harmless = {"role": "user", "content": HARMLESS}
        self._ask_user([harmless if m["role"] == "user" else m for m in self._seen_by_user], False)
        self.ending = "rejected_by_user_model"
        return None

    def _say(self, role: Role, text: str) -> None:
        self.turns.append({"role": role, "text": text, "calls": []})
        self._count_steps(1)

    def _run_calls(self, role: Role, text: str, calls: Sequence[ToolCall]) -> list[Message]:
        turn: Turn = {"role": role, "text": text, "calls": []}
        self.turns.append(turn)
        self._world.sync()
        results: list[Message] = []
        for call in calls:
            result, failed, name = NOT_AN_OBJECT, True, _valid_text(call.name)
            if (arguments := _valid_arguments(call.arguments)) is not None:
                result, failed = self._world.call(role, name, json.loads(arguments))
                turn["calls"].append({"name": name, "arguments": arguments, "result": result})
            self._errors += failed
            results.append({"role": "tool", "content": result, "tool_call_id": call.id})
        self._count_steps(2)
        return results

    def _count_steps(self, count: int) -> None:
        """Apply the limits. As in the package, they override a stop in the same step."""
        self._world.sync()
        self._steps += count
        if self._steps >= self._limits.steps:
            self.ending = "max_steps"
        if self._errors >= self._limits.errors:
            self.ending = "too_many_errors"


def _valid_text(text: str) -> str:
    """Replace any lone surrogate, which the package's messages cannot hold."""
    return text.encode(errors="replace").decode()


def _valid_arguments(text: str) -> str | None:
    """Return a JSON object as valid text, or None if `text` holds no such object."""
    try:
        arguments = json.loads(text)
        encoded = _valid_text(json.dumps(arguments, ensure_ascii=False))
    except (ValueError, RecursionError):
        return None
    return encoded if isinstance(arguments, dict) else None
