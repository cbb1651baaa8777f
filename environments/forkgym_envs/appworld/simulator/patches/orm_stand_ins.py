"""Provides fast stand-ins for SQLAlchemy's `select` and `Session`, for AppWorld's reads.

Their SQL has the same columns and conditions, so SQLite returns the same rows in the same order.
"""

from __future__ import annotations

import datetime
import sqlite3
from dataclasses import dataclass
from typing import Any

import sqlalchemy

from forkgym_envs.appworld.simulator.patches.sql_rows_to_orm_records import table_of

OPERATORS = {"is": "=", "is_not": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class UnsupportedRead(Exception):
    """The stand-ins do not cover this read."""


# A read changes nothing, so after an error the ORM can try, and raise it in its own words.
FALL_BACK_ON = (UnsupportedRead, sqlite3.Error, OverflowError, UnicodeError)


@dataclass
class Condition:
    sql: str
    values: list[Any]


class Select:
    """Stands in for a `select` of whole records or of plain columns."""

    def __init__(self, *entities: Any) -> None:
        self.conditions: list[Any] = []
        if isinstance(entities[0], type):
            self.table, self.columns = table_of(entities[0]), []
        elif all(hasattr(entity, "class_") for entity in entities):
            self.table, self.columns = table_of(entities[0].class_), [e.key for e in entities]
            if any(self.table.plain_types[name] not in (int, str) for name in self.columns):
                raise UnsupportedRead
        else:
            raise UnsupportedRead

    def where(self, condition: Any) -> Select:
        self.conditions.append(condition)
        return self

    def all(self) -> list[Any]:
        return self._to_results(self._rows().fetchall())

    def first(self) -> Any:
        return next(iter(self._to_results(self._rows().fetchmany(1))), None)

    def count(self) -> int:
        if self.conditions:
            raise UnsupportedRead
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
        """Let SQLAlchemy Core run the query, since it built the JSON or letter-case conditions."""
        model = self.table.model
        columns = [model.__table__.c[name] for name in self.columns]
        statement = sqlalchemy.select(*columns) if columns else self.table.unconverted
        with model.db.engine.connect() as connection:
            return connection.execute(statement.where(*self.conditions)).freeze()()

    def _to_results(self, rows: list[Any]) -> list[Any]:
        if not self.columns:
            return self.table.records(rows)
        return [row[0] for row in rows] if len(self.columns) == 1 else rows


class Session:
    """Stands in for a session that only reads."""

    def __init__(self, engine: Any) -> None:
        self._connection = engine.pool.connection.connection
        if self._connection.in_transaction:  # Closing a real session would roll that back.
            raise UnsupportedRead

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def get(self, model: Any, identity: Any) -> Any:
        table = table_of(model)
        if type(identity) is not int or table.plain_types.get("id") is not int:
            raise UnsupportedRead
        found = table.records(model.db.connection.execute(table.select_by_id, [identity]))
        return found[0] if found else None

    def query(self, column: Any) -> Select:
        return Select(column)

    def exec(self, statement: Select) -> Select:
        return statement

    def execute(self, sql: str, values: Any = ()) -> Any:
        return self._connection.execute(sql, values)


class RowExists:
    """Stands in for each object of the query that checks whether a row exists.

    That query is `execute(select([select([1]).where(id == n).exists()])).scalar()`.
    """

    def __init__(self, engine: Any) -> None:
        self._session = Session(engine)

    def where(self, equality: Any) -> RowExists:
        self._table, self._id = equality.left.table.name, getattr(equality.right, "value", None)
        return self

    def scalar(self) -> bool:
        if type(self._id) is not int:
            raise UnsupportedRead
        query = f'SELECT 1 FROM "{self._table}" WHERE id = ?'
        return self._session.execute(query, [self._id]).fetchone() is not None

    def return_self(self, *_: object) -> RowExists:
        return self

    select = exists = execute = return_self


def plain_conditions(model: Any, filters: dict[str, Any]) -> list[Condition] | None:
    """Return SQL for `filters` if each compares a plain column with values of exactly its type."""
    table, conditions = table_of(model), []
    for key, value in filters.items():
        name, _, comparison = key.partition("__")
        kind = table.plain_types.get(name) if name != "record_hash" else None
        column = table.sql_names.get(name)
        if name in table.time_writers and isinstance(value, datetime.datetime):
            kind, value = str, table.time_writers[name](value)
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
