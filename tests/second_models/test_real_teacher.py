"""SmolLM2-360M teaches SmolLM2-135M, against a recomputation by stock transformers."""

import shlex

import pytest
from benchmarks.teacher import differences, sample
from tests.support import read_groups, run_gym
from tests.test_docs import blocks

pytestmark = pytest.mark.timeout(1800)


def check(rollouts):
    assert [len(rollout["turns"]) > 1 for rollout in rollouts] == [True, True]
    assert max(differences(rollouts)) < 1e-3


@pytest.mark.slow
def test_the_guides_command_gives_the_logprobs_of_stock_transformers(tmp_path):
    (command,) = blocks("docs/guides/distillation.md", "sh")
    done = run_gym(*shlex.split(command.replace("\\\n", ""))[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    check(read_groups(tmp_path / "taught.jsonl")[0]["rollouts"])


@pytest.mark.integration
def test_a_real_vllm_gives_them_too():
    check(sample("vllm", limit=1, group_size=2, max_tokens=8))
