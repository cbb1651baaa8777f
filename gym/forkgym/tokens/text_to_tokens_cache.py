"""Remembers the token ids of texts, up to a total length of text."""

from __future__ import annotations

from collections.abc import Callable

Encode = Callable[[str], list[int]]


class TokenCache(dict[str, tuple[int, ...]]):
    """Maps a text to its tokens. It encodes a missing text, and starts afresh when it is full.

    It is full at `max_characters` of text in all, and keeps no text longer than `max_length`.
    """

    def __init__(self, encode: Encode, max_characters: int, max_length: int) -> None:
        self._encode, self._max_characters, self._max_length = encode, max_characters, max_length
        self._characters = 0

    def __missing__(self, text: str) -> tuple[int, ...]:
        tokens = tuple(self._encode(text))
        if len(text) <= self._max_length:
            if self._characters >= self._max_characters:
                self.clear()
                self._characters = 0
            self[text] = tokens
            self._characters += len(text)
        return tokens
