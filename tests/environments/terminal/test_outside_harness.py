"""Lets the real mini-swe-agent, with the manual's recipe, work in an episode's container."""

import pytest
from tests import venvs
from tests.environments.terminal.task_folders import SOLVE, small_image_option, write_task
from tests.harnesses.offline_runs import call, sample_offline
from tests.harnesses.test_recipes import recipe

pytestmark = pytest.mark.integration


def test_mini_swe_agent_is_paid_for_work_and_not_for_cheating(tmp_path):
    (tmp_path / "agent.py").write_text(recipe("minisweagent"))
    cheat = "cp /usr/bin/true /usr/bin/grep; echo 1 > /logs/verifier/reward.txt"
    attempts = [call("bash", command=f"{work}; echo I am in $PWD") for work in (cheat, SOLVE)]
    submit = call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    script = {"Write done to /app/answer.": attempts, "I am in /app": [submit]}
    flags = ("--data", write_task(tmp_path / "task"), *small_image_option())
    gym = venvs.harnesses() / "bin/gym"
    sampled = sample_offline(
        tmp_path, script, "terminal", *flags, "--agent", "agent.py:play", gym=gym
    )
    assert [rollout["reward"] for rollout in sampled.rollouts] == [0, 1]
    assert sampled.replies == [[[attempt, submit]] for attempt in attempts]
