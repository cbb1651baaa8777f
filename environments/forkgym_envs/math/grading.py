"""Decides whether a final answer is right."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from forkgym import Ungradable
from forkgym_envs.math import (
    arithmetic_lookalikes,
    asked_box,
    choices,
    join_boxed_answers,
    yes_no_with_reason,
)
from forkgym_envs.math.answer_extraction import GROUPED, integer, tidied
from forkgym_envs.math.notation.answer_splitting import Part, read
from forkgym_envs.math.notation.expression_tree import Unreadable, walk
from forkgym_envs.math.question_cues import Question

PLUS_MINUS = re.compile(r"\\pm(?![a-z])|\u00b1")
LEADING_WORDS = re.compile(r"[a-zA-Z][a-zA-Z ]*(?:[a-zA-Z]|:) ")
# Each kind of answer first compiles its patterns and computes its constants. Forks inherit both.
WARM_UP = (
    (r"\frac{\pi}{6}", r"\arcsin(0.5)"),
    (r"y = 2e^{x} \ln x + C", r"2 \exp(x) \ln(x) + c"),
    (r"(-\infty, 2] \cup [5, \infty)", r"x \le 2 \text{ or } x \ge 5"),
    (r"4.5 \times 10^{3} \text{ cm}", "4.501e3"),
    ("1, 2", "2 and 1"),
    ("no solution", r"\text{Evelyn}"),
    ("max at x = 1,000", "1,000"),
    ("B", "(B) three"),
)


def warm() -> None:
    question = Question("Simplify $1 + x$.\nA. two\nB. three")
    for gold, answer in WARM_UP:
        is_right(gold, answer, question)


def grade(
    golds: Sequence[str], answer: str | None, question: Question, options: Sequence[str]
) -> bool:
    """Return whether the answer matches a gold. Raise `Ungradable` if only this answer errs.

    The service then grades an episode without an answer, where any error is the grader's fault.
    """
    if answer is None:
        is_right(golds[0], f"{{{golds[0]}}}", question, options)
        return False
    answers = [answer]
    if join_boxed_answers.BETWEEN_VARIABLES in answer:
        # Together the boxes can only match a gold with more values than one box, so this is no
        # second guess.
        answers.append(asked_box.single_value(answer, question))
    try:
        return any(is_right(gold, each, question, options) for gold in golds for each in answers)
    except Exception as error:
        raise Ungradable(f"Comparing the answer {answer!r:.200} raised {error!r:.200}.") from None


def is_right(gold: str, answer: str, question: Question, options: Sequence[str] = ()) -> bool:
    """Return whether `answer` matches `gold`. Without `options`, the question may list some."""
    if not options and integer(gold) is not None and integer(answer) is not None:
        return integer(gold) == integer(answer)
    listed = options or choices.listed_options(question.text)
    if expected := choices.gold_options(gold, listed):
        return _chooses(expected, answer, listed, question)
    if _same(gold, answer, question):
        return True
    # The gold is the value of one of the question's options, and the reply may give its letter.
    named = choices.named_options(answer, listed) if len(listed) > 2 else set()
    return (
        len(named) == 1
        and _by_value(gold, listed, question) == named
        and (_text_agrees(answer, listed, named, question))
    )


def are_spellings_of_one_answer(one: str, other: str) -> bool:
    """Return whether two entries of a gold's list are equal, or are one measurement rounded two
    ways.
    """
    from forkgym_envs.math.comparing.numeric_evaluation import NoValue, are_close, evaluate

    if _same(one, other, Question("")) or _same(other, one, Question("")):
        return True
    with contextlib.suppress(NoValue, Unreadable, ValueError):
        (first,), (second,) = read(one), read(other)
        low, high = evaluate([first.tree, second.tree])
        return "." in one + other and are_close(low, high, 0.005)
    return False


def _chooses(expected: set[int], answer: str, options: Sequence[str], question: Question) -> bool:
    named = choices.named_options(answer, options)
    if named and not _text_agrees(answer, options, named, question):
        return False
    named = named or _by_value(answer, options, question)
    if len(named) == len(expected) == 1 and max(named) < len(options):
        return choices.are_duplicates(options[min(named)], options[min(expected)])
    return named == expected and not re.search(r"\bor\b|/", answer)


def _text_agrees(answer: str, options: Sequence[str], named: set[int], question: Question) -> bool:
    """Return whether the text after a letter is not another option's value in another spelling."""
    rest = choices.unverified_text(answer, options)
    found = _by_value(rest, options, question) if rest else set()
    return not found or bool(found & named)


def _by_value(answer: str, options: Sequence[str], question: Question) -> set[int]:
    """Return the options that equal `answer` as mathematics, as 1/2 equals 0.5."""
    stem = Question(question.text.partition(options[0])[0] if options[0] else "")
    return {index for index, each in enumerate(options) if _same(tidied(each), answer, stem)}


def _same(gold: str, answer: str, question: Question) -> bool:
    from forkgym_envs.math.comparing.whole_answers import same_answer

    if gold == answer:
        return True
    try:
        expected = read(gold, question.letters, question.units)
    except Unreadable:  # The gold is in \text{} or is an option, so it is matched word for word.
        return choices.are_alike(gold.lower(), answer.lower())
    phrase = expected[0].tree.text if len(expected) == 1 else ""
    if phrase in ("yes", "no") and (explained := yes_no_with_reason.split(answer)):
        verdict, text = explained
        return verdict == phrase and yes_no_with_reason.is_a_reason(text, verdict, question)
    is_arithmetic = expected[0].tree.kind in ("product", "sum", "quotient")
    if is_arithmetic and not arithmetic_lookalikes.keeps_spelling(gold, answer, question):
        return False
    own = {node.text for part in expected for node in walk(part.tree) if node.kind == "symbol"}
    letters = question.letters | {name[0] for name in own if not name[1:2].isalpha()}
    meanings = [expected]
    if len(PLUS_MINUS.findall(gold)) > 1:
        meanings.append(read(gold, question.letters, question.units, free_signs=True))
    answer = _with_words_of(gold, answer)
    for given in _readings(answer, expected, letters - ({"e"} - own), question):
        with contextlib.suppress(RecursionError):
            if any(same_answer(each, given, question) for each in meanings):
                return True
    return False


def _with_words_of(gold: str, answer: str) -> str:
    """Mark the words before the answer's value as prose, if the gold has them outside its $...$."""
    words, dollar, _ = gold.partition("$")
    if not dollar or "$" in answer or not LEADING_WORDS.fullmatch(words):
        return answer
    return f"{words}${answer.removeprefix(words)}$" if answer.startswith(words) else answer


def _readings(
    answer: str, expected: list[Part], letters: frozenset[str], question: Question
) -> list[list[Part]]:
    """Return the ways to parse the answer.

    100,200 is one number, unless the gold is a list. A gold like that may be a list too.
    """
    texts = [(answer, True), *([(answer, False)] if len(expected) > 1 else [])]
    joined = answer.replace(", ", ",")
    if len(expected) == 1 and GROUPED.fullmatch(joined if question.mentions("several") else answer):
        texts.append((re.sub(r"[^-+.\d]", "", joined), True))
    found = []
    for text, thousands in texts:
        with contextlib.suppress(Unreadable):
            found.append(read(text, letters, question.units, thousands))
            if len(PLUS_MINUS.findall(text)) > 1:
                found.append(read(text, letters, question.units, thousands, free_signs=True))
    return found
