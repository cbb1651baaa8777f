"""Defines how an environment asks for sub-agents, and what it hears back.

A step does not block while its sub-agents work. It returns a `Delegation`, each action of a
sub-agent is then a step of its own, and one more step brings the results. An episode therefore
stays a plain list of steps, which every runtime can time, undo, fork and replay.

This module uses only the standard library, as `environment` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

WORLDS = ("shared", "fork")
FINISHED, KEPT = "finished", "kept"
STOPPED_WAITING = "This action was stopped while it waited for sub-agents."


@dataclass(frozen=True)
class Subagent:
    """Describes an agent that the run's model plays in a conversation of its own."""

    prompt: str | list[dict[str, Any]]
    """This is all that it knows: a text, or a system message and a user message."""
    _: KW_ONLY
    world: Literal["shared", "fork"] = "shared"
    """It acts in its parent's episode, or in a fork that is thrown away unless it is kept."""
    tools: Sequence[str] | None = None
    """It may call the tools with these names. By default, it may call all of them."""
    action_marker: str | None = None
    """A reply is played if it calls a tool or contains this text. Any other reply is the result."""


@dataclass(frozen=True)
class SubagentResult:
    """Tells a parent how one sub-agent ended, or whether its fork was kept."""

    agent: str
    text: str
    """This is the sub-agent's last reply, or the reason why a request was not met."""
    outcome: str
    """This is `finished` or `kept` if all went well. Otherwise it names the limit or the cause."""


@dataclass(frozen=True)
class Delegation:
    """Asks for sub-agents, which run at once. A tool returns it, or a `Step` holds it."""

    subagents: Sequence[Subagent] = ()
    _: KW_ONLY
    keep: Sequence[str] = ()
    """The forks of these earlier sub-agents are kept first, in this order."""
    then: Callable[[Sequence[SubagentResult]], Any] | None = None
    """This method of the environment gets the results, and returns in the tool's place."""


def describe(results: Sequence[SubagentResult]) -> str:
    r"""Return what a tool answers if its `Delegation` has no `then`.

    >>> describe([SubagentResult("main.1", "4", "finished"), SubagentResult("main.2", "", "kept")])
    '[main.1: finished]\n4\n\n[main.2: kept]'
    """
    texts = (f"[{result.agent}: {result.outcome}]\n{result.text}".strip() for result in results)
    return "\n\n".join(texts) or "No sub-agent was asked for."
