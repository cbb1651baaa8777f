"""Lists the starter tasks, and writes them out in the formats that users bring.

In the package, the tasks share one Dockerfile and one test script. They are copied into the cache
as whole Harbor folders, and as rows in SWE-bench's format.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from forkgym import Task
from forkgym_envs.terminal.swe.rows import essential_columns, read_row

STARTER = Path(__file__).with_name("starter")
SHELL_TASKS, REPOSITORY_TASKS = STARTER / "shell", STARTER / "cachetools"
BYTECODE = shutil.ignore_patterns("__pycache__")


def tasks() -> list[Task]:
    prompts = {
        folder.name: (folder / "instruction.md").read_text().strip()
        for folder in sorted(SHELL_TASKS.iterdir())
    }
    prompts |= {name: read_row(row).instruction for name, row in _rows(Path("/")).items()}
    return [Task(name, {"prompt": text}, {"starter": _version()}) for name, text in prompts.items()]


def source_of(name: str, cache_dir: Path) -> dict[str, str]:
    """Return what `Task.private` would hold if the task had come from `--data`."""
    folder = written_out(cache_dir)
    if (folder / "harbor" / name).is_dir():
        return {"folder": str(folder / "harbor" / name)}
    return {"row": json.dumps(_rows(folder / "cachetools")[name])}


def written_out(cache_dir: Path) -> Path:
    """Return a folder with the Harbor tasks in `harbor`, and the rows' image in `cachetools`."""
    target = cache_dir.absolute() / f"starter-{_version()}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".incomplete-") as scratch:
            whole = Path(scratch, "starter")
            for task in SHELL_TASKS.iterdir():
                folder = whole / "harbor" / task.name
                shutil.copytree(STARTER / "shared", folder, ignore=BYTECODE)
                shutil.copytree(task, folder, ignore=BYTECODE, dirs_exist_ok=True)
            for source in (STARTER / "shared/environment", REPOSITORY_TASKS / "environment"):
                shutil.copytree(source, whole / "cachetools", ignore=BYTECODE, dirs_exist_ok=True)
            try:
                os.rename(whole, target)
            except OSError:
                if not target.exists():  # Otherwise another process was faster.
                    raise
    return target


@functools.cache
def _version() -> str:
    digest = hashlib.sha256()
    for path in sorted(STARTER.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(f"{path.relative_to(STARTER)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def _rows(image: Path) -> dict[str, dict[str, Any]]:
    """Return the repository's tasks. Each adds one file of tests, all of which must then pass."""
    rows = {}
    visible = (REPOSITORY_TASKS / "environment/test_caches.py").read_text()
    for name, row in tomllib.loads((REPOSITORY_TASKS / "rows.toml").read_text()).items():
        file = row.pop("hidden_tests")
        source = (REPOSITORY_TASKS / file).read_text()
        lines = source.splitlines(keepends=True)
        header = f"--- /dev/null\n+++ b/tests/{file}\n@@ -0,0 +1,{len(lines)} @@\n"
        rows[name] = essential_columns(
            row
            | {
                "instance_id": name,
                "image": str(image),
                "base_commit": name,
                "test_cmd": "python3 -m pytest -rA",
                "test_patch": header + "".join(f"+{line}" for line in lines),
                "FAIL_TO_PASS": _test_names(file, source),
                "PASS_TO_PASS": _test_names("test_caches.py", visible),
            }
        )
    return rows


def _test_names(file: str, source: str) -> list[str]:
    return [f"tests/{file}::{name}" for name in re.findall(r"^def (test_\w+)", source, re.M)]
