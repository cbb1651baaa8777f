"""Limits the size and the depth of what a client may send.

The manual's page on security lists these limits.
"""

from __future__ import annotations

import json
from itertools import accumulate
from typing import Annotated, TypeVar

from pydantic import Field

T = TypeVar("T")

MAX_MESSAGE_BYTES = 16 * 2**20  # This limits one message over WebSocket or MCP.
MAX_DEPTH = 128  # orjson and pydantic give up at 255, and a reply may wrap what it repeats.
MAX_ITEMS = 2**16
TOO_DEEP = f"nests more than {MAX_DEPTH} levels deep"

# Without fail_fast, each bad item would cost an error of its own.
Items = Annotated[list[T], Field(max_length=MAX_ITEMS, fail_fast=True)]
Bulk = Annotated[list[T], Field(max_length=2**22, fail_fast=True)]

_LEVELS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))
_NEVER_ESCAPED = _OTHERS.translate(None, rb"\/bfnrtu")


def too_deep(text: bytes | str) -> bool:
    """Say whether JSON nests beyond the limit, without parsing it.

    >>> too_deep("[" * 128), too_deep("[" * 129), too_deep('"' + "[" * 129 + '"')
    (False, True, False)
    """
    if len(text) <= MAX_DEPTH:
        return False
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, errors="replace").encode()
    data = data.translate(None, _NEVER_ESCAPED)  # This leaves much less for the passes below.
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_LEVELS, _OTHERS)
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return MAX_DEPTH + 1 in accumulate(memoryview(outside_strings).cast("b"))
