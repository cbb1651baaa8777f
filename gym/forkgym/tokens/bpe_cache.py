"""Caches the tokens of short pieces of text, for byte-level BPE tokenizers with known word breaks.

Such a tokenizer splits a text into words by a pattern and encodes each word alone, and the
splitting is most of its cost. This module first cuts a text only at the spaces where every known
pattern ends a word, which is quick, and looks the pieces up. A new piece is split by the
tokenizer's pattern if it is ASCII, so that only new words go to the tokenizer.

The cache is compared with the tokenizer when it is made, and is not used if they ever differ.
"""

from __future__ import annotations

import logging
import random
import re
from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from itertools import islice
from operator import iadd
from typing import Any

from forkgym.tokens.text_to_tokens_cache import Encode, TokenCache

log = logging.getLogger(__name__)

MAX_CHARACTERS = 300_000  # Each of the three tables remembers this much text.
MAX_PIECE_LENGTH = 512

CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
GPT2 = CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# SmolLM splits at digits first, so spaces before a digit act like spaces at the end of a text.
SMOLLM = CONTRACTIONS + r"| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
QWEN = (
    rf"(?i:{CONTRACTIONS})"
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

# In all of these patterns, a word ends at a space that follows a visible ASCII character.
SURE_BREAK = re.compile(r" (?<=[!-~] )")

# The self-check joins these at random, so that each kind of boundary meets the others.
CHECK_FRAGMENTS = (
    *("the", "The", "HTTPServer", "snake_case", "'s", "'LL", "'re", "'", "7", "1234567", "3.14"),
    *(" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\x0b", "\x1c", "\0", "\x7f"),
    *(".", "...", ", ", "):", "->", '{"', "</", "#!", "\\", "```"),
    *("\xe9", "e\u0301", "\xa0", "\x85", "\u2019s", "\u017f", "\u0663", "\u4e2d", "\U0001f600"),
)
CHECK_TEXTS = 128


def with_cache(encode: Encode, spec: Mapping[str, Any], aliases: Collection[str]) -> Encode:
    """Return a cached `encode`, or `encode` itself if a cache could give other ids.

    `spec` is the content of the tokenizer.json, and `aliases` stand for its control tokens.
    """
    added, normalizer = spec["added_tokens"], spec.get("normalizer")
    if (
        (pattern := _word_pattern(spec.get("pre_tokenizer") or {})) is None
        or normalizer not in (None, {"type": "NFC"})  # NFC changes no ASCII text.
        or spec["model"].get("type") != "BPE"
        or spec["model"].get("dropout")
        or any(token[rule] for token in added for rule in ("single_word", "lstrip", "rstrip"))
        or (normalizer and any(token["normalized"] for token in added))
    ):
        return encode
    added_words = [token["content"] for token in added if not token["special"]]
    cache = BpeCache(encode, pattern, aliases, added_words)
    for text in _check_texts(aliases):
        if cache.encode(text) != encode(text):
            log.warning(
                "The BPE cache is off, because it and the model's tokenizer encode %r differently. "
                "Token ids stay exact, and tokenizing takes more CPU.",
                text,
            )
            return encode
    return cache.encode


def _check_texts(aliases: Collection[str]) -> Iterator[str]:
    """Yield the same varied texts at every load, some of them with a control token."""
    chance, fragments = random.Random(0), [*CHECK_FRAGMENTS, *islice(aliases, 2)]
    yield "".join(f"{chr(code)}a {chr(code)} 1{chr(code)}" for code in range(128))
    for _ in range(CHECK_TEXTS):
        yield "".join(chance.choices(fragments, k=10))


class BpeCache:
    """Encodes text piece by piece, and asks the tokenizer only for what it has not seen."""

    def __init__(
        self, encode: Encode, pattern: str, aliases: Collection[str], added: Collection[str]
    ) -> None:
        self._encode = encode
        pattern = re.sub(r"(?<=[|?])(\\p\{[LN]\})", r"[\1]", pattern)
        pattern = pattern.replace(r"\p{L}", "A-Za-z").replace(r"\p{N}", "0-9")
        self._word = re.compile(pattern, re.ASCII)
        self._alias, self._added = _any_of(aliases), _any_of(added)
        self._words = _table(encode)
        self._first_pieces = _table(self._encode_piece)
        # Splitting at a break drops its space, so these keys lack it.
        self._later_pieces = _table(lambda text: self._encode_piece(" " + text))

    def encode(self, text: str) -> list[int]:
        if self._added.search(text):  # An added token may span word boundaries.
            return self._encode(text)
        ids: list[int] = []
        for place, part in enumerate(self._alias.split(text)):
            if place % 2:
                ids += self._words[part]
            elif part:
                pieces = iter(SURE_BREAK.split(part))
                ids += self._first_pieces[next(pieces)]
                for tokens in map(self._later_pieces.__getitem__, pieces):
                    ids += tokens
        return ids

    def _encode_piece(self, piece: str) -> list[int]:
        words = self._word.findall(piece) if piece.isascii() else [piece]
        return reduce(iadd, map(self._words.__getitem__, words), [])


def _table(encode: Encode) -> TokenCache:
    return TokenCache(encode, MAX_CHARACTERS, MAX_PIECE_LENGTH)


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, texts))})" if texts else r"\A(?!)")


def _word_pattern(pre_tokenizer: Mapping[str, Any]) -> str | None:
    """Return the pattern by which this pre-tokenizer splits, or None if it is not known."""
    *first, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space", True):
        return None
    match first, last.get("use_regex", True):
        case [], True:
            return GPT2
        case [{"type": "Digits", "individual_digits": True}], True:
            return SMOLLM
        case [{"pattern": {"Regex": str(regex)}, "behavior": "Isolated", "invert": False}], False:
            return regex if regex in (QWEN, LLAMA3) else None
    return None
