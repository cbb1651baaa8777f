"""A run's reward weights, length penalty and masking of truncated episodes."""

import pytest
from tests.sampling.credit import NIM, by_turn, env, plays, said
from tests.sampling.searching import choosing, leaves, trained
from tests.sampling.test_subagent_credit import two_teams, values
from tests.support import ENVS, listed

from forkgym import GymError, ScriptedEngine
from forkgym.trainers.shared_rollout_runner import TaskRef, check_settings, play_task

WALK = ENVS / "walk.py"
TRAIL = {"reward/success": 3.0, "reward/trail": 0.01}


def by_replies(group):
    return {"|".join(said(rollout["messages"])): rollout for rollout in group["rollouts"]}


def rewards(rollout):
    return rollout["env_reward"], pytest.approx(rollout["reward"])


async def test_training_gets_the_shaped_reward_and_the_record_keeps_the_environments(searching):
    async with searching(["1"]) as run:
        run.engine._reply = plays("999", ["1", "so 2", "3"])
        started = await run.start("linear", group_size=2, reward_weights=TRAIL, length_penalty=0.25)
        (batch,) = [each async for each in started.batches(1)]
        (plain,) = await listed(await run.start("linear"))
    good, poor = (by_replies(batch.groups[0])[key] for key in ("9|9|9", "1|so 2|3"))
    assert rewards(good) == (1, 3 + 9.99 - 6 / 4) and rewards(poor) == (0, 1.23 - 9 / 4)
    assert good["rewards"] == {"reward/success": 1, "reward/trail": 999}
    assert [good["advantage"], poor["advantage"]] == pytest.approx([6.255, -6.255])
    assert sorted(batch.rewards) == pytest.approx([-1.02, 11.49])
    assert batch.agent_rewards.tolist() == batch.rewards.tolist()
    assert batch.env_rewards.tolist() == (batch.rewards > 0).tolist()
    assert batch.teacher_logprobs is None
    assert "shaping" not in plain and "env_reward" not in plain["rollouts"][0]


@pytest.mark.parametrize(
    ("sampler", "settings"),
    [
        ("linear", {"advantage": "std"}),
        ("linear", {"advantage": "gigpo"}),
        ("tree", {"advantage": "tree_grpo"}),
        ("tree", {"advantage": "tree_rl"}),
        ("mcts", {"advantage": "tree_rl", "max_iterations": 4}),
    ],
)
async def test_a_shaped_run_equals_one_whose_environment_gives_that_reward(
    searching, sampler, settings
):
    """Every digit costs 2 tokens, so the penalty of three turns is the same for every leaf."""

    def outcome(group, offset=0.0):
        nodes = group.get("tree", {}).get("nodes", ())
        tokens = [v for r in group["rollouts"] for v in r["sequences"][0].get("advantages", ())]
        of_rollouts = [v for r in group["rollouts"] for v in (r["reward"] + offset, r["advantage"])]
        return [*of_rollouts, *tokens, *(node["value"] + offset for node in nodes)]

    settings = settings | {"group_size": 4}
    async with searching(choosing("129")) as run:
        shaped = await run.group(sampler, reward_weights=TRAIL, length_penalty=0.5, **settings)
    async with searching(choosing("129"), envs={"walk": {"reward_weights": TRAIL}}) as run:
        expected = await run.group(sampler, **settings)
    assert any(rollout["advantage"] for rollout in shaped["rollouts"])
    assert outcome(shaped, offset=3.0) == pytest.approx(outcome(expected), abs=1e-5)


