"""Packs a group into bytes, the form that the store keeps and the binary stream sends.

A frame starts with two little-endian uint32 values, the lengths of a JSON object and of a body, and
both then follow. A packed group is such a frame.

That frame's object is `{group, tokens}`. In it, `data: [start, end]` refers to a range of bytes
in the frame's body. The group is the same as in JSON, except for the following:

- `tokens` is `{dtype, rows: [{shared, data}]}`. A row is the first `shared` ids of the previous
  row, followed by `data`. `dtype` is `uint16` or `uint32`.
- A sequence's `token_ids` is the number of its row, from 0.
- `loss_mask` lists the `[start, end]` spans that are 1.
- `logprobs` is `{dtype, data}` for those spans only, in `float32`, or in `float64` if a value would
  be rounded. So is `teacher_logprobs`.
- `routed_experts.data` is a byte range in place of base64.
- `advantages` and `weights` are run-length pairs of `[value, count]`.
- `arrays` holds rows of bytes, laid out like `tokens`. Only a group with a tree has them, and the
  `data` of its logprobs and routed experts is then a row number.
- A rollout's `messages` is null if they equal the messages of the tree's nodes on the path to its
  leaf.
- A rollout's `turns` and `agents` are shortened, as `packed_turns_and_agents` describes.
- Images are at the end of the body, as `packed_images` describes.
"""

from __future__ import annotations

import base64
import itertools
import re
import struct
import sys
from array import array
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, SupportsBytes

import orjson

from forkgym import packed_images, packed_turns_and_agents
from forkgym.images.parts import data_url

assert sys.byteorder == "little", "Arrays are written as they lie in memory."

LENGTHS = struct.Struct("<II")
TYPECODES = {"uint16": "H", "uint32": "I", "float32": "f", "float64": "d"}
LOGPROBS = ("logprobs", "teacher_logprobs")
PER_TOKEN = {"advantages", "weights"}
_ONES = re.compile(b"\x01+")

Spans = Sequence[Sequence[int]]
RunLengths = Sequence[tuple[float, int]]


def frame(head: Mapping[str, Any], body: bytes = b"") -> bytes:
    return frame_start(head, len(body)) + body


def frame_start(head: Mapping[str, Any], body_size: int) -> bytes:
    """Return the part of a frame that comes before its body."""
    text = orjson.dumps(head)
    return LENGTHS.pack(len(text), body_size) + text


def frame_size(data: bytes | bytearray, at: int = 0) -> int:
    """Return the total length of the frame that starts at offset `at`."""
    return LENGTHS.size + int(sum(LENGTHS.unpack_from(data, at)))


def unframe(data: bytes | memoryview) -> tuple[dict[str, Any], memoryview]:
    """Split a frame into its JSON object and its body.

    >>> head, body = unframe(frame({"type": "heartbeat"}, b"abc"))
    >>> head, bytes(body)
    ({'type': 'heartbeat'}, b'abc')
    """
    end = LENGTHS.size + LENGTHS.unpack_from(data)[0]
    view = memoryview(data)
    return orjson.loads(view[LENGTHS.size : end]), view[end:]


