"""TensorBoard, W&B and MLflow, written by a real service and read by their own readers."""

import asyncio
import getpass
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from benchmarks.peers.loopback import is_isolated
from tests.runs.conftest import engine  # noqa: F401
from tests.runs.tagging_engine import version_folder
from tests.servers.cluster.local import local_cluster
from tests.servers.trackers.expected import by_version, mean_of, rounded, series_of
from tests.servers.trackers.side.wandb_server import wandb_server
from tests.support import (
    ROOT,
    TALLY,
    clean_environment,
    eventually,
    metric,
    read_groups,
    run_gym,
    running,
    served,
)
from tests.test_docs import blocks

from forkgym.client import Client

# ruff: noqa: F811
assert is_isolated(), "Run this through test_real_trackers.py."
BIN = Path(os.environ["TRACKERS_VENV"], "bin")
PATIENT = {"GYM_TRACKER_FLUSH_TIMEOUT": 300}
QUIET_READERS = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


@pytest.fixture(autouse=True)
def no_outside_address_is_tried(monkeypatch, tmp_path):
    """The kernel counts every try, name lookups included."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("WANDB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield
    names, values = Path("/proc/self/net/snmp").read_text().splitlines()[:2]
    assert dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"] == "0"


def read_back(tracker, target, folder):
    command = [BIN / "python", Path(__file__).with_name("read_back.py"), tracker, str(target)]
    variables = clean_environment(QUIET_READERS | {"PYTHONPATH": ROOT})
    ((name, run),) = json.loads(subprocess.check_output(command, env=variables, cwd=folder)).items()
    return run | {"name": name}


def all_three(folder):
    """Return each tracker's target for reading, and the flags and variables for writing."""
    targets = {"tensorboard": folder / "boards", "mlflow": f"sqlite:///{folder}/db/mlflow.db"}
    flags = [f"--tracker={name}={target}" for name, target in (targets | {"wandb": "p"}).items()]
    variables = {"WANDB_MODE": "offline", "WANDB_DIR": folder, "WANDB_RUN_ID": "the-trainers"}
    return targets | {"wandb": folder}, flags, variables | PATIENT


def train(gym, run_id, folder, versions):
    """Take a batch of three groups before each of these weight versions."""
    for version in versions:
        eventually(lambda v=version: gym.run(run_id).status()["groups_done"] >= 3 * v, 300)
        gym.update_weights(version, version_folder(folder, version))


def crash_and_resume(engine, folder, flags, variables, has_first_version):
    """Train for four batches, with a kill -9 once the trackers have a part. Return the groups."""
    flags = [TALLY, "--model-url", engine.url, "--state-dir", folder / "state", *flags]
    flags += ["--tracker-interval", 5, "--transcript-interval", 6]
    with served(*flags, gym=BIN / "gym", env=variables) as service, Client(service.url) as gym:
        run = gym.start_run("tally", group_size=3, groups_per_version=3, max_staleness=1)
        train(gym, run.id, folder, [1, 2])
        eventually(has_first_version, 400)
        family = service.descendants()
        service.process.kill()
    eventually(lambda: not running(family))
    with served(*flags, gym=BIN / "gym", env=variables) as service, Client(service.url) as gym:
        train(gym, run.id, folder, [3])
        groups = list(gym.run(run.id).groups(include_stale=True))
        eventually(lambda: not list(folder.glob("state/trackers/*.unsent-*")), 400)
        assert "The tracker" not in service.output()
    assert len(groups) == 12
    return groups


def check(series, groups):
    assert rounded(series["by_version/tally/train/mean_reward"]) == rounded(by_version(groups))
    assert rounded(series["by_version/tally/train/groups"]) == by_version(groups, len)
    assert rounded(series["by_groups/tally/train/groups"]) == [(5, 5), (10, 5), (12, 2)]
    assert len(series["by_groups/tally/train/transcript"]) == 2


