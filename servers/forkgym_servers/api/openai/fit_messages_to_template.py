"""Fits what a harness sends to what the model's chat template can show.

Harnesses are written for hosted models, which take any order of roles and have settings for their
thinking. A chat template may have neither.
"""

from __future__ import annotations

import functools
import logging
from typing import Any, NamedTuple

from forkgym.tokens.template_traits import Message, TemplateTraits

log = logging.getLogger("forkgym")


class Hints(NamedTuple):
    """How a request would like the model to think and write. None leaves that to the template."""

    thinking: bool | None = None
    effort: str | None = None
    budget: int | None = None
    verbosity: str | None = None


# Each hint has the names that templates know it by, and two values that they would tell apart.
VARIABLES: dict[str, tuple[tuple[str, ...], tuple[Any, Any]]] = {
    "thinking": (("enable_thinking", "thinking"), (True, False)),
    "effort": (("reasoning_effort",), ("low", "high")),
    "budget": (("thinking_budget",), (512, 8192)),
    "verbosity": (("verbosity",), ("low", "high")),
}


def template_variables(hints: Hints, traits: TemplateTraits) -> dict[str, Any]:
    """Return the hints as variables of the template, and warn of each that it has none for."""
    if hints.effort == "none":
        hints = hints._replace(effort=None, thinking=False)
    variables: dict[str, Any] = {}
    for hint, value in hints._asdict().items():
        if value is None:
            continue
        names, probes = VARIABLES[hint]
        read = {n: value for n in names if traits.reads(n, *probes) and traits.accepts(n, value)}
        if not read and (value is not False or traits.thought_key):
            warn_once(
                f"A request sets the model's {hint}. That has no effect, because the chat template "
                f"has no variable {' or '.join(names)}, or does not know the value."
            )
        variables |= read
    return variables


@functools.cache
def warn_once(message: str) -> None:
    """Tell the operator of an option that is accepted but not applied. It must quote no request."""
    log.warning(message)


def with_shown_roles(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Turn a later system message into the user's, and join neighbours, if the template needs it.

    No message moves across a reply, so a longer conversation still begins with the shorter one.
    """
    shown: list[Message] = []
    for message in messages:
        role, previous = message["role"], shown[-1]["role"] if shown else None
        if role == "system" and shown and not traits.shows_later_system:
            role = "system" if previous == "system" else "user"
            must_join = role == previous
        else:
            must_join = role == previous == "user" and not traits.shows_repeated_user
        if must_join:
            message = message | {"content": _joined(shown.pop(), message)}
        shown.append(message | {"role": role})
    return shown


def _joined(first: Message, second: Message) -> str | list[Message]:
    contents = [content for message in (first, second) if (content := message.get("content"))]
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    return [
        part
        for content in contents
        for part in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]
