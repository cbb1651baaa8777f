"""Builds prompts and reads replies, for all the built-in environments."""

from __future__ import annotations

import importlib.util
import re
import textwrap
from collections.abc import Sequence

from forkgym import GymError, Message
from forkgym.images.parts import image_urls

PYTHON = ("python", "python3", "py", "ipython")
FENCE_OR_TAG = re.compile(r"`{3,}|`</?think>`(?!`)|</?think>")
OPENING = re.compile(r"(?<!`)(`{3,}+)[ \t]*+([\w+-]*+)[ \t]*+$")


def require(module: str, extra: str) -> None:
    """Raise an error that names the pip extra if `module` is not installed."""
    if importlib.util.find_spec(module) is None:
        raise GymError(
            f"The package {module} is missing. In forkgym's folder, run: pip install '.[{extra}]'"
        )


def instructed(prompt: str | Sequence[Message], instruction: str) -> list[Message]:
    """Return the prompt as messages, with `instruction` added to the last user message."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = [dict(message) for message in prompt]
    for message in reversed(messages):
        if instruction and message["role"] == "user":
            content = message["content"]
            if isinstance(content, str):
                message["content"] = f"{content}\n\n{instruction}"
            else:  # One line break goes between two text parts.
                message["content"] = [*content, {"type": "text", "text": f"\n{instruction}"}]
            break
    return messages


def sandbox_prompt(row_prompt: object) -> str | list[Message]:
    """Return a row's prompt, or raise if a sandboxed episode cannot show it."""
    if isinstance(row_prompt, str) and row_prompt.strip():
        return row_prompt
    if not isinstance(row_prompt, list) or not row_prompt:
        raise GymError("The row has no prompt. Name its column with --prompt-column.")
    urls = (url for message in row_prompt for url in image_urls(message))
    if link := next((url for url in urls if not url.startswith("data:")), None):
        raise GymError(
            f"This environment cannot show the image {link!r:.80}. Save it in the dataset's "
            "folder, and give its file name."
        )
    return row_prompt


def text_prompt(row_prompt: object) -> str | list[Message]:
    """Return a row's prompt, or raise if it is not text."""
    if isinstance(row_prompt, list) and any(map(image_urls, row_prompt)):
        raise GymError("This environment shows only text, and the row has an image. Remove it.")
    return sandbox_prompt(row_prompt)


def after_thinking(text: str) -> str:
    """Return what follows the model's thinking, which is nothing if the thinking never ends.

    A run has already taken the thought out, but a client may send a reply whole. A tag inside code
    is part of the code.
    """
    if "think>" not in text:
        return text
    start, end, in_code = 0, None, False
    markers = [*FENCE_OR_TAG.finditer(text)]
    fences_left = sum(found[0].startswith("```") for found in markers)
    for found in markers:
        fences_left -= (is_fence := found[0].startswith("```"))
        if end is not None:
            if "</think>" in found[0]:
                start, end = found.end(), None
        elif is_fence:  # A block that is never closed must not hide the end of a thought.
            in_code = not in_code and fences_left % 2 == 1
        elif not in_code and not found[0].startswith("`"):
            start, end = (start, found.start()) if found[0] == "<think>" else (found.end(), None)
    return text[start:end]


def code_blocks(text: str) -> list[str]:
    """Return the closed Python blocks after any thinking, or else the blocks that
    name no language.
    """
    python, unnamed = python_and_unnamed_blocks(text)
    return python or unnamed


def python_and_unnamed_blocks(text: str) -> tuple[list[str], list[str]]:
    """Return the closed blocks after any thinking: the Python ones, and those with no language."""
    blocks = [(language, textwrap.dedent(code)) for language, code in fenced_blocks(text)]
    python = [code for language, code in blocks if language in PYTHON]
    return python, [code for language, code in blocks if not language]


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Return the language and the text of each closed block after any thinking.

    An unclosed block was cut off, and half a program must not run.
    """
    blocks: list[tuple[str, str]] = []
    fence, language, lines = "", "", list[str]()
    for line in re.split(r"\r?\n", after_thinking(text)):
        if not fence:
            if match := OPENING.search(line):
                fence, language, lines = match[1], match[2].lower(), []
        elif re.match(rf"\s*+{fence}`*+(?!\w)", line):
            blocks.append((language, "\n".join(lines)))
            fence = ""
        elif line.rstrip().endswith(fence):
            blocks.append((language, "\n".join([*lines, line.rstrip(" \t`")])))
            fence = ""
        else:
            lines.append(line)
    return blocks


def fenced(code: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
