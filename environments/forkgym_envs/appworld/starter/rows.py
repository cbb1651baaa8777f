"""Writing rows into AppWorld's databases."""

from typing import Any

from appworld.common.utils import import_models_module


def add(model_name: str, /, **fields: Any) -> int:
    """Insert one row of a model such as `"venmo.Transaction"` and return its id."""
    app, name = model_name.split(".")
    record = getattr(import_models_module(app), name).create_save(**fields)
    return int(record.id)
