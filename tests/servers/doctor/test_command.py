"""The whole command, as a user runs it."""

import json
import signal
import subprocess

import psutil
import pytest
import typer
from tests.servers.cluster.test_on_ray import run_isolated
from tests.servers.model.conftest import tiny_model, vllm_venv  # noqa: F401
from tests.servers.model.reference import save_tiny_model
from tests.support import COUNTER, GYM, ROOT, clean_environment, eventually, run_gym, running

from forkgym.errors import BadRequest
from forkgym_servers.cli.app import app
from forkgym_servers.doctor.runner import NAMES, examine
from forkgym_servers.doctor.setup_under_test import Options
from forkgym_servers.settings import Settings

OF_A_MODEL = {"replica", "format", "logprobs", "transformers", "rollout", "overflow", "weights"}


def test_it_takes_every_flag_of_serve():
    commands = typer.main.get_command(app).commands
    serve, doctor = ({each.name for each in commands[name].params} for name in ("serve", "doctor"))
    assert serve < doctor


def test_the_manual_lists_every_check():
    page = (ROOT / "docs/reference/doctor.md").read_text()
    listed = " ".join(line.split("|")[1] for line in page.splitlines() if line.startswith("| `"))
    assert listed.replace(",", "").replace("`", "").split() == NAMES


async def test_a_misspelled_check_is_refused():
    with pytest.raises(BadRequest, match="Did you mean 'weights'"):
        await examine([], Settings(), Options(skip=["weight"]), print)


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("transformers", marks=pytest.mark.slow),
        pytest.param("vllm", marks=pytest.mark.integration),
    ],
)
@pytest.mark.timeout(1200)
def test_a_real_engine_passes_and_nothing_is_left(engine, request, tiny_model, tmp_path):  # noqa: F811
    gym = request.getfixturevalue("vllm_venv") / "bin/gym" if engine == "vllm" else GYM
    for name in ("model", "cwd", "tmp"):
        (tmp_path / name).mkdir()
    model = save_tiny_model(tmp_path / "model", tiny_model, "qwen3", head_dim=64)
    flags = ["--engine", engine, "--model", model, "--max-model-len", 256, "--max-episodes", 2]
    variables = {"TMPDIR": tmp_path / "tmp", "GYM_TEMPERATURE": 0.7, "CUDA_VISIBLE_DEVICES": ""}
    where = {"gym": gym, "cwd": tmp_path / "cwd", "env": variables}
    done = run_gym("doctor", COUNTER, *flags, "--port", 0, "--json", **where)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {line["name"] for line in report["checks"] if line["verdict"] == "passed"} > OF_A_MODEL
    assert report["passed"] and report["concurrency"] in (1, 2)
    assert [*tmp_path.glob("cwd/*"), *tmp_path.glob("tmp/*")] == []


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(tiny_model, tmp_path, tmp_path_factory):  # noqa: F811
    def engine_has_started():
        assert process.poll() is None
        family = psutil.Process(process.pid).children(recursive=True)
        return [*tmp_path.glob("*/*/state/logs/*")] and len(family) >= 2 and family

    flags = ["--engine", "transformers", "--model", tiny_model, "--port", "0", "--tasks", "1"]
    containers = tmp_path_factory.mktemp("containers")
    with subprocess.Popen(
        [GYM, "doctor", ROOT / "examples/shell.py", *flags, "--container-dir", containers],
        env=clean_environment({"TMPDIR": tmp_path, "CUDA_VISIBLE_DEVICES": ""}),
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            family = eventually(engine_has_started, seconds=300)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, running(family), [*tmp_path.iterdir()]) == (130, [], [])
    assert [*containers.glob("*")] and [*containers.glob("*/*")] == []


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_on_a_ray_cluster(tiny_model):  # noqa: F811
    run_isolated(ROOT / "tests/servers/doctor/side/on_nodes.py", TINY_MODEL=tiny_model)
