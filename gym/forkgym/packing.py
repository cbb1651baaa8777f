"""Groups as bytes: the form in which they are stored, and in which the binary stream sends them.

A frame is two little-endian uint32, the lengths of a JSON object and of a body, then both. A
packed group is such a frame. docs/stream.md describes its fields.
"""

from __future__ import annotations

import base64
import re
import struct
import sys
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import orjson

assert sys.byteorder == "little", "Arrays are written as they lie in memory."

LENGTHS = struct.Struct("<II")
TYPECODES = {"uint16": "H", "uint32": "I", "float32": "f", "float64": "d"}
_ONES = re.compile(b"\x01+")

Spans = Sequence[Sequence[int]]


def frame(head: Mapping[str, Any], body: bytes = b"") -> bytes:
    text = orjson.dumps(head)
    return b"".join((LENGTHS.pack(len(text), len(body)), text, body))


def frame_size(data: bytes | bytearray, at: int = 0) -> int:
    return LENGTHS.size + int(sum(LENGTHS.unpack_from(data, at)))


def unframe(data: bytes | memoryview) -> tuple[dict[str, Any], memoryview]:
    """
    >>> head, body = unframe(frame({"type": "heartbeat"}, b"abc"))
    >>> head, bytes(body)
    ({'type': 'heartbeat'}, b'abc')
    """
    end = LENGTHS.size + LENGTHS.unpack_from(data)[0]
    view = memoryview(data)
    return orjson.loads(view[LENGTHS.size : end]), view[end:]


def pack(group: Mapping[str, Any]) -> bytes:
    """Nothing is rounded. A prefix that sequences share is written once."""
    body = bytearray()

    def put(data: bytes) -> list[int]:
        body.extend(data)
        return [len(body) - len(data), len(body)]

    rollouts = [r | {"sequences": [dict(s) for s in r["sequences"]]} for r in group["rollouts"]]
    sequences = [sequence for rollout in rollouts for sequence in rollout["sequences"]]
    dtype, rows = _narrowest([sequence["token_ids"] for sequence in sequences])
    width, previous, stored = array(TYPECODES[dtype]).itemsize, b"", []
    # In sorted order, the longest prefix that a row shares is the one with its neighbour.
    for number, at in enumerate(sorted(range(len(rows)), key=rows.__getitem__)):
        shared = _shared_length(previous, rows[at]) // width
        stored.append({"shared": shared, "data": put(rows[at][shared * width :])})
        sequences[at]["token_ids"], previous = number, rows[at]
    for sequence in sequences:
        spans = [match.span() for match in _ONES.finditer(bytes(sequence["loss_mask"]))]
        kind, values = _exact(sequence["logprobs"], spans)
        sequence["loss_mask"] = spans
        sequence["logprobs"] = {"dtype": kind, "data": put(values)}
        if routes := sequence["routed_experts"]:
            sequence["routed_experts"] = routes | {"data": put(base64.b64decode(routes["data"]))}
    tokens = {"dtype": dtype, "rows": stored}
    return frame({"group": {**group, "rollouts": rollouts}, "tokens": tokens}, bytes(body))


class Form(Protocol):
    """What the arrays of an unpacked sequence become."""

    def numbers(self, data: bytes | memoryview, dtype: str) -> Any: ...

    def spread(self, values: Any, spans: Spans, length: int) -> tuple[Any, Any]:
        """The loss mask of `spans`, and `values` laid out over them with 0 between."""
        ...

    def routes(self, data: memoryview, routes: Mapping[str, Any]) -> Any: ...


class Lists:
    """As in JSON."""

    def numbers(self, data: bytes | memoryview, dtype: str) -> Any:
        values = array(TYPECODES[dtype])
        values.frombytes(data)
        return values.tolist()

    def spread(self, values: Any, spans: Spans, length: int) -> tuple[Any, Any]:
        mask, dense, used = [0] * length, [0.0] * length, 0
        for start, end in spans:
            mask[start:end] = [1] * (end - start)
            dense[start:end] = values[used : (used := used + end - start)]
        return mask, dense

    def routes(self, data: memoryview, routes: Mapping[str, Any]) -> Any:
        return base64.b64encode(data).decode()


def unpack(packed: bytes | memoryview, seq: int, form: Form | None = None) -> Any:
    """The group, as number `seq` of its stream."""
    form = form or Lists()
    head, body = unframe(packed)
    dtype, rows = head["tokens"]["dtype"], [b""]
    width = array(TYPECODES[dtype]).itemsize
    for row in head["tokens"]["rows"]:
        rows.append(rows[-1][: row["shared"] * width] + body[slice(*row["data"])])
    for rollout in head["group"]["rollouts"]:
        for sequence in rollout["sequences"]:
            tokens = sequence["token_ids"] = form.numbers(rows[sequence["token_ids"] + 1], dtype)
            logprobs = sequence["logprobs"]
            values = form.numbers(body[slice(*logprobs["data"])], logprobs["dtype"])
            sequence["loss_mask"], sequence["logprobs"] = form.spread(
                values, sequence["loss_mask"], len(tokens)
            )
            if routes := sequence["routed_experts"]:
                routes["data"] = form.routes(body[slice(*routes["data"])], routes)
    return {"type": "group", "seq": seq} | head["group"]


def _narrowest(rows: Sequence[Sequence[int]]) -> tuple[str, list[bytes]]:
    try:
        return "uint16", [struct.pack(f"<{len(row)}H", *row) for row in rows]
    except struct.error:
        return "uint32", [struct.pack(f"<{len(row)}I", *row) for row in rows]


def _exact(dense: list[float], spans: Spans) -> tuple[str, bytes]:
    """Engines compute in float32, so that nearly always holds what they reported."""
    values: list[float] = []
    for start, end in spans:
        values += dense[start:end]
    if (single := array("f", values)).tolist() == values:
        return "float32", single.tobytes()
    return "float64", array("d", values).tobytes()


def _shared_length(first: bytes, second: bytes) -> int:
    """
    >>> _shared_length(b"abcx", b"abcy"), _shared_length(b"ab", b"abc"), _shared_length(b"", b"a")
    (3, 2, 0)
    """
    view = memoryview(first)
    return bisect_left(range(len(first)), True, key=lambda n: not second.startswith(view[: n + 1]))
