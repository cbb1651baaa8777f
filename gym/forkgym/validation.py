"""Checking what users write, with messages that name the key and the fix."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from forkgym.errors import BadRequest, suggest

M = TypeVar("M", bound=BaseModel)


def describe(errors: Iterable[Mapping[str, Any]], known: Iterable[str] = ()) -> str:
    """One sentence for each of pydantic's first few complaints."""
    sentences, keys = [], list(known)
    for error in list(errors)[:5]:
        key = ".".join(str(part) for part in error["loc"])
        if error["type"] == "extra_forbidden":
            hint = suggest(key, keys) if keys else "Remove it."
            sentences.append(f"Unknown key {key!r}. {hint}")
        elif error["type"] == "missing":
            sentences.append(f"The key {key!r} is required.")
        else:
            reason = error["msg"].removeprefix("Value error, ").rstrip(".")
            sentences.append(f"{key}: {reason}." if key else f"{reason}.")
    return " ".join(sentences)


def validated(model: type[M], values: Mapping[str, Any], *, where: str = "") -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = describe(error.errors(), model.model_fields)
        raise BadRequest(f"{where}: {problem}" if where else problem) from None
