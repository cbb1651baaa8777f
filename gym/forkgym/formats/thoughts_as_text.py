"""Reads and writes a thought as text, where there are no token ids and no tokenizer."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.formats.base import Format
from forkgym.formats.marked_text import MarkedCodec
from forkgym.formats.protocol import ReplyOptions
from forkgym.formats.registry import FORMATS, candidates, find_format

MATCHED_CHARACTERS = 50
"""This much of a thought is looked for in the text of the tokens."""


@functools.cache
def text_format(name: str) -> Format:
    """Return the named format, for a vocabulary of characters with no control token."""
    # Mistral's format takes its thought's markers from the template, so this stands in for one.
    return find_format(name)(MarkedCodec(_characters, ()), "[THINK]")


def split_thought(text: str, name: str | None) -> dict[str, Any] | None:
    """Return the message in a reply that begins with a thought, or None if it does not.

    The format `name` is tried first. The others follow, because a server may have rewritten the
    thought in its own tags.

    >>> split_thought("[THINK]Two and two.[/THINK]4", None)
    {'role': 'assistant', 'content': '4', 'reasoning_content': 'Two and two.'}
    """
    for family in map(text_format, filter(None, [name, *(each.name for each in FORMATS)])):
        if text.lstrip().startswith(family.thought[0]):
            reader = family.reader(ReplyOptions())
            reader.read([*map(ord, text)], last=True)
            return reader.message()
    return None


def format_that_wrote(replies: Sequence[Mapping[str, Any]], sampled: str) -> Format | None:
    """Return the built-in or installed format whose markers enclose a thought of these `replies`.

    `sampled` is the text of their tokens. A thought that was cut off has no closing marker, and a
    model may leave out the opening `<think>`.
    """
    thoughts = [reply["reasoning_content"] for reply in replies]
    is_any_closed = any(reply.get("content") or reply.get("tool_calls") for reply in replies)
    default = text_format("hermes")
    for family in [*(each for each in _known_formats() if each.thought != Format.thought), default]:
        opening, closing = family.thought
        if opening not in sampled or (is_any_closed and closing not in sampled):
            continue
        if any(_follows(opening, thought[:MATCHED_CHARACTERS], sampled) for thought in thoughts):
            return family
    ends = (thought[-MATCHED_CHARACTERS:] for thought in thoughts)
    return default if any(_follows(end, default.thought[1], sampled) for end in ends) else None


def _known_formats() -> list[Format]:
    return [text_format(each.name) for each in candidates("")]


def _follows(first: str, second: str, text: str) -> bool:
    return bool(re.search(rf"{re.escape(first)}\s*{re.escape(second)}", text))


def _characters(token_ids: Sequence[int]) -> str:
    return "".join(map(chr, token_ids))
