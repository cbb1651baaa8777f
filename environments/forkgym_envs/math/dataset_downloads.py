"""Downloads and verifies the public datasets that `gym prepare math` turns into splits."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkgym import GymError
from forkgym_envs.downloads import download, scratch_folder
from forkgym_envs.math.answer_extraction import canonical
from forkgym_envs.math.gold_answers import gold_answer
from forkgym_envs.prompts_and_replies import require

GITHUB = "https://raw.githubusercontent.com"
GSM8K = f"{GITHUB}/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c"
TREE_RL = f"{GITHUB}/THUDM/TreeRL/f0edbea6f2f6392c46d297f83fb4929a9524266e"
QWEN = f"{GITHUB}/QwenLM/Qwen2.5-Math/a45202bd16f1ec06f433442dc1152d0074773465"
ARPO = f"{GITHUB}/RUC-NLPIR/ARPO/a95cd0894b53e97595845bd680ed7e85524a2244"
Row = dict[str, str]


@dataclass(frozen=True)
class Preset:
    """Describes a dataset. `answers` is a digest that ignores row order and column names."""

    url: str
    size: int
    answers: str | None

    def matches(self, rows: list[Row]) -> bool:
        return len(rows) == self.size and self.answers in (None, digest(rows))


PRESETS = {
    "gsm8k": Preset(f"{GSM8K}/grade_school_math/data/test.jsonl", 1319, "a011955038d9016e"),
    "gsm8k_train": Preset(f"{GSM8K}/grade_school_math/data/train.jsonl", 7473, None),
    "math500": Preset(f"{TREE_RL}/datasets/eval/MATH500.jsonl", 500, "af49e2ceebe160b5"),
    "aime24": Preset(f"{QWEN}/evaluation/data/aime24/test.jsonl", 30, "d5c0989a943a83fd"),
    "aime25": Preset(f"{ARPO}/evaluation/data/aime25/test.jsonl", 30, "4d54cb1dd8772598"),
}


def digest(rows: list[Row]) -> str:
    answers = sorted(canonical(row["answer"]) for row in rows)
    return hashlib.sha256(json.dumps(answers).encode()).hexdigest()[:16]


def prepare(source: str | None, folder: Path) -> None:
    """Add splits.

    `source` is None for all presets, a preset's name, a file, a URL or NAME=FILE|URL.
    """
    name, _, place = (source or "").partition("=")
    if not source:
        for name, preset in PRESETS.items():
            _fetch(name, preset.url, folder)
    elif name in PRESETS:
        _fetch(name, place or PRESETS[name].url, folder)
    else:
        _fetch(None, source, folder)


def _fetch(name: str | None, place: str, folder: Path) -> None:
    with scratch_folder(folder, "data") as scratch:
        if place.startswith(("http://", "https://")):
            download(place, file := scratch / "download", "gym prepare math --from FILE")
        elif not (file := Path(place).expanduser().absolute()).is_file():
            raise GymError(
                f"There is no file {file}. Give a file, a URL or one of {', '.join(PRESETS)}."
            )
        rows = _rows(file, place)
        name = _identify_preset(rows, name, place)
        fresh = scratch / f"{name}.jsonl"
        fresh.write_text("".join(json.dumps(row) + "\n" for row in rows))
        fresh.replace(folder / fresh.name)
    print(f"The split {name} is ready in {folder}: {len(rows)} tasks.", file=sys.stderr)


def _identify_preset(rows: list[Row], name: str | None, place: str) -> str:
    """Return which preset the rows are. A split with a benchmark's name must be all of it."""
    for known in [name] if name else PRESETS:
        if PRESETS[known].matches(rows):
            return known
    problem = f"none of {', '.join(PRESETS)}"
    if name:
        size = PRESETS[name].size
        cause = "its answers differ" if len(rows) == size else f"it has {len(rows)} of {size} rows"
        problem = f"not {name}: {cause}. The right file is at {PRESETS[name].url}"
    raise GymError(
        f"{place} is {problem}. Nothing was changed. "
        "For problems of your own, run `gym serve math --data FILE`."
    )


def _rows(file: Path, place: str) -> list[Row]:
    content, rows, number = file.read_bytes(), [], 0
    try:
        records: list[Any] = content.splitlines()
        if content.startswith(b"PAR1"):
            require("pyarrow", "data")
            import pyarrow.parquet

            records = pyarrow.parquet.read_table(file).to_pylist()
        for number, record in enumerate(records, 1):  # noqa: B007
            if isinstance(record, dict) or record.strip():
                rows.append(_row(record if isinstance(record, dict) else json.loads(record)))
    except (ValueError, GymError) as error:
        where = f"{place}, row {number}" if number else place
        raise GymError(
            f"Cannot use {where}: {error!s:.200} (Nothing was changed. The file must be whole, and "
            "JSONL or Parquet.)"
        ) from None
    return rows


def _row(record: object) -> Row:
    cells = {k.lower(): v for k, v in record.items()} if isinstance(record, Mapping) else {}
    prompt, answer = cells.get("problem") or cells.get("question"), cells.get("answer")
    if not isinstance(prompt, str) or not str("" if answer is None else answer).strip():
        raise GymError("it needs a problem or question, and an answer.")
    return {"prompt": prompt, "answer": gold_answer(str(answer))}
