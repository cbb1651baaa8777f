"""Finds the details in which templates of one family differ, by rendering two sample replies."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from forkgym.errors import GymError
from forkgym.formats.call_layout import CallLayout
from forkgym.tokens.tokenizer import Tokenizer, format_of

THOUGHT, NAME = "Pondering", "feed"


class Habits(NamedTuple):
    space_before_text: str
    """The whitespace between the end of a thought and a text."""
    space_before_calls: str
    space_after_calls: str
    python_words: bool
    """Whether an argument is written as `True` or `None`, and not as `true` or `null`."""
    sorts_keys: bool
    head: str
    """What stands before a lone call's arguments. gpt-oss's template and its model differ in it."""


@functools.lru_cache(maxsize=4)
def habits_of(tokenizer: Tokenizer) -> Habits:
    function = {"name": NAME, "arguments": {"zebra": True, "aardvark": 1}}
    call = {"id": "call00000", "type": "function", "function": function}
    said, called = _render(tokenizer, content="Yes"), _render(tokenizer, tool_calls=[call])
    model_format = format_of(tokenizer)
    closing = re.escape(model_format.thought[1])
    layout = model_format.layout or CallLayout(head="", tail="")
    first, last = (layout.start + layout.head)[:1], layout.tail + layout.end
    earlier, _, later = called.partition("zebra")
    head = _found(rf'{THOUGHT}{closing}(.*{NAME}.*)\{{"$', earlier)
    return Habits(
        space_before_text=_found(rf"{closing}(\s*)Yes", said),
        space_before_calls=_found(rf"{THOUGHT}\s*{closing}(\s*){re.escape(first)}", called),
        space_after_calls=_found(rf"{re.escape(last)}(\s*)", later) if ">" in last else "",
        python_words="True" in later,
        sorts_keys="aardvark" in earlier,
        head="" if layout.parallel else head.replace(NAME, "{name}"),
    )


def _found(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""


def _render(tokenizer: Tokenizer, **fields: Any) -> str:
    reply = {"role": "assistant", "reasoning_content": THOUGHT, "content": ""} | fields
    try:
        prompt = tokenizer.prompt(
            [{"role": "user", "content": "?"}, reply], generation_prompt=False
        )
    except GymError:
        return ""
    return tokenizer.decode(prompt.token_ids)
