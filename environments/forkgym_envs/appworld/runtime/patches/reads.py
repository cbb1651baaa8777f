"""How the apps read their databases.

Each read opens an ORM session, builds an expression, looks up its compiled form and loads rows
through an identity map, which takes twenty times as long as the query. AppWorld's own reading
methods run here unchanged, but with the small stand-ins below for `select` and `Session`. The SQL
has the same columns and conditions, so SQLite returns the same rows in the same order. Writes are
left alone, since their statements are the episode's evidence.
"""

from __future__ import annotations

import functools
import sqlite3
import types
from dataclasses import dataclass
from typing import Any

import sqlalchemy
from appworld.apps import model_lib

from forkgym_envs.appworld.runtime.patches.tables import table_of

READING_METHODS = (
    *("all", "first", "by_id", "find_one", "find_all", "count", "size"),
    *("find_all_take_fields", "_retrieve_records"),
)
OPERATORS = {"is": "=", "is_not": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Unusual(Exception):
    """The stand-ins do not cover this read."""


@dataclass
class Condition:
    sql: str
    values: list[Any]


class Select:
    """Of whole records, or of plain columns."""

    def __init__(self, *entities: Any) -> None:
        self.conditions: list[Any] = []
        if isinstance(entities[0], type):
            self.table, self.columns = table_of(entities[0]), []
        elif all(hasattr(entity, "class_") for entity in entities):
            self.table, self.columns = table_of(entities[0].class_), [e.key for e in entities]
            if any(self.table.plain_types[name] not in (int, str) for name in self.columns):
                raise Unusual
        else:
            raise Unusual

    def where(self, condition: Any) -> Select:
        self.conditions.append(condition)
        return self

    def all(self) -> list[Any]:
        return self._shaped(self._rows().fetchall())

    def first(self) -> Any:
        return next(iter(self._shaped(self._rows().fetchmany(1))), None)

    def count(self) -> int:
        if self.conditions:
            raise Unusual
        counting = self.table.model.db.connection.execute(f"SELECT count(*) FROM {self.table.name}")
        return int(counting.fetchone()[0])

    def _rows(self) -> Any:
        table = self.table
        if not all(isinstance(condition, Condition) for condition in self.conditions):
            return self._rows_by_core()
        sql = table.select_all
        if self.columns:
            sql = f"SELECT {', '.join(table.sql_names[c] for c in self.columns)} FROM {table.name}"
        if self.conditions:
            sql += " WHERE " + " AND ".join(condition.sql for condition in self.conditions)
        values = [value for condition in self.conditions for value in condition.values]
        return table.model.db.connection.execute(sql, values)

    def _rows_by_core(self) -> Any:
        """Conditions on times, JSON or case are SQLAlchemy's own, so it runs the query."""
        model = self.table.model
        columns = [model.__table__.c[name] for name in self.columns]
        statement = sqlalchemy.select(*columns) if columns else self.table.unconverted
        with model.db.engine.connect() as connection:
            return connection.execute(statement.where(*self.conditions)).freeze()()

    def _shaped(self, rows: list[Any]) -> list[Any]:
        if not self.columns:
            return self.table.records(rows)
        return [row[0] for row in rows] if len(self.columns) == 1 else rows


class Session:
    def __init__(self, engine: Any) -> None:
        self._connection = engine.pool.connection.connection
        if self._connection.in_transaction:  # Closing a real session would roll that back.
            raise Unusual

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def get(self, model: Any, identity: Any) -> Any:
        if not (conditions := _plain_conditions(model, {"id": identity})):
            raise Unusual
        return Select(model).where(conditions[0]).first()

    def query(self, column: Any) -> Select:
        return Select(column)

    def exec(self, statement: Select) -> Select:
        return statement

    def execute(self, sql: str, values: Any = ()) -> Any:
        return self._connection.execute(sql, values)


def _plain_conditions(model: Any, filters: dict[str, Any]) -> list[Condition] | None:
    """SQL for `filters`, if each compares a plain column with values of just its type."""
    table, conditions = table_of(model), []
    for key, value in filters.items():
        name, _, comparison = key.partition("__")
        kind = table.plain_types.get(name) if name != "record_hash" else None
        column = table.sql_names.get(name)
        if type(value) is kind is bool and not comparison:
            conditions.append(Condition(f"{column} = {value:d}", []))
        elif kind in (None, bool):
            return None
        elif type(value) is kind and (operator := OPERATORS.get(comparison or "is")):
            conditions.append(Condition(f"{column} {operator} ?", [value]))
        elif (
            comparison == "in"
            and type(value) in (list, set, tuple)
            and set(map(type, value)) <= {kind}
        ):
            conditions.append(Condition(f"{column} IN ({', '.join('?' * len(value))})", [*value]))
        else:
            return None
    return conditions


def read_rows_without_sessions() -> None:
    """Run AppWorld's reading methods on the stand-ins, and on the ORM where those fall short."""
    base = model_lib.SQLModel
    stand_ins = vars(model_lib) | {"Session": Session, "select": Select, "sql_text": str}
    general_conditions = base.find_clauses_and_conditions.__func__
    direct = False

    def conditions(model: Any, /, **filters: Any) -> Any:
        plain = _plain_conditions(model, filters) if direct else None
        return general_conditions(model, **filters) if plain is None else (plain, [])

    def shortcut(stock: types.FunctionType) -> Any:
        twin = types.FunctionType(stock.__code__, stand_ins, argdefs=stock.__defaults__)

        @functools.wraps(stock)
        def method(*arguments: Any, **filters: Any) -> Any:
            nonlocal direct
            outer, direct = direct, True
            try:
                try:
                    return twin(*arguments, **filters)
                except (Unusual, sqlite3.Error, OverflowError, UnicodeError):
                    pass  # A read changes nothing, so the ORM can raise the error in its words.
                direct = False
                return stock(*arguments, **filters)
            finally:
                direct = outer

        return classmethod(method)

    base.find_clauses_and_conditions = classmethod(conditions)
    for name in READING_METHODS:
        setattr(base, name, shortcut(getattr(base, name).__func__))
