"""Writing rows into AppWorld's databases."""

from typing import Any

from appworld.common.utils import import_models_module


def add(model_name: str, /, **fields: Any) -> int:
    """Insert one row of a model such as `"venmo.Transaction"` and return its id.

    This stores what AppWorld's `create_save` stores, but sooner: it validates once instead of
    four times, opens no ORM session, and trusts the ids that the row refers to.
    """
    app, name = model_name.split(".")
    model = getattr(import_models_module(app), name)
    record = model(**fields)
    if dropped := fields.keys() - vars(record).keys():  # A table model drops what is invalid.
        raise ValueError(f"{model_name} does not accept the given {', '.join(sorted(dropped))}.")
    record.set_record_hash()
    record._pre_change("create")
    table = model.__table__
    columns = {c.name: getattr(record, c.name) for c in table.columns if not c.primary_key}
    with model.db.engine.begin() as connection:
        record.id = connection.execute(table.insert(), columns).lastrowid
    record.set_search_text()
    record._post_change("create")
    return int(record.id)
