"""Finds a final answer and normalises its spelling.

It only edits text, so no answer can hang it.
"""

from __future__ import annotations

import re
from fractions import Fraction
from functools import partial

from forkgym_envs.final_answer_options import AnswerForm
from forkgym_envs.math import asked_box, box_labels, join_boxed_answers
from forkgym_envs.math.join_boxed_answers import Box
from forkgym_envs.math.question_cues import Question

MAX_LENGTH = 2000
NO_QUESTION = Question("")
BRACES = re.compile(r"\\(?:boxed|fbox)\s*+\{|\\.|[{}]", re.DOTALL)
BETWEEN_BOXES = re.compile(r"(?:[\s,;$}]|\\[()\[\], ]|\\q?quad|\\text ?\{|and|or){0,40}")
NAME = r"([a-zA-Z])(?:_\{?\d\}?)? ?= ?"
NAME_FIRST, NAME_LAST = re.compile(rf"\s*{NAME}"), re.compile(rf"(?<![\w\\]){NAME}$")
DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$([^$]+)\$|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\\!|\{,\}|\\,|,| )\d{3})+(?:\.\d+)?")
DECIMAL = re.compile(r"[-+]?(?:\d+|\d*\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)
RATIO = re.compile(r"(-?)(?:(\d+)/(\d+)|\\frac\{(\d+)\}\{(\d+)\}|\\frac(\d)(\d))", re.ASCII)
MIXED = re.compile(r"(-?)(\d{1,99}) (\d{1,99})/(\d{1,99})", re.ASCII)
TEXT = r"\\(?:text[a-z]*|math[a-z]+|mbox|operatorname|begin|end) ?\{(?:[^{}]|\{[^{}]*\})*\}"
SIGNS = {
    "pi": r"\pi ",
    "\u03c0": r"\pi ",
    "\u221e": r"\infty ",
    "\u00b0": r"^\circ ",
    "\u00d7": r"\times ",
    "\u00b7": r"\cdot ",
    "\u00b1": r"\pm ",
    "\u222a": r"\cup ",
    "\u2264": r"\le ",
    "\u2265": r"\ge ",
}
SIGN = re.compile(rf"{TEXT}|\\?[a-zA-Z]+|[^ -~]")


def last_box(text: str) -> str | None:
    """Return the content of the last box to close.

    Adjacent boxes form one list, to stop hedging.
    """
    return boxes[-1].content if (boxes := _boxes(text)) else None


def final_boxes(reply: str, question: Question = NO_QUESTION) -> str | None:
    """Return a reply's last box, together with those just before it that have other labels.

    If the question asks for one label in words, the box with that label may stand alone instead.
    """
    if not (boxes := _boxes(reply)[-join_boxed_answers.MAX_VARIABLES :]):
        return None
    last = [
        each._replace(content=box_labels.with_equals_signs(each.content, question))
        for each in boxes
    ]
    parts = [each._replace(content=each.content.strip().removesuffix(".")) for each in last]
    joined = join_boxed_answers.joined(reply, parts, question)
    joined = joined if joined and len(joined) <= MAX_LENGTH else None
    asked = asked_box.asked_value(reply, boxes, question)
    # A joined answer can also match a gold of several values, so it stays if it leads to that box.
    if asked and not (joined and asked_box.single_value(joined, question) == asked):
        return asked
    return joined or last[-1].content


def _boxes(text: str) -> list[Box]:
    """Return the boxes in the order in which they close, with adjacent ones as one list."""
    lists: list[tuple[int, dict[str, str]]] = []
    ends: dict[int, int] = {}
    opened: list[re.Match[str]] = []
    items: dict[str, str] = {}
    end, name = 0, ""
    for token in BRACES.finditer(text):
        if token[0] == "}":
            if opened and (start := opened.pop())[0] != "{":
                before = NAME_LAST.search(text, max(0, start.start() - 12), start.start())
                named = before or NAME_FIRST.match(text, start.end())
                # An example is x = [2] and x = [3], where the brackets are boxes.
                is_another_value = bool(named and named[1] == name)
                gap_end = before.start() if before and is_another_value else start.start()
                if not (items and (joiner := _joiner(text, end, gap_end, is_another_value))):
                    items, joiner = {}, ""
                    lists.append((start.start(), items))
                content = text[start.end() : min(token.start(), start.end() + MAX_LENGTH + 1)]
                items.setdefault(content, joiner)
                end, name = token.end(), named[1] if named else ""
                ends[lists[-1][0]] = end
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)
    return [
        Box(first, ends[first], "".join(joiner + content for content, joiner in listed.items()))
        for first, listed in lists
    ]


