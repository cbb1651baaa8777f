"""Runs the tests with the trackers' own libraries in a network namespace that has no way out."""

import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.peers.loopback import isolated
from tests import venvs
from tests.support import ROOT, clean_environment

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize(
    "test",
    [
        pytest.param("test_every_tracker_has_each_point_once_after_a_kill", marks=pytest.mark.slow),
        pytest.param("test_the_guide", marks=pytest.mark.slow),
        pytest.param("test_a_wandb_server_gets_one_run_and_nothing_else", marks=pytest.mark.slow),
        pytest.param("test_on_a_cluster", marks=pytest.mark.integration),
    ],
)
def test_with_real_trackers(test):
    file = Path(__file__).with_name("side") / "with_real_trackers.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run(
        isolated([*command, f"{file}::{test}"]),
        env=clean_environment({"TRACKERS_VENV": venvs.trackers()}),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
