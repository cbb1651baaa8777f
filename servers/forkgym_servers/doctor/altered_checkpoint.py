"""Writes a checkpoint that differs from a model in a few norms, and copies only their files."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from forkgym.checking.environment_under_test import NotApplicable
from forkgym.storage.sqlite_store import RESERVED_BYTES

FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}
NORM = re.compile(r"(norm|ln_f|norm_f|ln_\d)\.weight$")
FIRST_LAYER = re.compile(r"^\D*\.0\.")
NOT_FOR_TEXT = re.compile(r"vis(ion|ual)|audio|projector|mtp\.")


class Tensor(NamedTuple):
    name: str
    file: Path
    start: int
    end: int
    item_bytes: int


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in _weight_files(folder))


def write_altered(model: Path, target: Path) -> str:
    """Fill `target` with the altered checkpoint, and return the name of the tensor it replaces.

    That tensor changes every logit. The first layer's norms are negated too, which changes what an
    engine caches of a prompt. A file with none of these is a link to the model's own.
    """
    tensors = [tensor for file in _weight_files(model) for tensor in _float_tensors(file)]
    if not tensors:
        raise NotApplicable("The model's weights are not on this machine.")
    tensor = max(tensors, key=_effect_on_text)
    early = [each for each in tensors if each != tensor and _is_an_early_norm(each.name)]
    copied = {each.file for each in (tensor, *early)}
    size = sum(file.stat().st_size for file in copied)
    if size + RESERVED_BYTES > shutil.disk_usage(target).free:
        raise NotApplicable(f"It needs {size / 1e9:.1f} GB of disk. Pass --shared-dir with room.")
    for file in model.iterdir():
        if file not in copied:
            (target / file.name).symlink_to(file.resolve())
    for file in copied:
        shutil.copyfile(file, target / file.name)
    for each in early:
        _negate(each, target / each.file.name)
    # These bytes are 2 and -2 in each of the four types.
    zeros, length = bytes(tensor.item_bytes - 1), tensor.end - tensor.start
    pair = zeros + b"\x40" + zeros + b"\xc0"
    with (target / tensor.file.name).open("r+b") as opened:
        opened.seek(tensor.start)
        opened.write((pair * (length // len(pair) + 1))[:length])
    return tensor.name


def _is_an_early_norm(name: str) -> bool:
    return bool(FIRST_LAYER.search(name) and NORM.search(name) and not NOT_FOR_TEXT.search(name))


def _negate(tensor: Tensor, copy: Path) -> None:
    """Flip each sign bit. Larger values could make the later layers overflow."""
    with copy.open("r+b") as opened:
        opened.seek(tensor.start)
        values = bytearray(opened.read(tensor.end - tensor.start))
        for at in range(tensor.item_bytes - 1, len(values), tensor.item_bytes):
            values[at] ^= 0x80
        opened.seek(tensor.start)
        opened.write(values)


def _effect_on_text(tensor: Tensor) -> tuple[bool, ...]:
    """Rank the last norm of the language model first, since every logit depends on it."""
    is_in_a_layer = bool(re.search(r"\.\d+\.", tensor.name))
    return not NOT_FOR_TEXT.search(tensor.name), bool(NORM.search(tensor.name)), not is_in_a_layer


def _weight_files(folder: Path) -> list[Path]:
    """Return the files that an engine loads. Some folders hold the weights in two layouts."""
    if (index := folder / "model.safetensors.index.json").is_file():
        names = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
        return [folder / name for name in names if (folder / name).exists()]
    return sorted(folder.glob("*.safetensors"))


def _float_tensors(file: Path) -> list[Tensor]:
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header: dict[str, Any] = json.loads(opened.read(length))
    header.pop("__metadata__", None)
    return [
        Tensor(name, file, 8 + length + start, 8 + length + end, FLOAT_BYTES[entry["dtype"]])
        for name, entry in header.items()
        if entry["dtype"] in FLOAT_BYTES
        for start, end in [entry["data_offsets"]]
    ]
