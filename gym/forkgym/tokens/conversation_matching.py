"""Finds the earlier call that a request continues, for an agent that keeps its own history."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from forkgym.images.parts import image_urls
from forkgym.tokens.call_tree import ModelCall
from forkgym.tokens.prompt_building import Messages, PromptBuilder, arguments_of, text_of


@dataclass(frozen=True, eq=False, repr=False)
class Exchange:
    """A call as the agent saw it. `messages` follow those of `parent`, and end with the reply."""

    parent: Exchange | None
    prompter: PromptBuilder
    messages: Messages
    call: ModelCall

    def conversation(self) -> list[dict[str, Any]]:
        """Return every message up to this reply, in the form that a rollout stores."""
        exchanges = [self]
        while parent := exchanges[-1].parent:
            exchanges.append(parent)
        return [
            _for_rollout(message) for exchange in exchanges[::-1] for message in exchange.messages
        ]


class Exchanges:
    """All exchanges of one recording, indexed by the exchange that each continues."""

    def __init__(self, exchanges: Iterable[Exchange] = ()) -> None:
        self.in_order: list[Exchange] = []
        self._children: dict[Exchange | None, list[Exchange]] = {}
        for exchange in exchanges:
            self.add(exchange)

    def add(self, exchange: Exchange) -> None:
        self.in_order.append(exchange)
        self._children.setdefault(exchange.parent, []).append(exchange)

    def continued_by(
        self, prompter: PromptBuilder, messages: Messages
    ) -> tuple[Exchange | None, int]:
        """Return the exchange that `messages` continue, and how many of the messages it covers.

        That is the one whose conversation is the longest prefix of `messages`. Of several that
        match equally, the one whose tool call ids the agent sent back wins, and otherwise the
        latest.
        """
        best, best_rank = None, (0, 0, 0)
        # An exchange has the prompter of its parent, so only the roots' need comparing.
        roots = self._children.get(None, ())
        pending = [(root, 0, 0) for root in roots if root.prompter == prompter]
        while pending:
            exchange, start, known_ids = pending.pop()
            end = start + len(exchange.messages)
            if end <= len(messages) and all(map(_is_echo, messages[start:end], exchange.messages)):
                known_ids += _call_ids(messages[end - 1]) == _call_ids(exchange.messages[-1])
                if (rank := (end, known_ids, exchange.call.number)) > best_rank:
                    best, best_rank = exchange, rank
                pending += [(later, end, known_ids) for later in self._children.get(exchange, ())]
        return best, best_rank[0]


def _for_rollout(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return the message as text apart from its images, and without lone surrogates.

    UTF-8 cannot hold a lone surrogate, so the rollout could not be stored with one.
    """
    content = message["content"] if image_urls(message) else text_of(message)
    if isinstance(content, str) and message.keys() == {"role", "content"}:
        return {**message, "content": content.encode(errors="replace").decode()}
    text = json.dumps({**message, "content": content}, ensure_ascii=False)
    plain: dict[str, Any] = json.loads(text.encode(errors="replace"))
    for function in (call["function"] for call in plain.get("tool_calls", ())):
        if not isinstance(arguments := function.get("arguments", ""), str):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return plain


def _is_echo(sent: Mapping[str, Any], known: Mapping[str, Any]) -> bool:
    """Return whether `sent` is the `known` message, sent back unedited.

    Agents often drop a reply's thinking, strip its text and reformat its arguments. None of those
    counts as an edit, and neither does sending the same text as parts.
    """
    if sent == known:
        return True
    if sent["role"] != "assistant" or known["role"] != "assistant":
        return _as_rendered(sent) == _as_rendered(known)
    thinking = (sent.get("reasoning_content") or "").strip()
    return (
        text_of(sent).strip() == text_of(known).strip()
        and image_urls(sent) == image_urls(known)
        and thinking in ("", (known.get("reasoning_content") or "").strip())
        and _functions(sent) == _functions(known)
    )


def _as_rendered(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, str) or all(part.get("type") == "text" for part in content):
        return {**message, "content": text_of(message)}
    return message


def _functions(message: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(c["function"]["name"], arguments_of(c)) for c in message.get("tool_calls") or ()]


def _call_ids(message: Mapping[str, Any]) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls") or ()]
