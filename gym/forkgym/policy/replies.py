"""Reading a sampled reply as an assistant message. Nothing read here goes back to the model."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forkgym.policy.tokenizer import Tokenizer

THOUGHT = re.compile(r"<think>(.*?)(?:</think>|\Z)", re.DOTALL)
CALL_START = re.compile(r"<tool_call>\s*")
CALL_END = re.compile(r"\s*(?:</tool_call>|\Z)")


def reply_text(tokenizer: Tokenizer, token_ids: Sequence[int], stop: Sequence[str]) -> str:
    """The reply without its end-of-turn token, up to the first stop string."""
    if token_ids and token_ids[-1] in tokenizer.end_of_turn_ids:
        token_ids = token_ids[:-1]
    text = tokenizer.decode(token_ids)
    return text[: min((text.index(end) for end in stop if end and end in text), default=None)]


def assistant_message(
    text: str, *, thinking: bool = False, call_prefix: str | None = None
) -> dict[str, Any]:
    """Split a reply into thinking, content and tool calls.

    `thinking` says that the prompt opened the thought. Calls are read only if there is a
    `call_prefix` to make their ids from.

    >>> assistant_message("<think>Two and two.</think>4")
    {'role': 'assistant', 'content': '4', 'reasoning_content': 'Two and two.'}
    """
    before_close, closed, _ = text.partition("</think>")
    if thinking or (closed and "<think>" not in before_close):
        text = "<think>" + text
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if thoughts := THOUGHT.findall(text):
        message["content"] = THOUGHT.sub("", text).lstrip("\n")
        if reasoning := "\n".join(thought.strip("\n") for thought in thoughts).strip("\n"):
            message["reasoning_content"] = reasoning
    if call_prefix is not None:
        rest, functions = _take_calls(message["content"])
        if functions:
            message["content"] = rest.strip()
            message["tool_calls"] = [
                {"id": f"{call_prefix}_{n}", "type": "function", "function": function}
                for n, function in enumerate(functions)
            ]
    return message


def _take_calls(text: str) -> tuple[str, list[dict[str, str]]]:
    """The text without its well-formed Hermes calls, and those calls."""
    rest, functions, taken = "", [], 0
    for opening in CALL_START.finditer(text):
        if opening.start() >= taken and (found := _read_call(text, opening.end())):
            rest += text[taken : opening.start()]
            functions.append(found[0])
            taken = found[1]
    return rest + text[taken:], functions


def _read_call(text: str, start: int) -> tuple[dict[str, str], int] | None:
    try:
        call, end = json.JSONDecoder().raw_decode(text, start)
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()  # No NaN, no half emoji.
    except (ValueError, RecursionError):
        return None
    closing = CALL_END.match(text, end)
    if not (closing and isinstance(call, dict) and isinstance(call.get("name"), str)):
        return None
    arguments = call.get("arguments", {} if len(call) == 1 else None)
    if not isinstance(arguments, dict):
        return None
    function = {"name": call["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    return function, closing.end()
