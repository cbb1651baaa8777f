"""Resolves what the user typed after --data to the files of each split."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from forkgym.data.file_and_row_types import ARROW, CSV, JSON, File, extra
from forkgym.data.image_cells import FILE_NAME
from forkgym.data.task_folders import find_task_folders
from forkgym.errors import BadRequest, GymError, NotFound, suggest

HUB = "hf:"
DEFAULT_SPLIT = "train"
TABLES = (*JSON, *CSV, *ARROW, ".xlsx", ".xls", ".ods")
METADATA = ("config.json", "dataset_info.json", "dataset_infos.json")
NAME_THE_FILES = "Give each file that you want as --data SPLIT=FILE."
CARD_NAMES_FILES = re.compile(rb"^[ -]*data_(files|dir):", re.M)


def files_by_split(specs: Sequence[str], task_markers: Sequence[str] = ()) -> dict[str, list[File]]:
    """Return each split's files. A spec is `[SPLIT=]SOURCE`, and a split may have several.

    A folder that holds one of `task_markers` is a task, and a tree of them counts as one file.
    """
    splits: dict[str, list[File]] = {}
    for spec in specs:
        named = None if _exists(spec) else re.fullmatch(r"([\w.-]+)=(.+)", spec)
        split, source = (named[1], named[2]) if named else (None, spec)
        if folders := find_task_folders(Path(source).expanduser(), task_markers):
            offered = {DEFAULT_SPLIT: [File(source, task_folders=folders)]}
        else:
            offered = _splits_in_source(source)
        if split:
            only = next(iter(offered)) if len(offered) == 1 else split
            offered = {split: _pick(offered, only, source)}
        for name, files in offered.items():
            splits.setdefault(name, []).extend(files)
    return splits


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _splits_in_source(source: str) -> dict[str, list[File]]:
    if os.path.isdir(os.path.expanduser(source)):
        return _dataset(source, None)
    if _exists(source):
        return {DEFAULT_SPLIT: [File(source)]}
    # A hub name is never guessed, so that a mistyped path contacts no server.
    if not source.startswith(HUB):
        raise NotFound(
            f"There is no file {source} for --data. Check the path; a dataset on the Hugging Face "
            f"hub is written {HUB}OWNER/NAME."
        )
    if not (parts := re.fullmatch(r"([^:]+)(?::([^:]*)(?::([^:]+))?)?", source[len(HUB) :])):
        raise BadRequest(f"{source} must have the form {HUB}OWNER/NAME[:CONFIG[:SPLIT]].")
    name, config, split = parts.groups()
    offered = _dataset(name, config or None)
    return {split: _pick(offered, split, source)} if split else offered


def _pick(offered: dict[str, list[File]], split: str, source: str) -> list[File]:
    if split not in offered:
        raise NotFound(f"{source} has no split {split!r}. {suggest(split, offered)}")
    return offered[split]


def _dataset(name: str, config: str | None) -> dict[str, list[File]]:
    """Find a dataset's files with `datasets`. Its readers are not used: they turn "025" into 25."""
    datasets = _disable_extra_requests(extra("datasets", f"the dataset {name}"))
    folder = Path(name).expanduser()
    is_saved = (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()
    if is_guessed := folder.is_dir() and not is_saved and not _has_card(folder):
        _check_one_format(folder)
    with _translate_dataset_errors(name):
        if is_saved:
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
            parts = saved if isinstance(saved, dict) else {DEFAULT_SPLIT: saved}
            found = {s: [file["filename"] for file in p.cache_files] for s, p in parts.items()}
        else:
            where = str(folder.resolve()) if folder.is_dir() else name
            found = datasets.load_dataset_builder(where, config).config.data_files
            if not found:  # The library has fallen back on data that it converted earlier.
                raise ConnectionError("the hub cannot be reached")
    if is_guessed:
        _check_all_read(folder, {Path(url).resolve() for urls in found.values() for url in urls})

    def file(url: str) -> File:
        if "://" in url:
            return File(url, functools.partial(_download, datasets, url))
        return File(url, root=folder.resolve() if folder.is_dir() else None)

    def files(urls: Sequence[str]) -> list[File]:
        """Leave out an image folder's images, which the rows of its metadata file name."""
        every = [file(url) for url in urls]
        return [each for each in every if not FILE_NAME.fullmatch(each.name)] or every

    order = sorted(found, key=lambda split: split != DEFAULT_SPLIT)
    return {str(split): files(found[split]) for split in order}


def _has_card(folder: Path) -> bool:
    """Return whether a README says which files are the data, so that others are left out on
    purpose.
    """
    card = folder / "README.md"
    return card.is_file() and bool(CARD_NAMES_FILES.search(card.read_bytes()))


def _tables(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if File(path.name).suffix in TABLES
        and path.name not in METADATA
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        and path.is_file()
    ]


def _check_one_format(folder: Path) -> None:
    formats = {File(path.name).suffix: path.relative_to(folder) for path in _tables(folder)}
    if len(formats) > 1:
        raise BadRequest(
            f"{folder} has files of several formats, such as "
            f"{' and '.join(map(str, formats.values()))}. {NAME_THE_FILES}"
        )


def _check_all_read(folder: Path, read: set[Path]) -> None:
    if left := [str(p.relative_to(folder)) for p in _tables(folder) if p.resolve() not in read]:
        raise BadRequest(
            f"In {folder}, it is not clear which split these belong to: {', '.join(left):.200}. "
            f"{NAME_THE_FILES}"
        )


def _disable_extra_requests(datasets: Any) -> Any:
    """Turn off the library's usage count and dataset viewer, which contact other servers."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    return datasets


def _download(datasets: Any, url: str) -> Path:
    with _translate_dataset_errors(url):
        return Path(datasets.DownloadManager().download(url))


@contextlib.contextmanager
def _translate_dataset_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library passes on whatever its own dependencies raise.
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        raise GymError(
            f"Cannot open the dataset {name} ({cause or type(error).__name__:.400}). Check the "
            f"name, choose a config with {HUB}NAME:CONFIG, set HF_TOKEN if it is gated, or give "
            "a file."
        ) from None