@pytest.mark.parametrize("sampler", ["tree", "mcts"])
async def test_a_leaf_pays_for_its_whole_path_and_a_masked_one_has_no_value(searching, sampler):
    async with searching(choosing(["9", "so 1", "2", "a reply that is cut off"])) as run:
        shaping = {"length_penalty": 0.1, "mask_truncated": True, "max_tokens": 8}
        group = await run.group(sampler, group_size=8, advantage="tree_rl", **shaping)
    assert {"masked" in rollout for rollout in group["rollouts"]} == {True, False}
    share = {}
    for rollout, path in leaves(group):
        (sequence,) = rollout["sequences"]
        tokens = sum(node["tokens"] for node in path)
        assert rollout["reward"] == pytest.approx(rollout["env_reward"] - tokens / 10)
        assert rollout.get("masked", False) == ("a reply " in said(rollout["messages"]))
        if "masked" in rollout:
            assert path[-1]["value"] is None
            assert not any(sequence["weights"] + sequence["advantages"] + sequence["loss_mask"])
            continue
        assert path[-1]["value"] == rollout["reward"]
        share[id(path[1])] = (
            share.get(id(path[1]), 0) + sequence["weights"][trained(sequence)[0]] ** 2
        )
    assert [*share.values()] == pytest.approx([1] * len(share))  # Masked leaves take no share.


async def test_masking_does_not_draw_a_search_into_branches_that_are_masked(searching):
    async with searching(choosing(["9", "8", "2", "1 is cut off"])) as run:
        settings = {"max_tokens": 4, "max_iterations": 4, "width": 6}
        plain = await run.group("mcts", **settings)
        masked = await run.group("mcts", mask_truncated=True, **settings)
    assert any("masked" in rollout for rollout in masked["rollouts"])
    assert by_replies(masked).keys() == by_replies(plain).keys()
    cut = [n for n in masked["tree"]["nodes"] if said(n["messages"]) == ["1 is"]]
    assert {node["value"] for node in cut} == {None}


async def test_truncated_rollouts_leave_the_loss_the_baseline_and_the_batch(searching):
    async with searching(["0"], env("Coins")) as run:
        run.engine._reply = plays("110", "0", "1111", ["too long", "0"])
        limits = {"max_turns": 4, "max_tokens": 3, "advantage": "turn_returns", "discount": 1}
        started = await run.start("linear", group_size=4, mask_truncated=True, **limits)
        (batch,) = [each async for each in started.batches(1)]
        found = by_replies((await listed(started))[0])
    assert by_turn(found["1|1|0"]) == [1.5, 1, 0.5] and by_turn(found["0"]) == [-1.5]
    for key, ending, reward in (("1|1|1|1", "max_turns", 1), ("too|0", "done", 0)):
        rollout, (sequence,) = found[key], found[key]["sequences"]
        assert (rollout["masked"], rollout["stop_reason"]) == (True, ending)
        assert (rollout["reward"], rollout["advantage"], rollout["failure"]) == (reward, 0, None)
        assert not any(sequence["loss_mask"] + sequence["logprobs"])
    assert sorted(batch.rewards) == [0, 1] and batch.turn_rewards.sum() == 2


@pytest.mark.parametrize(
    ("scripts", "shaping", "is_kept"),
    [
        (["111", "222"], {}, False),
        (["111", "222"], {"reward_weights": TRAIL}, True),
        (["111", ["1", "1", "so 1"]], {"length_penalty": 0.1}, True),
        (["999", ["1", "1", "it is cut"]], {}, True),
        (["999", ["1", "1", "it is cut"]], {"mask_truncated": True}, False),
    ],
)
async def test_zero_variance_is_judged_after_shaping(searching, scripts, shaping, is_kept):
    async with searching(["1"]) as run:
        run.engine._reply = plays(*scripts)
        settings = {"group_size": 2, "max_tokens": 6, "drop_zero_variance": True}
        started = await run.start("linear", **settings, **shaping)
        if is_kept:
            assert len(await listed(started)) == 1
        else:
            with pytest.raises(GymError, match="Every group was dropped"):
                await listed(started)
            assert (await started.status())["dropped"] == {"zero_variance": 1}


