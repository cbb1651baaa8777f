"""Stores the bytes of each token id with a run, so that the run can be read without its model."""

from __future__ import annotations

import codecs
import zlib
from collections.abc import Sequence

import orjson

from forkgym.tokens.tokenizer import Tokenizer


def dump(tokenizer: Tokenizer) -> bytes:
    """Return the bytes of every token as one compressed blob, which `load` reads."""
    return zlib.compress(
        orjson.dumps([token.decode("latin-1") for token in tokenizer.spellings()]), 1
    )


def load(dumped: bytes) -> list[bytes]:
    return [token.encode("latin-1") for token in orjson.loads(zlib.decompress(dumped))]


def texts(token_ids: Sequence[int], spellings: Sequence[bytes]) -> list[str]:
    r"""Return each token's text. A character that spans several tokens goes to the last of them.

    >>> texts([0, 1, 2, 9], [b"a", b"\xc3", b"\xa9"])
    ['a', '', 'é', '⟨9⟩']
    """
    decode, last = codecs.getincrementaldecoder("utf-8")("replace").decode, len(token_ids) - 1
    return [
        decode(spellings[token] if token < len(spellings) else f"⟨{token}⟩".encode(), at == last)
        for at, token in enumerate(token_ids)
    ]
