"""Defines what one turn exchanges: the policy's action, and the step that answers it.

Like `environment.py`, which offers these names too, this module uses only the standard library.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from forkgym.delegation import Delegation, SubagentResult

Message = dict[str, Any]
Observation = str | list[Message]

MAIN_AGENT = "main"


@dataclass(frozen=True)
class ToolCall:
    """Holds a call as the model wrote it. `arguments` is text, and may not be valid JSON."""

    name: str
    arguments: str
    id: str = ""


@dataclass(frozen=True)
class Action:
    """Holds what the assistant said and called in one turn."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    _: KW_ONLY
    agent: str = field(default=MAIN_AGENT, repr=False)
    """This is `main`, or the name of a sub-agent, such as `main.1`."""
    results: tuple[SubagentResult, ...] | None = field(default=None, repr=False)
    """If set, the action has been played before, and this answers its `Step.delegation`."""


@dataclass(frozen=True)
class Step:
    """Answers an action. `done` marks a natural end, and `truncated` an end at some limit."""

    observation: Observation
    done: bool = False
    _: KW_ONLY
    truncated: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)
    reward: float | None = None
    """This rewards the action alone. It is not added to what `Environment.reward` returns."""
    player: str | None = None
    """This one of `Environment.players` gets the observation and acts next.

    By default the same player goes on. Tool results always go to the player that called the tools.
    """
    delegation: Delegation | None = None
    """This asks for sub-agents in place of an observation. `step` then gets the action again."""
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None
    """These replace the episode's tools from now on. Each is a schema, or a method in `tools`."""
