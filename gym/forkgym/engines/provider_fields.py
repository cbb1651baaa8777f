"""Picks out the parts of a provider's message that it expects back in later requests.

Gemini refuses a tool call without the signature in its `extra_content`. OpenRouter keeps such
signatures in a message's `reasoning_details`, and DeepSeek demands its `reasoning_content`. Each
provider has its own names, so every unknown field is kept.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

# OpenAI itself refuses some of these in a request.
STANDARD = ("role", "content", "tool_calls", "refusal", "annotations", "audio", "function_call")
REASONING_TEXT = ("reasoning_content", "reasoning")


def provider_fields(
    answer: Mapping[str, Any], earlier: Iterable[Mapping[str, Any]]
) -> dict[str, Any]:
    """Return what `assistant_message` must add to the reply `answer`, which follows `earlier`.

    The text of the reasoning is kept only from the first tool call on. Providers that demand it do
    so from there, and some models without tools refuse it.

    >>> provider_fields({"content": "Hi", "reasoning": "Hm.", "extra_content": {"a": 1}}, [])
    {'extra_content': {'a': 1}}
    """
    calls = answer.get("tool_calls") or ()
    has_called = calls or any(message.get("tool_calls") for message in earlier)
    fields = _without(answer, STANDARD if has_called else STANDARD + REASONING_TEXT)
    if not calls:
        return fields
    fields["tool_calls"] = [
        _without(call, ("id", "type"))
        | {"function": _without(call["function"], ("name", "arguments"))}
        for call in calls
    ]
    return fields


def without_thoughts(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the tool calls alone. The others may hold readable reasoning."""
    return {"tool_calls": fields.get("tool_calls", [])}


def _without(fields: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {k: value for k, value in fields.items() if k not in names and value is not None}
