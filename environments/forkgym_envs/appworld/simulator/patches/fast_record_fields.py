"""Skips general checks where the apps read, copy, describe or mark a plain record."""

from __future__ import annotations

import functools
from typing import Any, Literal, get_args, get_origin

from appworld.apps import model_lib
from appworld.apps.model_lib import SQLModel
from appworld.common.datetime import DateTime, PendulumDateTime
from appworld.common.utils import import_models_module

from forkgym_envs.appworld.dataset_reader import APPS

ATOMS = frozenset({str, int, float, bool, type(None), DateTime, PendulumDateTime})
MISSING = object()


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


def choose_shown_fields_once() -> None:
    """Speed up the usual `record.to_dict()`, which works out again which fields it will show."""
    general = SQLModel.to_dict

    def to_dict(record: Any, *arguments: Any, **options: Any) -> Any:
        skipped = options.get("skip_field_names") or []
        usual = not arguments and options.keys() <= {"keep_computed", "skip_field_names"}
        if not (usual and type(skipped) is list and "id" in vars(record)):
            return general(record, *arguments, **options)
        record.update_class_db()
        shown, computed = _shown_fields(record.__class__, options.get("keep_computed"), *skipped)
        values = record.dict()
        for name in computed:
            values[name] = record.field(name)
        first = {"id": None} if "id" in shown else {}
        return first | {name: value for name, value in values.items() if name in shown}

    SQLModel.to_dict = to_dict


@functools.lru_cache(maxsize=4096)
def _shown_fields(model: Any, keep_computed: Any, *skipped: str) -> tuple[set[str], list[str]]:
    """Return the names of the fields to show, and those of them that must be computed."""
    shown = {"id", *model.field_names(keep_computed=bool(keep_computed))}.difference(skipped)
    computed = model.computed_field_names() if keep_computed else ()
    return shown - {"_db_home_path", "record_hash"}, [name for name in computed if name in shown]


def set_home_paths_directly() -> None:
    """Speed up the note, on each record that is read, of the database that it came from."""

    def set_db_home_path(record: Any) -> None:
        if record.is_table_model():
            object.__setattr__(record, "_db_home_path", record.db.home_path)

    SQLModel.set_db_home_path = set_db_home_path


def compute_fields_once() -> None:
    """Read a record's field once, where AppWorld first asks `hasattr`, which runs its queries."""
    general = model_lib.getter_plus

    def get(item: Any, key: str, *arguments: Any, **options: Any) -> Any:
        value = getattr(item, key, MISSING) if isinstance(type(item), type(SQLModel)) else MISSING
        return general(item, key, *arguments, **options) if value is MISSING else value

    model_lib.getter_plus = get


def check_form_names_directly() -> None:
    """Check the name of the form in which a record is shown, without building a pydantic model."""
    for app in APPS:
        for model in import_models_module(app).SQLModel.models():
            validating = vars(model).get("_to_humanized_dict")
            if hasattr(validating, "raw_function"):
                model._to_humanized_dict = _checking_directly(validating)


def _checking_directly(validating: Any) -> Any:
    describe, kind = validating.raw_function, validating.model.__fields__["name"].outer_type_
    names = get_args(kind) if get_origin(kind) is Literal else ()

    def to_humanized_dict(record: Any, *given: Any, **named: Any) -> Any:
        is_valid = len(given) == 1 and not named and type(given[0]) is str and given[0] in names
        return (describe if is_valid else validating)(record, *given, **named)

    return to_humanized_dict
