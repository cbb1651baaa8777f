"""Finds the cues in a question's wording that say how its answer should be read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from forkgym import Message
from forkgym.data.extra_prompt_columns import words_of
from forkgym_envs.math.notation.expression_tree import Node, Unreadable
from forkgym_envs.math.notation.function_and_unit_names import UNIT_NAMES, UNIT_SYMBOLS
from forkgym_envs.math.notation.lexer import Token, tokenize
from forkgym_envs.math.notation.parser import parse

CUES = {
    "rounding": r"\bround(?:ed|ing)?\b(?![ -](?:trip|table|robin))|nearest|significant"
    r"|sig\.? ?fig|decimal places?|approximat|estimat|accura",
    "ascending": r"\b(?:increasing|ascending)|(?:least|smallest|lowest) to\b",
    "descending": r"\b(?:decreasing|descending)|(?:greatest|largest|biggest|highest|most) to\b",
    "sorting": r"\b(?:sort(?:ed)?|arrange|rank)\b|(?:^|[.:?,]\s)order\b|(?:creasing|scending) order"
    r"|(?:est|least|most) to (?:the )?(?:\w+est|least|most)|\bin order\b(?! to| for)",
    "measurements": r"\d\.\d+ ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^",
    "commuting": r"\b(?:segment|side|line|edge|voltage|current|resistance|pressure|energy|force)\b",
    "lowest terms": r"lowest terms|simplest form|\breduced? fraction|common fraction",
    "decimal": r"\b(?:as|to|into) a decimal\b|in decimal form",
    "range": r"\brange\b|\binterval|possible values|\u8303\u56f4",
    "percent": r"percent|%",
    "interval": r"interval|domain|range|inequalit|[<>]|\\[lg]e",
    "base": r"\bbase\b|binary|octal|_\{?\d",
    "logarithm": r"log",
    "antiderivative": r"antiderivative|integra|\\int",
    "order": r"respectively\W*$|(?:that|this) order\W*$|(?:^|[.:?]\s)(?:sort|order|arrange|rank)\b"
    r"|\b(?:write|find|(?<!the )list|give|state|what are|compute|arrange|put|place"
    r"|order|sort|rank|enter|determine)\b(?:[^.?]|\.\d){0,200}"
    r"(?:(?:first|next|last) \w+ (?:terms|numbers|digits)|(?:creasing|scending) order"
    r"|(?:est|least|most) to (?:the )?(?:\w+est|least|most)|alphabetical)",
    "quantities": r"\b(?:find|compute|determine|give|state|what (?:is|are)) (?:both )?(?:the|its) "
    r"(?:[\w-]+ ){1,3}and (?:the|its|[\w-]+ (?:of|when))\b|\bsystem\b"
    r"|\b(?:values? of|for|find) \$?[a-z]\$?(?:,| and) \$?[a-z]\b",
    "solutions": r"\b(?:solve|roots|zeroe?s|solutions|all|every|possible|any order|values|integers"
    r"|numbers|primes|factors|divisors|multiples|eigenvalues|points|pairs|triples|intercepts|asymptotes"
    r"|dimensions|elements|which|satisf\w+)\b|value\(s\)|\u6240\u6709|[\u89e3\u6839]"
    r"|^(?:\\[a-z]+|[^a-z]|[a-z](?![a-z]{2}))*+$",
    "constants": r"antiderivative|integra|\\int|differential|solution"
    r"|\\prime|[a-z]'\W|\\dot|\bd ?[xyt]\b",
    "general solution": r"general solution|differential equation|antiderivative|indefinite integra"
    r"|arbitrary constant|recurrence|\\prime|\b[a-z]'+[\s(=+-]|\\d?dot\b|(?:/ ?|\}\{)d ?[xt]\b",
    "fixed constants": r"\binitial|\bboundary|\(0\) ?=|figure|diagram|\bshown\b",
    "angle unit": r"radian|degree|convert",
    "operation": r"\b(?:root|power|squared?|cubed?|factorial|logarithm|sine|cosine|tangent)\b",
    "several": r"\b(?:all|each|both|two|three|and|or|list|possible|zeros|roots)\b|=|"
    r"\b(?:value|solution|number|integer|age|dimension|side|length|rate|speed|angle)s\b",
    "solve for": r"\bsolve\b.*\bfor\b",
    "factor": r"\bfactor(?:i[sz]e|i[sz]ation|ed|ing)\b|(?:^|[.:]\s|\b(?:and|ly|to) )factor\b(?! of)"
    r"|product of (?:\w+ )?(?:primes|factors)",
    "expand": r"\b(?:expand|multiply|distribute|product|square:)",
    "rewrite": r"\b(?:convert|write|rewrite|express|simplify|reduce)\b|\bas an? \w+|notation",
    "scientific": r"in(?:to)? scientific notation",
    "selection": r"\b(?:which|what)\b.*(?:\bor\b|\bof (?:the following|these)|\bamong\b)"
    r"|\bwhich\b.*\b(?:larg|great|small|bigg|less|least)",
}
CUE_PATTERNS = {name: re.compile(each, re.IGNORECASE | re.DOTALL) for name, each in CUES.items()}
# This matches a lone letter, but not a unit after a number, the article, or the end of "Tom's".
NOT_VARIABLES = re.compile(
    r"\\(?:text[a-z]*|mathrm|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|['\u2019][a-z]\b|"
    r"\b[aAI] (?=[a-z]{2}|\$?\d)|\b[a-zA-Z]\.[a-zA-Z]\.|\b(?:km|m|ft|mi|cm)/[sh]\b"
)
# These capitals are prose: a short word that opens a sentence, a part of a longer word, or an
# abbreviation such as "RLC". A sentence may follow a label, as in "Problem:" or "(5 points)".
CAPITAL_IN_PROSE = re.compile(
    r"(?:^|[.?!:)\]}]\**\s|\*\*)\s*(?:A[nst]?|B[ey]|Do) "
    r"(?!(?:and|or|is|denotes|stands|equals|sinh?|cosh?|tan|exp|log|ln)\b)"
    r"(?=[a-zA-Z]{2}|[a-zA-Z]-[a-z]{2}|[\d$]|\\\()"
    r"|\b[A-D](?!(?:sin|cos|tan|exp|log|ln)h?[xt]?\b|[txyz]+e?\b)[a-z]{2,}"
    r"|\b(?![A-D]+\b)[A-Z]{3,}\b|\b[A-Z]{2}(?= (?:circuit|voltage|source|series))|\bDEs?\b",
    re.MULTILINE,
)
MEASURE = re.compile(r"(?<=\d)\$? ([a-zA-Z])(?=[.,;?]|\s+[a-z]{2}|$)")
ASKED_UNIT = re.compile(r"\b(?:in|how many) (?:square |cubic )?(?=([a-z]+(?: [a-z]+){0,2}))")
PRECISION = re.compile(
    r"(?<!measured )\bto (?:the )?(?:nearest|closest)\b(?![ -]neighbo)"
    r"|\bround\w* (?:\S+ ){0,6}?to (?:the |a )?(?:\w+ )?(?:\w+ths?|cents?|places?|digits?)\b"
    r"|(?<!measured to the )\bnearest (?:tenth|hundredth|thousandth|cent)\b"
    r"|(?:\b(?:to|with|using|use|keep|give|have) (?:exactly |the |a )?|\()\$?"
    r"(?:\d+(?:st|nd|rd|th)?|one|two|three|four|five|six|seven|eight|single|first|second|third)\$? "
    r"(?:decimals?\b|d\.?p\b|s\.?f\b|sig(?:nificant|\b|fig)|(?:places?|digits?) (?:after|of dec))"
    r"|\(nearest \w+\)|\b\d(?:dp|sf)\b|\u4fdd\u7559.{1,3}\u4f4d|\u7cbe\u786e\u5230",
    re.IGNORECASE,
)
SOLVED_PARTS = re.compile(r"\bSubproblem \d+:.*(?=\bSubproblem \d+:)", re.DOTALL)
REQUEST_VERBS = r"(?i:find|what is|what's|compute|determine|calculate|evaluate|solve)"
ASKS = re.compile(rf"\?|\b(?:{REQUEST_VERBS}|(?i:value of))\b")
LETTER = r"(?:\$|\\\()? ?([a-zA-Z]) ?(?:\$|\\\))?"
ASKED_VARIABLE = re.compile(
    rf"\b(?:{REQUEST_VERBS}|(?i:for|value of)) {LETTER}(?:[.?:]| if| when|$)"
    rf"|\b{REQUEST_VERBS} (?:for |the value of )?(?!a (?:given|satisfying)\b){LETTER},? "
    r"(?:if|when|where|given|such that|so that|for which|satisfying|assuming|using|from|in)\b"
)
SET_UNIT = re.compile(r"\\(?:text[a-z]*|mathrm|mbox)\s*\{[~ ]*([a-zA-Z]+)|\bin ([a-zA-Z])[.?,)]")


class Question:
    """Holds a question's text, and computes each cue only when an answer needs it."""

    def __init__(self, prompt: str | Sequence[Message]) -> None:
        if isinstance(prompt, str):
            self.text = self.everything = prompt
            self._rules = ""
        else:
            # Earlier turns are examples, with numbers and options of their own.
            asked = [words_of([message]) for message in prompt if message["role"] == "user"]
            rules = [words_of([each]) for each in prompt if each["role"] in ("system", "developer")]
            self.text = asked[-1] if asked else ""
            self.everything = "\n\n".join([*rules, *asked])
            self._rules = "\n\n".join(rules)

    def mentions(self, cue: str) -> bool:
        return bool(CUE_PATTERNS[cue].search(self.text))

    @cached_property
    def sentences(self) -> list[str]:
        return re.split(r"(?<=[.?])\s+(?=[A-Z])", self.text.strip())

    @property
    def last_sentence(self) -> str:
        return self.sentences[-1]

    @cached_property
    def sets_precision(self) -> bool:
        """Return whether it says where to round the answer, as "to the nearest tenth" does."""
        request = f"{self._rules} {SOLVED_PARTS.sub('', self.text)}"
        return bool(PRECISION.search(" ".join(request.split())))

    @cached_property
    def asked_variable(self) -> str | None:
        """Return the x of "Find x", if the question asks for one variable."""
        # Conditions or advice on the answer's form may follow the request.
        request = next(filter(ASKS.search, reversed(self.sentences)), self.last_sentence)
        names = set(map("".join, ASKED_VARIABLE.findall(request)))
        return names.pop() if len(names) == 1 else None

    @cached_property
    def asks_for_a_set(self) -> bool:
        """Return whether the items of a list may come in any order. Without a cue, they may not."""
        # The last sentence decides if it has a cue, since earlier ones only set the scene.
        has_cue = CUE_PATTERNS["solutions"].search(self.last_sentence)
        request = self.last_sentence if has_cue else self.text
        is_ordered = self.mentions("order") or CUE_PATTERNS["quantities"].search(request)
        return self.mentions("solutions") and not is_ordered

    @cached_property
    def numbers(self) -> list[str]:
        """Return the unsigned numbers of the question, without their thousands separators."""
        found = re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+", self.text, re.ASCII)
        return [each.replace(",", "") for each in found if len(each) < 100]

    @cached_property
    def asked_units(self) -> frozenset[str]:
        """Return the units in which the answer is wanted, as after "in degrees" or "how many
        hours".
        """
        found: set[str | None] = set()
        for phrase in ASKED_UNIT.findall(self.last_sentence.lower()):
            if phrase.split()[0] in UNIT_NAMES:
                found.update(map(UNIT_NAMES.get, phrase.split()))
        return frozenset(filter(None, found))

    @cached_property
    def letters(self) -> frozenset[str]:
        """Return the letters that the question uses as variables."""
        text = NOT_VARIABLES.sub(" ", MEASURE.sub("", self.text))
        return frozenset(re.findall(r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])", text))

    @cached_property
    def spare_capitals(self) -> list[str]:
        """Return those of A to D that the prompt gives no meaning, not even in `Ax` or `dA/dt`."""
        text = CAPITAL_IN_PROSE.sub(" ", self.everything)
        return [letter for letter in "ABCD" if letter not in text]

    @cached_property
    def units(self) -> frozenset[str]:
        """Return the units that the question names, in words or by symbols."""
        named = {UNIT_NAMES.get(word) for word in re.findall("[a-z]+", self.text.lower())}
        symbols = [*MEASURE.findall(self.text), *map("".join, SET_UNIT.findall(self.text))]
        for rate in re.findall(r"\b(km|m|ft|mi|cm)/([sh])\b", self.text):
            symbols += rate
        return frozenset(filter(None, named | set(map(UNIT_SYMBOLS.get, symbols))))

    @cached_property
    def tokens(self) -> list[Token]:
        return tokenize(self.text, self.letters)

    @cached_property
    def expressions(self) -> list[Node]:
        """Return the expressions and relations in the question, with or without dollar signs."""
        found = []
        for run in self._runs():
            while run and run[-1].text in ("=", "-", "("):
                run = run[:-1]
            # In plain text, a run may begin with the article "a" or with a question's number.
            for tokens in (run, run[1:]):
                try:
                    found.append(parse(tokens))
                    break
                except Unreadable:
                    continue
        return found

    def _runs(self) -> Iterator[list[Token]]:
        run: list[Token] = []
        depth = 0
        for token in self.tokens:
            depth += (token.text in ("(", "[", "\\{")) - (token.text in (")", "]", "\\}"))
            is_prose = token.kind == "word" and (token.spaced or not run)
            if (
                is_prose
                or token.text in (".", "?", ":", "break")
                or (token.text in ",;" and depth < 1)
            ):
                yield run
                run, depth = [], 0
            else:
                run.append(token)
        yield run
