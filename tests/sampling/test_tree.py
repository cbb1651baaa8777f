"""The sampler tree, the advantages that look inside a rollout, and what a trainer gets."""

import asyncio
import sqlite3
from statistics import fmean, stdev

import httpx
import numpy as np
import orjson
import pytest
from tests.runs.tagging_engine import logprob_after
from tests.sampling.searching import check, children, choosing, in_steps, leaves, replies, trained
from tests.support import listed

DIGITS = choosing("1299")


def by_node(sequence, path, name):
    """A per-token field, as one value for each node of the path but the root."""
    values = iter([sequence[name][at] for at in trained(sequence)])
    each = [{next(values) for _ in range(node["tokens"])} for node in path[1:]]
    assert all(len(one) == 1 for one in each) and next(values, None) is None
    assert sum(map(bool, sequence[name])) <= len(trained(sequence))
    return [one.pop() for one in each]


@pytest.mark.parametrize("settings", [{}, {"rounds": 3}, {"max_forks": 3}, {"fork_at": "logprob"}])
async def test_a_group_has_its_size_for_fewer_calls_than_independent_rollouts(searching, settings):
    async with searching(DIGITS, option=["turns=6"]) as gym:
        group = await gym.group("tree", group_size=9, **settings)
    check(group, turns=6)
    assert len(group["rollouts"]) == 9 and len(children(group["tree"]["nodes"], 0)) == 3
    assert group["tree"]["calls"] == len(gym.engine.said) <= 9 * 6 - 6
    for _, path in leaves(group):
        below = [r["reward"] for r, other in leaves(group) if other[1] is path[1]]
        assert (path[1]["visits"], path[1]["value"]) == (3, pytest.approx(fmean(below)))


async def test_forks_are_real_where_a_replay_would_lead_elsewhere(searching):
    async with searching(DIGITS, option=["noisy=true", "turns=20"]) as gym:
        group = await gym.group("tree", chains=1, group_size=4)
    check(group, turns=20)
    nodes = group["tree"]["nodes"]
    assert len(children(nodes, 0)) == 1 and not any(node["lost"] for node in nodes)


async def test_logprob_forks_before_the_least_likely_token(searching):
    async with searching(DIGITS, option=["turns=8"]) as gym:
        group = await gym.group("tree", chains=1, group_size=2, fork_at="logprob")
    chain, (fork, _) = gym.engine.said[1:8], gym.engine.said[8]
    least = min(chain, key=lambda c: min(logprob_after(c[0] + c[1][:n]) for n in range(len(c[1]))))
    assert fork == least[0] and len(group["rollouts"]) == 2


async def test_one_turn_forks_at_its_steps_or_else_at_the_root(searching):
    async with searching(in_steps, option=["turns=1"]) as gym:
        stepped, whole = await gym.group("tree", step_stop=["\n\n"]), await gym.group("tree")
    for group, first in [(stepped, 2), (whole, 6)]:
        check(group, turns=1)
        assert (len(group["rollouts"]), len(children(group["tree"]["nodes"], 0))) == (6, first)


@pytest.mark.parametrize("sampler", ["tree", "mcts"])
async def test_by_default_each_sampled_token_weighs_one_in_all(searching, sampler):
    async with searching(choosing([*"12999", "bug"]), option=["turns=4"]) as gym:
        group = await gym.group(sampler, group_size=9, max_failure_rate=1)
    check(group, turns=4)
    scored = [(rollout, path) for rollout, path in leaves(group) if not rollout["failure"]]
    tokens = {id(node): node["tokens"] for _, path in scored for node in path}
    total = sum(sum(rollout["sequences"][0]["weights"]) for rollout, _ in scored)
    assert total == pytest.approx(sum(tokens.values())) and len(scored) < len(group["rollouts"])


async def test_tree_grpo_adds_a_leafs_two_z_scores(searching):
    async with searching(DIGITS, option=["turns=5"]) as gym:
        group = await gym.group("tree", group_size=8, advantage="tree_grpo")

    def z(reward, rewards):
        return (reward - fmean(rewards)) / (stdev(rewards) + 1e-6)

    rewards = [rollout["reward"] for rollout in group["rollouts"]]
    for rollout, path in leaves(group):
        own = [other["reward"] for other, way in leaves(group) if way[1] is path[1]]
        expected = z(rollout["reward"], own) + z(rollout["reward"], rewards)
        assert rollout["advantage"] == pytest.approx(expected, abs=1e-6)
        assert rollout["sequences"][0]["weights"] == rollout["sequences"][0]["loss_mask"]
    assert any(rollout["advantage"] for rollout in group["rollouts"])


