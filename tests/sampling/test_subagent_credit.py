"""Which reward the tokens of a sub-agent are credited with."""

import itertools
import random

import pytest
from tests.agents.teams import ask, call, following, goal_and_turn
from tests.sampling.searching import leaves
from tests.support import ENVS, listed

from forkgym import GymError

FILE = ENVS / "credited_team.py"


def values(rollout, agent, name="advantages"):
    """Return the value of each of an agent's replies."""
    (sequence,) = [each for each in rollout["sequences"] if each["agent"] == agent]
    runs = itertools.groupby(zip(sequence["loss_mask"], sequence[name], strict=True))
    return [value for (trained, value), _ in runs if trained]


async def two_teams(searching, name, *, world="shared", **settings):
    """One sub-agent earns 2 in a turn and answers 10, and the other earns 6 and answers 30."""
    goals = iter("ab")
    reply = following(main=["", "Done."], a=[call("earn", n=2), "10"], b=[call("earn", n=6), "30"])
    async with searching(
        lambda *asked: reply(*asked) or ask(next(goals), world=world), f"{FILE}:{name}"
    ) as run:
        group = await run.group("linear", group_size=2, **settings)
    return sorted(group["rollouts"], key=lambda r: r["agents"][1]["messages"][0]["content"])


async def test_a_subagent_shares_its_parents_advantage_and_adds_to_its_returns(searching):
    low, high = await two_teams(searching, "Earners", advantage="turn_returns", discount=0.5)
    assert [turn["agent"] for turn in low["turns"]] == ["main", "main.1", "main"]
    assert [(a["reward"], a["advantage"], a["turn"]) for a in low["agents"]] == [
        (None, -2, None),
        (None, -2, 0),
    ]
    # The returns are 1, 2, 0 and 3, 6, 0. The sub-agent's answer counts with its parent's turn.
    assert (values(low, "main"), values(low, "main.1")) == ([-3, -2], [-4, -3])
    assert (values(high, "main"), values(high, "main.1")) == ([3, 2], [4, 3])


async def test_gigpo_credits_a_subagents_work_to_the_turn_that_started_it(searching):
    low, _ = await two_teams(searching, "Earners", advantage="gigpo", discount=0.5)
    # The first turns' returns are 2 + 1 and 6 + 3. The second turns see different answers.
    assert (values(low, "main"), values(low, "main.1")) == ([-5, -2], [-5, -5])


async def test_a_fork_that_is_thrown_away_earns_nothing(searching):
    rollouts = await two_teams(searching, "Earners", world="fork", advantage="turn_returns")
    assert {turn["reward"] for rollout in rollouts for turn in rollout["turns"]} == {None}


async def test_a_kept_fork_earns_what_its_steps_give_in_its_parents_episode(searching):
    script = following(
        main=[ask("a", "a", "b", world="fork"), call("keep", names=["main.2", "main.3"]), "."],
        a=[call("earn", n=5), call("earn", n=5), "."],
        b=[ask("a"), call("earn", n=5), "."],
    )
    async with searching(script, f"{FILE}:EarnersOnce") as run:
        (rollout,) = (await run.group("linear", advantage="turn_returns"))["rollouts"]
    earned = {agent["name"]: [] for agent in rollout["agents"]}
    for turn in rollout["turns"]:
        earned[turn["agent"]].append(turn["reward"])
    assert earned == {
        "main": [None] * 3,
        "main.1": [None, None],
        "main.2": [5, 0],
        "main.3": [None, 0],
        "main.3.1": [0, 0],
    }


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Judged", {}, [10 - 20, 30 - 20]),
        ("Judged", {"agent_baseline": "rollout"}, [10 - 4, 30 - 4]),
        ("Judged", {"agent_baseline": "rollout", "advantage": "leave_one_out"}, [10 - 6, 30 - 2]),
        pytest.param("ForkedJudged", {}, [-10, 10], marks=pytest.mark.slow),
    ],
)
async def test_a_subagent_with_its_own_reward(searching, name, settings, expected):
    rollouts = await two_teams(searching, name, **settings)
    assert [(r["reward"], r["agents"][1]["reward"]) for r in rollouts] == [(2, 10), (6, 30)]
    for rollout, gain in zip(rollouts, expected, strict=True):
        assert values(rollout, "main.1") == [gain] * 2 and rollout["agents"][1]["advantage"] == gain
        assert values(rollout, "main") == [rollout["advantage"]] * 2


@pytest.mark.parametrize(
    ("answer", "message"),
    [("misnamed", r"'main.7', which is not one of .* \(main.1\)"), ("infinite", "main.1 is inf")],
)
async def test_a_bad_reward_for_a_subagent_is_a_failure(searching, answer, message):
    async with searching(following(main=[ask("a"), "Bye."], a=[answer]), f"{FILE}:Judged") as run:
        with pytest.raises(GymError, match=message):
            await listed(await run.start("linear"))


async def test_in_a_tree_a_subagents_tokens_count_as_its_turns_do(searching):
    def reply(prompt, sampling):
        goal, turn = goal_and_turn(prompt)
        earn = call("earn", n=random.Random(sampling.seed).randint(1, 9))
        return [ask("a"), earn, "Done."][turn] if goal == "main" else [earn, "1"][turn]

    async with searching(reply, f"{FILE}:Earners") as run:
        settings = {"advantage": "tree_rl", "prefix_weight": "once"}
        group = await run.group("tree", group_size=6, chains=2, **settings)
    for rollout, path in leaves(group):
        assert values(rollout, "main.1", "weights") == [1 / path[1]["visits"]] * 2
        assert values(rollout, "main.1") == values(rollout, "main")[:1] * 2
    assert any(path[1]["visits"] > 1 for _, path in leaves(group))
