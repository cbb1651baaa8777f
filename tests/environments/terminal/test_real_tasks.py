"""Checks a folder of other people's Harbor tasks, with their own solutions and tests.

Name the folder in HARBOR_TASKS. Terminal-Bench's two base images are replaced by Debian, so that
no registry is needed. HARBOR_CACHE may name a cache for a user who cannot write to the checkout.

These Terminal-Bench 1 tasks are known not to pass. `fix-git` clones a repository in its build, and
so needs the internet. `huarong-dao-solver`, `mixed-integer-programming` and
`parallelize-compute-squares` need more CPU than two busy cores give. `multistep-definite-integral`
looks for its tests in the wrong folder, `openssl-selfsigned-cert` misreads Debian 13's OpenSSL,
and `privilege-escalation` passes with no command run. `cancel-async-tasks` measures elapsed time,
so it may need a second try.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from tests.support import CACHE, GYM, clean_environment, served

from forkgym.client import Client
from forkgym_envs.prompts_and_replies import fenced
from forkgym_envs.terminal.harbor.task_folder import read_task_folder

pytestmark = [pytest.mark.integration, pytest.mark.timeout(3 * 3600)]

FOLDER = os.environ.get("HARBOR_TASKS")
TASKS = sorted(file.parent for file in Path(FOLDER).glob("*/task.toml")) if FOLDER else []
CACHE_DIR = Path(os.environ.get("HARBOR_CACHE", CACHE))
STAND_INS = Path(__file__).with_name("stand_in_images")
ALIASES = {
    "*/python-3-13:*": str(STAND_INS / "python.Dockerfile"),
    "*/ubuntu-24-04:*": str(STAND_INS / "ubuntu.Dockerfile"),
}


def records():
    return set(CACHE_DIR.glob("terminal/oci/records/*"))


@pytest.fixture(scope="module")
def flags():
    data = ("--data", Path(FOLDER).absolute(), "--skip-bad-rows")
    option = ("--option", f"image_aliases={json.dumps(ALIASES)}")
    return "terminal", *data, *option, "--cache-dir", CACHE_DIR


@pytest.fixture(scope="module")
def preparation_log(flags):
    command = [GYM, "prepare", *flags]
    return subprocess.run(command, env=clean_environment(), capture_output=True, text=True).stderr


@pytest.fixture(scope="module")
def client(flags, preparation_log):
    built = records()
    with served(*flags, "--no-model") as service, Client(service.url) as client:
        yield client
    assert records() == built, "An episode needed something that `gym prepare` had not built."


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_a_task_scores_nothing_untouched_and_in_full_when_solved(client, preparation_log, task):
    spec = read_task_folder(task)
    if f"{task.name} is ready." not in preparation_log:
        pytest.fail(preparation_log[preparation_log.find(f"{task.name}: ") :][:3000])
    with client.reset("terminal", task.name) as episode:
        state = episode.step("Done.")
    assert (state.failure, state.reward) == (None, 0), "It was untouched."
    with client.reset("terminal", task.name) as episode:
        state = episode.step(fenced(f"# timeout: 3600\n{spec.solution()}", "bash"))
        shown = state.text
        state = state if state.done else episode.step("Done.")
    assert (state.failure, state.reward) == (None, 1), f"The solution printed: {shown}"
