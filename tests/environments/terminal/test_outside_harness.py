"""Lets real harnesses, with the manual's recipes, work in an episode's container."""

import pytest
from tests import venvs
from tests.environments.terminal.task_folders import SOLVE, small_image_option, write_task
from tests.harnesses.offline_runs import call, sample_offline
from tests.harnesses.test_recipes import GUIDE, recipe
from tests.test_docs import blocks

pytestmark = pytest.mark.integration


def test_mini_swe_agent_is_paid_for_work_and_not_for_cheating(tmp_path):
    (tmp_path / "agent.py").write_text(recipe("minisweagent"))
    cheat = "cp /usr/bin/true /usr/bin/grep; echo 1 > /logs/verifier/reward.txt"
    attempts = [
        call("bash", command=f"{work}; echo I am in $PWD; (exit 7)") for work in (cheat, SOLVE)
    ]
    submit = call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    script = {"Write done to /app/answer.": attempts, "I am in /app": [submit]}
    flags = ("--data", write_task(tmp_path / "task"), *small_image_option())
    gym = venvs.harnesses() / "bin/gym"
    sampled = sample_offline(
        tmp_path, script, "terminal", *flags, "--agent", "agent.py:play", gym=gym
    )
    assert [rollout["reward"] for rollout in sampled.rollouts] == [0, 1]
    assert sampled.replies == [[[attempt, submit]] for attempt in attempts]
    assert '"returncode": 7' in sampled.rollouts[0]["messages"][3]["content"]


def test_codex_is_paid_for_work(tmp_path):
    (tmp_path / "gym.yaml").write_text(*blocks(GUIDE, "yaml"))
    commands = (f"{work}; echo I am in $PWD" for work in ("true", SOLVE))
    attempts = [call("mcp__episode__bash", command=command) for command in commands]
    script = {"Write done to /app/answer.": attempts, "I am in /app": ["Finished."]}
    flags = ("--data", write_task(tmp_path / "task"), *small_image_option(), "--config", "gym.yaml")
    sampled = sample_offline(tmp_path, script, "terminal", *flags, path=[venvs.codex()])
    assert [(r["reward"], r["stop_reason"]) for r in sampled.rollouts] == [(0, "done"), (1, "done")]
    assert sampled.replies == [[[attempt, "Finished."]] for attempt in attempts]
