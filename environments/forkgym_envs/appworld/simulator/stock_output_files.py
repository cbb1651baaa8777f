"""Turns a world into the files that stock AppWorld saves after each step of a task."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import appworld

from forkgym import GymError
from forkgym_envs.appworld import api_call_log, sql_log
from forkgym_envs.appworld.dataset_reader import APPS, DATA_VERSION
from forkgym_envs.appworld.simulator.databases import written_models

# Stock's JSON reader refuses these. SQLite stores the same numbers when given the replacements.
NOT_FINITE = {"NaN": None, "Infinity": "9e999", "-Infinity": "-9e999"}


def files(task_dbs: Path, world: Mapping[str, Any]) -> dict[str, str]:
    """Return each file's text by its path. `task_dbs` is the folder of the task's start state."""
    return {
        **{f"dbs/{app}.jsonl": _changes(task_dbs, world, app) for app in APPS},
        "dbs/model_hashes.json": json.dumps(_table_counters(task_dbs, world)),
        "logs/api_calls.jsonl": _as_text(api_call_log.lines(world)),
        "version/code.txt": appworld.__version__,
        "version/data.txt": DATA_VERSION,
    }


def _changes(task_dbs: Path, world: Mapping[str, Any], app: str) -> str:
    """Return the SQL that leads from the base database to the world's: the task's, then its own."""
    if (whole := task_dbs / f"{app}.db").exists():
        raise GymError(
            f"An experiment holds only changes to the base databases, and {whole} replaces one. "
            f"Give that task an {app}.jsonl instead."
        )
    start = (task_dbs / f"{app}.jsonl").read_bytes().splitlines()
    own = (json.loads(line, parse_constant=NOT_FINITE.get) for line in sql_log.lines(world, app))
    return _as_text([*(line.decode() for line in start if line.strip()), *map(json.dumps, own)])


def _table_counters(task_dbs: Path, world: Mapping[str, Any]) -> dict[str, Counter[str]]:
    """Raise each written table's counter above the task's. An evaluator skips all other tables."""
    file = task_dbs / "model_hashes.json"
    start = json.loads(file.read_bytes()) if file.exists() else {}
    return {app: Counter(start.get(app)) + Counter(written_models(world, app)) for app in APPS}


def _as_text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
