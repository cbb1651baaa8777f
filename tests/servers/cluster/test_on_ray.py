"""Runs the tests in side/ in a network namespace that has no way out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.peers.loopback import isolated
from tests.servers.model.conftest import tiny_model, vllm_venv  # noqa: F401
from tests.support import ROOT, clean_environment, run_gym

pytestmark = pytest.mark.timeout(1200)
needs_tun = pytest.mark.skipif(
    not os.access("/dev/net/tun", os.R_OK | os.W_OK), reason="The hosts' links are TUN devices."
)


def run_isolated(name, **variables):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("side") / name]
    done = subprocess.run(
        isolated([*command, "--tb=short", "-p", "no:cacheprovider"]),
        env=clean_environment(variables),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]


@pytest.mark.slow
def test_episodes_and_runs_on_nodes_that_come_and_go(appworld_service):
    run_isolated("on_nodes.py")


@pytest.mark.slow
@needs_tun
def test_training_across_three_hosts_with_delay_and_a_partition():
    run_isolated("across_hosts.py")


@pytest.mark.integration
@pytest.mark.timeout(3600)
@needs_tun
def test_training_through_every_kind_of_partition():
    run_isolated("with_partitions.py")


@pytest.mark.integration
def test_second_models_on_a_cluster():
    run_isolated("with_second_models.py")


@pytest.mark.integration
def test_a_hosted_model_on_a_cluster():
    run_isolated("with_hosted_model.py")


@pytest.mark.integration
def test_credit_on_a_cluster():
    run_isolated("with_credit.py")


@pytest.mark.integration
def test_evaluations_on_a_cluster():
    run_isolated("with_evaluations.py")


@pytest.mark.integration
def test_prefixes_on_a_cluster():
    run_isolated("with_prefixes.py")


@pytest.mark.integration
def test_shaping_and_a_teacher_on_a_cluster():
    run_isolated("with_teacher.py")


@pytest.mark.integration
def test_subagents_on_a_cluster():
    run_isolated("with_subagents.py")


@pytest.mark.integration
def test_terminal_on_a_cluster():
    assert run_gym("prepare", "terminal").returncode == 0  # The cluster has no network.
    run_isolated("with_terminal.py")


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("transformers", marks=pytest.mark.slow),
        pytest.param("vllm", marks=pytest.mark.integration),
    ],
)
def test_replicas_on_the_clusters_gpus(engine, request, tiny_model):  # noqa: F811
    venv = request.getfixturevalue("vllm_venv") if engine == "vllm" else sys.prefix
    run_isolated("with_engines.py", ENGINE=engine, ENGINE_VENV=venv, TINY_MODEL=tiny_model)


@pytest.mark.integration
@pytest.mark.parametrize(("engine", "kind"), [("transformers", "qwen3_vl"), ("vllm", "idefics3")])
def test_images_on_a_cluster(engine, kind, request):
    venv = request.getfixturevalue("vllm_venv") if engine == "vllm" else sys.prefix
    run_isolated("with_images.py", ENGINE=engine, ENGINE_VENV=venv, KIND=kind)
