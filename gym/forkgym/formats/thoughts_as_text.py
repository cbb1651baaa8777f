"""Reads and writes a thought as text, where there are no token ids and no tokenizer."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from forkgym.formats.base import Format
from forkgym.formats.marked_text import MarkedCodec
from forkgym.formats.protocol import ReplyOptions
from forkgym.formats.registry import FORMATS, find_format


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


def format_that_wrote(thought: str, sampled: str) -> Format:
    """Return the format whose marker opens `thought` in the `sampled` text, or else the default."""
    for family in (text_format(each.name) for each in FORMATS):
        opened = rf"{re.escape(family.thought[0])}\s*{re.escape(thought[:50])}"
        if family.thought != Format.thought and re.search(opened, sampled):
            return family
    return text_format("hermes")


def _characters(token_ids: Sequence[int]) -> str:
    return "".join(map(chr, token_ids))
