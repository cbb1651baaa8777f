"""Finding the code in an action: a fenced Python block, or calls of the one tool."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Callable

from forkgym import Action, Message, Observation, ToolCall

TOOL = {
    "type": "function",
    "function": {
        "name": "execute",
        "description": "Run Python in the task's shell, and get what it prints.",
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The code to run."}},
            "required": ["code"],
        },
    },
}
NO_CODE = (
    "Nothing was run. Write your code in one block that opens with ```python and ends with ```."
)
ONLY_FIRST = "\n(Only your first code block was run.)"

PYTHON = ("python", "python3", "py", "ipython")
OPENING = re.compile(r"(?<!`)(`{3,}+)[ \t]*+([\w+-]*+)[ \t]*+$")


def perform(action: Action, execute: Callable[[str], str]) -> Observation:
    if action.tool_calls:
        return [_answer(call, execute) for call in action.tool_calls]
    blocks = code_blocks(action.text)
    if not blocks:
        return NO_CODE
    return execute(blocks[0]) + (ONLY_FIRST if len(blocks) > 1 else "")


def code_blocks(text: str) -> list[str]:
    """The closed Python blocks after any thinking, or else the blocks that name no language.

    An unclosed block was cut off, and half a program must not run.
    """
    thought, _, reply = text.partition("</think>")
    if thought.lstrip().startswith("<think>"):
        text = reply
    blocks: list[tuple[str, str]] = []
    fence, language, lines = "", "", list[str]()
    for line in re.split(r"\r?\n", text):
        if not fence:
            if match := OPENING.search(line):
                fence, language, lines = match[1], match[2].lower(), []
        elif re.match(rf"\s*+{fence}`*+(?!\w)", line):
            blocks.append((language, textwrap.dedent("\n".join(lines))))
            fence = ""
        elif line.rstrip().endswith(fence):
            blocks.append((language, textwrap.dedent("\n".join([*lines, line.rstrip(" \t`")]))))
            fence = ""
        else:
            lines.append(line)
    python = [code for language, code in blocks if language in PYTHON]
    return python or [code for language, code in blocks if not language]


def fenced(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{code}\n{fence}"


def _answer(call: ToolCall, execute: Callable[[str], str]) -> Message:
    try:
        code = json.loads(call.arguments)["code"]
    except (ValueError, TypeError, KeyError, RecursionError):
        code = None
    if call.name != "execute":
        content = f"There is no tool {call.name!r:.80}. Call `execute` with Python as its `code`."
    elif not isinstance(code, str):
        content = 'Nothing was run. The arguments must be JSON such as {"code": "print(1)"}.'
    else:
        content = execute(code)
    return {"role": "tool", "tool_call_id": call.id, "content": content}
