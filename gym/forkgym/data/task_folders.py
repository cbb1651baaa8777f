"""Finds the tasks of a dataset that has a folder for each task, and presents them as rows."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from forkgym.data.file_and_row_types import File, Row


def find_task_folders(source: Path, markers: Sequence[str]) -> tuple[Path, ...]:
    """Return the folders in `source` that hold one of `markers`, in the order of their paths.

    A task's own subfolders are not searched. `source` may be one task, or its marker.
    """
    if source.name in markers and source.is_file():
        source = source.parent
    found, visited = [], set()
    for folder, subfolders, files in (
        os.walk(source.absolute(), followlinks=True) if markers else ()
    ):
        is_new = (real := os.path.realpath(folder)) not in visited
        visited.add(real)
        if is_task := is_new and any(marker in files for marker in markers):
            found.append(Path(os.path.normpath(folder)))
        searched = subfolders if is_new and not is_task else []
        subfolders[:] = sorted(name for name in searched if not name.startswith((".", "__")))
    return tuple(found)


def folder_rows(file: File) -> Iterator[Row]:
    """Yield a row for each task. Its id is the folder's name, or its path if the name recurs."""
    root = os.path.commonpath([folder.parent for folder in file.task_folders])
    names = Counter(folder.name for folder in file.task_folders)
    for folder in file.task_folders:
        path = os.path.relpath(folder, root)
        task_id = folder.name if names[folder.name] == 1 else path.replace("/", "__")
        yield Row(f"task {path}", {"id": task_id, "folder": str(folder)})
