"""Decides whether a row's expected result [3] means the list, or the 3 that APPS wraps in one."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Test = Mapping[str, Any]
MAX_PROBES = 3
RETURNED_TYPE = re.compile(r"(?:->|:rtype:) *((?:(?:typing\.)?(?:list|tuple)\b\[?)+)", re.I)
RETURNS_A_LIST = re.compile(
    r"(?:\breturns?|\),) (?:a|an|the) (?:([\w-]+) )?(?:list|array|tuple)"
    r"(?: of (?:[\w-]+ )?(lists|arrays|tuples|pairs)\b|(?= of| with| that| containing|[.,]|$))",
    re.IGNORECASE | re.MULTILINE,
)


def as_meant(
    tests: Sequence[Test], prompt: str, reference_passes: Callable[[Test], bool] | None
) -> Sequence[Test]:
    """Return the tests with one reading for all results. It never depends on the graded program."""
    if not (doubtful := [test for test in tests if test.get("wrapped")]):
        return tests
    if not _are_wrapped(doubtful, prompt, reference_passes):
        return tests
    return [_unwrapped(test) if test.get("wrapped") else test for test in tests]


def _are_wrapped(
    tests: Sequence[Test], prompt: str, reference_passes: Callable[[Test], bool] | None
) -> bool:
    if reference_passes:
        for test in tests[:MAX_PROBES]:
            if reference_passes(_unwrapped(test)):
                return True
            if reference_passes(test):
                return False
    return max(_depth(test["result"]) for test in tests) > _depth_asked(prompt)


def _unwrapped(test: Test) -> Test:
    return {**test, "result": test["result"][0]}


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _depth_asked(prompt: str) -> int:
    """Return how many levels of lists the problem says that the function returns."""
    if types := RETURNED_TYPE.findall(prompt):
        return len(re.findall("list|tuple", types[-1].lower()))
    if not (words := RETURNS_A_LIST.search(prompt)):
        return 0
    return 2 if words[2] or (words[1] or "").lower() in ("2d", "nested") else 1
