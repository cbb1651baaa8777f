"""Reads the label of a box, as in `x = [2]`, `x: [2]`, `Width: [2]` and `(a) [2]`.

A colon also follows words that label no value, such as "Guess" and "Answer". So a label that is not
a variable before an equals sign counts only if the question has it too.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from forkgym_envs.math.question_cues import Question

LOOSE_EQUALS = r" \,= "
"""This reads as an equals sign, and marks a label that the reply did not write as an equation."""
MAX_LABEL = 40
NAME = r"((?:[a-zA-Z]|\\[a-zA-Z]{2,7})(?:_\{?\w\}?)?(?:\([a-z]\))?)"
NAME_INSIDE = re.compile(rf"{NAME} ?=")
# The y of 2x + y = 3 is not the name of the 3.
ALONE = r"(?<![\w\\^/+-])(?<![\w)}] [-+*/] )"
CLOSING = r"(?:\$| ?\\\))?\**"
NAME_BEFORE = re.compile(rf"{ALONE}{NAME}{CLOSING} ?(?:&? ?=|\\approx|(?<= )is)(?:[ $*]|\\\()*$")
OPENING = r"(?:[\s$*]|\\[(\[])*$"
LABEL = rf"([a-zA-Z]{{3,20}}|{NAME})"
LABEL_BEFORE = re.compile(rf"{ALONE}{LABEL}{CLOSING} ?[:=]{OPENING}")
LABEL_INSIDE = re.compile(rf"(?:^|(?<=[,;] )|(?<=or }} )){LABEL}: ")
PART_BEFORE = re.compile(rf"(?<![^\s*])(?:[Pp]art )?\(?([a-h]|[iv]{{1,3}}|\d)[):]:?{OPENING}")
COORDINATES = ("x", "y", "z")


class Labelled(NamedTuple):
    """Holds a box's label, where that starts in the reply, and the box as part of an answer."""

    name: str
    start: int
    statement: str
    kind: Literal["equation", "colon", "part"]
    """A part's statement is its bare value, since only its place can match it to the gold's."""


def labelled(text: str, start: int, content: str, question: Question) -> Labelled | None:
    """Return the box that opens at `start` with its label, or None if it has none."""
    window = max(0, start - MAX_LABEL), start
    if found := NAME_INSIDE.match(content):
        return Labelled(found[1], start, content, "equation")
    if found := NAME_BEFORE.search(text, *window):
        return Labelled(found[1], found.start(), f"{found[1]} = {content}", "equation")
    found = PART_BEFORE.search(text, *window)
    if found and re.search(rf"(?<!\S)(?:\(?{found[1]}\)|[Pp]art {found[1]}\b)", question.text):
        return Labelled(found[1], found.start(), content, "part")
    if (found := LABEL_INSIDE.match(content)) and (name := _name(found[1], question)):
        return Labelled(name, start, name + LOOSE_EQUALS + content[found.end() :], "colon")
    if (found := LABEL_BEFORE.search(text, *window)) and (name := _name(found[1], question)):
        return Labelled(name, found.start(), name + LOOSE_EQUALS + content, "colon")
    return None


def with_equals_signs(content: str, question: Question) -> str:
    """Return `x: 2, y: 3` as `x = 2, y = 3`. One colon alone may be that of a ratio."""
    labels = [found[1] for found in LABEL_INSIDE.finditer(content)]
    if len(labels) < 2 or not all(_name(label, question) for label in labels):
        return content
    return LABEL_INSIDE.sub(lambda found: f"{_name(found[1], question)} = ", content)


def _name(label: str, question: Question) -> str | None:
    """Return a label as the grader reads it, if the question names it or it is a coordinate."""
    if len(label) > 2 and label.isalpha():
        is_named = re.search(rf"\b{label}\b", question.text, re.IGNORECASE)
        return rf"\text{{{label.lower()}}}" if is_named and label.lower() != "answer" else None
    if label.startswith("\\"):
        return label if label in question.text else None
    return label if label[0] in COORDINATES or label[0] in question.letters else None
