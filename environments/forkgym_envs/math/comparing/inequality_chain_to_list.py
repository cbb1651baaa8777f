"""Reads a chain such as 2 < 5 < 9 as a list, where the question asks to sort."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import mpmath

from forkgym_envs.math.comparing.numeric_evaluation import NoValue, evaluate
from forkgym_envs.math.notation.answer_splitting import Part
from forkgym_envs.math.notation.expression_tree import Node, variables
from forkgym_envs.math.question_cues import Question

DIRECTIONS = {"<": "ascending", "<=": "ascending", ">": "descending", ">=": "descending"}


def as_list(parts: Sequence[Part], question: Question) -> list[Part] | None:
    """Return the terms in their written order, or None unless the signs are known to be right."""
    chain = parts[0].tree
    if len(parts) > 1 or chain.kind != "relation" or not question.mentions("sorting"):
        return None
    directions = {DIRECTIONS.get(sign) for sign in chain.text.split()}
    asked = set(filter(question.mentions, DIRECTIONS.values()))
    if len(directions) > 1 or None in directions or (asked and not directions <= asked):
        return None
    is_right = directions == asked if variables(chain) else _holds(chain)
    return [replace(parts[0], tree=term) for term in chain.args] if is_right else None


def _holds(chain: Node) -> bool:
    try:
        values = evaluate(list(chain.args))
    except NoValue:
        return False
    if any(map(mpmath.im, values)):
        return False
    pairs = itertools.pairwise(map(mpmath.re, values))
    return all(
        ("=" in sign) if left == right else (left < right) == ("<" in sign)
        for sign, (left, right) in zip(chain.text.split(), pairs, strict=False)
    )