def pack(group: Mapping[str, Any], *, share_images: bool = True) -> bytes:
    """Pack a group without rounding anything. A shared prefix or image is written once."""
    body = _Body()
    rollouts = [r | {"sequences": [dict(s) for s in r["sequences"]]} for r in group["rollouts"]]
    for rollout in rollouts:
        packed_turns_and_agents.shorten(rollout)
    sequences = [sequence for rollout in rollouts for sequence in rollout["sequences"]]
    dtype, rows = _pack_token_ids([sequence["token_ids"] for sequence in sequences])
    stored, numbers = body.put_rows(rows, array(TYPECODES[dtype]).itemsize)
    head: dict[str, Any] = {"tokens": {"dtype": dtype, "rows": stored}}
    arrays = []
    for sequence, number in zip(sequences, numbers, strict=True):
        spans = [match.span() for match in _ONES.finditer(bytearray(sequence["loss_mask"]))]
        sequence["token_ids"], sequence["loss_mask"] = number, spans
        for name in LOGPROBS:
            if name in sequence:
                kind, values = _pack_logprobs(sequence[name], spans)
                sequence[name] = {"dtype": kind, "data": values}
                arrays.append(sequence[name])
        if "data" in (experts := sequence["routed_experts"] or {}):
            sequence["routed_experts"] = experts | {"data": base64.b64decode(experts["data"])}
            arrays.append(sequence["routed_experts"])
        for name in PER_TOKEN & sequence.keys():
            sequence[name] = _run_lengths(sequence[name])
    places: Sequence[Any]
    if "tree" in group:  # Only in a tree do rollouts share more than their prompt.
        head["arrays"], places = body.put_rows([each["data"] for each in arrays], 1)
        for number, messages in _conversations(group["tree"]):
            if rollouts[number]["messages"] == messages:
                rollouts[number]["messages"] = None
    else:
        places = [body.put(each["data"]) for each in arrays]
    for each, place in zip(arrays, places, strict=True):
        each["data"] = place
    head = {"group": {**group, "rollouts": rollouts}, **head}
    if share_images and packed_images.has_images(head["group"]):
        head = packed_images.with_images_in(body, head)
    return frame(head, bytes(body))


class _Body(bytearray):
    """Collects the arrays of a packed group."""

    def put(self, data: bytes) -> list[int]:
        """Append `data`, and return its start and end offsets."""
        self.extend(data)
        return [len(self) - len(data), len(self)]

    def put_rows(self, rows: Sequence[bytes], width: int) -> tuple[list[dict[str, Any]], list[int]]:
        """Append rows without shared prefixes. Return the stored rows, and each row's index."""
        previous, stored, places = b"", [], [0] * len(rows)
        # In sorted order, the longest prefix that a row shares is the one with its neighbour.
        for place, at in enumerate(sorted(range(len(rows)), key=rows.__getitem__)):
            shared = _shared_length(previous, rows[at]) // width
            stored.append({"shared": shared, "data": self.put(rows[at][shared * width :])})
            places[at], previous = place, rows[at]
        return stored, places


class ArrayDecoder(Protocol):
    """Decides what an unpacked sequence's arrays become. Each `data` is a slice of the body."""

    def numbers(self, data: Any, dtype: str) -> Any: ...

    def mask_and_logprobs(self, values: Any, spans: Spans, length: int) -> tuple[Any, Any]:
        """Return the loss mask of `spans`, and `values` laid out over them with 0 elsewhere."""
        ...

    def routed_experts(self, data: Any, experts: Mapping[str, Any]) -> Any: ...

    def data_url(self, data: Any, media_type: str) -> Any: ...

    def expand_runs(self, runs: RunLengths) -> Any:
        """Expand pairs of a value and a count into one value for each token."""
        ...


class ListDecoder:
    """Decodes arrays as the JSON stream has them: as lists, and routed experts as base64."""

    def numbers(self, data: SupportsBytes, dtype: str) -> Any:
        return array(TYPECODES[dtype], bytes(data)).tolist()

    def mask_and_logprobs(self, values: Any, spans: Spans, length: int) -> tuple[Any, Any]:
        mask, dense, used = [0] * length, [0.0] * length, 0
        for start, end in spans:
            mask[start:end] = [1] * (end - start)
            dense[start:end] = values[used : (used := used + end - start)]
        return mask, dense

    def routed_experts(self, data: SupportsBytes, experts: Mapping[str, Any]) -> Any:
        return base64.b64encode(bytes(data)).decode()

    def data_url(self, data: SupportsBytes, media_type: str) -> Any:
        return data_url(bytes(data), media_type)

    def expand_runs(self, runs: RunLengths) -> Any:
        return [each for value, count in runs for each in [value] * count]


def unpack(
    packed: bytes | memoryview,
    seq: int,
    decoder: ArrayDecoder | None = None,
    only: Container[int | None] | None = None,
) -> Any:
    """Return the group with `seq` as its position. With `only`, other members get no sequences."""
    return unpack_parts(*unframe(packed), seq, decoder, only)


