"""Work that AppWorld does again and again with the same result, or for a result we never use."""

import functools
import weakref
from typing import Any

import appworld.evaluator
import email_validator
from appworld.apps.model_lib import Database
from appworld.common.safety_guard import SafetyGuard
from sqlmodel.main import SQLModelMetaclass


def validate_each_email_once() -> None:
    """Every address in every response is parsed anew, IDNA tables and all."""
    validate = email_validator.validate_email
    email_validator.validate_email = functools.lru_cache(maxsize=4096)(validate)


def describe_each_engine_once() -> None:
    """An evaluator switches twelve databases at each `models.start` and `models.end`."""
    describe = Database._get_engine_to_details
    known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def details(engine: Any) -> Any:
        pool = engine.pool  # Disposing of an engine gives it another, with another connection.
        if pool not in known:
            known[pool] = describe(engine)
        return known[pool]

    Database._get_engine_to_details = staticmethod(details)


def find_each_guarded_module_once() -> None:
    """The guard imports its modules again for each of 130 functions, twice a step."""
    SafetyGuard.module_by_path = staticmethod(functools.cache(SafetyGuard.module_by_path))


def keep_mapper_caches() -> None:
    """Following a relation sets `Model.db` to the value that it has, which clears those caches."""
    assign = SQLModelMetaclass.__setattr__

    def assign_if_new(model: Any, name: str, value: Any) -> None:
        if name != "db" or getattr(model, "db", None) is not value:
            assign(model, name, value)

    SQLModelMetaclass.__setattr__ = assign_if_new


def skip_failure_traces() -> None:
    """A trace quotes the expected values. It is never shown, so it is never made."""

    def no_trace(error: Exception) -> str:
        if isinstance(error, OSError | ImportError | MemoryError):
            raise error  # The sandbox's doing, and no verdict on the episode.
        return ""

    appworld.evaluator.build_fail_trace = no_trace
