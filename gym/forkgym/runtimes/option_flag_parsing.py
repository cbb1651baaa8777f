"""Parses the options that a user gives an environment as `--option NAME=VALUE`."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def split_assignment(assignment: str) -> tuple[str, str, str]:
    """Split an assignment into the environment's name (or ""), the option's name and the value.

    >>> split_assignment("judge.max-tokens=a.b=c")
    ('judge', 'max_tokens', 'a.b=c')
    """
    key, equals, value = assignment.partition("=")
    env, _, name = key.strip().rpartition(".")
    if not equals or not name:
        raise ValueError(f"write {assignment!r:.60} as NAME=VALUE or ENV.NAME=VALUE")
    return env, name.replace("-", "_"), value


def options_for(assignments: Sequence[str], env_name: str, cls: type) -> dict[str, Any]:
    """Return the options that are meant for this environment.

    A value is read as JSON, unless the type of its option accepts text.
    """
    mine = {
        name: text
        for env, name, text in map(split_assignment, assignments)
        if env in ("", env_name)
    }
    schema = getattr(cls, "Options", None)
    hints = typing.get_type_hints(schema) if mine and dataclasses.is_dataclass(schema) else {}
    return {name: _parse_value(text, hints.get(name)) for name, text in mine.items()}


def _parse_value(text: str, hint: Any) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = typing.get_args(hint) if is_union else (hint,)
    if text == "null" and type(None) in kinds:
        return None
    if any(kind in (str, Path) or text in typing.get_args(kind) for kind in kinds):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text
