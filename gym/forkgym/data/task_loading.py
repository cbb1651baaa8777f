"""Reads a split's files and turns each row into a task."""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from forkgym.data.arrow_rows import read_arrow
from forkgym.data.bad_rows import BadRow, BadRows
from forkgym.data.cell_lookup import is_blank
from forkgym.data.choice_answers import Choice, letters, usual_answers
from forkgym.data.csv_rows import read_csv
from forkgym.data.extra_prompt_columns import words_of
from forkgym.data.file_and_row_types import ARROW, CSV, JSON, BadFile, BrokenRow, File, Row
from forkgym.data.json_rows import read_json
from forkgym.data.load_preview_log import Overview, log_example
from forkgym.data.prompt_template import Template, no_column
from forkgym.data.row_to_prompt_and_answer import WITHOUT_SYSTEM, RowReader
from forkgym.data.settings import AnswerKind
from forkgym.data.task_folders import folder_rows
from forkgym.environment import Environment, Task, overrides
from forkgym.errors import BadRequest, GymError

log = logging.getLogger("forkgym")

ROWS_AHEAD = 200
SECOND_OPTION = re.compile(r"(?<![A-Za-z])[Bb] ?[.):}]")


class Tasks(dict[str, Task]):
    """Maps ids to tasks, in the order of their rows."""

    def __init__(self) -> None:
        self.left_out: list[BadRow] = []
        self._files: list[str] = []
        self._places: list[str] = []

    @property
    def skipped_rows(self) -> int:
        return len(self.left_out)

    def add(self, task: Task, file: File, place: str) -> None:
        self[task.id] = task
        self._files.append(file.name)
        self._places.append(place)

    def places(self) -> dict[str, tuple[str, str]]:
        """Return each task's file and its place in that file, by task id."""
        return dict(zip(self, zip(self._files, self._places, strict=True), strict=True))


@dataclass(eq=False)
class _Source:
    file: File
    reader: RowReader
    rows: int = 0


class _Entry(NamedTuple):
    source: _Source
    number: int
    place: str
    name: str
    values: dict[str, Any]
    former: dict[str, Any]

    def former_values(self) -> dict[str, Any]:
        return {k: v for k, v in (self.values | self.former).items() if k != WITHOUT_SYSTEM}


def read_tasks(
    files: Sequence[File],
    cls: type[Environment],
    prompt_column: str | None = None,
    answer_column: str | None = None,
    *,
    prompt_template: str | None = None,
    answer_kind: AnswerKind | None = None,
    skip_bad_rows: bool = False,
    grades: bool = True,
    former: bool = False,
) -> Tasks:
    """Return one task for each row. A bad row is an error, unless bad rows are skipped.

    If `grades` is false, multiple-choice answers are passed on as they are, right or wrong.
    `former` gives the tasks as older stored runs know them, and neither reports nor previews rows.
    """
    template, assemble = (
        Template(prompt_template) if prompt_template else None,
        _assembles_prompts(cls),
    )
    if answer_kind and not assemble:
        raise BadRequest(
            f"{cls.__name__} gets each answer as the file has it, so --answer-kind would do "
            "nothing. Drop it, or set `assemble_prompts = True` in the class."
        )
    verbatim = not assemble and (overrides(cls, "task_from") or not template)
    sources = [
        _Source(f, RowReader(f, prompt_column, answer_column, template, assemble, verbatim))
        for f in files
    ]
    bad, numbers = BadRows(), itertools.count()
    entries: deque[_Entry] = deque()
    for source in sources:
        entries += _entries(source, numbers, answer_kind, bad, grades)
    # An environment with its own task_from decides whether a row needs an answer.
    for role in ("prompt",) if overrides(cls, "task_from") else ("prompt", "answer"):
        entries = _entries_with_role(entries, role, bad)
    overviews = {source: Overview(source.file, source.rows, source.reader) for source in sources}
    tasks, example = Tasks(), None
    for task_id, entry in _with_ids(entries):
        source = entry.source
        if former:
            entry = entry._replace(values=entry.former_values())
        if not (task := _task(cls, task_id, entry, bad)):
            continue
        if task.id in tasks:
            raise source.file.error(
                entry.place, f"task_from() gave the id {task.id!r} again. Use the one it is passed."
            )
        tasks.add(task, source.file, entry.place)
        overviews[source].note(entry.values)
        example = example or (source.file, entry.place, entry.values, task)
    if former:
        return tasks
    bad.raise_or_warn(sum(source.rows for source in sources), skip_bad_rows)
    tasks.left_out = bad.rows
    for overview in overviews.values():
        overview.log(cls)
    if example:
        log_example(*example)
    return tasks


