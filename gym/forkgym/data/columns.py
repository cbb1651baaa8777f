"""Finding the prompt, the answer and the id among a row's columns."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from forkgym.data.files import Row
from forkgym.data.prompts import prompt_from
from forkgym.errors import BadRequest, suggest

Path = tuple[str, ...]

NEMO_PROMPT = "responses_create_params.input"
USUAL = {
    "prompt": (NEMO_PROMPT, "prompt", "question", "problem", "messages", "query"),
    "answer": (
        "reward_model.ground_truth",  # verl's
        "answer",
        "expected_answer",
        "ground_truth",
        "final_answer",
    ),
    "id": ("id", "task_id", "unique_id"),
}


def folded(name: str) -> str:
    """
    >>> folded(" Expected  Answer")
    'expected_answer'
    """
    return "_".join(name.casefold().split())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value  # pandas writes a missing value as NaN.


class Columns:
    """Gives one file's rows the names `prompt` and `answer`. Raises `GymError` for a bad row."""

    def __init__(self, prompt: str | None, answer: str | None) -> None:
        self._named = {"prompt": prompt, "answer": answer, "id": None}
        self._wanted = {
            role: (name,) if (name := self._named[role]) else usual for role, usual in USUAL.items()
        }
        self.known = {folded(name) for names in self._wanted.values() for name in names}
        self._shapes: dict[tuple[str, ...], dict[str, list[Path]]] = {}
        self._first_with: dict[tuple[Path, int], tuple[str, int]] = {}
        self.found: dict[str, Path] = {}
        """Each role's column, in the first row that has one."""

    def renamed(self, row: Row) -> tuple[str | None, dict[str, Any]]:
        """The row's own id, and its values. A blank answer is left out."""
        values = {sys.intern(name): value for name, value in row.values.items()}
        paths = self._paths(values)
        prompt, answer, own_id = (paths.get(role) for role in USUAL)
        taken = {}
        if prompt:
            value = _at(values, prompt)
            listed = isinstance(value, list | dict)
            taken["prompt"] = prompt_from(
                value if listed else _text(row, prompt), _lead(row, prompt)
            )
            self._check_rivals(row, prompt, taken["prompt"])
        if answer and (text := _text(row, answer)):
            taken["answer"] = text
        name = own_id and _text(row, own_id).strip()
        if own_id and len(own_id) == 1:
            values[own_id[0]] = name
        for path in {prompt, answer, ("prompt",), ("answer",)}:
            if path:
                _remove(values, path)
        return name or None, taken | values

    def _check_rivals(self, row: Row, chosen: Path, prompt: Any) -> None:
        """A column that tells equal prompts apart is the real question, beside an instruction."""
        for path in self._shapes[tuple(row.values)]["prompt"]:
            if len(path) > 1 or path == chosen:
                continue
            own = hash(_text(row, path))
            place, other = self._first_with.setdefault((path, hash(str(prompt))), (row.place, own))
            if own != other:
                raise BadRequest(
                    f"This row has the same {'.'.join(chosen)!r} as {place}, and another "
                    f"{path[0]!r}. Say which of the two is the prompt with --prompt-column."
                )

    def _paths(self, values: dict[str, Any]) -> dict[str, Path]:
        shape = tuple(values)
        if shape not in self._shapes:
            self._shapes[shape] = {
                role: [path for name in names for path in _matches(shape, name)]
                for role, names in self._wanted.items()
            }
        paths = {}
        for role, candidates in self._shapes[shape].items():
            for candidate in candidates:
                if path := _followed(values, candidate):
                    paths[role] = path
                    self.found.setdefault(role, path)
                    break
            else:
                if name := self._named[role]:
                    hint = suggest(name, _names(values))
                    raise BadRequest(f"There is no column {name!r} for the {role}. {hint}")
        return paths


def _matches(names: tuple[str, ...], wanted: str) -> list[Path]:
    """`wanted` as a column's name, or else as a path that begins with one."""
    for head, *rest in ([wanted], wanted.split(".")):
        alike = [head] if head in names else [n for n in names if folded(n) == folded(head)]
        if len(alike) > 1:
            raise BadRequest(f"Both {alike[0]!r} and {alike[1]!r} could be {head!r}. Rename one.")
        if alike:
            return [(alike[0], *rest)]
    return []


def _followed(values: dict[str, Any], path: Path) -> Path | None:
    """`path` as the row spells it, if the row has it."""
    found, value = path[:1], values[path[0]]
    for name in path[1:]:
        if not isinstance(value, dict) or not (matches := _matches(tuple(value), name)):
            return None
        found, value = found + matches[0], value[matches[0][0]]
    return found


def _names(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in value)


def _at(values: Any, path: Path) -> Any:
    for name in path:
        values = values[name]
    return values


def _remove(values: dict[str, Any], path: Path) -> None:
    """Nested values are copied, since they are still the row's."""
    if len(path) == 1:
        values.pop(path[0], None)
    elif path[0] in values:
        values[path[0]] = dict(values[path[0]])
        _remove(values[path[0]], path[1:])


def _lead(row: Row, path: Path) -> Any:
    """NeMo Gym's system prompt, which stands beside the input."""
    return row.values[path[0]].get("instructions") if ".".join(path) == NEMO_PROMPT else None


def _text(row: Row, path: Path) -> str:
    """The value as a CSV file would hold it: 2.50 in JSON is "2.50". Empty if it is blank."""
    value = _at(row.values, path)
    if is_blank(value):
        return ""
    match value:
        case str():
            return value
        case float() if row.spelled:
            return str(_at(row.spelled(), path))
        case float() | Decimal():
            return format(Decimal(str(value)), "f")
        case bool() | list() | dict():
            return json.dumps(value, ensure_ascii=False, default=str)
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise BadRequest(f"{'.'.join(path)!r} holds bytes. Store text there.") from None
    return str(value)
