"""A split's tasks, from its files."""

from __future__ import annotations

import hashlib
import json
import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from forkgym.data.arrow_rows import read_arrow
from forkgym.data.columns import Columns, is_blank
from forkgym.data.csv_rows import read_csv
from forkgym.data.files import ARROW, CSV, JSON, File, Row
from forkgym.data.json_rows import read_json
from forkgym.environment import Environment, Task, overrides
from forkgym.errors import BadRequest, GymError

log = logging.getLogger("forkgym")

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")


class _Entry(NamedTuple):
    file: File
    place: str
    name: str
    values: dict[str, Any]


def read_tasks(
    files: Sequence[File],
    cls: type[Environment],
    prompt_column: str | None = None,
    answer_column: str | None = None,
) -> dict[str, Task]:
    """One task for each row, by id and in order. Any row that cannot be one is an error."""
    entries: deque[_Entry] = deque()
    for file in files:
        entries += _entries(file, Columns(prompt_column, answer_column))
    _check_complete(entries, "prompt")
    # An environment with its own task_from decides whether a row needs an answer.
    if not overrides(cls, "task_from"):
        _check_complete(entries, "answer")
    counts = Counter(entry.name for entry in entries)
    repeats: Counter[str] = Counter()
    tasks: dict[str, Task] = {}
    while entries:
        entry = entries.popleft()
        task_id = entry.name
        if counts[task_id] > 1:
            # Told apart by all that they hold, so that sorting the file cannot swap their ids.
            task_id = stem = f"{task_id}-{_digest(_content(entry.values))[:8]}"
            while task_id in tasks or task_id in counts:
                repeats[stem] += 1
                task_id = f"{stem}-{repeats[stem] + 1}"
        task = _task(cls, task_id, entry)
        if task.id in tasks:
            raise entry.file.error(
                entry.place, f"task_from() gave the id {task.id!r} again. Use the one it is passed."
            )
        tasks[task.id] = task
    if shared := sum(count for count in counts.values() if count > 1):
        log.info(
            "%d rows share their id or prompt with another. Each is a task of its own.", shared
        )
    return tasks


def _rows(file: File, columns: Columns) -> Iterator[Row]:
    if file.suffix in JSON:
        return read_json(file)
    if file.suffix in CSV:
        return read_csv(file, columns.known)
    if file.suffix in ARROW:
        return read_arrow(file)
    raise BadRequest(
        f"Cannot tell the format of {file.name}. Save it as one of these, with that ending: "
        f"{', '.join(JSON + CSV + ARROW)}."
    )


def _entries(file: File, columns: Columns) -> Iterator[_Entry]:
    count = 0
    for row in _rows(file, columns):
        try:
            if not row.values:
                raise BadRequest("This row is empty. Remove it.")
            own_id, values = columns.renamed(row)
            if (answer := values.get("answer")) in SPREADSHEET_ERRORS:
                raise BadRequest(f"The answer is a spreadsheet's error, {answer}. Fix the cell.")
        except GymError as error:
            raise file.error(row.place, str(error)) from None
        count += 1
        yield _Entry(file, row.place, own_id or _name(values), values)
    if not count:
        raise BadRequest(f"{file.name} has no rows. Add some, or choose another file.")
    found = (
        f"the {role} in {'.'.join(path)!r}" if (path := columns.found.get(role)) else f"no {role}"
        for role in ("prompt", "answer")
    )
    log.info("Read %s rows of %s, with %s.", f"{count:,}", file.name, " and ".join(found))


def _check_complete(entries: deque[_Entry], role: str) -> None:
    lacking = next((entry for entry in entries if role not in entry.values), None)
    if lacking and any(role in entry.values for entry in entries):
        raise lacking.file.error(
            lacking.place, f"This row has no {role}, though others have. Add it, or remove the row."
        )


def _task(cls: type[Environment], task_id: str, entry: _Entry) -> Task:
    try:
        task = cls.task_from(task_id, entry.values)
    except Exception as error:
        worded = isinstance(error, GymError)
        problem = str(error) if worded else f"task_from() raised {type(error).__name__}: {error}."
        # Only what the environment says that it misses: many need no prompt, or no answer.
        lacks = [r for r in ("prompt", "answer") if r not in entry.values and r in problem.lower()]
        if lacks:
            problem += f" The row has {', '.join(entry.values):.200}."
            if "-column" not in problem:
                problem += f" If one of them is the {lacks[0]}, name it with --{lacks[0]}-column."
        raise entry.file.error(entry.place, problem) from None
    if not isinstance(task, Task) or not isinstance(task.id, str):
        raise GymError(f"task_from() must give a forkgym.Task with a text id, not {task!r:.80}.")
    return task


def _name(values: dict[str, Any]) -> str:
    prompt = values.get("prompt")
    if isinstance(prompt, str):
        return _digest(prompt)
    return _digest(json.dumps(prompt) if prompt else _content(values))


def _content(values: dict[str, Any]) -> str:
    """The same text whatever the file's format, and the order and case of its columns."""
    cells = [
        (name.casefold(), v if isinstance(v, str) else json.dumps(v, sort_keys=True, default=str))
        for name, v in values.items()
        if not is_blank(v)
    ]
    return json.dumps(sorted(cells))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
