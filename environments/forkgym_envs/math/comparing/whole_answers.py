"""Compares two whole answers, with their lists, labels, chains of equalities and units."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from forkgym_envs.math.comparing import inequality_chain_to_list, restated_question
from forkgym_envs.math.comparing.dispatch_by_type import Comparison, in_any_order, in_order
from forkgym_envs.math.comparing.labels_and_values import Statement, statements_of
from forkgym_envs.math.comparing.numbers import digits_of
from forkgym_envs.math.comparing.real_sets import looks_like_a_set, real_set
from forkgym_envs.math.comparing.unit_word_mismatch import measures_differ
from forkgym_envs.math.notation.answer_splitting import Part
from forkgym_envs.math.notation.expression_tree import (
    Node,
    number,
    replaced,
    shape,
    symbol,
    unsigned,
    variables,
    walk,
)
from forkgym_envs.math.notation.function_and_unit_names import SCALES
from forkgym_envs.math.notation.units import known_units, nouns
from forkgym_envs.math.question_cues import Question

YES = Node("phrase", text="yes")
FUNCTION_OF = re.compile(r"(.+)\(([a-z])\)")
MAX_LABELS = 4


def same_answer(gold: Sequence[Part], given: Sequence[Part], question: Question) -> bool:
    """Return whether the answers agree.

    Parts under a keyword, such as the maxima and the minima, are compared group by group.
    """
    if len(gold) > 1 and gold[0].tree == YES != given[0].tree:
        gold = gold[1:]  # To give the example is to say that there is one.
    groups = {part.keywords for part in gold}
    if groups == {frozenset()}:
        return _same_list(gold, given, question)
    return groups == {part.keywords for part in given} and all(
        _same_list(
            [part for part in gold if part.keywords == group],
            [part for part in given if part.keywords == group],
            question,
        )
        for group in groups
    )


def _same_list(gold: Sequence[Part], given: Sequence[Part], question: Question) -> bool:
    if gold[0].tree.kind != "relation" and (
        items := inequality_chain_to_list.as_list(given, question)
    ):
        if len(gold) == 1 and gold[0].tree.kind == "brackets" and len(gold[0].tree.args) > 2:
            gold = [replace(gold[0], tree=each) for each in gold[0].tree.args]
        if len(gold) > 1:
            return in_order(gold, items, lambda one, other: _same_list([one], [other], question))
    if len(given) > 1 and (items := inequality_chain_to_list.as_list(gold, question)):
        return in_order(items, given, lambda one, other: _same_list([one], [other], question))
    if (verdict := _same_real_set(gold, given, question)) is not None:
        return verdict
    wanted, offered = (statements_of(parts, question) for parts in (gold, given))

    def same(one: Statement, other: Statement) -> bool:
        return _same_statement(one, other, question)

    if {part.separator for part in gold[1:]} == {"or"} and all(same(wanted[0], e) for e in wanted):
        wanted = wanted[:1]  # The gold gives one answer in several forms.
    is_single = len(wanted) == 1 and wanted[0].values[-1].kind != "set"
    if is_single and {part.separator for part in given[1:]} == {"or"}:
        return all(same(wanted[0], each) for each in offered)  # 1/2 or 0.5 is no hedge.
    is_chain = len(gold) == 1 < len(wanted) and len({each.values for each in wanted}) == 1
    if is_chain and len(offered) == 1 and not offered[0].label and same(wanted[0], offered[0]):
        return True  # The reply may give the common value of x = y = 4.
    labels = [each.label for each in wanted if each.label]
    named = len(set(labels)) > 1
    if _is_either_variable(offered) and not any(part.separator == "or" for part in gold):
        return False
    if len(wanted) == 1 and len(offered) > 1:
        wanted, ordered = _unpack_collection(wanted[0], offered, question)
        offered = _by_name(offered) if ordered else offered
    elif len(wanted) > 1 and len(offered) == 1:
        offered, ordered = _unpack_collection(offered[0], wanted, question)
        if not labels and _has_order(wanted, offered, question):
            if not ordered:
                return False  # A set does not say which value is which.
        elif ordered and len(wanted) == 2 and not named:
            return False  # Two solutions are not a point or an interval.
    elif len(wanted) == 1:
        wanted, offered = _without_braces(wanted), _without_braces(offered)
        ordered = False
    else:
        unnamed = not any(each.label for each in offered)
        ordered = (named and unnamed) or (not labels and _has_order(wanted, offered, question))
        offered = _in_order_asked(offered, question) if ordered and not unnamed else offered
    return (in_order if ordered else in_any_order)(wanted, offered, same)


def _is_either_variable(statements: list[Statement]) -> bool:
    """Return whether they are like "x = 2 or y = 3", which does not say that both hold."""
    names = {each.label.text.partition("_")[0] for each in statements if each.label}
    return len(names) > 1 and any(each.part.separator == "or" for each in statements)


def _has_order(wanted: list[Statement], offered: list[Statement], question: Question) -> bool:
    """Return whether only its place says what each item of an unlabelled gold is."""
    if question.mentions("order"):
        return True
    are_points = all(each.values[-1].kind in ("brackets", "relation") for each in wanted)
    if any(each.part.separator == "or" for each in wanted) or question.asks_for_a_set:
        return False
    if are_points and (question.mentions("solutions") or not question.mentions("quantities")):
        return False
    units = [
        {frozenset(nouns(each.part.unit) | known_units(each.part.unit)) for each in side}
        for side in (wanted, offered)
    ]
    if units[0] == units[1] and len(units[0] - {frozenset()}) == len(wanted):
        return False  # An example is "3 cats and 5 dogs".
    names = {each.label.text.partition("_")[0] if each.label else "" for each in offered}
    are_solutions = len(names) == 1 and names <= question.letters  # An example is "x = 3 or x = 2".
    return question.mentions("quantities") or not are_solutions


def _in_order_asked(statements: list[Statement], question: Question) -> list[Statement]:
    """Return labelled values in the order in which the question names them, if it does."""
    if len(statements) > MAX_LABELS or not all(
        each.label and each.label.text for each in statements
    ):
        return statements
    for order in itertools.permutations(statements):
        names = [re.escape(each.label.text) for each in order if each.label]
        are_words = all(len(name) > 2 and name.isalpha() for name in names)
        between = r"\b.{1,80}\b" if are_words else r"\$?(?:,? and |, ?)\$?"
        if re.search(
            rf"\b{between.join(names)}\b", question.text, re.IGNORECASE if are_words else 0
        ):
            return list(order)
    return _by_name(statements)


def _is_two_answers(parts: Sequence[Part]) -> bool:
    """Return whether sets stand side by side, as a domain and a range do, and are not one union."""
    return any(
        part.separator in (",", ";") and part.tree.kind != "relation" for part in parts
    ) and (parts[0].tree.kind != "relation")


def _same_real_set(gold: Sequence[Part], given: Sequence[Part], question: Question) -> bool | None:
    """Return whether both are the same set of real numbers, or None unless both are such sets."""
    if not (looks_like_a_set(gold) or looks_like_a_set(given)) or _is_two_answers(gold):
        return None
    if question.mentions("range"):
        gold, given = (_with_quantity_named(parts, question) for parts in (gold, given))
    # Textbooks write "x < 1 and x > 2" for a union. A reply may only where its gold is as loose.
    is_loose = any(part.separator in ("and", ",") or part.keywords for part in gold)
    if not (expected := real_set(gold)) or not (found := real_set(given, and_may_unite=is_loose)):
        return None
    if len(expected.names | found.names) > 1 or expected.included_below != found.included_below:
        return False
    comparison = Comparison(question, gold[0].approximate)
    return in_order(
        expected.boundaries,
        found.boundaries,
        lambda one, other: one[1:] == other[1:] and comparison.same_value(one.tree, other.tree),
    )


def _with_quantity_named(parts: Sequence[Part], question: Question) -> list[Part]:
    """Return 1 <= |z| <= 2 as an inequality in one name, if the question asks about |z|."""

    def named(side: Node) -> Node:
        is_quantity = variables(side) and restated_question.is_asked(side, question)
        return symbol(repr(shape(side))) if is_quantity else side

    return [
        replace(part, tree=part.tree._replace(args=tuple(map(named, part.tree.args))))
        if part.tree.kind == "relation"
        else part
        for part in parts
    ]


def _unpack_collection(
    whole: Statement, others: list[Statement], question: Question
) -> tuple[list[Statement], bool]:
    """Return the items of a set or tuple that stands against a bare list, and
    whether order counts.
    """
    tree = whole.values[-1]
    if tree.kind == "set":
        return _without_braces([whole]), False
    if tree.kind == "matrix" and all(len(row.args) == 1 for row in tree.args):
        tree = Node("brackets", tuple(row.args[0] for row in tree.args), "()")
    unnamed = not any(each.label for each in others)
    is_interval = len(tree.args) == 2 and unnamed and question.mentions("interval")
    if tree.kind != "brackets" or tree.text not in ("()", "[]") or is_interval:
        return [whole], False
    names = whole.label.args if whole.label and whole.label.kind == "brackets" else ()
    labels: Sequence[Node | None] = names or [None] * len(tree.args)
    items = [Statement(n, (each,), whole.part) for n, each in zip(labels, tree.args, strict=False)]
    return items, not names or unnamed


def _without_braces(statements: list[Statement]) -> list[Statement]:
    (whole,) = statements
    if whole.values[-1].kind != "set" or not whole.values[-1].args:
        return statements
    return [whole._replace(values=(member,)) for member in whole.values[-1].args]


def _by_name(statements: list[Statement]) -> list[Statement]:
    """Sort statements such as y = 2, x = 1 into the order of a point's coordinates."""
    names = "".join(sorted(each.label.text if each.label else "?" for each in statements))
    if names in "xyz" or names in "abcd":
        return sorted(statements, key=lambda each: each.label or ())
    return statements


