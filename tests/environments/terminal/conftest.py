import json

import pytest
from tests.environments.terminal.cheats import TASKS
from tests.environments.terminal.task_folders import write_task
from tests.support import CACHE, served

from forkgym.client import Client
from forkgym_envs.terminal.starter_tasks import written_out


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    """A client of the starter split, and of its Harbor tasks as `own` and, unprotected, `open`."""
    folder = tmp_path_factory.mktemp("tasks")
    for name, files in TASKS.items():
        write_task(folder / name, files)
    (folder / "starter").symlink_to(written_out(CACHE / "terminal") / "harbor")
    config = {"own": {"data": str(folder)}, "open": {"data": str(folder)}}
    config["open"]["options"] = {"editable": ["/*"]}
    (file := folder / "gym.yaml").write_text(json.dumps({"envs": config}))
    envs = ("terminal", "own=terminal", "open=terminal")
    with served(*envs, "--no-model", "--config", file) as it, Client(it.url) as gym:
        yield gym
