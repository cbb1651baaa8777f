"""Compares our reading of Harbor's format with the package `harbor` itself."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from tests import installs
from tests.environments.terminal.task_folders import write_task

from forkgym import GymError
from forkgym_envs.terminal.harbor.task_folder import read_task_folder
from forkgym_envs.terminal.starter_tasks import written_out

pytestmark = pytest.mark.integration

# Harbor asks for Python 3.12, but its models need only `typing.override` of that version.
ASK_HARBOR = """
import json, pathlib, sys, typing
typing.override = lambda method: method
from harbor.models.task import config
from harbor.models.task.task import Task

sections = {
    "": config.TaskConfig, "agent.": config.AgentConfig, "verifier.": config.VerifierConfig,
    "environment.": config.EnvironmentConfig, "solution.": config.SolutionConfig,
    "environment.healthcheck.": config.HealthcheckConfig, "artifacts.": config.ArtifactConfig,
}
keys = [prefix + name for prefix, model in sections.items() for name in model.model_fields]
tasks = {}
for folder in sys.argv[1:]:
    task = Task(folder)
    limits = {name: getattr(task.config.environment, name) for name in ("cpus", "memory_mb")}
    tasks[folder] = [
        task.instruction.strip(), task.config.agent.timeout_sec, task.config.verifier.timeout_sec,
        task.config.agent.user, {name: value for name, value in limits.items() if value},
    ]
print(json.dumps({"keys": keys, "tasks": tasks}))
"""


@pytest.fixture(scope="module")
def harbor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harbor")
    packages = ("harbor==0.26.0", "toml==0.10.2", "pathspec==0.12.1")
    target = ("--target", folder / "side", "--python-version", "3.12", "--no-deps")
    installs.install(sys.executable, *target, *packages)
    old_style = {
        "instruction.md": "# a canary\n<!-- canary too -->\n\n# Title\nGo.\n",
        "task.toml": 'version = "1.0"\n[agent]\nuser = "ann"\n'
        '[environment]\nmemory = "1.5G"\ncpus = 2',
    }
    tasks = [*(written_out(folder) / "harbor").iterdir(), write_task(folder / "old", old_style)]
    command = [sys.executable, "-c", ASK_HARBOR, *tasks]
    return json.loads(subprocess.check_output(command, env={"PYTHONPATH": str(folder / "side")}))


def test_harbor_reads_tasks_as_we_do(harbor):
    assert len(harbor["tasks"]) == 12
    for folder, theirs in harbor["tasks"].items():
        ours = read_task_folder(Path(folder))
        limits = {key: value for key, value in ours.container.limits.items() if key != "disk_mb"}
        seconds = ours.seconds, ours.verifier.seconds
        assert [ours.instruction, *seconds, ours.container.user, limits] == theirs


def test_every_setting_of_harbors_is_read_refused_or_known_to_be_irrelevant(
    harbor, tmp_path, caplog
):
    for key in [*harbor["keys"], "agent.invented"]:
        lines = {
            "artifacts": f'artifacts = [{{source = "/a", {key.partition(".")[2]} = "x"}}]',
            "environment.healthcheck": f'environment.healthcheck.command = "true"\n{key} = "1"',
        }
        config = lines.get(key.rpartition(".")[0], f'{key} = "1"')
        with contextlib.suppress(GymError):
            read_task_folder(write_task(tmp_path / key, {"task.toml": config}))
    assert [record.args for record in caplog.records] == [("agent.invented",)]
