"""Removes quotes from the words of a Dockerfile or a shell script, and expands their variables."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping

NAME = re.compile(r"[A-Za-z_]\w*|\d")
MODIFIER = re.compile(r":?[-+?]|##?|%%?")


def split_words(text: str, escape: str = "\\") -> list[str]:
    """Split `text` at the spaces that are outside quotes. The words keep their quotes.

    >>> split_words('A="b c" D=${E:-f g}')
    ['A="b c"', 'D=${E:-f g}']
    """
    escaped = re.escape(escape)
    part = rf"""'[^']*'|"(?:{escaped}.|[^"{escaped}])*"|\$\{{[^}}]*\}}|{escaped}.|\S"""
    return re.findall(rf"(?:{part})+", text)


def expand(
    word: str, variables: Mapping[str, str], escape: str = "\\", *, quotes: bool = True
) -> str:
    """Return the value of `word`, or raise `ValueError`. Without `quotes`, quotes are plain text.

    >>> expand('''"$A/${B:-b}"'$A' ''', {"A": "a"})
    'a/b$A '
    """
    return _Expansion(word, variables, escape, quotes).until("")


class _Expansion:
    """Reads one word from left to right."""

    def __init__(self, text: str, variables: Mapping[str, str], escape: str, quotes: bool) -> None:
        self._text, self._variables, self._escape, self._quotes = text, variables, escape, quotes
        self._at = 0

    def until(self, end: str) -> str:
        """Return the value of the text up to the character `end`, or of all of it."""
        value = ""
        while (character := self._next()) != end:
            if not character:
                raise ValueError(f"{self._text} lacks a closing {end}")
            if character == self._escape:
                value += self._escaped(everything=self._quotes and end != '"')
            elif character == "$":
                value += self._variable()
            elif character == '"' and self._quotes:
                value += self.until('"')
            elif character == "'" and self._quotes and end != '"':
                value += self._single_quoted()
            else:
                value += character
        return value

    def _next(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _escaped(self, everything: bool) -> str:
        special = ("$", self._escape, *('"' if self._quotes else ""))
        if everything or self._text.startswith(special, self._at):
            return self._next()
        return self._escape

    def _single_quoted(self) -> str:
        value, found, _ = self._text[self._at :].partition("'")
        if not found:
            raise ValueError(f"{self._text} lacks a closing '")
        self._at += len(value) + 1
        return value

    def _variable(self) -> str:
        if not self._text.startswith("{", self._at):
            name = self._match(NAME)
            return self._variables.get(name, "") if name else "$"
        self._at += 1
        name, modifier, operand = self._match(NAME), self._match(MODIFIER), self.until("}")
        if not name or (operand and not modifier):
            raise ValueError(f"{self._text} has a form of ${{...}} that is not supported")
        return _modified(name, self._variables.get(name), modifier, operand)


def _modified(name: str, value: str | None, modifier: str, operand: str) -> str:
    missing = not value if modifier.startswith(":") else value is None
    value = value or ""
    match modifier.removeprefix(":"):
        case "-":
            return operand if missing else value
        case "+":
            return "" if missing else operand
        case "?" if missing:
            raise ValueError(f"{name}: {operand or 'it must be set'}")
        case "#" | "##" | "%" | "%%":
            cuts = range(len(value) + 1)
            for cut in cuts if modifier in ("#", "%%") else reversed(cuts):
                removed, kept = (value[:cut], value[cut:])[:: 1 if "#" in modifier else -1]
                if fnmatch.fnmatchcase(removed, operand):
                    return kept
    return value
