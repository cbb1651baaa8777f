"""Hashes a user's Python file together with the code beside it that it can run.

Imports are read from the source, and not from `sys.modules`, because a grader may be imported only
when it is first needed, and each process has imported different modules.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path


def source_digest(file: Path | None) -> str:
    """Hash the file, its package if it is in one, and the neighbours that those import."""
    sources: dict[Path, bytes] = {}
    if file and file.is_file():
        is_in_package = file.with_name("__init__.py").exists()
        pending = [*file.parent.rglob("*.py")] if is_in_package else [file]
        while pending:
            if (path := pending.pop()) not in sources and path.is_file():
                sources[path] = path.read_bytes()
                pending += _imported_files(path, sources[path], file.parent)
    return hashlib.sha256(b"".join(sources[path] for path in sorted(sources))).hexdigest()


def _imported_files(file: Path, source: bytes, folder: Path) -> Iterator[Path]:
    """Yield the paths that the file's imports could name, if `folder` is on `sys.path`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # It cannot be run, so it imports nothing.
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        start, module = folder, ""
        if isinstance(node, ast.ImportFrom):
            module = node.module or ""
            if node.level:
                start = file.parents[: node.level][-1]
        for alias in node.names:
            path = start
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                yield path / f"{part}.py"
                path /= part
                yield path / "__init__.py"
