"""Turns rows read with plain SQL into the same detached records that the ORM would give."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy
from sqlalchemy.dialects import sqlite
from sqlalchemy.orm.state import InstanceState
from sqlalchemy_utils import EnrichedDateTimeType
from sqlmodel.sql.sqltypes import AutoString

DIALECT = sqlite.dialect()
DIALECT._json_deserializer = None
# For these column types, values of the given Python type reach SQLite unconverted.
PLAIN_TYPES = {sqlalchemy.Integer: int, AutoString: str, sqlalchemy.Boolean: bool}


class Table:
    """Holds the SQL names and value converters of one model's table."""

    def __init__(self, model: Any) -> None:
        self.model = model
        mapper = sqlalchemy.inspect(model)
        self._manager = mapper.class_manager
        self._columns = list(sqlalchemy.select(model).selected_columns)
        self._names = [column.key for column in self._columns]
        self._converters = [
            (column.key, _cached(convert) if _is_time(column) else convert)
            for column in self._columns
            if (convert := column.type._cached_result_processor(DIALECT, None))
        ]
        quote = DIALECT.identifier_preparer
        self.name = quote.format_table(model.__table__)
        self.sql_names = {c.key: quote.format_column(c, use_table=True) for c in self._columns}
        self.plain_types = {c.key: PLAIN_TYPES.get(type(c.type)) for c in self._columns}
        self.time_writers = {
            column.key: column.type._cached_bind_processor(DIALECT)
            for column in self._columns
            if _is_time(column)
        }
        self.select_all = f"SELECT {', '.join(self.sql_names.values())} FROM {self.name}"
        self.select_by_id = f"{self.select_all} WHERE {self.name}.id = ?"

    @functools.cached_property
    def unconverted(self) -> Any:
        """Return a Core select that gives each row as SQLite stores it."""
        null = sqlalchemy.types.NullType()
        return sqlalchemy.select(*(sqlalchemy.type_coerce(c, null) for c in self._columns))

    def records(self, rows: Iterable[Sequence[Any]]) -> list[Any]:
        model, manager, names, converters = self.model, self._manager, self._names, self._converters
        records = []
        for row in rows:
            record = object.__new__(model)
            object.__setattr__(record, "__fields_set__", set())
            values = record.__dict__
            state = values["_sa_instance_state"] = InstanceState(record, manager)
            values.update(zip(names, row, strict=True))
            for name, convert in converters:
                values[name] = convert(values[name])
            state.key = (model, (values["id"],), None)
            records.append(record)
        return records


def _is_time(column: Any) -> bool:
    return isinstance(column.type, EnrichedDateTimeType)


def _cached(convert: Any) -> Any:
    """Cache a time converter, which parses, prints and parses again. Its results are immutable."""
    return functools.lru_cache(maxsize=4096)(convert)


table_of = functools.cache(Table)