def _assembles_prompts(cls: type[Environment]) -> bool:
    """Return whether the environment wants prompts assembled from a row's columns.

    A `task_from` may expect the file's raw values, even if it overrides one that does not.
    """
    for each in cls.__mro__:
        if "assemble_prompts" in vars(each) or "task_from" in vars(each):
            return bool(vars(each).get("assemble_prompts"))
    return False


def _rows(file: File, reader: RowReader) -> Iterator[Row | BrokenRow]:
    if file.task_folders:
        return folder_rows(file)
    if file.suffix in JSON:
        # Another environment may take such an object for one row.
        return read_json(file, reader.known if reader.assemble else ())
    if file.suffix in CSV:
        return read_csv(file, reader.known)
    if file.suffix in ARROW:
        return read_arrow(file)
    raise BadRequest(
        f"Cannot tell the format of {file.name}. Save it as one of these, with that ending: "
        f"{', '.join(JSON + CSV + ARROW)}."
    )


def _entries(
    source: _Source, numbers: Iterator[int], kind: AnswerKind | None, bad: BadRows, grades: bool
) -> list[_Entry]:
    file, reader = source.file, source.reader
    rows = _rows(file, reader)
    first = list(itertools.islice(rows, ROWS_AHEAD))
    if not first:
        raise BadRequest(f"{file.name} has no rows. Add some, or choose another file.")
    reader.look_ahead(row for row in first if isinstance(row, Row))
    entries: list[_Entry] = []
    choices: list[tuple[_Entry, Choice]] = []
    without_options: list[_Entry] = []
    for row, number in zip(itertools.chain(first, rows), numbers, strict=False):
        source.rows += 1
        if isinstance(row, BrokenRow):
            bad.add(number, file, *row)
            continue
        try:
            finished = reader.finished(row)
        except BadFile as error:
            raise file.error(row.place, str(error)) from None
        except GymError as error:
            bad.add(number, file, row.place, str(error))
            continue
        name = finished.own_id or _name(finished.question, finished.values)
        entries.append(
            entry := _Entry(source, number, row.place, name, finished.values, finished.former)
        )
        if finished.choice:
            choices.append((entry, finished.choice))
        elif finished.lacks_options:
            without_options.append(entry)
    if entries and reader.template and (unmet := next(iter(reader.template.unmet), None)):
        example = next(row for row in first if isinstance(row, Row))
        raise file.error(example.place, str(no_column(unmet, example)))
    refused = set()
    for entry, problem in _resolve_choices(file, choices, without_options, kind) if grades else ():
        bad.add(entry.number, file, entry.place, problem)
        refused.add(entry.number)
    return [entry for entry in entries if entry.number not in refused] if refused else entries


def _resolve_choices(
    file: File,
    choices: list[tuple[_Entry, Choice]],
    without_options: list[_Entry],
    kind: AnswerKind | None,
) -> Iterator[tuple[_Entry, str]]:
    """Make each multiple-choice answer a letter, and yield the rows for which that fails."""
    found = letters(file, [(entry.place, choice) for entry, choice in choices], kind)
    for letter, (entry, _) in zip(found, choices, strict=True):
        if isinstance(letter, str):
            entry.values["answer"] = letter
        else:
            yield entry, str(letter)
    labels = usual_answers(choice for _, choice in choices) if without_options else set()
    for entry in without_options:
        answer = str(entry.values.get("answer")).strip()
        if answer in labels and not SECOND_OPTION.search(words_of(entry.values.get("prompt", ""))):
            yield entry, f"The answer {answer!r} names an option, and the row has none. Add them."


