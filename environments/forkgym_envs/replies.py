"""What the built-in environments share: the prompt, the reply, and a grader's limits."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import signal
import textwrap
from collections.abc import Callable, Iterator, Sequence

from forkgym import GymError, Message

PYTHON = ("python", "python3", "py", "ipython")
OPENING = re.compile(r"(?<!`)(`{3,}+)[ \t]*+([\w+-]*+)[ \t]*+$")
# A pattern may take only one kind of answer, so a format needs to work with only one of these.
SAMPLES = ("42", "7", "042", "0.5", "1/2", "B", "x", "yes", "True", "[1, 2]", "(1, 2)")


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


class AnswerForm:
    """How a final answer is asked for and found: `answer_pattern` and `answer_format`.

    Without them, an answer is written as `usual_format` and found by `usual_reader`.
    """

    def __init__(
        self,
        pattern: str | None,
        form: str | None,
        usual_format: str,
        usual_reader: Callable[[str], str | None],
        tidy: Callable[[str], str] = str.strip,
    ) -> None:
        try:
            self._pattern = re.compile(pattern, re.MULTILINE) if pattern else None
        except re.error as error:
            raise GymError(f"answer_pattern is not a regular expression: {error}.") from None
        self._form, self._usual_format = form, usual_format
        self._usual_reader, self._tidy = usual_reader, tidy
        if form and "ANSWER" not in form:
            raise GymError(f"answer_format {form!r} needs the word ANSWER where the answer goes.")
        if form and not any(self.read(self.written(each)) == tidy(each) for each in SAMPLES):
            sought = f"answer_pattern {pattern!r}" if pattern else usual_format
            raise GymError(
                f"answer_format asks for {form!r}, but the answer is looked for as {sought}, so "
                "right replies would score 0. Set an answer_pattern whose first group is ANSWER."
            )

    def instruction(self, option: str | None, usual: str) -> str:
        if option is not None:
            return option
        if self._form:
            return f"Reason step by step, and end with your final answer: {self._form}"
        return "" if self._pattern else usual

    def written(self, answer: str) -> str:
        before, _, after = (self._form or self._usual_format).rpartition("ANSWER")
        return before + answer + after

    def read(self, reply: str) -> str | None:
        """The last answer after any thinking. Of a pattern, it is the first group, if any."""
        reply = after_thinking(reply)
        if not self._pattern:
            found = self._usual_reader(reply)
        elif matches := list(self._pattern.finditer(reply)):
            found = matches[-1][1 if self._pattern.groups else 0]
        else:
            found = None
        return None if found is None else self._tidy(found)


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
