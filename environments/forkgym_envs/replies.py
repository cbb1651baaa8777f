"""What the one-turn environments share: the prompt, the reply, and a grader's limits."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import signal
from collections.abc import Iterator, Sequence

from forkgym import GymError, Message


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise GymError(f"The package {module} is missing. Run: pip install 'forkgym[{extra}]'")


def instructed(prompt: str | Sequence[Message], instruction: str) -> list[Message]:
    """The prompt as messages, with `instruction` after the user's last words."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = [dict(message) for message in prompt]
    for message in reversed(messages):
        if instruction and message["role"] == "user":
            message["content"] += f"\n\n{instruction}"
            break
    return messages


def text_prompt(row_prompt: object) -> str | list[Message]:
    """A row's prompt, if a sandboxed episode can show it."""
    if isinstance(row_prompt, str) and row_prompt.strip():
        return row_prompt
    if not isinstance(row_prompt, list) or not row_prompt:
        raise GymError("The row has no prompt. Name its column with --prompt-column.")
    if not all(isinstance(message.get("content"), str) for message in row_prompt):
        raise GymError("This environment shows only text. Give each message text as its content.")
    return row_prompt


def after_thinking(text: str) -> str:
    """What follows the model's thinking. A thought that never ends leaves nothing."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def answer_pattern(option: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(option, re.MULTILINE) if option else None
    except re.error as error:
        raise GymError(f"answer_pattern is not a regular expression: {error}.") from None


def last_match(pattern: re.Pattern[str], text: str) -> str | None:
    """The first group of the last match, or all of it if the pattern has none."""
    matches = list(pattern.finditer(text))
    return matches[-1][1 if pattern.groups else 0] if matches else None


@contextlib.contextmanager
def limit_cpu(seconds: float) -> Iterator[None]:
    """Have the kernel end this grader after so much CPU time.

    An alarm's handler would not do: it cannot interrupt one huge multiplication, libraries swallow
    its exception, and on a busy machine it would turn right answers into zeros.
    """
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
