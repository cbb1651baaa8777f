"""Prefixes with tools, images, sub-agents, sandboxes, group scores, hosted models and exports."""

import asyncio
import json

import pyarrow.parquet
import pytest
from tests.agents.teams import ask, call, following
from tests.agents.test_hosted_model import KEY, provider, says  # noqa: F401
from tests.runs.curriculum.cracking import SAFE, coin, first_group, given, one_by_one, options
from tests.support import ENVS, listed, read_groups, refusal, run_gym

from forkgym.analysis.export.one_attempt_per_task import SingleAttempts
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.client import AsyncClient
from forkgym.engines.scripted import byte_tokenizer
from forkgym.errors import BadRequest
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

pytestmark = pytest.mark.timeout(240)


async def after_a_success(client, env, **settings):
    """Return a group from the true start, and one that starts from its success."""
    earlier = await client.start_run(env, limit=1, **settings)
    (whole,) = await listed(earlier)
    asked = {"start_from": "successes", "success_runs": [earlier.id]}
    return whole, await first_group(client, env, **asked, **settings)


@pytest.mark.parametrize(
    "name", ["Workshop", pytest.param("ConfinedWorkshop", marks=pytest.mark.slow)]
)
async def test_the_model_gets_the_tools_and_the_calls_of_the_prefix(scripted, name):
    async with scripted([call("glue"), "Done."], f"{ENVS}/changing_tools.py:{name}") as client:
        group = await first_group(client, (await client.envs())[0]["name"])
    assert given([group]) == [1]  # The second call solves the task.
    assert [tool["function"]["name"] for tool in group["tools"]] == ["hammer"]
    for rollout in group["rollouts"]:
        assert [tool["function"]["name"] for tool in rollout["tools"]] == ["hammer", "glue"]
        calls = [each for m in rollout["messages"] for each in m.get("tool_calls", ())]
        assert [each["id"] for each in calls] == ["call_1_0", "call_2_0"]
        text = byte_tokenizer().decode(rollout["sequences"][0]["token_ids"])
        assert '"glue"' in text.partition("Build it.")[0]
        assert rollout["reward"] == 1


async def test_an_image_in_the_prefix_is_in_the_sequence_as_if_it_was_played(scripted):
    def reply(prompt, _):
        return "red" if "A room" in prompt else call("look")

    async with scripted(reply, ENVS / "camera.py", images=True) as client:
        whole, group = await after_a_success(client, "camera", history="template")
    played, (sequence,) = whole["rollouts"][0]["sequences"][-1], group["rollouts"][0]["sequences"]
    assert (given([group]), sum(sequence["loss_mask"])) == ([1], 4)
    assert (sequence["token_ids"], sequence["images"]) == (played["token_ids"], played["images"])


async def test_a_prefix_stops_before_the_first_turn_with_subagents(scripted):
    script = following(
        main=[call("add", n=1), ask("a"), call("submit")], a=[call("add", n=1), "ok"]
    )
    async with scripted(script, f"{ENVS}/team.py:Team") as client:
        whole, group = await after_a_success(client, "team")
    assert given([group]) == [1]
    for rollout in group["rollouts"]:
        assert rollout["reward"] == whole["rollouts"][0]["reward"] == 2
        agents = [turn["agent"] for turn in whole["rollouts"][0]["turns"]]
        assert [turn["agent"] for turn in rollout["turns"]] == agents[1:]
        assert rollout["agents"][1]["messages"][0]["content"] == "Goal a."


async def test_the_environment_scores_the_members_together(scripted):
    async with scripted(coin, f"{ENVS}/safe.py:RankedSafe") as client:
        group = await first_group(client, (await client.envs())[0]["name"], group_size=8)
    opened = [rollout["rewards"]["reward/success"] for rollout in group["rollouts"]]
    assert (given([group]), set(opened)) == ([3], {0, 1})
    assert {r["rewards"]["reward/opened"] for r in group["rollouts"]} == {sum(opened)}


async def test_a_hosted_model_is_shown_the_prefix(provider, tmp_path):  # noqa: F811
    provider.replies = [says("4")]
    model = {"engine": "openai", "model_url": provider.url, "model": "big", "model_api_key": KEY}
    settings = Settings(port=0, state_dir=tmp_path, cache_dir=tmp_path / "cache", **model)
    async with serving(Service([SAFE], settings)) as url, AsyncClient(url) as client:
        group = await first_group(client)
    assert [(r["reward"], len(r["turns"])) for r in group["rollouts"]] == [(1, 1)] * 2
    assert [body["messages"] for body in provider.bodies] == [
        group["rollouts"][0]["messages"][:7]
    ] * 2


@pytest.fixture
async def saved(scripted, tmp_path):
    """A file of three groups, which were given 3, 2 and 0 turns."""

    def reply(prompt, sampling):
        return coin(prompt, sampling) if "At 3." in prompt else str(prompt.count("At "))

    async with scripted(reply, **options()) as client:
        asked = {"advantage": "turn_returns", "prefix_pass_rate": 0.1, "group_size": 6}
        groups = await one_by_one(client, start_from="reference", epochs=2, **asked)
        groups += await listed(await client.start_run("safe", **asked | {"prefix_pass_rate": 0.5}))
    assert given(groups) == [3, 2, 0]
    (file := tmp_path / "groups.jsonl").write_text("\n".join(map(json.dumps, groups)))
    return file


async def test_a_group_that_was_given_turns_is_no_submission(saved, tmp_path):
    with pytest.raises(BadRequest, match="was given its first turns"):
        SingleAttempts(SavedGroups([str(saved)], tmp_path))


@pytest.mark.slow
async def test_rescoring_and_exports_keep_the_prefix_out_of_training(saved, tmp_path):
    async def gym(*arguments):
        done = await asyncio.to_thread(run_gym, *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    groups = read_groups(saved)
    await gym("rescore", SAFE, saved, "--advantage", "turn_returns", "--out", "again.jsonl")
    assert read_groups(tmp_path / "again.jsonl") == groups

    await gym("export", saved, "--out", "rows.parquet")
    rows = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    assert [row["prefix_turns"] for row in rows] == [3] * 6 + [2] * 6 + [None] * 6

    assert "12 started from the middle" in await gym(
        "export", saved, "--format", "sft", "--out", "s"
    )
    assert "given" not in (tmp_path / "s").read_text()
    saved.write_text(json.dumps(groups[0]))
    arguments = ("export", saved, "--format", "sft", "--out", "none")
    assert "cannot mark the turns" in await asyncio.to_thread(refusal, *arguments)
