"""Converts text to token ids and back, such that only a chat template can write a control token.

The underlying tokenizer is told to read every control token as ordinary text, and is given an
unguessable alias for each. Markup, which is a template's output, has its control tokens swapped for
their aliases and is then encoded in one piece. So the text around them splits exactly as it does in
the stock tokenizer.
"""

from __future__ import annotations

import functools
import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from forkgym.errors import GymError
from forkgym.tokens import bpe_cache

BRACKETED = re.compile(r"<\S.*>|\[\S.*\]|◁.+▷|｜\S+｜|[\[\]]\S+[\[\]]")
SURROGATE = re.compile("[\ud800-\udfff]")
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
MATCHING_RULES = ("single_word", "lstrip", "rstrip", "normalized")


class Vocabulary:
    """The tokenizer that `spec`, the content of a tokenizer.json, describes."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        from tokenizers import AddedToken, Tokenizer, __version__

        if not __version__.startswith("0."):  # Another package may have upgraded it.
            raise GymError(
                f"forkgym cannot use tokenizers {__version__}, which does not give the offsets of "
                "tokens. Run: pip install 'tokenizers<1'"
            )
        added = [{**token, "special": _is_control(token)} for token in spec["added_tokens"]]
        uncut = {**spec, "added_tokens": added, "truncation": None, "padding": None}
        self._backend = Tokenizer.from_buffer(orjson.dumps(uncut))
        self._backend.encode_special_tokens = True
        self.size: int = self._backend.get_vocab_size()

        self._secret = "z" + secrets.token_hex(16)
        self._shielded = re.compile(self._secret + "s([0-9a-f]+)z")
        controls = {token["content"]: token for token in added if token["special"]}
        self._aliases = {text: f"{self._secret}a{n}z" for n, text in enumerate(controls)}
        self._backend.add_tokens(
            [
                AddedToken(self._aliases[text], **{rule: token[rule] for rule in MATCHING_RULES})
                for text, token in controls.items()
            ]
        )
        ids = {token.content: n for n, token in self._backend.get_added_tokens_decoder().items()}
        self._real_ids = {ids[alias]: ids[text] for text, alias in self._aliases.items()}
        self._interned_ids = _InternedIds()
        self.control_ids: frozenset[int] = frozenset(self._real_ids.values())
        self._encode = bpe_cache.with_cache(self._uncached_ids, uncut, self._aliases.values())
        self.is_byte_level = (spec.get("decoder") or {}).get("type") == "ByteLevel"
        self._text_of = functools.lru_cache(self.size)(lambda token: self._backend_text([token]))
        longest_first = sorted(controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        firsts = sorted({re.escape(text[0]) for text in controls})
        self._control_start = re.compile("|".join(firsts) or "(?!)")
        self._longest_control = max(map(len, controls), default=0)
        self._control_prefixes = {
            text[:n] for text in controls if not text[0].isalnum() for n in range(1, len(text))
        }

    def shield(self, value: Any) -> Any:
        """Disguise the control tokens in every string of `value`, to pass it to a template."""
        if isinstance(value, str):
            return self._shield_text(value) if self._control_start.search(value) else value
        if isinstance(value, (list, tuple)):
            return [self.shield(item) for item in value]
        if isinstance(value, (dict, Mapping)):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return value

    def _shield_text(self, value: str) -> str:
        text = self._control.sub(lambda found: self._disguise(found[0]), value)
        end = len(text.rstrip())  # What the template writes next could complete half a token.
        for start in range(max(end - self._longest_control, 0), end):
            if text[start:end] in self._control_prefixes:
                return text[:start] + self._disguise(text[start:end]) + text[end:]
        return text

    def encode_markup(self, markup: str) -> list[int]:
        """Encode a template's output. Its control tokens count, but shielded ones are text."""
        text = self._control.sub(lambda found: self._aliases[found[0]], markup)
        return self.encode(self._shielded.sub(lambda found: bytes.fromhex(found[1]).decode(), text))

    def encode(self, text: str) -> list[int]:
        """Encode plain text."""
        return self._encode(_without_surrogates(text))

    def _uncached_ids(self, text: str) -> list[int]:
        ids = self._backend_ids(text)
        if not self.control_ids.isdisjoint(ids):  # Some vocabularies reach one by merges.
            for token, (start, end) in zip(ids, self.offsets(text), strict=True):
                if token in self.control_ids and end - start > 1:
                    return self._uncached_ids(text[: end - 1]) + self._uncached_ids(text[end - 1 :])
        return list(map(self._real_ids.get, ids, ids))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the range of characters that each token of plain text covers."""
        return list(
            self._backend.encode(_without_surrogates(text), add_special_tokens=False).offsets
        )

    def decode(self, token_ids: Sequence[int]) -> str:
        if self.is_byte_level:  # The tokens' texts can be joined, unless one splits a character.
            text = "".join(map(self._text_of, token_ids))
            if "\ufffd" not in text:
                return text
        return self._backend_text(token_ids)

    def _backend_text(self, token_ids: Sequence[int]) -> str:
        # A model's embedding table is often padded, so it can sample an id that an alias took.
        known = [token for token in token_ids if token not in self._real_ids]
        return str(self._backend.decode(known, skip_special_tokens=False))

    def framed(self, token_ids: Sequence[int]) -> list[int]:
        """Add what the tokenizer puts around a text, such as Llama's <|begin_of_text|>."""
        sample = self._backend.encode("a", add_special_tokens=True)
        inner = [at for at, added in enumerate(sample.special_tokens_mask) if not added]
        return [*sample.ids[: inner[0]], *token_ids, *sample.ids[inner[-1] + 1 :]]

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes in the middle of a text. They can be part of a character."""
        text = self.decode([token, token])[len(self.decode([token])) :]
        if "\ufffd" not in text + self.decode([token]):
            return text.encode()
        name = self._backend.id_to_token(token) or ""
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        alphabet = _byte_alphabet()
        return bytes(map(alphabet.index, name)) if set(name) <= set(alphabet) else text.encode()

    def spellings(self) -> list[bytes]:
        """Return the `token_bytes` of every token, indexed by id."""
        if not self.is_byte_level:
            return [self.token_bytes(token) for token in range(self.size)]
        decode = functools.partial(self._backend.decode, skip_special_tokens=False)
        return [
            self.token_bytes(token) if "\ufffd" in (text := decode([token])) else text.encode()
            for token in range(self.size)
        ]

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def _backend_ids(self, text: str) -> list[int]:
        # Only the batch call can skip the offsets.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return list(map(self._interned_ids.__getitem__, encoding.ids))

    def _disguise(self, text: str) -> str:
        return f"{self._secret}s{text.encode().hex()}z"


class _InternedIds(dict[int, int]):
    """Keeps one int object for each id, so that a long context costs only a pointer a token."""

    def __missing__(self, token: int) -> int:
        self[token] = token
        return token


def _without_surrogates(text: str) -> str:
    """Replace lone surrogates, which the tokenizer refuses."""
    if text.isascii():
        return text
    try:
        text.encode()  # This finds them sooner than the pattern does.
    except UnicodeEncodeError:
        return SURROGATE.sub("\ufffd", text)
    return text


@functools.cache
def _byte_alphabet() -> str:
    """Return the character for each byte in a byte-level vocabulary, as GPT-2 chose them."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = itertools.count(256)
    return "".join(chr(byte if byte in printable else next(spare)) for byte in range(256))


def _is_control(token: Mapping[str, Any]) -> bool:
    """Return whether an added token is a control token.

    Qwen does not flag <think> as special, so any bracketed token counts. Added words and runs of
    spaces are ordinary text.
    """
    return bool(token["special"] or BRACKETED.fullmatch(token["content"]))
