"""Finds the problems for which a usual leniency would pay a wrong program."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym_envs.code.result_comparison import FLOAT_ERROR

DRAWING = re.compile(
    r"\b(?:aligned|justified|cent(?:e?re|ere)d|indent\w*|staircase|pyramid|diamond|rhombus|draw"
    r"|pattern|leading spaces)\b",
    re.IGNORECASE,
)
EXACT_DIGITS = re.compile(
    r"\bexactly \w+ (?:decimal|digits? after)|\b(?:minor|major|next) version|\bversion numbers?\b",
    re.IGNORECASE,
)


def spacing_matters(prompt: str, expected: str) -> bool:
    """Return whether the output is a picture, whose lines are indented differently."""
    lines = [line for line in expected.splitlines() if line.strip()]
    indents = {len(line) - len(line.lstrip(" ")) for line in lines}
    return len(indents) > 1 and bool(DRAWING.search(prompt))


def digits_matter(prompt: str) -> bool:
    """Return whether 1.1 is wrong for 1.10."""
    return bool(EXACT_DIGITS.search(prompt))


def are_all_tiny(tests: Sequence[Mapping[str, Any]], tolerance: float) -> bool:
    """Return whether an absolute tolerance would let the result 0 pass every call."""
    results = [test["result"] for test in tests if "result" in test]
    if not results or not all(type(each) in (int, float) for each in results):
        return False
    return bool(FLOAT_ERROR < max(map(abs, results)) <= tolerance)
