"""Speeds up the validation of an endpoint's result, and its conversion to JSON values.

FastAPI copies the result, builds a pydantic model of it, turns that into dicts again and then
encodes those. Here one pass does the same, and FastAPI handles what is not plainly valid.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable
from typing import Any

import fastapi.routing
from pydantic import BaseModel
from pydantic.fields import SHAPE_LIST, SHAPE_SINGLETON

SCALARS = (str, int, float, bool, type(None))
USUAL_OPTIONS = {
    "include": None,
    "exclude": None,
    "by_alias": True,
    "exclude_unset": True,
    "exclude_defaults": False,
    "exclude_none": False,
}

Encoder = Callable[[Any], Any]


class NotPlainlyValid(Exception):
    pass


def encode_results_in_one_pass() -> None:
    general = fastapi.routing.serialize_response

    async def serialize(
        *, field: Any, response_content: Any, is_coroutine: bool, **options: Any
    ) -> Any:
        if field and options == USUAL_OPTIONS:
            try:
                return _encoder(field)(response_content)
            except NotPlainlyValid:
                pass
        return await general(field=field, response_content=response_content, **options)

    fastapi.routing.serialize_response = serialize


@functools.cache
def _encoder(field: Any) -> Encoder:
    kind, by_pydantic = field.type_, functools.partial(_validate_and_encode, field)
    if field.class_validators or field.pre_validators or field.post_validators:
        return by_pydantic
    if field.shape == SHAPE_LIST:
        item = _encoder(field.sub_fields[0])
        return lambda value: [*map(item, value)] if type(value) is list else by_pydantic(value)
    if field.shape == SHAPE_SINGLETON and not field.sub_fields:
        if kind in SCALARS and len(field.validators) == 1:
            return lambda value: value if type(value) is kind else by_pydantic(value)
        if [check.__name__ for check in field.validators] == ["parse_datetime"]:
            return lambda time: time.isoformat() if isinstance(time, kind) else by_pydantic(time)
        if isinstance(kind, type) and issubclass(kind, BaseModel) and _is_plain(kind):
            return lambda value: (
                _encode_model(kind, value) if type(value) is dict else by_pydantic(value)
            )
    return by_pydantic


def _is_plain(model: Any) -> bool:
    return not (
        model.__pre_root_validators__
        or model.__post_root_validators__
        or model.__custom_root_type__
        or model.__config__.json_encoders
        or any(field.alt_alias or field.class_validators for field in model.__fields__.values())
    )


@functools.cache
def _members(model: Any) -> list[tuple[str, bool, Encoder]]:
    return [(name, field.required, _encoder(field)) for name, field in model.__fields__.items()]


def _encode_model(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    encoded = {}
    for name, required, encode in _members(model):
        if name in given:
            encoded[name] = encode(given[name])
        elif required:
            raise NotPlainlyValid
    if len(encoded) != len(given):
        raise NotPlainlyValid
    return encoded


def _validate_and_encode(field: Any, value: Any) -> Any:
    if type(value) not in SCALARS and not isinstance(value, datetime.datetime):
        value = fastapi.routing._prepare_response_content(value, exclude_unset=True)
    value, errors = field.validate(value, {}, loc=())
    if errors:
        raise NotPlainlyValid
    return _encode(value)


def _encode(value: Any) -> Any:
    """Bypass FastAPI's encoder for plain values, since it runs a dozen checks on each one."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is list:
        return [_encode(item) for item in value]
    if kind is dict and all(type(key) is str and key[:3] != "_sa" for key in value):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, datetime.datetime):
        return value.isoformat()
    return fastapi.routing.jsonable_encoder(value, exclude_unset=True)
