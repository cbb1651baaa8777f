"""Defines the tags that mark parallel threads, and parses the outlines between them."""

from __future__ import annotations

import re
from typing import Annotated, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Name = Annotated[str, Field(pattern=r"^[^<>/\s]+$", max_length=64)]
NUMBER = re.compile(r"(\d{1,6}(?:\.\d{1,6})*)[.:)](?!\d)")


class Tags(BaseModel):
    """Holds the tags' names without angle brackets. The defaults are those of Multiverse."""

    model_config = ConfigDict(extra="forbid")

    parallel: Name = "Parallel"
    goal: Name = "Goal"
    outline: Name = "Outline"
    thread: Name = "Path"

    @model_validator(mode="after")
    def _check_distinct(self) -> Self:
        if len({self.parallel, self.goal, self.outline, self.thread}) < 4:
            raise ValueError("Give each tag a name of its own")
        return self

    def labels(self, text: str) -> list[str]:
        """Return the number of each distinct outline in the block that ends `text`.

        >>> outlines = "".join(f"<Outline>{one}</Outline>" for one in ("1. A", "2. A", "4: B"))
        >>> Tags().labels(f"<Parallel><Goal>{outlines}</Goal>")
        ['1', '4']
        """
        _, opened, block = text.rpartition(f"<{self.parallel}>")
        _, has_goal, goal = block.rpartition(f"<{self.goal}>")
        if not (opened and has_goal) or f"</{self.parallel}>" in block:
            return []
        found: dict[str, tuple[str, str]] = {}
        for place, piece in enumerate(goal.split(f"<{self.outline}>")[1:], 1):
            outline, closed, _ = piece.strip().partition(f"</{self.outline}>")
            number = NUMBER.match(outline)
            words = " ".join(outline[number.end() if number else 0 :].split())
            if closed and words:
                found.setdefault(words, (number[1] if number else "", str(place)))
        written = [number for number, _ in found.values()]
        # Two threads with one number would have the same prompt, so positions are used instead.
        usable = all(written) and len(set(written)) == len(written)
        return written if usable else [place for _, place in found.values()]


class ThreadSettings(Protocol):
    """Names the settings of a run that the agent of the `threads` sampler reads."""

    thread_tags: Tags
    max_threads: int
