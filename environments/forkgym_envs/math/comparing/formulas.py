"""Compares expressions and equations that have variables, by their values at fixed points."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Iterator, Set

from forkgym_envs.math.comparing.numbers import ENOUGH_DIGITS, digits_of
from forkgym_envs.math.comparing.numeric_evaluation import (
    NoValue,
    Value,
    are_close,
    evaluate,
    is_real,
)
from forkgym_envs.math.notation.expression_tree import Node, replaced, symbol, variables, walk
from forkgym_envs.math.question_cues import Question

# Each point's variables are drawn from these ranges. Textbooks take variables to be positive.
RANGES = ((0.1, 0.9), (1.1, 2.9), (0.2, 3.9), (3.1, 6.9), (0.05, 0.45), (7.1, 13.9))
NEGATIVE_RANGES = ((-0.9, -0.1), (-3.9, -1.1), (-2.0, 2.0), (-13.9, -4.1), (14.1, 99.0))
STEPPED = frozenset({"floor", "ceil", "mod", "max", "min"})
COUNTING = frozenset({"binom", "factorial", "factorial2"})
NUMBERED = re.compile(r"[cC]_\d")
CONSTANT_LETTERS = frozenset("cCkK")
OTHER_CONSTANT_LETTERS = frozenset("ABD")  # These are as often given quantities.
PERIODIC = frozenset({"k", "n", "x", "t", "theta"})
MAX_CONSTANTS = 4


def same_formula(gold: Node, given: Node, natural_log: bool = False) -> bool:
    tolerance, compared = _tolerance(gold, given), 0
    for expected, found in _samples([gold, given], natural_log):
        if not are_close(expected, found, tolerance):
            return False
        compared += 1
    return compared >= 2


def proportional(gold: Node, given: Node, positive: bool = False) -> bool:
    """Return whether one is a constant multiple of the other, as the two sides of
    one equation are.
    """
    samples = list(_samples([gold, given]))
    if len(samples) < 3 or any(not (expected and found) for expected, found in samples):
        return False
    first, *others = (expected / found for expected, found in samples)
    if positive and not (is_real(first) and first.real > 0):
        return False
    return all(are_close(first, ratio, 1e-25) for ratio in others)


def differ_by_a_constant(gold: Node, given: Node) -> bool:
    gaps = [found - expected for expected, found in _samples([gold, given])]
    return len(gaps) >= 3 and all(abs(gap - gaps[0]) < 1e-25 for gap in gaps)


def arbitrary_constants(tree: Node, question: Question) -> list[str]:
    """Return names such as C and c_1 that the answer introduces. The c of mc^2 is not one."""
    names = variables(tree)
    found = {name for name in names if NUMBERED.fullmatch(name)}
    added = {term.text for term in tree.args} if tree.kind == "sum" else set()
    if names - CONSTANT_LETTERS:
        found |= names & (CONSTANT_LETTERS if question.mentions("constants") else added & {"C"})
    found |= _lettered_constants(names, question)
    if symbol("pi") in walk(tree) and names <= PERIODIC:  # An example is pi/2 + n pi.
        found |= names & {"k", "n"}
    return sorted(name for name in found if name[0] not in question.letters)


def _lettered_constants(names: Set[str], question: Question) -> set[str]:
    """Return the A and B of a general solution. They start at the first letter that is spare."""
    if not names & OTHER_CONSTANT_LETTERS or not names - set("ABCD"):
        return set()
    if not question.mentions("general solution") or question.mentions("fixed constants"):
        return set()
    return set(itertools.takewhile(names.__contains__, question.spare_capitals))


def with_constants_renamed(gold: Node, given: Node, question: Question) -> Iterator[Node]:
    """Yield `given` with its arbitrary constants under the gold's names, in each order."""
    names, own = arbitrary_constants(gold, question), arbitrary_constants(given, question)
    if new := (variables(given) & OTHER_CONSTANT_LETTERS) - variables(gold) - set(own):
        own += sorted(new.intersection(question.spare_capitals))
    if not names or len(names) != len(own):
        return
    for index, name in enumerate(own):
        given = replaced(given, symbol(name), symbol(f"#{index}"))
    for order in itertools.permutations(names) if len(names) <= MAX_CONSTANTS else [tuple(names)]:
        renamed = given
        for index, name in enumerate(order):
            renamed = replaced(renamed, symbol(f"#{index}"), symbol(name))
        yield renamed


def _tolerance(*trees: Node) -> float:
    written = (digits_of(node) for tree in trees for node in walk(tree) if node.kind == "number")
    rounded = any(digits and digits.significant >= ENOUGH_DIGITS for digits in written)
    return 1e-5 if rounded else 0.0


def _samples(trees: list[Node], natural_log: bool = False) -> Iterator[list[Value]]:
    """Yield the trees' values at each point where all are real, or else at each where all are
    defined.

    Off the real line, two forms of one function may lie on different branches of a root.
    """
    real, complex_points = 0, []
    for point in _points(trees):
        try:
            values = evaluate(trees, point, natural_log)
        except NoValue:
            continue
        kinds = set(map(is_real, values))
        if kinds == {True} or (len(kinds) == 2 and min(point.values(), default=0) < 0):
            real += 1
            yield values
        else:
            complex_points.append(point)
    if real < 3:
        for point in complex_points:
            yield evaluate(trees, point, natural_log)


def _points(trees: list[Node]) -> Iterator[dict[str, float]]:
    names = sorted({name for tree in trees for name in variables(tree)})
    nodes = [node for tree in trees for node in walk(tree)]
    calls = {node.text for node in nodes if node.kind == "call"}
    alternates = any(node.kind == "power" and node.args[0].kind == "negative" for node in nodes)
    counts = alternates or calls & (STEPPED | COUNTING) or any(n.kind == "series" for n in nodes)
    ranges = RANGES * (5 if calls & STEPPED else 1) + NEGATIVE_RANGES * ("abs" in calls)
    draw = random.Random(0)
    for turn, bounds in enumerate(ranges):
        yield {
            name: draw.randint(2, 12 + 2 * turn)
            if counts and name not in ("x", "y", "z", "t")
            else draw.uniform(*bounds)
            for name in names
        }