async def test_tree_rl_reaches_a_batch_for_each_segment_and_damped(searching):
    async with searching(DIGITS, option=["turns=5"]) as gym:
        run = await gym.start("tree", group_size=8, advantage="tree_rl")
        (group,), (batch,) = await listed(run), [batch async for batch in run.batches(1)]
        async with httpx.AsyncClient(base_url=gym.url, trust_env=False) as http:
            lines = (await http.get(f"/v1/runs/{run.id}/stream")).text
    assert orjson.loads(lines.splitlines()[0]) == group
    for row, (rollout, path) in enumerate(leaves(group)):
        (sequence,), expected = rollout["sequences"], []
        for node in path[1:]:
            fork = [above for above in path if above["visits"] > node["visits"]][-1]
            expected.append(2 * node["value"] - path[0]["value"] - fork["value"])
        assert by_node(sequence, path, "advantages") == pytest.approx(expected)
        assert by_node(sequence, path, "weights") == pytest.approx(
            [node["visits"] ** -0.5 for node in path[1:]]
        )
        product = np.multiply(sequence["advantages"], sequence["weights"])
        assert batch.advantages[row, : len(product)] == pytest.approx(product, abs=1e-6)
    assert batch.advantages.any()


@pytest.mark.parametrize("history", ["append", "template"])
async def test_gigpo_compares_the_turns_that_saw_the_same(searching, history):
    async with searching(DIGITS) as gym:
        settings = {"discount": 0.5, "step_weight": 2, "history": history}
        group = await gym.group("linear", group_size=12, advantage="gigpo", **settings)
    rollouts = group["rollouts"]
    assert "tree" not in group
    for rollout in rollouts:
        expected = []
        for turn in range(3):
            alike = [r["reward"] for r in rollouts if replies(r)[:turn] == replies(rollout)[:turn]]
            step = (rollout["reward"] - fmean(alike)) * 0.5 ** (2 - turn)
            expected += [rollout["advantage"] + 2 * step] * 2
        found = [s["advantages"][at] for s in rollout["sequences"] for at in trained(s)]
        assert found == pytest.approx(expected)


async def test_a_shared_prefix_is_stored_once(searching, tmp_path):
    def policy(prompt, sampling):
        return DIGITS(prompt, sampling) if "at " in prompt else "long " * 400

    async with searching(policy) as gym:
        for size in (2, 12):
            await gym.group("tree", chains=1, group_size=size, routed_experts=True)
    with sqlite3.connect(tmp_path / "state/runs.sqlite") as db:
        small, large = (size for (size,) in db.execute("SELECT length(packed) FROM groups"))
    assert small > 20_000 and (large - small) / 10 < 2_000


async def test_more_fork_points_than_forks_fail_no_leaf(searching, tmp_path):
    """A point that can be replayed must not push out one that cannot."""
    (env := tmp_path / "later.py").write_text(
        "from tests.sample_envs import walk\n"
        "class Later(walk.Walk):\n"
        "    async def step(self, action):\n"
        "        self.options = self.Options(turns=8, noisy=len(self.trail) > 3)\n"
        "        return await super().step(action)\n"
    )
    async with searching(DIGITS, env=f"{env}:Later", option=["turns=8"]) as gym:
        run = await gym.start("tree", limit=4, chains=1, group_size=8, max_forks=4)
        groups = await listed(run)
    for group in groups:
        check(group, turns=8)
        assert [rollout["stop_reason"] for rollout in group["rollouts"]] == ["done"] * 8


async def test_the_leaves_follow_from_the_seed_however_few_forks_are_kept(searching):
    async with searching(DIGITS, option=["turns=5"]) as gym:
        few, many = [await gym.group("tree", group_size=9, rounds=2, max_forks=n) for n in (3, 40)]
    assert few["tree"] | {"timings": None} == many["tree"] | {"timings": None}


async def test_fork_points_make_room_for_their_branches_to_run_at_once(searching):
    """Six fork points and the root leave one of eight forks free."""
    waiting, all_there = [], asyncio.Event()

    async def policy(prompt, sampling):
        if len(gym.engine.said) >= 14 + 6:  # The chain, and the first answer of each branch.
            waiting.append(prompt)
            if len(waiting) == 5:
                all_there.set()
            await asyncio.wait_for(all_there.wait(), 10)
        return "9"

    async with searching(policy, option=["turns=14"]) as gym:
        group = await gym.group("tree", chains=1, group_size=7, max_forks=8)
    assert [rollout["stop_reason"] for rollout in group["rollouts"]] == ["done"] * 7
    assert len(set(waiting[:5])) == 5


async def test_a_tree_without_a_scored_leaf_says_that_it_failed(searching):
    async with searching(lambda prompt, _: "bug" if "Walk a" in prompt else "9") as gym:
        groups = await listed(await gym.start("tree", limit=2, group_size=2, max_failure_rate=1))
    stopped = {group["task_id"]: group["tree"]["stopped"] for group in groups}
    assert stopped == {"a": "failed", "b": "group_size"}


async def test_a_retry_that_cannot_be_replayed_does_not_hide_why_the_branch_failed(searching):
    def policy(prompt, sampling):
        return "bug" if "at 11" in prompt and sampling.seed % 2 else "1"

    async with searching(policy, option=["noisy=true"]) as gym:
        group = await gym.group("tree", chains=8, group_size=8, max_forks=3, max_failure_rate=1)
    causes = {r["failure"]["message"] for r in group["rollouts"] if r["failure"]}
    assert causes == {"ValueError: a bug"}