def _entries_with_role(entries: deque[_Entry], role: str, bad: BadRows) -> deque[_Entry]:
    """Return the rows that have a value for `role`, or all rows if none has one."""
    lacking = [entry for entry in entries if role not in entry.values]
    if len(lacking) in (0, len(entries)):
        return entries
    for entry in lacking:
        problem = f"This row has no {role}, though others have. {_fill_in_advice(role, entry)}"
        bad.add(entry.number, entry.source.file, entry.place, problem)
    return deque(entry for entry in entries if role in entry.values)


def _with_ids(entries: deque[_Entry]) -> Iterator[tuple[str, _Entry]]:
    """Yield each entry with its id, emptying `entries` so that each row's memory is freed."""
    counts = Counter(entry.name for entry in entries)
    repeats: Counter[str] = Counter()
    given: set[str] = set()
    while entries:
        entry = entries.popleft()
        task_id = entry.name
        if counts[task_id] > 1:
            # These rows are told apart by their whole content, so that sorting the file cannot swap
            # their ids.
            content = _canonical_content(entry.former_values())
            task_id = stem = f"{task_id}-{_digest(content)[:8]}"
            while task_id in given or task_id in counts:
                repeats[stem] += 1
                task_id = f"{stem}-{repeats[stem] + 1}"
            given.add(task_id)
        yield task_id, entry
    if given:
        log.info(
            "%d rows share their id or prompt with another. Each is a task of its own.", len(given)
        )


def _task(cls: type[Environment], task_id: str, entry: _Entry, bad: BadRows) -> Task | None:
    try:
        task = cls.task_from(task_id, entry.values)
    except Exception as error:
        bad.add(entry.number, entry.source.file, entry.place, _explain_refusal(error, entry))
        return None
    if not isinstance(task, Task) or not isinstance(task.id, str):
        raise GymError(f"task_from() must give a forkgym.Task with a text id, not {task!r:.80}.")
    return task


def _explain_refusal(error: Exception, entry: _Entry) -> str:
    worded = isinstance(error, GymError)
    problem = str(error) if worded else f"task_from() raised {type(error).__name__}: {error}."
    # Advise only on what the environment says is missing, since many need no prompt or no answer.
    lacks = [r for r in ("prompt", "answer") if r not in entry.values and r in problem.lower()]
    if not lacks:
        return problem
    # The column was found, so advice to name it would not help.
    if column := entry.source.reader.found.get(lacks[0]):
        advice = _fill_in_advice(lacks[0], entry)
        return f"This row has no {lacks[0]} in {'.'.join(column)!r}. {advice}"
    reader = entry.source.reader
    scored = next((name for name, value in entry.values.items() if _holds_scores(value)), None)
    if scored and lacks == ["answer"] and reader.assemble:
        return (
            f"The row has no answer, and {scored!r} holds options with their scores. Put the "
            "options in a list named `choices`, and the right one in `answer`."
        )
    spelled = (reader.found.get(name, (name,))[0] for name in entry.values)
    names = dict.fromkeys(name for name in spelled if name in reader.columns.names())
    problem += f" The row has {', '.join(names):.200}."
    if "-column" not in problem:
        problem += f" If one of them is the {lacks[0]}, name it with --{lacks[0]}-column."
    return problem


def _holds_scores(value: Any) -> bool:
    """Return whether it is like TruthfulQA's `mc1_targets` or BIG-Bench's `target_scores`."""
    if not isinstance(value, dict):
        return False
    scores = value.get("labels", [*value.values()])
    return (
        isinstance(scores, list)
        and 0 in scores
        and 1 in scores
        and all(s in (0, 1) for s in scores)
    )


def _fill_in_advice(role: str, entry: _Entry) -> str:
    advice = "Add it, or remove the row."
    if role == "answer" and entry.source.reader.missing_answers:
        advice += " In CSV, NaN, NA, null and the like are no answer. In JSONL they can be one."
    return advice


def _name(question: Any, values: dict[str, Any]) -> str:
    if isinstance(question, str):
        return _digest(question)
    return _digest(json.dumps(question) if question else _canonical_content(values))


def _canonical_content(values: dict[str, Any]) -> str:
    """Return a text that does not depend on the file's format, column order or name case."""
    cells = [
        (name.casefold(), v if isinstance(v, str) else json.dumps(v, sort_keys=True, default=str))
        for name, v in values.items()
        if not is_blank(v) and name != "original_prompt"
    ]
    return json.dumps(sorted(cells))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
