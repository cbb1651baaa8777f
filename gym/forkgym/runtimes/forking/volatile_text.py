"""Removes text that may differ between two plays of an episode, before they are compared."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from forkgym.errors import BadRequest

STRUCTURAL_KEYS = ("role", "type", "tool_call_id")


class VolatileText:
    """Applies an environment's `volatile_patterns`. It is false if there are none."""

    def __init__(self, patterns: Sequence[str | re.Pattern[str]] = (), env_name: str = "") -> None:
        try:
            listed = [patterns] if isinstance(patterns, str | re.Pattern) else patterns
            self.patterns = [re.compile(pattern) for pattern in listed]
            self.removed_from("")
        except (re.error, TypeError) as error:
            raise BadRequest(
                f"{env_name}: volatile_patterns must be a list of regular expressions: {error}."
            ) from None

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def removed_from(self, value: Any) -> Any:
        r"""Return a copy of a text, or of messages, without the matches.

        >>> VolatileText([r"\d+ms"]).removed_from([{"role": "user", "content": "3 passed in 41ms"}])
        [{'role': 'user', 'content': '3 passed in '}]
        """
        if not self.patterns:
            return value
        if isinstance(value, str):
            for pattern in self.patterns:
                value = pattern.sub("", value)
        elif isinstance(value, list | tuple):
            return [self.removed_from(each) for each in value]
        elif isinstance(value, dict):
            return {
                k: v if k in STRUCTURAL_KEYS else self.removed_from(v) for k, v in value.items()
            }
        return value

    def removed_from_json(self, text: str) -> str:
        """Remove the matches from evidence, which is JSON unless a sandbox has forged it."""
        try:
            return json.dumps(self.removed_from(json.loads(text))) if self.patterns else text
        except (ValueError, RecursionError):
            return text

    def same(self, first: Any, second: Any) -> bool:
        """Return whether the two values differ in nothing but volatile text."""
        return bool(first == second or self.removed_from(first) == self.removed_from(second))