def _same_statement(gold: Statement, given: Statement, question: Question) -> bool:
    if measures_differ(gold.part, given.part, question):
        return False
    if _same_real_set([gold.part], [given.part], question):
        return True
    given = _in_the_same_variable(gold, given)
    comparison = Comparison(question, gold.part.approximate)
    expected, found = gold.values[-1], given.values[-1]
    if expected.kind == "relation" or found.kind == "relation":
        return _same_equation(gold, given, comparison)
    if gold.label and given.label and not _same_label(gold.label, given.label):
        return _same_equation(gold, given, comparison)
    # A step of the gold's working counts, unless it is the question's own expression.
    steps = [each for each in gold.values[:-1] if comparison.same_value(each, expected) is False]
    if steps and digits_of(found) and question.sets_precision:
        steps = []  # A decimal must be the rounded result, and not a step with more digits.
    candidates = given.values if given.part.approximate else given.values[-1:]
    pairs = ((one, other) for one in (expected, *steps) for other in candidates)
    return any(
        comparison.same(*_apply_scale_words((one, gold.part), (other, given.part), question))
        and not (
            one is not expected
            and not given.part.approximate
            and restated_question.is_asked(other, question)
        )
        for one, other in pairs
    )


def _in_the_same_variable(gold: Statement, given: Statement) -> Statement:
    """Rewrite f(m) = 2m as f(n) = 2n, if the gold uses n."""
    own, other = (
        FUNCTION_OF.fullmatch(each.label.text if each.label else "") for each in (gold, given)
    )
    if not own or not other or own[1] != other[1] or own[2] in variables(given.values[-1]):
        return given
    values = tuple(replaced(each, symbol(other[2]), symbol(own[2])) for each in given.values)
    return Statement(gold.label, values, given.part)


