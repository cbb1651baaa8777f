"""Comparing an answer with the gold one, by math-verify. Its own timeouts and silence are off."""

from __future__ import annotations

import logging
from typing import Any

from forkgym import GymError, Ungradable
from forkgym_envs.math.answers import integer

# The parser builds its tables, and SymPy imports its parts, as each kind of answer is first met.
WARM_UP = (
    *("12", "-0.5", r"\frac{3}{4}", r"-\frac{7}{2}", r"2\sqrt{3}", r"\frac{1+\sqrt{5}}{2}", "3/8"),
    *(r"\frac{\pi}{6}", "x^2 + 3x - 1", "y = 2x + 1", "4 - 3i", r"45^\circ", r"20\%", "1, 2, 3"),
    *(r"\left( 1, \frac{2}{3} \right)", r"(-\infty, 2] \cup [5, \infty)", r"\text{(B)}", "2^{10}"),
    *(r"\begin{pmatrix} 1 \\ -2 \end{pmatrix}", r"\sin x", r"5 \text{ cm}", r"1 \pm \sqrt{2}"),
)


def warm() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its timeouts are off.
    parsed = [_parse(text) for text in WARM_UP]
    for gold, answer in zip(parsed, [*parsed[1:], parsed[0]], strict=True):
        _verify(gold, answer, raising=False)


def is_right(gold: str, answer: str | None) -> bool:
    """Raises `Ungradable` for an error that only this answer causes.

    The service then grades an episode without an answer, where an error is the grader's own.
    """
    if answer is not None and integer(gold) is not None and integer(answer) is not None:
        return integer(gold) == integer(answer)
    expected = _parse(gold)
    if not expected or isinstance(expected[0], str):
        raise GymError(
            f"math-verify cannot parse the gold answer {gold!r:.200}, so right answers would "
            "score 0. Write it as LaTeX, or take the task out."
        )
    if answer is None:
        _verify(expected, expected)
        return False
    try:
        given = _parse(answer)
        return expected[-1:] == given[-1:] or _verify(expected, given)
    except Exception as error:
        raise Ungradable(f"math-verify raised {error!r:.200} on {answer!r:.200}.") from None


def _parse(text: str) -> list[Any]:
    """The expression, if `text` is one, and then the text as math-verify normalises it."""
    import math_verify

    only_the_box = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return list(
        math_verify.parse(
            f"\\boxed{{{text}}}",
            only_the_box,
            extraction_mode="first_match",
            parsing_timeout=None,
            raise_on_error=True,
        )
    )


def _verify(gold: list[Any], answer: list[Any], raising: bool = True) -> bool:
    import math_verify

    return bool(math_verify.verify(gold, answer, timeout_seconds=None, raise_on_error=raising))
