"""An agent with a loop of its own needs one file and one entry in the catalog."""

import json
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest
from tests.agents.impatient_agent import ImpatientAgent
from tests.support import ENVS, ROOT, listed

from forkgym import GymError
from forkgym.agents.catalog import AGENTS, AgentEntry
from forkgym.engines.scripted import byte_tokenizer
from forkgym.episode import action_from

WALK = ENVS / "walk.py"


class CheckingAgent(ImpatientAgent):
    """Asks the model to check each reply, and plays only the second one."""

    async def run(self, episode):
        while not episode.state.done:
            await self.model.query()
            self.model.observe([{"role": "user", "content": "Check that, and answer again."}])
            await episode.step(action_from(await self.model.query()))
            self.model.observe(episode.state.observation)


class CrashingAgent(ImpatientAgent):
    async def run(self, episode):
        await super().run(episode)
        raise ValueError("a bug")


@pytest.fixture
def add_agent(monkeypatch):
    monkeypatch.setattr("forkgym.sampling.retries.RETRY_DELAYS", ())
    before = list(AGENTS)
    yield lambda agent, env="walk": AGENTS.insert(-1, AgentEntry(agent, lambda run: run.env == env))
    AGENTS[:] = before


def wrong_until_checked(prompt, sampling):
    return "9" if "Check that" in prompt.rpartition("<|im_start|>user")[2] else "1"


def always_nine(prompt, sampling):
    return "9"


def trained_text(rollout):
    (sequence,) = rollout["sequences"]
    pairs = zip(sequence["token_ids"], sequence["loss_mask"], strict=True)
    return byte_tokenizer().decode([token for token, mask in pairs if mask])


def test_the_architecture_page_shows_the_tested_file():
    example = (ROOT / "tests/agents/impatient_agent.py").read_text()
    assert f"```python\n{example}```" in (ROOT / "docs/architecture.md").read_text()


@pytest.mark.parametrize(("env", "trail"), [("walk", 99), ("another", 999)])
async def test_it_plays_only_where_its_entry_matches(scripted, add_agent, env, trail):
    add_agent(ImpatientAgent, env)
    async with scripted(always_nine, WALK) as client:
        (group,) = await listed(await client.start_run("walk", limit=1, advantage="gigpo"))
    assert group["rollouts"][0]["rewards"]["reward/trail"] == trail


async def test_the_example_sees_the_whole_conversation_after_a_prefix(scripted, add_agent):
    async with scripted(always_nine, WALK) as client:
        await listed(solved := await client.start_run("walk", limit=1))
        add_agent(ImpatientAgent)
        run = await client.start_run(
            "walk", limit=1, start_from="successes", success_runs=[solved.id]
        )
        (group,) = await listed(run)
    said = [message["content"] for message in group["rollouts"][0]["messages"]]
    assert group["prefix_turns"] == 2
    assert said == ["Walk a.", "9", "at 9", "9", "at 99", "9", "at 999"]


async def test_the_example_shows_the_model_tools_that_a_step_adds(scripted, add_agent):
    def policy(prompt, sampling):
        name = "glue" if '"glue"' in prompt else "hammer"
        call = f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>'
        return "Done." if "Go on." in prompt else call

    add_agent(ImpatientAgent, "workshop")
    async with scripted(policy, f"{ENVS / 'changing_tools.py'}:Workshop") as client:
        (group,) = await listed(await client.start_run("workshop", task_ids=["hammer"]))
    assert group["rollouts"][0]["reward"] == 1


async def test_the_examples_rollouts_can_be_rescored(scripted, add_agent, tmp_path):
    add_agent(ImpatientAgent)
    async with scripted(always_nine, WALK) as client:
        (group,) = await listed(await client.start_run("walk", limit=1))
    (tmp_path / "old.jsonl").write_text(json.dumps(group) + "\n")
    gym = Path(sys.executable).with_name("gym")
    command = [gym, "rescore", WALK, "old.jsonl", "--out", "new.jsonl"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    (new,) = json.loads((tmp_path / "new.jsonl").read_text())["rollouts"]
    assert [m["content"] for m in new["messages"]] == ["Walk a.", "9", "at 9", "9", "at 99"]
    assert new["rewards"] == group["rollouts"][0]["rewards"]


async def test_its_group_is_stored_with_the_tokens_of_every_call(scripted, add_agent):
    add_agent(CheckingAgent)
    async with scripted(wrong_until_checked, WALK) as client:
        run = await client.start_run("walk", limit=1, group_size=2)
        await listed(run)
    async with scripted(["unused"], WALK) as restarted:
        (group,) = await listed(restarted.run(run.id))
    assert len(group["rollouts"]) == 2
    for rollout in group["rollouts"]:
        assert (rollout["stop_reason"], rollout["rewards"]["reward/trail"]) == ("done", 999)
        assert trained_text(rollout) == "1<|im_end|>9<|im_end|>" * 3


@pytest.mark.parametrize(
    ("limit", "stop_reason", "trail"),
    [({"max_turns": 2}, "max_turns", 99), ({"max_response_tokens": 90}, "max_tokens", 9)],
)
async def test_limits_hold_although_it_checks_none(scripted, add_agent, limit, stop_reason, trail):
    add_agent(CheckingAgent)
    async with scripted(wrong_until_checked, WALK) as client:
        (group,) = await listed(await client.start_run("walk", limit=1, **limit))
    (rollout,) = group["rollouts"]
    assert (rollout["stop_reason"], rollout["rewards"]["reward/trail"]) == (stop_reason, trail)


async def test_nothing_is_sampled_after_the_last_turn(scripted, add_agent):
    add_agent(CheckingAgent)
    async with scripted(wrong_until_checked, WALK) as client:
        (group,) = await listed(await client.start_run("walk", limit=1, max_turns=1))
    assert trained_text(group["rollouts"][0]) == "1<|im_end|>9<|im_end|>"


async def test_its_crash_is_a_failure_and_trains_nothing(scripted, add_agent):
    add_agent(CrashingAgent)
    async with scripted(always_nine, WALK) as client:
        run = await client.start_run("walk", limit=1)
        async with aclosing(run.groups()) as groups:
            group = await anext(groups)
    (rollout,) = group["rollouts"]
    assert (rollout["stop_reason"], rollout["failure"]["kind"]) == ("failed", "internal_error")
    assert not any(rollout["sequences"][0]["loss_mask"])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"sampler": "mcts"}, "cannot be forked"), ({"advantage": "gigpo"}, "does not play each")],
)
async def test_what_it_cannot_serve_is_refused(scripted, add_agent, settings, reason):
    add_agent(CheckingAgent)
    async with scripted(wrong_until_checked, WALK) as client:
        with pytest.raises(GymError, match=f"The agent CheckingAgent {reason}"):
            await listed(await client.start_run("walk", limit=1, **settings))
