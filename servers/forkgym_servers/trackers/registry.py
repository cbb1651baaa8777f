"""Lists the trackers by name, and reads the values of `--tracker`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from forkgym.errors import GymError
from forkgym_servers.trackers.mlflow_tracker import MlflowTracker
from forkgym_servers.trackers.protocol import Tracker
from forkgym_servers.trackers.tensorboard_tracker import TensorBoardTracker
from forkgym_servers.trackers.wandb_tracker import WandbTracker

TRACKERS: dict[str, type[Tracker]] = {
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
    "mlflow": MlflowTracker,
}


class Destination(NamedTuple):
    """Names a tracker, and the folder, project or server in it."""

    name: str
    target: str

    def __str__(self) -> str:
        return f"{self.name}={self.target}"

    @classmethod
    def parse(cls, text: str) -> Destination:
        """Read `NAME=TARGET`, or raise `ValueError`."""
        name, _, target = text.partition("=")
        if name not in TRACKERS or not target:
            raise ValueError(
                "Must be tensorboard=FOLDER, wandb=PROJECT, mlflow=URL or mlflow=sqlite:///FILE"
            )
        return cls(name, TRACKERS[name].checked_target(target))


def installed_destinations(texts: Sequence[str]) -> list[Destination]:
    """Read the values of `--tracker` without repeats, and refuse one that can never work."""
    destinations = list(dict.fromkeys(map(Destination.parse, texts)))
    for name, target in destinations:
        if folder := TRACKERS[name].local_folder(target):
            _require_writable(name, folder)
        library = TRACKERS[name].library
        # W&B's own folder of runs would pass for a package without a file.
        if not ((spec := importlib.util.find_spec(library)) and spec.origin):
            raise GymError(
                f"--tracker {name} needs the package {library}. In forkgym's folder, run: "
                f"pip install '.[{library}]'"
            )
    return destinations


def _require_writable(name: str, folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        why = "is not writable" if nearest.is_dir() else "is a file"
        raise GymError(
            f"--tracker {name} cannot write in {folder}, because {nearest} {why}. Choose "
            "another folder."
        )
