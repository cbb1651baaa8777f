"""Stands in for W&B's library, and is down or hung while WANDB_DIR has a file of that name."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(os.environ["WANDB_DIR"])
Settings = dict


def Html(text, **_):
    return text


def setup():
    return SimpleNamespace(settings=SimpleNamespace(mode="online"))


def _reach_server():
    while (FOLDER / "hung").exists():
        (FOLDER / "pid").write_text(str(os.getpid()))
        time.sleep(600)
    if (FOLDER / "down").exists():
        raise ConnectionError("The server is down.")


class Run:
    def __init__(self, project, id, **_):
        _reach_server()
        self._file = FOLDER / f"{project}-{id}.jsonl"
        self._file.touch()
        self.step = len(self._file.read_text().splitlines())

    def define_metric(self, *_, **__):
        pass

    def log(self, row, commit, step=None):
        _reach_server()
        if not commit:
            return
        with self._file.open("a") as file:
            file.write(json.dumps(row | {"_step": step}) + "\n")

    def finish(self, exit_code):
        _reach_server()
        self._file.with_suffix(".finished").touch()


init = Run
