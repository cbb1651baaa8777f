"""Defines the file and row types that the readers of all formats share."""

from __future__ import annotations

import functools
import gzip
import importlib
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from forkgym.errors import BadRequest, GymError

JSON, CSV, ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")


class Row(NamedTuple):
    """Holds one row of a file.

    `spelled` gives the values again, with each number as the text that the file has for it. An
    `untyped` row comes from CSV, where a list or a missing value is text too.
    """

    place: str
    values: dict[str, Any]
    spelled: Callable[[], dict[str, Any]] | None = None
    untyped: bool = False


class BrokenRow(NamedTuple):
    """Stands for an unreadable row in a file whose other rows can be read."""

    place: str
    problem: str


class BadFile(BadRequest):
    """Reports a fault that shows in one row, but that leaving out rows would not fix."""


@dataclass(frozen=True)
class File:
    """Holds a data file. `name` is shown to the user, and `fetch` downloads a remote file."""

    name: str
    fetch: Callable[[], Path] | None = None
    root: Path | None = None
    """The dataset's folder, if the user named one. Rows may name the images in it."""
    task_folders: tuple[Path, ...] = ()
    """If this is a tree of folders that are one task each, these are the folders."""

    @functools.cached_property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    def path(self) -> Path:
        return self.fetch() if self.fetch else Path(self.name).expanduser()

    def text(self) -> str:
        """Return the whole file, with every line ending as a line feed."""
        try:
            raw = self.path().read_bytes()
            if self.name.lower().endswith(".gz"):
                raw = gzip.decompress(raw)
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise BadRequest(f"Cannot read {self.name}: {cause}. Check the file.") from None
        try:
            text = raw.decode(json.detect_encoding(raw))
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            line = before.count("\n") + 1
            raise self.error(
                f"line {line}", "This is not UTF-8 or UTF-16 text. Save the file as UTF-8."
            ) from None
        del raw
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def error(self, place: str, problem: str) -> GymError:
        return BadRequest(f"{self.name}, {place}: {problem}", code="invalid_data")


def extra(module: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GymError(
            f"Reading {needed_for} needs {module.partition('.')[0]} ({error}). "
            "In forkgym's folder, run: pip install '.[data]'"
        ) from None
