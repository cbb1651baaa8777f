"""Runs each recipe of guides/harnesses, as it is written, with the real harness."""

import pytest
from tests import venvs
from tests.harnesses.offline_runs import SIDE, call, sample_offline
from tests.test_docs import blocks

pytestmark = pytest.mark.integration

GUIDE = "docs/guides/harnesses.md"
THOUGHT = "<think>Try it.</think>"
# The first command earns nothing. Neither holds the words that it prints.
COMMANDS = [f"echo {word} > lock; echo tumblers\\ turned" for word in ("shut", "open")]
TURNED = "tumblers turned"


def recipe(library):
    (code,) = [code for code in blocks(GUIDE, "python") if f"from {library}" in code]
    return code


def attempts(tool="bash"):
    return [THOUGHT + call(tool, command=command) for command in COMMANDS]


def play(folder, code, script, *flags):
    (folder / "agent.py").write_text(code)
    gym = venvs.harnesses() / "bin/gym"
    agent = ("--agent", "agent.py:play")
    return sample_offline(folder, script, SIDE / "lock.py", *agent, *flags, gym=gym)


def assert_scored(sampled, rewards=(0.5, 1.0)):
    assert tuple(rollout["reward"] for rollout in sampled.rollouts) == rewards
    worse, better = (rollout["advantage"] for rollout in sampled.rollouts)
    assert worse == pytest.approx(-better) and better > 0


def test_mini_swe_agent(tmp_path):
    submit = call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo Finished.")
    sampled = play(tmp_path, recipe("minisweagent"), {"Open the": attempts(), TURNED: [submit]})
    assert_scored(sampled)
    assert sampled.replies == [[[attempt, submit]] for attempt in attempts()]


def test_openai_agents_with_a_typed_sub_agent(tmp_path):
    ask, plan = call("plan", input="How?"), '{"steps": ["Turn the key."]}'
    script = {"Open the": [ask], "Write a plan.": [plan], "Turn the key.": attempts()}
    sampled = play(tmp_path, recipe("agents import"), script | {TURNED: ["Finished."]})
    assert_scored(sampled)
    expected = [sorted([[plan], [ask, attempt, "Finished."]]) for attempt in attempts()]
    assert [*map(sorted, sampled.replies)] == expected
    for rollout in sampled.rollouts:
        kinds = {(s["parent"], "constrained" in s) for s in rollout["sequences"]}
        assert kinds == {(None, False), ("main", True)}


def test_a_tool_that_the_policy_makes_up_is_scored(tmp_path):
    script = {"Open the": attempts(), TURNED: [made_up := call("pick_lock")]}
    sampled = play(tmp_path, recipe("agents import"), script)
    assert_scored(sampled, (0.0, 0.5))
    assert sampled.replies == [[[attempt, made_up]] for attempt in attempts()]


def test_smolagents_tool_calling_agent(tmp_path):
    answer = call("final_answer", answer="Finished.")
    sampled = play(tmp_path, recipe("smolagents"), {"Open the": attempts(), TURNED: [answer]})
    assert_scored(sampled)
    assert sampled.replies == [[[attempt], [answer]] for attempt in attempts()]


def test_smolagents_code_agent(tmp_path):
    tries = [f"Thought: Try.\n<code>\nprint(bash({command!r}))\n</code>" for command in COMMANDS]
    answer = "Thought: Done.\n<code>\nfinal_answer('Finished.')\n</code>"
    code = recipe("smolagents").replace("ToolCallingAgent", "CodeAgent")
    sampled = play(tmp_path, code, {"Open the": tries, TURNED: [answer]})
    assert_scored(sampled)
    assert sampled.replies == [[[attempt], [answer]] for attempt in tries]


def test_anthropic_s_sdk(tmp_path):
    sampled = play(tmp_path, recipe("anthropic"), {"Open the": attempts(), TURNED: ["Finished."]})
    assert_scored(sampled)
    assert sampled.replies == [[[attempt, "Finished."]] for attempt in attempts()]


@pytest.mark.parametrize("library", ["minisweagent", "smolagents", "anthropic"])
def test_a_harness_that_runs_out_of_turns_is_scored(tmp_path, library):
    sampled = play(tmp_path, recipe(library), {"Open the": attempts()}, "--max-turns", 1)
    assert_scored(sampled, (0.0, 0.5))
    assert sampled.replies == [[[attempt]] for attempt in attempts()]


@pytest.mark.parametrize("turns", [1, 5])
def test_codex(tmp_path, turns):
    (tmp_path / "gym.yaml").write_text(*blocks(GUIDE, "yaml"))
    tries = attempts("mcp__episode__bash")
    flags = (SIDE / "lock.py", "--config", "gym.yaml", "--max-turns", turns)
    script = {"Open the": tries, TURNED: ["Finished."]}
    sampled = sample_offline(tmp_path, script, *flags, path=[venvs.codex()])
    assert_scored(sampled, (0.5, 1.0) if turns > 1 else (0.0, 0.5))
    assert sampled.replies == [[[attempt, "Finished."][:turns]] for attempt in tries]
