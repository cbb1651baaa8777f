"""An environment that scores a whole group at once."""

import pytest
from tests.sampling.credit import env, plays, said
from tests.sampling.searching import choosing, leaves
from tests.second_models.chat_server import ChatServer
from tests.support import listed
from tests.test_docs import example

from forkgym import GymError


@pytest.mark.parametrize(
    "name", ["Contest", pytest.param("SandboxedContest", marks=pytest.mark.slow)]
)
async def test_a_group_is_ranked_before_it_gets_advantages(searching, name):
    async with searching(["a"], env(name)) as run:
        run.engine._reply = plays(["aaa"], ["a"], ["aa"])
        group = await run.group("linear", group_size=3, drop_zero_variance=True)
    found = {said(r["messages"])[0]: (r["reward"], r["advantage"]) for r in group["rollouts"]}
    assert found == {"a": (0, -2), "aa": (2, 0), "aaa": (4, 2)}
    assert {rollout["rewards"]["reward/length"] for rollout in group["rollouts"]} == {1, 2, 3}


@pytest.mark.parametrize(
    "name", ["JudgedContest", pytest.param("SandboxedJudgedContest", marks=pytest.mark.slow)]
)
async def test_a_judge_is_a_second_model_whose_outage_is_a_failure(searching, name):
    async with (
        ChatServer().running() as judge,
        searching(["Hi."], env(name), second_models={"judge": {"url": judge.url}}) as run,
    ):
        group = await run.group("linear", group_size=2)
        assert [rollout["advantage"] for rollout in group["rollouts"]] == [-0.5, 0.5]
        run.engine._reply = plays(["401"])
        group = await anext(aiter((await run.start("linear", group_size=2)).groups()))
    assert {rollout["failure"]["kind"] for rollout in group["rollouts"]} == {"second_model_error"}


async def test_the_manuals_example(searching, tmp_path):
    (file := tmp_path / "brevity.py").write_text(example("docs/reference/credit.md", "python"))
    async with searching(["a"], file) as run:
        run.engine._reply = plays(["Wet."], ["Wide and wet."])
        group = await run.group("linear", group_size=2)
    found = {said(rollout["messages"])[0]: rollout["advantage"] for rollout in group["rollouts"]}
    assert found == {"Wet.": 0.5, "Wide and wet.": -0.5}


async def test_a_failed_rollout_is_not_ranked(searching):
    async with searching(["a"], env("Contest")) as run:
        run.engine._reply = plays(["a"], ["crash"], ["aa"], ["crash"], ["crash"])
        group = await run.group("linear", group_size=3)
    found = {said(r["messages"])[0]: (r["reward"], r["advantage"]) for r in group["rollouts"]}
    assert found == {"a": (0, -1), "aa": (2, 1), "crash": (0, 0)}


async def test_a_trees_values_follow_from_the_groups_scores(searching):
    async with searching(choosing(["a", "aa", "aaa"]), env("Contest")) as run:
        group = await run.group("tree", group_size=6, chains=6)
        with pytest.raises(GymError, match="mcts needs each reward"):
            await listed(await run.start("mcts"))
    assert len({rollout["reward"] for rollout in group["rollouts"]}) > 1
    assert all(path[-1]["value"] == rollout["reward"] for rollout, path in leaves(group))


@pytest.mark.parametrize(
    ("name", "reply", "message"),
    [
        ("Contest", "raise", "The judge is out"),
        ("Contest", "short", "one dict for each of the 2 rollouts, and returned 1"),
        ("Contest", "key", "'reward/rank' is not declared"),
        ("Contest", "numbers", "Rewards must be a dict"),
        ("Contest", "nan", "not a finite number"),
        pytest.param("Contest", "hang", "did not return within", marks=pytest.mark.slow),
        pytest.param("SandboxedContest", "nan", "not a finite number", marks=pytest.mark.slow),
    ],
)
async def test_a_group_that_cannot_be_scored_fails_whole(searching, name, reply, message):
    settings = {"env_timeout": 2} if reply == "hang" else {}
    async with searching([reply], env(name), **settings) as run:
        started, groups = await run.start("linear", group_size=2), []
        with pytest.raises(GymError, match=f"2 of 2 rollouts failed.*{message}"):
            async for group in started.groups():
                groups.append(group)
        assert message in (await started.status())["failures"][-1]["failure"]["message"]
    for rollout in groups[0]["rollouts"]:
        assert (rollout["stop_reason"], rollout["advantage"]) == ("failed", 0)
        assert rollout["failure"]["kind"] == "environment_error"
        assert not any(rollout["sequences"][0]["loss_mask"])
        assert rollout["rewards"] == {"reward/success": 0, "reward/length": 0}
