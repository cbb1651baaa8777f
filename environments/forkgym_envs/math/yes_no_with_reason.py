"""Reads a yes or a no that a reply follows with its reason, as in "No, 91 is not prime"."""

from __future__ import annotations

import re

from forkgym_envs.math.question_cues import Question

MEANINGS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
MARKUP = re.compile(r"\\(?:text[a-z]*|math(?:rm|bf)|mbox|q?quad)\b|\\[,;:! ]|[{}$*~]")
EXPLAINED = re.compile(
    r"(yes|no|true|false) ?(?:[,.;:!(\u2013\u2014]|- |--|(?= (?:because|since|as) ))(.*\w.*)"
)
# Before a noun, as in "it has no divisor", "no" is not a verdict.
NO_SUCH_THING = re.compile(
    r"\b(?:has|have|with|contains?|since|because|there (?:is|are)) no (?=\w)"
)
VERDICT = re.compile(r"\b(?:yes|no|true|false)\b")
SECOND_THOUGHT = re.compile(
    r"\b(?:maybe|perhaps|possibly|probably|might|may|unless|depends|actually|wait|alternatively"
    r"|answer|not (?:sure|really|no|yes|true|false)|or (?:not|else|it|is))\b"
    r"|[,;.(] ?or\b|^\W*(?:or|and|if|only if)\b|\?"
)
RELATION = re.compile(r"[=<>|]|\\(?:[lgn]eq?|n?mid|in|notin|equiv)(?![a-z])")
NEGATION = re.compile(r"\bnot\b|n['\u2019]t\b")
WORD = re.compile(r"\b(?!numbers?\b)\w+")  # "A prime number" says no more than "prime".
SMALL_WORDS = frozenset({"it", "they", "this", "is", "are", "a", "an", "the", "because", "since"})


def split(answer: str) -> tuple[str, str] | None:
    """Return "yes" or "no" and the text after it, if the answer has both."""
    found = EXPLAINED.fullmatch(" ".join(MARKUP.sub(" ", answer).lower().split()))
    return (MEANINGS[found[1]], found[2]) if found else None


def is_a_reason(text: str, verdict: str, question: Question) -> bool:
    """Return whether the text explains the verdict, and is neither another answer nor a hedge."""
    is_statement = RELATION.search(text) or (len(text.split()) > 1 and re.search("[a-z]{2}", text))
    return (
        bool(is_statement)
        and all(MEANINGS[word] == verdict for word in VERDICT.findall(NO_SUCH_THING.sub("", text)))
        and not SECOND_THOUGHT.search(text)
        and _verdict_in_words(text, question) in (None, verdict)
    )


def _verdict_in_words(text: str, question: Question) -> str | None:
    """Return what the text answers if it only repeats the question, as "91 is prime" does."""
    request = question.text.partition("?")[0].lower().rpartition(". ")[2]
    asked, said = (WORD.findall(each) for each in (request, NEGATION.sub("", text)))
    if NEGATION.search(request) or not said or said[-1:] != asked[-1:]:
        return None
    if not set(said) <= SMALL_WORDS.union(asked):
        return None
    return "no" if NEGATION.search(text) else "yes"
