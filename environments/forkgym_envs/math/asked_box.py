"""Picks the box whose label, in words, names the one thing that the question asks for.

After "Find the width given the height", that is the 2 of `Width: [2], Height: [3]`. The choice
never depends on the gold, so a second box is no second guess.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from forkgym_envs.math.join_boxed_answers import MAX_GAP, OR, Box, final_value
from forkgym_envs.math.question_cues import REQUEST_VERBS, Question

# A second request may have no verb, as in "..., and the width?" or "... and the width when t = 3".
REQUEST_START = (
    rf"\b(?:{REQUEST_VERBS}|what|how|give|state|identify|estimate)\b"
    r"|[,?] and(?=(?: \w+){1,3}[.?])"
    r"|\band(?= (?:the|its)(?: \w+){1,2} (?:when|if|at|after)\b)"
)
CONDITION_START = (
    r"\b(?:given|if|when|where|whose|with|that|using|from|after|assuming|knowing|since|around"
    r"|inside)\b|\b(?:of|for|at|having) (?:an? )?[a-z]+ (?:of )?\$?\d"
)
# This captures "the width" of "Find the width given the height".
ASKED_PHRASE = re.compile(
    rf"(?:{REQUEST_START})(?=(.{{0,200}}?)(?:[.?](?!\d)|$|{CONDITION_START}))",
    re.IGNORECASE | re.DOTALL,
)
ONE_QUESTION = re.compile(r"\?|\b(?:find|compute|determine|calculate)\b", re.IGNORECASE)
# "Twice the width" is not the width.
DERIVED = re.compile(r"\b(?:more|less|fewer|than|twice|half|times)\b", re.IGNORECASE)
# "The sum of the width and the height" asks for neither of the two.
OPERATIONS = frozenset({"sum", "difference", "product", "quotient", "ratio", "mean", "average"})
WORD_NAME = re.compile(r"\\text\{[a-z]+\}(?= \\,= )")  # A word label in a joined answer.
MARKUP = re.compile(r"\\[a-zA-Z]+|\\.|\([a-zA-Z ]*\)|[${}*&]")
LABEL_BEFORE = re.compile(r"([a-zA-Z][a-zA-Z' ]*)(?:[:=]|\b(?:is|are):?)\s*(?:[a-zA-Z] *=\s*)?$")
LABEL_INSIDE = re.compile(r"(?:\\text\{)?([a-zA-Z][a-zA-Z' ()]{2,60})\}? ?[:=](?: ?\})?(.+)")
FILLER = re.compile(
    r"\b(?:(?:number|value|amount) of|the|its|their|and|are|thus|hence|therefore|final)\b"
)
# These label a conclusion or a correction, which overrules the boxes before it.
CONCLUSIONS = frozenset({"answer", "result", "solution", "value", "conclusion", "correction"})
NO_NOUN = re.compile(r"\w+(?:ing|[^e]ed|ly)|total|correct|wait|then|this|that|which")


class Phrase(NamedTuple):
    """Holds the words of "area of the square", and those before its "of"."""

    words: frozenset[str]
    head: frozenset[str]


def asked_value(text: str, boxes: Sequence[Box], question: Question) -> str | None:
    """Return the value whose label the question asks for, or None unless exactly one stands out."""
    if text.count("\\boxed") + text.count("\\fbox") < 2:
        return None
    return _pick(_last_values(text, boxes, question), question)


def single_value(answer: str, question: Question) -> str:
    """Return the box of a joined answer that counts by itself: the one asked for, or the last."""
    names = [found[0] for found in WORD_NAME.finditer(answer)]
    labels = {label: name for name in names if (label := _label(name, question))}
    by_word = _pick(labels, question) if len(labels) == len(names) else None
    return final_value(answer, by_word or question.asked_variable)


def _pick(values: Mapping[Phrase, str], question: Question) -> str | None:
    """Return the value whose label has all of the requested words that any label has."""
    if len(values) < 2 or len(ONE_QUESTION.findall(question.text)) > 1:
        return None
    requests = ASKED_PHRASE.findall(question.text)
    if any(map(DERIVED.search, requests)):
        return None
    heads, asked = set[str](), set[str]()
    for words, head in map(_phrase, requests):
        heads |= head
        asked |= head | (words & OPERATIONS if head & OPERATIONS else words)
    for label, value in values.items():
        rivals = (each.words & asked for each in values if each != label)
        is_asked = label.head <= asked and label.head & heads
        if is_asked and all(each < label.words & asked for each in rivals):
            return value
    return None


def _last_values(text: str, boxes: Sequence[Box], question: Question) -> dict[Phrase, str]:
    """Return the labelled values that end the reply, or none if they are a hedge.

    A label that comes again ends them, since the reply may have corrected itself.
    """
    values: dict[Phrase, str] = {}
    following, gap = None, ""
    for before, written, value in reversed(list(_labelled(text, boxes))):
        if len(gap) > MAX_GAP or not (label := _label(written, question)):
            break
        is_rival = label == following and _words(gap) <= label.words and values[label] != value
        if is_rival or OR.search(gap):
            return {}
        if label in values:
            break
        values[label], following, gap = value, label, before
    return values


def _labelled(text: str, boxes: Sequence[Box]) -> Iterator[tuple[str, str, str]]:
    """Yield the text before each value, its label as written or "", and the value."""
    end = 0
    for box in boxes:
        before, end = MARKUP.sub(" ", text[end : box.start][-2 * MAX_GAP :]), box.end
        items = [LABEL_INSIDE.fullmatch(each) for each in box.content.split(", ")]
        # Adjacent boxes come as one list. But what the reply put in one box is one answer.
        opened = len(re.findall(r"\\(?:boxed|fbox)", text[box.start : box.end]))
        if len(items) == opened and all(item and _words(item[1]) for item in items):
            for item in filter(None, items):
                yield before, item[1], item[2].strip().removesuffix(".")
                before = ""
        else:
            found = LABEL_BEFORE.search(before[-100:])
            yield before, found[1] if found else "", box.content.strip().removesuffix(".")


def _label(written: str, question: Question) -> Phrase | None:
    """Return a label that names a quantity: words of the question, or one other noun."""
    label = _phrase(written)
    if not label.head or label.head & CONCLUSIONS:
        return None
    unknown = label.head - _words(question.text)
    return None if any(len(label.head) > 1 or NO_NOUN.fullmatch(w) for w in unknown) else label


def _phrase(text: str) -> Phrase:
    text = FILLER.sub(" ", text.lower())
    return Phrase(_words(text), _words(text.partition(" of ")[0]))


def _words(text: str) -> frozenset[str]:
    """Return the words that carry meaning, without the s of a plural."""
    found = re.findall(r"(?<![\\\w])[a-z]{3,}", FILLER.sub(" ", text.lower()))
    return frozenset(re.sub("(?<![isu])s$", "", word) for word in found)
