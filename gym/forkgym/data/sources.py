"""From what the user typed after --data to each split's files."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from forkgym.data.files import File, extra
from forkgym.errors import BadRequest, GymError, NotFound, suggest

HUB = "hf:"
DEFAULT_SPLIT = "train"


def files_by_split(specs: Sequence[str]) -> dict[str, list[File]]:
    """Each spec is `[SPLIT=]SOURCE`. Several for one split are joined."""
    splits: dict[str, list[File]] = {}
    for spec in specs:
        named = None if _exists(spec) else re.fullmatch(r"([\w.-]+)=(.+)", spec)
        split, source = (named[1], named[2]) if named else (None, spec)
        offered = _offered(source)
        if split:
            only = next(iter(offered)) if len(offered) == 1 else split
            offered = {split: _pick(offered, only, source)}
        for name, files in offered.items():
            splits.setdefault(name, []).extend(files)
    return splits


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _offered(source: str) -> dict[str, list[File]]:
    if os.path.isdir(os.path.expanduser(source)):
        return _dataset(source, None)
    if _exists(source):
        return {DEFAULT_SPLIT: [File(source)]}
    if not source.startswith(HUB):  # Never guessed, so that a mistyped path asks no server.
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
    """`datasets` only finds the files. Its readers would turn "025" into 25."""
    datasets = _quiet(extra("datasets", f"the dataset {name}"))
    folder = Path(name).expanduser()
    with _explained(name):
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
            parts = saved if isinstance(saved, dict) else {DEFAULT_SPLIT: saved}
            found = {s: [file["filename"] for file in p.cache_files] for s, p in parts.items()}
        else:
            where = str(folder.resolve()) if folder.is_dir() else name
            found = datasets.load_dataset_builder(where, config).config.data_files
            if not found:  # It has fallen back on what it converted earlier.
                raise ConnectionError("the hub cannot be reached")

    def file(url: str) -> File:
        return File(url, functools.partial(_download, datasets, url) if "://" in url else None)

    order = sorted(found, key=lambda split: split != DEFAULT_SPLIT)
    return {str(split): [file(url) for url in found[split]] for split in order}


def _quiet(datasets: Any) -> Any:
    """Turn off its usage count and its calls to the dataset viewer, which are other servers."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    return datasets


def _download(datasets: Any, url: str) -> Path:
    with _explained(url):
        return Path(datasets.DownloadManager().download(url))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library passes on whatever its own dependencies raise.
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        raise GymError(
            f"Cannot open the dataset {name} ({cause or type(error).__name__:.400}). Check the "
            f"name, choose a config with {HUB}NAME:CONFIG, set HF_TOKEN if it is gated, or give "
            "a file."
        ) from None
