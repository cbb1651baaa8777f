"""Reads the commands in a reply, words their results, and writes commands that make files."""

from __future__ import annotations

import base64
import re
import shlex
import textwrap

from forkgym import CommandResult
from forkgym_envs.prompts_and_replies import after_thinking, fenced_blocks

SHELLS = ("bash", "sh", "shell")
TIMEOUT_COMMENT = re.compile(r"\s*# *timeout:? *(\d{1,7})\b")
END_OF_FILE = "END_OF_FORKGYM_FILE"
LIMITS = {
    "time": "The command ran out of time and was stopped.",
    "memory": "The command ran out of memory and was stopped.",
    "disk": "The disk is full.",
}


def commands_in(text: str) -> list[str]:
    """Return the text of each closed bash block. A block in a list loses the list's indentation."""
    blocks = [code for language, code in fenced_blocks(text) if language in SHELLS]
    return [textwrap.dedent(code) if code[:1] in " \t" else code for code in blocks]


def has_fence(text: str) -> bool:
    return "```" in after_thinking(text)


def seconds_asked_for(command: str) -> int:
    """Return the time that a first line `# timeout: N` asks for, or 0."""
    return int(found[1]) if (found := TIMEOUT_COMMENT.match(command)) else 0


def describe(result: CommandResult) -> str:
    """Return what the policy reads after a command."""
    notes = [LIMITS[result.limit]] if result.limit else []
    if result.shell_restarted:
        notes.append("The shell ended, and a new one was started.")
    status = f"[{' '.join([f'Exit code {result.status}.', *notes])}]"
    return f"{output}\n{status}" if (output := result.output.rstrip("\n")) else status


def command_to_write(path: str, content: bytes) -> str:
    """Return a command that writes exactly `content`. It is readable if the content is text."""
    text = content.decode(errors="replace")
    is_plain = text.endswith("\n") and not re.search(f"[\0\r\ufffd]|think>|{END_OF_FILE}", text)
    if is_plain:
        return f"cat > {shlex.quote(path)} <<'{END_OF_FILE}'\n{text}{END_OF_FILE}"
    encoded = base64.encodebytes(content).decode()
    return f"base64 -d > {shlex.quote(path)} <<'{END_OF_FILE}'\n{encoded}{END_OF_FILE}"