def _same_label(gold: Node, given: Node) -> bool:
    """Return whether two labels agree. x is not y, but y, y(x), y_p and f(x) may be
    one function.
    """
    if shape(gold) == shape(given):
        return True
    if gold.kind != "symbol" or given.kind != "symbol":
        return False
    heads = {re.sub(r"\(.*|_[a-z]+$", "", each.text) for each in (gold, given)}
    has_argument = ["(" in each.text for each in (gold, given)]
    if "_" in gold.text and "_" in given.text and has_argument[0] == has_argument[1]:
        return False
    return has_argument != [True, True] and (
        len(heads) == 1 or ("y" in heads and any(has_argument))
    )


def _same_equation(gold: Statement, given: Statement, comparison: Comparison) -> bool:
    expected, found = _as_equation(gold), _as_equation(given)
    question = comparison.question
    if gold.values[-1].kind == "relation":
        if found.kind != "relation" and expected.text == "=" and _names_a_quantity(expected):
            return comparison.same(expected.args[1], found)
        return comparison.same(expected, found)
    if found.text != "=" or found.kind != "relation":
        return False
    if not gold.label:  # The left side names what was asked for, as in m + n = 25.
        is_copy = restated_question.stands_in(question, found)
        return (
            not is_copy
            and _names_a_quantity(found, sums=True)
            and comparison.same(expected, found.args[1])
        )
    if not variables(gold.values[-1]) or question.mentions("solve for"):
        return False
    return comparison.same(expected, found)


def _as_equation(statement: Statement) -> Node:
    if statement.label and statement.values[-1].kind != "relation":
        return Node("relation", (statement.label, statement.values[-1]), "=")
    return statement.values[-1]


def _names_a_quantity(equation: Node, sums: bool = False) -> bool:
    """Return whether it gives the value of its left side, as h/r = 2 does and x^2 + y^2 = 4 does
    not.
    """
    left, right = equation.args
    if sums:
        return not variables(left) & variables(right) and right != number("0")
    is_square = unsigned(left).kind == "power"
    return not variables(right) and (is_square or all(n.kind != "sum" for n in walk(left)))


def _apply_scale_words(
    gold: tuple[Node, Part], given: tuple[Node, Part], question: Question
) -> list[Node]:
    """Return both values with "million" and its like multiplied in, unless the question uses it."""
    sides = [(value, _scale_word(part)) for value, part in (gold, given)]
    words = {word for _, word in sides if word}
    asked = any(re.search(f"(?:in|many) {word}", question.text, re.IGNORECASE) for word in words)
    if sides[0][1] == sides[1][1] or (len(words) == 1 and asked):
        return [value for value, _ in sides]
    return [_times(value, SCALES[word]) if word else value for value, word in sides]


def _scale_word(part: Part) -> str | None:
    word = part.unit[0].text.lower().removesuffix("s") if part.unit else ""
    return word if word in SCALES else None


def _times(value: Node, factor: int) -> Node:
    if value.kind == "number":
        return number(format((Decimal(value.text) * factor).normalize(), "f"))
    return Node("product", (value, number(str(factor))))
