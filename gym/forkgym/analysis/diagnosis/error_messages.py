"""Finds the error messages in observations, and tells which messages are the same error."""

from __future__ import annotations

import re

from forkgym.environment import Message

MAX_CHARS = 240
SEARCHED_CHARS = 2000  # This much of each end of a long observation is searched.

NO_ACTION = re.compile(r"Nothing was run\.|Call a tool: ")
"""This is how forkgym's environments answer a reply that holds no action."""

_ERROR_LINE = re.compile(
    r"^[ \t]*(?:"
    r"(?:[\w.]{0,80}(?:Error|Exception)|error|ERROR|fatal|Error during execution)(?::|$)"
    r"|Execution failed\."
    r"|\{\s*\"error\":\s*(?:\"[^\"]|\{\s*\"[^{}]*)"
    rf"|{NO_ACTION.pattern}"
    r").*",
    re.MULTILINE,
)
_FAILED_COMMAND = re.compile(r"^\[Exit code (?!0\b)-?\d+\..*\]\Z", re.MULTILINE)
_NUMBER = re.compile(
    r"0x[0-9a-f]+|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b(?=[a-f]*\d)[0-9a-f]{8,}\b|-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?",
    re.IGNORECASE,
)


def error_in(message: Message) -> str | None:
    r"""Return the error that an observation reports, if it has the usual look of one.

    Of a traceback, this is the last exception. Of a failed command, it is the last line of output.

    >>> error_in({"content": "Traceback:\n  File 'a', line 2\nKeyError: 'id'"})
    "KeyError: 'id'"
    >>> error_in({"content": "cat: a: No such file\n[Exit code 1.]"})
    'cat: a: No such file [Exit code 1.]'
    >>> error_in({"content": "No errors.\n[Exit code 0.]"})
    """
    text = text_of(message)
    if len(text) > 2 * SEARCHED_CHARS:
        text = text[:SEARCHED_CHARS] + "\n" + text[-SEARCHED_CHARS:]
    if found := [*_ERROR_LINE.finditer(text)]:
        line = found[-1][0]
        if line.rstrip().endswith(":"):  # The next line has the cause.
            line += " " + text[found[-1].end() :].strip().partition("\n")[0]
        return shortened(line)
    if status := _FAILED_COMMAND.search(text):
        last_line = text[: status.start()].strip().rpartition("\n")[2]
        return f"{shortened(last_line)} {status[0]}".strip()
    return None


def without_numbers(message: str) -> str:
    """Return a text that is equal for messages that differ only in their numbers and ids.

    >>> without_numbers("No order 17 in 2.5 s") == without_numbers("No order 4f3a9c01 in -3 s")
    True
    """
    return _NUMBER.sub("#", message)


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(str(part.get("text", "")) for part in content)


def shortened(text: str) -> str:
    text = " ".join(text[: 2 * MAX_CHARS].split())
    return text if len(text) <= MAX_CHARS else text[:MAX_CHARS] + "..."
