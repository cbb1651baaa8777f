"""Joins boxes that hold the values of different variables, or other parts, into one answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from forkgym_envs.math.box_labels import LOOSE_EQUALS, MAX_LABEL, Labelled, labelled
from forkgym_envs.math.question_cues import Question

BETWEEN_VARIABLES = r";\;\; "
"""This reads as a semicolon, and lets the grader find the separate boxes again."""
EITHER = r" \text{ or } "
MAX_VARIABLES, MAX_GAP = 8, 300
OR = re.compile(r"\bor\b", re.IGNORECASE)
NO_PROSE = re.compile(r"(?:[\s,;$*-]|\\[()\[\]]|and)*")


class Box(NamedTuple):
    """Holds the content of a box, or of adjacent boxes, and where it stands in the reply."""

    start: int
    end: int
    content: str


def joined(text: str, boxes: Sequence[Box], question: Question) -> str | None:
    """Return the last boxes as `x = 2; y = 3`, or None unless several have labels.

    A label that comes again ends the answer, since the reply may have corrected itself. But after
    an "or", or side by side, both values stand, and then no box counts by itself.
    """
    names: set[str] = set()
    answer, count, has_rivals = "", 0, False
    following: tuple[Box, Labelled] | None = None
    for box in reversed(boxes):
        if not (label := labelled(text, box.start, box.content, question)):
            break
        if following:
            next_box, next_label = following
            if not 0 <= next_box.start - box.end <= MAX_GAP or label.kind != next_label.kind:
                break
            gap = text[box.end : next_box.start]
            is_hedge = len(gap) < MAX_LABEL and OR.search(gap)
            if label.name in names:
                is_beside = label.name == next_label.name and NO_PROSE.fullmatch(
                    text, box.end, next_label.start
                )
                if label.statement == next_label.statement or not (is_hedge or is_beside):
                    break
                names, has_rivals = set(), True
            elif label.kind == "part" and is_hedge:
                # Bare values would read as a list of roots, so the two parts get names.
                return f"p = {label.statement}{EITHER}q = {answer}"
            elif label.kind == "part" and label.name > next_label.name:
                break
            answer = (EITHER if is_hedge else BETWEEN_VARIABLES) + answer
        answer, count, following = label.statement + answer, count + 1, (box, label)
        names.add(label.name)
    if count < 2:
        return None
    return answer.replace(BETWEEN_VARIABLES, ", ") if has_rivals else answer


def final_value(answer: str, asked: str | None) -> str:
    """Return the box that counts by itself: the one with the name `asked`, or else the last."""
    boxes = answer.split(BETWEEN_VARIABLES)
    named = (box for box in boxes if asked and re.match(rf"{re.escape(asked)} ?(?:\\,)?=", box))
    box = next(named, boxes[-1])
    return box.partition(LOOSE_EQUALS)[2] if box.count(LOOSE_EQUALS) == 1 else box