def _joiner(text: str, start: int, end: int, is_another_value: bool) -> str:
    """Return what joins two boxes into a list.

    It is empty if they have prose or only a line between.
    """
    if start > end or not (gap := BETWEEN_BOXES.fullmatch(text, start, end)):
        return ""
    if "or" in gap[0]:
        return r" \text{ or } "
    only_a_line = "\n" in gap[0] and not re.search("[,;]|and", gap[0])
    return "" if only_a_line and not is_another_value else ", "


def all_boxes(text: str) -> list[str]:
    """Return what each box holds, for a worked solution that has several."""
    starts = [each.start() for each in re.finditer(r"\\(?:boxed|fbox)\s*\{", text)]
    pieces = (text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False))
    return [box for piece in pieces if (box := last_box(piece))]


def form(
    pattern: str | None = None, written: str | None = None, question: Question = NO_QUESTION
) -> AnswerForm:
    read, tidy = partial(final_boxes, question=question), partial(unwrapped, question=question)
    return AnswerForm(pattern, written, "\\boxed{ANSWER}", read, tidy)


def unwrapped(answer: str, question: Question = NO_QUESTION) -> str:
    """Return `answer` without its box, dollar signs and full stop, or "" if it is too long."""
    return _unwrapped(final_boxes(answer, question) or answer) if len(answer) <= MAX_LENGTH else ""


def _unwrapped(answer: str) -> str:
    answer = re.sub(r"(?<!\\right)\.$", "", (last_box(answer) or answer).strip())
    if match := DELIMITED.fullmatch(answer):
        inner = next(filter(None, match.groups()))
        answer = answer if "\\)" in inner or "\\]" in inner else inner
    return " ".join(answer.split())


def tidied(answer: str) -> str:
    """Return a normalised spelling. Stored runs identify tasks by it, so it must never change."""
    answer = _as_latex(re.sub(r"\\[dt]frac", r"\\frac", _unwrapped(answer).replace("\u2212", "-")))
    number = re.sub(r"^(?:\\?\$|[\u20ac\u00a3\u00a5]) ?| ?\u20ac$", "", answer)
    if GROUPED.fullmatch(number):
        number = re.sub(r"[^-+.\d]", "", number)
    if not DECIMAL.fullmatch(number):
        return answer
    digits, _, exponent = number.lower().partition("e")
    return f"{digits} \\times 10^{{{int(exponent)}}}" if exponent else digits


def _as_latex(answer: str) -> str:
    """Convert unambiguous plain spellings, such as `3 1/2`, `pi/2` and `2**10`, to LaTeX."""
    if answer.lower() in ("true", "false"):
        return f"\\text{{{answer.lower()}}}"
    if mixed := MIXED.fullmatch(answer):
        whole, top, bottom = map(int, mixed.groups()[1:])
        return f"{mixed[1]}\\frac{{{whole * bottom + top}}}{{{bottom}}}"
    answer = re.sub(r"(?<=[\w)])\*\*(\d+)(?![\d.*])", r"^{\1}", answer)
    return " ".join(SIGN.sub(lambda sign: SIGNS.get(sign[0], sign[0]), answer).split())


def integer(answer: str) -> int | None:
    return int(answer) if re.fullmatch(r"[-+]?[0-9]+", answer) else None


def canonical(answer: str) -> str:
    """Return the spelling for majority votes: a fraction in lowest terms, or compact LaTeX."""
    answer = tidied(answer)
    if DECIMAL.fullmatch(answer):
        return str(Fraction(answer))
    compact = re.sub(r"\\(?:left|right)\b|(?<!\\)\\[,;! ]", "", answer)
    compact = re.sub(r"(?<!\w) +| +(?!\w)", "", compact)
    if match := RATIO.fullmatch(compact):
        top, bottom = (int(part) for part in match.groups()[1:] if part)
        if bottom:
            return str(Fraction(-top if match[1] else top, bottom))
    return compact