async def test_every_tracker_has_each_point_once_after_a_kill(engine, tmp_path):
    targets, flags, variables = all_three(tmp_path)

    def has_first_version():
        patterns = "boards/*/events.*", "wandb/offline-run-*/*.wandb", "db/mlflow.db"
        return all(
            any(b"by_version/tally" in file.read_bytes() for file in tmp_path.glob(pattern))
            for pattern in patterns
        )

    groups = await asyncio.to_thread(
        crash_and_resume, engine, tmp_path, flags, variables, has_first_version
    )
    runs = {name: read_back(name, target, tmp_path) for name, target in targets.items()}
    for run in runs.values():
        assert (run["name"], run["group_size"]) == (f"tally-{groups[0]['run_id']}", 3)
        check(run["series"], groups)
        assert run["series"].keys() == runs["mlflow"]["series"].keys()
        assert all("[assistant]" in t for _, t in run["series"]["by_groups/tally/train/transcript"])
    assert runs["mlflow"]["status"] == "FINISHED"
    assert runs["mlflow"]["tags"] == ["forkgym.points", "forkgym.run_id", "mlflow.runName"]
    assert not {"telemetry", "environment", "stats", "output_raw"} & {*runs["wandb"]["kinds"]}


async def test_a_wandb_server_gets_one_run_and_nothing_else(engine, tmp_path):
    with wandb_server() as server:
        variables = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40, "WANDB_DIR": tmp_path}

        def has_first_version():
            return any("by_version/tally" in body for _, body in server.received)

        flags = ["--tracker", "wandb=team/sums"]
        groups = await asyncio.to_thread(
            crash_and_resume, engine, tmp_path, flags, variables, has_first_version
        )
    run_id = groups[0]["run_id"]
    assert list(server.runs) == [run_id]
    check(series_of(server.rows(run_id)), groups)
    logs = [file.read_text() for file in tmp_path.glob("wandb/run-*/logs/debug-internal.log")]
    assert len(logs) == 2 and "ignoring partial history" not in "".join(logs)
    paths = {path for path, _ in server.received if not path.startswith("/upload/media/html/")}
    files = {"/upload/config.yaml", "/upload/wandb-summary.json"}
    assert paths == {"/graphql", f"/files/team/sums/{run_id}/file_stream", *files}
    sent = "".join(body for _, body in server.received)
    for private in (socket.gethostname(), getpass.getuser()):
        assert f'"{private}' not in sent
    for private in (str(ROOT), str(tmp_path), "linux", "wandb-events.jsonl", "output.log"):
        assert private not in sent


def test_the_guide(tmp_path):
    variables = clean_environment(PATIENT | {"PATH": f"{BIN}:{os.environ['PATH']}"})
    script = "".join(blocks("docs/guides/trackers.md", "bash"))
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=variables, check=True)
    series = read_back("tensorboard", tmp_path / "boards", tmp_path)["series"]
    assert series["by_groups/game/train/mean_reward"] == [[4, 1], [8, 1], [12, 1]]
    assert series["by_version/game/train/pass_rate"] == [[0, 1]]


async def test_on_a_cluster(engine, tmp_path):
    def collect(cluster):
        flags = [TALLY, "--model-url", engine.url, "--ray", cluster.address]
        flags += ["--tracker", f"tensorboard={tmp_path}/boards"]
        where = {"gym": BIN / "gym", "env": cluster.variables | PATIENT}
        with served(*flags, "--state-dir", tmp_path / "state", **where) as service:
            asked = ["--url", service.url, "--group-size", 3, "--out", tmp_path / "out"]
            assert run_gym("rollout", "tally", *asked).returncode == 0
            eventually(lambda: not list(tmp_path.glob("state/trackers/*.unsent-*")), 400)
            return metric(service, "reward_sum", key="mean_reward")

    with local_cluster(BIN / "python") as cluster:
        cluster.add()
        total = await asyncio.to_thread(collect, cluster)
    groups = read_groups(tmp_path / "out")
    series = read_back("tensorboard", tmp_path / "boards", tmp_path)["series"]
    assert rounded(series["by_version/tally/train/mean_reward"]) == rounded(by_version(groups))
    assert len(series["by_groups/tally/train/transcript"]) == 1
    assert total == pytest.approx(12 * mean_of(groups))
