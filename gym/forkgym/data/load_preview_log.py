"""Logs how a file was read, so that the user sees a misreading before training starts."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from forkgym.data.cell_lookup import folded
from forkgym.data.choice_options import LISTS
from forkgym.data.column_detection import USUAL
from forkgym.data.extra_prompt_columns import PASSAGES, SYSTEM_PROMPTS, words_of
from forkgym.data.file_and_row_types import File
from forkgym.data.row_to_prompt_and_answer import RowReader
from forkgym.environment import Environment, Task, overrides
from forkgym.images.parts import url_of

log = logging.getLogger("forkgym")

PROMPT_CHARACTERS, GOLD_CHARACTERS = 2000, 200
QUESTION_PARTS = {"input", *SYSTEM_PROMPTS, *PASSAGES, *LISTS, *USUAL["prompt"]}
ADVICE = "If one is a part of the question, put it in the prompt with --prompt-template."


class Overview:
    """Tracks one file's columns and how each was used."""

    def __init__(self, file: File, rows: int, reader: RowReader) -> None:
        self._file, self._rows, self._reader = file, rows, reader
        found = {role: ".".join(path) for role, path in reader.found.items()}
        own = [found["prompt"]] if "prompt" in found and not reader.template else []
        self._shown, self._answer = dict.fromkeys([*own, *reader.shown]), found.get("answer")
        used = [*self._shown, self._answer or "", found.get("id", "")]
        used += [name.partition(".")[0] for name in used]
        self._others = [name for name in reader.columns.names() if name not in used]
        self._awaited = [_key(name) for name in self._others]
        self._others += reader.beside_prompt
        self._examples: dict[str, dict[str, Any]] = {}

    def note(self, row: Mapping[str, Any]) -> None:
        """Keep the first good row in which each of the other columns has a value."""
        for name in self._awaited:
            if row.get(name) not in (None, "", [], "[]"):
                self._examples[name] = dict(row)
                self._awaited = [each for each in self._awaited if each != name]

    def log(self, cls: type[Environment]) -> None:
        name = self._file.name
        if self._file.task_folders:
            log.info("Read %s task folder%s in %s.", self._rows, "s" * (self._rows != 1), name)
            return
        # Probing calls task_from again without one column, so it is done only for a task_from that
        # was written for assembled prompts.
        probed = self._reader.assemble and overrides(cls, "task_from")
        rows = "1 row" if self._rows == 1 else f"{self._rows:,} rows"
        if overrides(cls, "task_from") and not (probed or self._shown or self._answer):
            log.info("Read %s of %s.", rows, name)  # The environment has columns of its own.
            return
        log.info(
            "Read %s of %s, with %s and %s.",
            rows,
            name,
            f"the prompt in {', '.join(map(repr, self._shown))}" if self._shown else "no prompt",
            f"the answer in {self._answer!r}" if self._answer else "no answer",
        )
        if count := self._reader.missing_answers:
            log.warning("Answers such as NaN, NA or null count as missing. %s has %d.", name, count)
        unused = [each for each in self._others if not (probed and self._is_read(cls, each))]
        if unused:
            log.log(
                logging.WARNING if any(map(self._may_be_asked, unused)) else logging.INFO,
                "Columns not used%s: %.1000s. %s",
                "" if probed else " for the prompt or the answer",
                ", ".join(map(repr, unused)),
                ADVICE,
            )

    def _is_read(self, cls: type[Environment], column: str) -> bool:
        """Return whether a row's task changes without the column."""
        if not (row := self._examples.get(_key(column))):
            return False
        with contextlib.suppress(Exception):
            rest = {name: value for name, value in row.items() if name != _key(column)}
            return bool(cls.task_from("", rest) != cls.task_from("", dict(row)))
        return True

    def _may_be_asked(self, column: str) -> bool:
        row = self._examples.get(_key(column))
        if not row or "prompt" not in row or folded(column) not in QUESTION_PARTS:
            return False
        return str(row[_key(column)]).strip() not in words_of(row["prompt"])


def log_example(file: File, place: str, row: Mapping[str, Any], task: Task) -> None:
    prompt = task.data.get("prompt", row.get("prompt"))
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        prompt = "\n".join(f"[{each.get('role')}] {_shown(each.get('content'))}" for each in prompt)
    if prompt is None:
        return
    gold = task.private.get("answer", task.private.get("tests", row.get("answer")))
    log.info(
        "The prompt of %s, %s, to which the environment may add its instruction:\n%s\nGold: %s",
        file.name,
        place,
        _shorten(str(prompt), PROMPT_CHARACTERS),
        "(none)" if gold is None else _shorten(str(gold), GOLD_CHARACTERS),
    )


def _shown(content: Any) -> Any:
    """Return a message's content for the log, with a word in place of each image."""
    if not isinstance(content, list):
        return content
    return "".join(
        "[image]"
        if url_of(part)
        else str(part.get("text", part) if isinstance(part, dict) else part)
        for part in content
    )


def _key(column: str) -> str:
    """Return the name that a finished row gives to a column other than its prompt."""
    return "original_prompt" if column == "prompt" else column


def _shorten(text: str, length: int) -> str:
    """Return both ends of `text`, without any characters that could control a terminal."""
    if len(text) > length:
        left_out = f" [... {len(text) - length:,} more characters ...] "
        text = text[: length // 2] + left_out + text[-length // 2 :]
    return "".join(c if c.isprintable() or c.isspace() else "?" for c in text)
