"""Two steps of the example trainer, on the real model."""

import csv
import subprocess
import sys

import pytest
import yaml
from tests.support import ROOT, clean_environment, served

from forkgym.client import Client

pytestmark = pytest.mark.slow


def test_two_steps_train_on_the_stream_and_serve_their_weights(tmp_path):
    config = yaml.safe_load((ROOT / "examples/sums.yaml").read_text())
    # Many replies have a digit somewhere, so that even these few groups differ in reward.
    config["envs"]["reasoning_gym"]["options"] |= {"eval_size": 4, "answer_pattern": r"(\d+)"}
    (file := tmp_path / "sums.yaml").write_text(yaml.safe_dump(config))
    threads = {"OMP_NUM_THREADS": 1}
    with served("reasoning_gym", "--config", file, env=threads) as service:
        command = [sys.executable, ROOT / "examples/train_grpo.py", "reasoning_gym"]
        command += ["--url", service.url, "--steps", "2", "--groups", "2", "--out", tmp_path]
        subprocess.run(command, check=True, env=clean_environment(threads))
        gym = Client(service.url)
        training, before, after = gym.runs()
        groups = list(gym.run(training["run_id"]).groups(include_stale=True))
        evaluations = gym.run(training["run_id"]).evaluations().values()
        assert [each["sampled_versions"] for each in evaluations] == [[8], [10]]
        assert gym.policy_version() == 10
    assert (training["status"], training["consumers"]) == ("done", {"trainer": 4})
    assert (training["dropped"], before["policy_version"], after["policy_version"]) == ({}, 8, 10)
    assert any(rollout["advantage"] for group in groups for rollout in group["rollouts"])

    curve = list(csv.DictReader((tmp_path / "curve.csv").read_text().splitlines()))
    assert [row["step"] for row in curve if row["held_out"]] == ["0", "2"]
    assert float(curve[1]["logprob_error"]) == pytest.approx(1, abs=0.002)  # It is on-policy.
    assert float(curve[2]["logprob_error"]) > 1.002  # Sampled before the first step.
    assert [folder.name for folder in tmp_path.glob("version-*")] == ["version-10"]
