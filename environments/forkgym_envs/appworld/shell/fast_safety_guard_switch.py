"""Switches stock AppWorld's safety guard on and off, and touches little memory in doing so.

The guard replaces 130 functions, such as `os.system`, for the length of each step.
"""

from __future__ import annotations

from collections.abc import ItemsView
from typing import Any, NamedTuple

from appworld.common.safety_guard import DISALLOWED_MODULE_TO_FUNCTION_NAMES, SafetyGuard


class _Members(NamedTuple):
    """Holds some attributes that a module or class should have, and a live view of all it has."""

    owner: Any
    wanted: ItemsView[str, Any]
    present: ItemsView[str, Any]


class RecordedGuard(SafetyGuard):  # type: ignore[misc]
    """Sets what stock's guard set the first time, instead of making new functions.

    While `stays_on` is true, the guard is not lifted between steps, and a step only puts back what
    agent code has replaced. Only forkgym's own code may then run between the steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stays_on = False
        super().enable()
        self._guarded = self._record()
        super().disable()
        self._unguarded = self._record()

    def enable(self) -> None:
        _put(self._guarded)

    def disable(self) -> None:
        if not self.stays_on:
            _put(self._unguarded)

    def _record(self) -> list[_Members]:
        records = []
        alike: dict[Any, Any] = {}  # Most of the guard's functions are copies of one no-op.
        for path, names in DISALLOWED_MODULE_TO_FUNCTION_NAMES.items():
            owner, wanted = self.module_by_path(path), {}
            for name in names:
                function = getattr(owner, name)
                if getattr(function, "__name__", "") == "_disabled_function":
                    function = alike.setdefault(function.__code__, function)
                wanted[name.encode().decode()] = function  # New strings lie on the same few pages.
            records.append(_Members(owner, wanted.items(), vars(owner).items()))
        return records


def _put(records: list[_Members]) -> None:
    for record in records:
        if not record.wanted <= record.present:
            for name, function in record.wanted:
                setattr(record.owner, name, function)
