"""Finding a final answer and writing it one way. Text only, so that no answer can hang it."""

from __future__ import annotations

import re
from fractions import Fraction

from forkgym import GymError
from forkgym_envs.replies import after_thinking, last_match

MAX_LENGTH = 2000
BRACES = re.compile(r"\\(?:boxed|fbox)\s*+\{|\\.|[{}]", re.DOTALL)
DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$([^$]+)\$|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\\!|\{,\}|\\,|,| )\d{3})+(?:\.\d+)?")
DECIMAL = re.compile(r"[-+]?(?:\d+|\d*\.\d+)(?:[eE][-+]\d{1,3})?", re.ASCII)
RATIO = re.compile(r"(-?)(?:(\d+)/(\d+)|\\frac\{(\d+)\}\{(\d+)\}|\\frac(\d)(\d))", re.ASCII)


def last_box(text: str) -> str | None:
    """What the last box to close holds."""
    opened: list[re.Match[str]] = []
    span = None
    for token in BRACES.finditer(text):
        if token[0] == "}":
            if opened and (start := opened.pop())[0] != "{":
                span = slice(start.end(), token.start())
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)
    return text[span] if span else None


def final_answer(reply: str, pattern: re.Pattern[str] | None) -> str | None:
    """The last box after any thinking, or else the last match of `pattern`, tidied."""
    reply = after_thinking(reply)
    found = last_match(pattern, reply) if pattern else last_box(reply)
    return (tidied(found) or None) if found and len(found) <= MAX_LENGTH else None


def gold_answer(text: str) -> str:
    """A dataset's answer, which may be a worked solution that ends in `#### 18` or has a box."""
    gold = tidied(text.rpartition("####")[2])
    if not gold:
        raise GymError("The row has no answer. Name its column with --answer-column.")
    if len(gold) > MAX_LENGTH:
        raise GymError(f"The answer {gold:.40}... is too long. Give only the final answer.")
    return gold


def tidied(answer: str) -> str:
    """`answer` without what surrounds it, and without the spellings that math-verify misreads."""
    answer = re.sub(r"(?<!\\right)\.$", "", (last_box(answer) or answer).strip())
    if match := DELIMITED.fullmatch(answer):
        inner = next(filter(None, match.groups()))
        answer = answer if "\\)" in inner or "\\]" in inner else inner
    answer = re.sub(r"\\[dt]frac", r"\\frac", " ".join(answer.split()).replace("\u2212", "-"))
    number = answer.removeprefix("\\$").removeprefix("$")
    if GROUPED.fullmatch(number):  # It would take "1 000" for a product.
        number = re.sub(r"[^-+.\d]", "", number)
    if not DECIMAL.fullmatch(number):
        return answer
    digits, _, exponent = number.lower().partition("e")  # And this "e" for Euler's number.
    return f"{digits} \\times 10^{{{int(exponent)}}}" if exponent else digits


def integer(answer: str) -> int | None:
    return int(answer) if re.fullmatch(r"[-+]?[0-9]+", answer) else None


def canonical(answer: str) -> str:
    """One spelling for majority votes: a rational number in lowest terms, or compact LaTeX."""
    if DECIMAL.fullmatch(answer):
        return str(Fraction(answer))
    compact = re.sub(r"\\(?:left|right)\b|(?<!\\)\\[,;! ]", "", answer)
    compact = re.sub(r"(?<!\w) +| +(?!\w)", "", compact)
    if match := RATIO.fullmatch(compact):
        top, bottom = (int(part) for part in match.groups()[1:] if part)
        if bottom:
            return str(Fraction(-top if match[1] else top, bottom))
    return compact
