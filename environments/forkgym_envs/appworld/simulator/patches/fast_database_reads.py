"""Makes the apps read their databases without the ORM's overhead.

In stock AppWorld each read opens an ORM session, builds an expression, looks up its compiled form
and loads rows through an identity map, which takes far longer than the query. Here AppWorld's
reading methods run unchanged, but their globals hold the classes of `orm_stand_ins`.
"""

import contextlib
import functools
import types
from typing import Any

from appworld.apps import model_lib

from forkgym_envs.appworld.simulator.patches.orm_stand_ins import (
    FALL_BACK_ON,
    RowExists,
    Select,
    Session,
    plain_conditions,
)

READING_METHODS = (
    *("all", "first", "by_id", "find_one", "find_all", "count", "size"),
    *("find_all_take_fields", "_retrieve_records"),
)


def read_rows_without_sessions() -> None:
    """Run AppWorld's reading methods on the stand-ins, and on the ORM where those fall short."""
    base = model_lib.SQLModel
    stand_ins = vars(model_lib) | {"Session": Session, "select": Select, "sql_text": str}
    general_conditions = base.find_clauses_and_conditions.__func__
    direct = False

    def conditions(model: Any, /, **filters: Any) -> Any:
        plain = plain_conditions(model, filters) if direct else None
        return general_conditions(model, **filters) if plain is None else (plain, [])

    def shortcut(stock: types.FunctionType) -> Any:
        on_stand_ins = types.FunctionType(stock.__code__, stand_ins, argdefs=stock.__defaults__)

        @functools.wraps(stock)
        def method(*arguments: Any, **filters: Any) -> Any:
            nonlocal direct
            outer, direct = direct, True
            try:
                try:
                    return on_stand_ins(*arguments, **filters)
                except FALL_BACK_ON:
                    direct = False
                return stock(*arguments, **filters)
            finally:
                direct = outer

        return classmethod(method)

    base.find_clauses_and_conditions = classmethod(conditions)
    for name in READING_METHODS:
        setattr(base, name, shortcut(getattr(base, name).__func__))


def check_links_without_sessions() -> None:
    """Use the stand-ins for the check, before each save, that every linked row exists."""
    stock = model_lib.SQLModel._validate_dependents_exist
    stand_ins = dict(vars(model_lib))
    on_stand_ins = types.FunctionType(stock.__code__, stand_ins)

    def validate(record: Any, session: Any) -> None:
        if not session.new and not session.dirty:  # A real query would flush pending rows first.
            with contextlib.suppress(*FALL_BACK_ON):
                probe = RowExists(record.db.engine)
                stand_ins["select"] = probe.select
                on_stand_ins(record, probe)
                return
        stock(record, session)

    model_lib.SQLModel._validate_dependents_exist = validate
