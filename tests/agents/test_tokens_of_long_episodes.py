"""With sub-agents and compaction, each sampled token is trained once, after exactly its context."""

import random
from collections import defaultdict

import pytest
from tests.agents.teams import TEAM, call, check_each_call_is_trained_once, trained_calls
from tests.agents.test_compaction import is_summary
from tests.sampling.searching import check_tokens


def random_policy(prompt, sampling):
    draw = random.Random(sampling.seed)
    thought = f"<think>{draw.random()}</think>" * (draw.random() < 0.5)
    if is_summary(prompt):
        return thought + draw.choice(["", "So far so good.", "long " * 200, call("look")])
    if draw.random() < (0.03 if "Goal main" in prompt else 0.25):
        return f"{thought}Answer {draw.random()}."
    worlds = draw.choices(["shared", "fork"], k=draw.randrange(4))
    parent = draw.choice(["main", "main", "main.1"])
    calls = [
        *[call("add", n=draw.randrange(1000))] * 4,
        *[call("look", padding=draw.choice([0, 300, 700, 9000]))] * 6,
        *[call("ask", goals=["x"] * len(worlds), worlds=worlds)] * 2,
        call("keep", names=[f"{parent}.{draw.randint(1, 3)}"]),
        call("best", goals=["x", "y"]),
        *[call("submit")] * (draw.random() < 0.3),
    ]
    return thought + "".join(draw.choices(calls, k=draw.randint(1, 2)))


def random_settings(seed):
    draw = random.Random(seed)
    return {
        "seed": seed,
        "compaction": draw.choice(["summarize", "summarize", "drop"]),
        "history": draw.choice(["append", "template"]),
        "max_turns": draw.randint(3, 7),
        "max_tokens": draw.choice([150, 400]),
        "max_context_tokens": draw.choice([3500, 4500]),
        "max_response_tokens": draw.choice([None, None, 3000]),
        "max_subagent_tokens": draw.choice([300, 1500]),
    }


def sampled_by_subagents(rollout):
    return sum(sum(s["loss_mask"]) for s in rollout["sequences"] if s["agent"] != "main")


async def test_independent_rollouts_match_the_engines_log_and_repeat(searching):
    happened = set()
    async with searching(random_policy, f"{TEAM}:AsyncTeam", 8192) as gym:
        for seed in range(8):
            settings = random_settings(seed) | {"advantage": ["centered", "gigpo"][seed % 2]}
            gym.engine.said.clear()
            rollouts = (await gym.group("linear", group_size=2, **settings))["rollouts"]
            check_each_call_is_trained_once(rollouts, gym.engine)
            for rollout in rollouts:
                assert not rollout["failure"]
                check_tokens(rollout)
                assert sampled_by_subagents(rollout) <= settings["max_subagent_tokens"]
                longest = max(len(sequence["token_ids"]) for sequence in rollout["sequences"])
                assert longest <= settings["max_context_tokens"]
                happened |= rollout["incidents"].keys()
                happened |= {"kept" for a in rollout.get("agents", ()) if a["info"].get("kept")}
            if seed < 2:
                again = (await gym.group("linear", group_size=2, **settings))["rollouts"]
                assert [r["messages"] for r in again] == [r["messages"] for r in rollouts]
    assert happened >= {"compaction", "no_summary", "subagent_limit", "kept"}


@pytest.mark.slow
async def test_mcts_trains_only_on_what_was_sampled_after_its_context(searching):
    async with searching(random_policy, f"{TEAM}:AsyncTeam", 8192) as gym:
        search = {
            "width": 2,
            "max_iterations": 3,
            "step_stop": ["</think>"],
            "advantage": "tree_rl",
        }
        group = await gym.group("mcts", **search, **random_settings(0) | {"max_turns": 6})
    said = {(*prompt, *tokens) for prompt, tokens in gym.engine.said}
    assert any("compaction" in rollout["incidents"] for rollout in group["rollouts"])
    assert any("subagent_steps" in rollout for rollout in group["rollouts"])
    for rollout in group["rollouts"]:
        assert not rollout["failure"]
        # A reply that was paused is several calls, the last of which holds all its tokens.
        assert all(context + tokens in said for context, tokens in trained_calls(rollout))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
async def test_in_a_tree_each_call_has_a_total_weight_of_one(searching, seed):
    async with searching(random_policy, f"{TEAM}:AsyncTeam", 8192) as gym:
        # So few forks make the search replay turns that had sub-agents.
        group = await gym.group("tree", group_size=6, max_forks=3, **random_settings(seed))
    assert not any(node["lost"] for node in group["tree"]["nodes"])
    weights = defaultdict(float)
    for rollout in group["rollouts"]:
        assert not rollout["failure"]
        flat = [
            w
            for s in rollout["sequences"]
            for w, m in zip(s["weights"], s["loss_mask"], strict=True)
            if m
        ]
        for context, tokens in trained_calls(rollout):
            assert len(set(flat[: len(tokens)])) == 1
            weights[context, tokens] += flat[0]
            del flat[: len(tokens)]
    said = defaultdict(float)
    for prompt, tokens in gym.engine.said:
        said[tuple(prompt), tuple(tokens)] += 1
    assert weights == pytest.approx(said)