async def test_each_player_pays_for_its_own_tokens(searching):
    async with searching(["1"], NIM) as run:
        run.engine._reply = plays("113", "23")
        found = by_replies(await run.group("linear", group_size=2, length_penalty=0.125))
        with pytest.raises(GymError, match="reward_weights cannot change"):
            await run.start("linear", reward_weights={"reward/success": 2})
    assert [*map(rewards, found["1|3"]["agents"])] == [(1, 0.5), (0, -0.25)]
    assert [*map(rewards, found["2"]["agents"])] == [(0, -0.25), (1, 0.75)]
    assert by_turn(found["1|3"]) == [0.375, -0.5, 0.375]


async def test_a_parent_pays_for_its_subagents_tokens_too(searching):
    low, high = await two_teams(searching, "Judged", length_penalty=0.01)
    for rollout, answer in ((low, 10), (high, 30)):
        tokens = {each["agent"]: len(trained(each)) for each in rollout["sequences"]}
        main, helper = rollout["agents"]
        assert rewards(helper) == (answer, answer - tokens["main.1"] / 100)
        assert rollout["reward"] == pytest.approx(
            rollout["env_reward"] - sum(tokens.values()) / 100
        )
        assert main["reward"] is None
    assert values(low, "main.1") == pytest.approx([-10, -10])


async def test_score_group_sees_the_environments_rewards_and_its_scores_are_shaped(searching):
    async with searching(["a"], env("Contest")) as run:
        run.engine._reply = plays(["a"], ["aaa"])
        weights = {"reward/success": 10, "reward/length": 1}
        group = await run.group("linear", group_size=2, reward_weights=weights, length_penalty=0.5)
    assert {key: rewards(each) for key, each in by_replies(group).items()} == {
        "a": (0, 1 - 1),
        "aaa": (2, 23 - 2),
    }


async def test_score_group_sees_which_replies_were_cut_off(searching):
    async with searching(["a"], env("StrictContest")) as run:
        run.engine._reply = plays(["a"], ["b" * 20])
        group = await run.group("linear", group_size=2, max_tokens=5)
    assert {key: each["reward"] for key, each in by_replies(group).items()} == {"a": 1, "bbbbb": 0}


async def test_weights_must_fit_every_part_of_a_mix(scripted):
    async with scripted(["9"], [WALK, env("Coins")]) as client:
        walk, coins = {"env": "walk"}, {"env": "coins"}
        for settings, message in [
            ({"env": "walk", "reward_weights": {"reward/trial": 1}}, "mean 'reward/trail'"),
            ({"mix": [walk, coins], "reward_weights": TRAIL}, "coins has no reward.*each part"),
            ({"mix": [walk, coins | {"reward_weights": TRAIL}]}, "coins has no reward"),
            ({"env": "walk", "reward_weights": {"reward/trail": 1e308}}, "less than or equal"),
            ({"env": "walk", "length_penalty": -1}, "length_penalty"),
        ]:
            with pytest.raises(GymError, match=message):
                await client.start_run(**settings)
        mix = [walk, coins | {"reward_weights": {}}, walk | {"reward_weights": {"reward/trail": 1}}]
        run = await client.start_run(mix=mix, reward_weights=TRAIL, limit=1, max_turns=3)
        found = sorted((g["rollouts"][0]["reward"], g["env"]) for g in await listed(run))
    assert found == [(1, "coins"), (pytest.approx(12.99), "walk"), (999, "walk")]


async def test_a_trainers_adapter_shapes_as_a_run_does(searching):
    async with searching(["so 9"]) as run:

        async def play(**settings):
            task, engine = TaskRef(env="walk", task_id="a"), ScriptedEngine(["so 9"])
            return await play_task(run.url, task, engine, **check_settings(settings, {}))

        shaping = {"reward_weights": TRAIL, "length_penalty": 0.1}
        (expected,) = (await run.group("linear", **shaping))["rollouts"]
        assert rewards(await play(**shaping)) == rewards(expected) == (1, 12.99 - 1.5)
        with pytest.raises(GymError, match="walk has no reward 'style'"):
            await play(reward_weights={"style": 1})
        for name in ("mask_truncated", "teacher"):
            with pytest.raises(GymError, match=f"Remove {name}.*run's stream"):
                await play(**{name: True})
