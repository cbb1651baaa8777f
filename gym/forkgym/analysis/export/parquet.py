"""Writes Parquet. The schema comes first, so rows wait in a temporary file until all are seen."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from forkgym.analysis.export.atomic_files import line, replacing, spool_for
from forkgym.analysis.saved_groups import Saved
from forkgym.errors import GymError

BATCH_BYTES = 8 << 20
JSON = "json"

Shape = Any
"""A shape is a scalar's type, `[shape]`, `{name: shape}`, `JSON`, or None before any value."""

# Only these objects become structs. Any other has keys that we do not control, and stays JSON.
KNOWN_SHAPES: dict[str, Shape] = {
    "messages": [{"role": str, "content": str}],
    "images": [str],
    "rewards": {},
    "timings": {},
    "tokens": {},
    "turns": [
        {
            "agent": str,
            "reward": float,
            "timings": {},
            "spans": [{"sequence": int, "start": int, "end": int}],
        }
    ],
    "agents": [
        {
            "name": str,
            "parent": str,
            "turn": int,
            "reward": float,
            "stop_reason": str,
            "messages": [{"role": str, "content": str}],
            "earlier_conversations": [[{"role": str, "content": str}]],
        }
    ],
    "failure": {"kind": str, "message": str},
    "sequences": [
        {
            "token_ids": [int],
            "loss_mask": [int],
            "logprobs": [float],
            "policy_versions": [{"version": int, "start": int, "end": int}],
            "routed_experts": {"dtype": str, "shape": [int], "data": str},
        }
    ],
}
# These fields get a column only if some row has them.
OPTIONAL_SHAPES: dict[str, Shape] = {
    "tool_calls": [{"id": str, "type": str, "function": {"name": str}}],
    "parent": str,
    "tool_names": [str],
    "constrained": [{"start": int, "end": int}],
    "images": [{"start": int, "end": int, "url": str}],
}


def write_parquet(rows: Iterable[Saved], path: Path) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise GymError(
            "Parquet needs pyarrow. In forkgym's folder, run: pip install '.[data]'"
        ) from None
    shape: dict[str, Shape] = {}
    with replacing(path) as file, spool_for(path) as waiting:
        for row in rows:
            for name in row:
                if name not in shape:
                    shape[name] = copy.deepcopy(KNOWN_SHAPES.get(name))
            _widen_shape(shape, row)
            waiting.write(line(row))
        waiting.seek(0)
        # pyarrow builds nested arrays only of plain text, which is then marked as JSON.
        plain = pyarrow.schema(_arrow_type(shape, pyarrow.string()))
        schema = pyarrow.schema(_arrow_type(shape, getattr(pyarrow, "json_", pyarrow.string)()))
        with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            while lines := waiting.readlines(BATCH_BYTES):
                batch = [_encode_json_parts(shape, orjson.loads(text)) for text in lines]
                writer.write_table(pyarrow.Table.from_pylist(batch, plain).cast(schema))


def _widen_shape(shape: Shape, value: Any) -> Shape:
    """Return a shape that also holds `value` without loss."""
    if value is None or shape == JSON:
        return shape
    if isinstance(value, dict) and isinstance(shape, dict):
        for name, item in value.items():
            if name in OPTIONAL_SHAPES and name not in shape:
                shape[name] = copy.deepcopy(OPTIONAL_SHAPES[name])
            shape[name] = _widen_shape(shape.get(name), item)
        return shape
    if isinstance(value, list) and isinstance(shape, list | None):
        inner, kinds = shape[0] if shape else None, set(map(type, value))
        if value and kinds <= {int, float}:  # There are too many tokens to visit each.
            value = [min(value), max(value), *(kind() for kind in kinds)]
        for item in value:
            inner = _widen_shape(inner, item)
        return [inner]
    kind = type(value)
    if kind in (dict, list) or (kind is int and abs(value) > 2**53):
        return JSON
    if shape in (None, kind):
        return kind
    return float if shape in (int, float) and kind in (int, float) else JSON


def _arrow_type(shape: Shape, json: Any) -> Any:
    """Return the Arrow type of a shape, with `json` as the type of its JSON parts."""
    import pyarrow

    if shape in (JSON, {}):  # Parquet has no struct without fields.
        return json
    if isinstance(shape, dict):
        return pyarrow.struct({name: _arrow_type(inner, json) for name, inner in shape.items()})
    if isinstance(shape, list):
        return pyarrow.list_(_arrow_type(shape[0], json))
    names = {None: "null", bool: "bool", int: "int64", float: "float64", str: "string"}
    return pyarrow.type_for_alias(names[shape])


def _encode_json_parts(shape: Shape, value: Any) -> Any:
    """Return `value` with the parts that its shape marks as JSON turned into text."""
    if value is None:
        return None
    if shape in (JSON, {}):
        return orjson.dumps(value).decode()
    if isinstance(shape, dict):
        return {name: _encode_json_parts(shape[name], item) for name, item in value.items()}
    if isinstance(shape, list) and not isinstance(shape[0], type):
        return [_encode_json_parts(shape[0], item) for item in value]
    return value