def unpack_parts(
    head: Mapping[str, Any],
    body: Any,
    seq: int,
    decoder: ArrayDecoder | None,
    only: Container[int | None] | None,
) -> Any:
    """Unpack a frame that is already split. The body may be anything that slices like bytes."""
    decoder = decoder or ListDecoder()
    group, dtype = head["group"], head["tokens"]["dtype"]
    rows = _whole_rows(head["tokens"]["rows"], body, array(TYPECODES[dtype]).itemsize)
    arrays = _whole_rows(head.get("arrays", ()), body, 1)

    def data(place: int | list[int]) -> Any:
        return arrays[place] if isinstance(place, int) else body[slice(*place)]

    for member, rollout in enumerate(group["rollouts"]):
        if only is not None and member not in only:
            rollout["sequences"] = []
        for sequence in rollout["sequences"]:
            tokens = sequence["token_ids"] = decoder.numbers(rows[sequence["token_ids"]], dtype)
            spans = sequence["loss_mask"]
            for name in LOGPROBS:
                if logprobs := sequence.get(name):
                    values = decoder.numbers(data(logprobs["data"]), logprobs["dtype"])
                    sequence["loss_mask"], sequence[name] = decoder.mask_and_logprobs(
                        values, spans, len(tokens)
                    )
            if "data" in (experts := sequence["routed_experts"] or {}):
                experts["data"] = decoder.routed_experts(data(experts["data"]), experts)
            for name in PER_TOKEN & sequence.keys():
                sequence[name] = decoder.expand_runs(sequence[name])
    if images := head.get("images"):
        urls = [decoder.data_url(data(image["data"]), image["type"]) for image in images]
        packed_images.restore_images(group, urls)
    for number, messages in _conversations(group["tree"]) if "tree" in group else ():
        if group["rollouts"][number]["messages"] is None:
            group["rollouts"][number]["messages"] = [dict(message) for message in messages]
    for rollout in group["rollouts"]:
        packed_turns_and_agents.restore(rollout)
    return {"type": "group", "seq": seq} | group


def _whole_rows(stored: Iterable[Mapping[str, Any]], body: Any, width: int) -> list[Any]:
    """Restore the shared prefix of each stored row."""
    rows = [b"" if isinstance(body, memoryview) else body[:0]]
    for row in stored:
        rows.append(rows[-1][: row["shared"] * width] + body[slice(*row["data"])])
    return rows[1:]


def _conversations(tree: Mapping[str, Any]) -> Iterator[tuple[int, list[Any]]]:
    """Yield each leaf's rollout number, and the messages on the path from the root to that leaf."""
    paths: list[list[Any]] = []
    for node in tree["nodes"]:
        paths.append((paths[node["parent"]] if paths else []) + node["messages"])
        if node["rollout"] is not None:
            yield node["rollout"], paths[-1]


def _run_lengths(values: Sequence[float]) -> list[tuple[float, int]]:
    """Run-length encode a list of values.

    >>> _run_lengths([0.0, 0.0, 0.5])
    [(0.0, 2), (0.5, 1)]
    """
    return [(value, len(list(same))) for value, same in itertools.groupby(values)]


def _pack_token_ids(rows: Sequence[Sequence[int]]) -> tuple[str, list[bytes]]:
    """Pack rows of token ids as uint16 if they all fit, and otherwise as uint32."""
    try:
        return "uint16", [struct.pack(f"<{len(row)}H", *row) for row in rows]
    except struct.error:
        return "uint32", [struct.pack(f"<{len(row)}I", *row) for row in rows]


def _pack_logprobs(dense: list[float], spans: Spans) -> tuple[str, bytes]:
    """Pack the logprobs in `spans` as float32 if that is exact, and otherwise as float64.

    Engines compute in float32, so float32 is nearly always enough.
    """
    values: list[float] = []
    for start, end in spans:
        values += dense[start:end]
    if (single := array("f", values)).tolist() == values:
        return "float32", single.tobytes()
    return "float64", array("d", values).tobytes()


def _shared_length(first: bytes, second: bytes) -> int:
    """Return the length of the common prefix.

    >>> _shared_length(b"abcx", b"abcy"), _shared_length(b"ab", b"abc"), _shared_length(b"", b"a")
    (3, 2, 0)
    """
    view = memoryview(first)
    return bisect_left(range(len(first)), True, key=lambda n: not second.startswith(view[: n + 1]))
