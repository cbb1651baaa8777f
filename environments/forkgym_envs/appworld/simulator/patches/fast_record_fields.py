"""Skips pydantic's and SQLAlchemy's general checks where the apps copy or mark a plain record."""

from __future__ import annotations

from typing import Any

from appworld.apps.model_lib import SQLModel
from appworld.common.datetime import DateTime, PendulumDateTime

ATOMS = frozenset({str, int, float, bool, type(None), DateTime, PendulumDateTime})


def copy_plain_fields_directly() -> None:
    """Speed up `record.dict()`, with which every record in a response starts."""
    general = SQLModel.dict

    def as_dict(record: Any, **options: Any) -> Any:
        if options or record.__exclude_fields__ or record.__include_fields__:
            return general(record, **options)
        fields, copied = record.__fields__, {}
        for name, value in vars(record).items():
            if name not in fields:
                continue
            if type(value) in ATOMS:
                copied[name] = value
            elif type(value) is list and ATOMS.issuperset(map(type, value)):
                copied[name] = value.copy()
            else:
                return general(record)
        return copied

    SQLModel.dict = as_dict


def set_home_paths_directly() -> None:
    """Speed up the note, on each record that is read, of the database that it came from."""

    def set_db_home_path(record: Any) -> None:
        if record.is_table_model():
            object.__setattr__(record, "_db_home_path", record.db.home_path)

    SQLModel.set_db_home_path = set_db_home_path
