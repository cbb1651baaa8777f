"""Agents of one episode with rewards of their own, in games and as sub-agents."""

import itertools
import math
import random
import re
from collections import defaultdict

import httpx
import pytest
from tests.sampling.credit import NIM, by_turn, env, plays, said, say
from tests.sampling.searching import check_tokens, choosing, decode, leaves
from tests.support import listed

import forkgym
from forkgym import GymError, ScriptedEngine

OUTSIDE = {"agent": f"{NIM.with_name('nim_agent.py')}:play"}


def credit(rollout):
    return {a["name"]: (a["reward"], pytest.approx(a["advantage"])) for a in rollout["agents"]}


def stones(messages):
    asked = (re.search(r"are (\d) stones", message["content"]) for message in messages)
    return [int(found[1]) for found in asked if found]


async def nim(searching, *scripts, **settings):
    async with searching(["1"], NIM) as run:
        run.engine._reply = plays(*scripts)
        group = await run.group("linear", group_size=len(scripts), **settings)
    return sorted(group["rollouts"], key=lambda rollout: -len(rollout["turns"]))


async def test_each_player_has_its_own_conversation_reward_and_baseline(searching):
    won, also_won, lost, forfeited = await nim(searching, "11111", "113", "23", "x")
    first, second = also_won["agents"]
    assert (stones(first["messages"]), said(first["messages"])) == ([5, 3], ["1", "3"])
    assert (stones(second["messages"]), said(second["messages"])) == ([4], ["1"])
    assert also_won["messages"] == first["messages"]
    assert [turn["agent"] for turn in also_won["turns"]] == ["first", "second", "first"]
    assert [(s["agent"], s["parent"]) for s in won["sequences"]] == [
        ("first", None),
        ("second", None),
    ]
    assert "are 5 stones" not in decode(won["sequences"][1]["token_ids"])
    check_tokens(won)
    assert credit(won) == {"first": (1, 0.5), "second": (0, -0.5)}
    assert by_turn(won) == [0.5, -0.5, 0.5, -0.5, 0.5] and by_turn(lost) == [-0.5, 0.5]
    assert forfeited["agents"][1]["messages"] == [] and by_turn(forfeited) == [-0.5]
    assert [rollout["reward"] for rollout in (won, lost)] == [1, 0]


async def test_a_turns_reward_goes_to_the_player_who_moved(searching):
    settings = {"advantage": "turn_returns", "discount": 1}
    won, forfeited = await nim(searching, "113", "1x", **settings)
    # The first player wins both games. The second's first turn earns 0 in one, and -0.5 in one.
    assert by_turn(won) == [0, 0.25, 0] and by_turn(forfeited) == [0, -0.25]


@pytest.mark.parametrize(
    "name", ["Auction", pytest.param("SandboxedAuction", marks=pytest.mark.slow)]
)
async def test_players_of_one_role_share_a_baseline_and_keep_their_tool_results(searching, name):
    async with searching(["1"], env(name)) as run:
        run.engine._reply = plays([say(5), say(1), say(3)], [say(5) + say(0), say(5), say(7)])
        settings = {"group_size": 2, "advantage": "leave_one_out", "drop_zero_variance": True}
        (batch,) = [each async for each in (await run.start("linear", **settings)).batches(1)]
    low, high = sorted(batch.groups[0]["rollouts"], key=lambda r: r["rewards"]["reward/one"])
    # Each of the bids 1, 3, 5 and 7 is compared with the mean of the other three.
    assert credit(low) == {"seller": (5, 0), "bidder:1": (1, -4), "bidder:2": (3, 3 - 13 / 3)}
    assert credit(high) == {"seller": (5, 0), "bidder:1": (5, 5 - 11 / 3), "bidder:2": (7, 4)}
    seller, bidder, _ = (agent["messages"] for agent in high["agents"])
    assert [message["role"] for message in bidder] == ["system", "user", "assistant", "tool"]
    assert [message["content"] for message in seller[2:]] == [
        "Done.",
        "Error: Your turn has ended, so this call was not run.",
    ]
    assert batch.agents == ["seller", "bidder:1", "bidder:2"] * 2 and set(batch.rewards) == {5}
    assert sorted(batch.agent_rewards) == sorted(batch.turn_rewards.sum(1)) == [1, 3, 5, 5, 5, 7]
    gains = dict(
        zip(batch.agent_rewards, batch.advantages.sum(1) / batch.loss_mask.sum(1), strict=True)
    )
    assert (gains[1], gains[7]) == (-4, 4)


@pytest.mark.parametrize("advantage", ["centered", "tree_grpo", "tree_rl"])
async def test_a_tree_credits_each_move_to_its_player(searching, advantage):
    def reply(prompt, sampling):
        return str(
            random.Random(sampling.seed).randint(
                1, min(3, int(re.findall(r"are (\d)", prompt)[-1]))
            )
        )

    async with searching(reply, NIM) as run:
        settings = {"task_ids": ["7"], "advantage": advantage, "prefix_weight": "once"}
        group = await run.group("tree", group_size=9, chains=3, max_forks=3, **settings)
    assert group["tree"]["pairs"] == []
    assert {rollout["reward"] for rollout in group["rollouts"]} == {0, 1}
    for rollout, path in leaves(group):
        check_tokens(rollout)
        movers = [turn["agent"] for turn in rollout["turns"]]
        assert movers == [node["player"] for node in path[1:]]
        assert rollout["reward"] == (movers[-1] == "first")
        assert by_turn(rollout, "weights") == [1 / node["visits"] for node in path[1:]]
        # The game is zero-sum, so the second player's advantage is the first one's, negated.
        signs = [1 if mover == "first" else -1 for mover in movers]
        expected = [rollout["advantage"]] * len(movers)
        if advantage == "tree_rl":
            expected, above = [], path[0]
            for parent, node in itertools.pairwise(path):
                above = parent if node["visits"] < parent["visits"] else above
                expected.append(2 * node["value"] - path[0]["value"] - above["value"])
        assert by_turn(rollout) == pytest.approx(
            [s * e for s, e in zip(signs, expected, strict=True)]
        )


@pytest.mark.slow
async def test_an_outside_agent_in_a_run_gets_the_same_credit(searching):
    async with searching(["1"], NIM, **OUTSIDE) as run:
        run.engine._reply = plays("113", "1x")
        group = await run.group("linear", group_size=2, advantage="turn_returns", discount=1)
    forfeited, won = sorted(group["rollouts"], key=lambda rollout: len(rollout["turns"]))
    assert by_turn(won) == [0, 0.25, 0] and by_turn(forfeited) == [0, -0.25]
    assert [said(agent["messages"]) for agent in won["agents"]] == [["1", "3"], ["1"]]
    check_tokens(won)


async def test_tools_that_a_step_gives_are_for_the_next_player(searching):
    async with searching(["Hi."], env("Masks")) as run:
        (rollout,) = (await run.group("linear"))["rollouts"]
    texts = [(s["agent"], decode(s["token_ids"])) for s in rollout["sequences"]]
    shown = [(agent, "purr" in text, "bark" in text) for agent, text in texts]
    assert shown == [("cat", False, False), ("cat", True, False), ("dog", False, True)]


@pytest.mark.parametrize(
    "agent",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param(OUTSIDE, marks=pytest.mark.integration),
    ],
    ids=["built-in", "outside"],
)
async def test_self_play_learns_the_winning_moves(searching, agent):
    """The policy is a table of logits for each pile, which is trained only on a run's batches."""
    logits = defaultdict(lambda: dict.fromkeys("123", 0.0))

    def reply(prompt, sampling):
        row = logits[int(re.findall(r"are (\d)", prompt)[-1])]
        return random.Random(sampling.seed).choices("123", [*map(math.exp, row.values())])[0]

    async with searching(reply, NIM, **agent) as run:
        for seed in range(8):
            started = await run.client.start_run("nim", group_size=8, seed=seed)
            (batch,) = [each async for each in started.batches(3)]
            for tokens, gains in zip(batch.token_ids, batch.advantages, strict=True):
                for at in gains.nonzero()[0][::2]:  # A reply is a digit and the end of the turn.
                    row = logits[int(re.findall(r"are (\d)", decode(tokens[:at].tolist()))[-1])]
                    row[decode([int(tokens[at])])] += 0.5 * float(gains[at])
    best = {pile: max(logits[pile], key=logits[pile].get) for pile in (2, 3, 5, 6, 7)}
    assert best == {2: "2", 3: "3", 5: "1", 6: "2", 7: "3"}


async def test_the_reference_and_a_clients_own_loop_take_every_seat(searching):
    async with searching(["1"], NIM) as run:
        (solved,) = (await run.group("linear", policy="reference"))["rollouts"]
        episode = await run.client.reset("nim", "5")
        assert episode.state.player == "first"
        own = await forkgym.rollout(episode, ScriptedEngine(["2", "3"]))
    assert [said(agent["messages"]) for agent in solved["agents"]] == [["1", "3"], ["1"]]
    assert credit(solved) == {"first": (1, 0), "second": (0, 0)}
    assert credit(own) == {"first": (0, 0), "second": (1, 0)}


async def test_max_turns_counts_the_turns_of_all_players(searching):
    (rollout,) = await nim(searching, "11111", max_turns=3)
    assert (len(rollout["turns"]), rollout["stop_reason"]) == (3, "max_turns")


async def test_a_failed_game_gives_no_player_a_reward(searching):
    def reply(prompt, sampling):
        if "are 4" in prompt:
            raise GymError("The engine is down.")
        return "1"

    async with searching(reply, NIM) as run:
        started = await run.start("linear")
        rollout = (await anext(aiter(started.groups())))["rollouts"][0]
    assert credit(rollout) == {"first": (None, 0), "second": (None, 0)}
    assert not any(rollout["sequences"][0]["loss_mask"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "mcts"}, "follows only one agent"),
        ({"sampler": "threads"}, "follows only one agent"),
        ({"advantage": "gigpo"}, "Use turn_returns"),
        ({"sampler": "tree", "step_stop": ["."]}, "step_stop does not apply"),
        ({"advantage": "std", "agent_baseline": "rollout"}, "Use centered or leave_one_out"),
    ],
)
async def test_settings_that_would_misread_a_game_are_refused(searching, settings, message):
    async with searching(choosing("1"), NIM) as run:
        with pytest.raises(GymError, match=message):
            await listed(await run.client.start_run("nim", **settings))


async def test_a_misnamed_reward_key_is_refused_at_the_start(searching):
    with pytest.raises(GymError, match=r"'reward/succes' of the player x .*'reward/success'"):
        async with searching(["1"], env("Misnamed")):
            pass


async def ask(endpoint, messages, model="any", tools=None, **headers):
    async with httpx.AsyncClient(trust_env=False) as http:
        reply = await http.post(
            f"{endpoint['base_url']}/chat/completions",
            json={"model": model, "messages": messages, "tools": tools},
            headers={f"Forkgym-{name}": value for name, value in headers.items()},
        )
    messages.append(reply.json()["choices"][0]["message"])
    return messages[-1]["content"]


async def test_an_outside_agents_call_belongs_to_the_player_to_move_or_the_one_it_names(searching):
    async with searching(["1", "1", "3", "Well played."], NIM) as run:
        episode, seen = await run.client.reset("nim", "5"), defaultdict(list)
        endpoint = await episode.record()
        while not (state := episode.state).done:
            seen[state.player] += state.observation
            await episode.step(await ask(endpoint, seen[state.player]))
        await ask(endpoint, [{"role": "user", "content": "Any comment?"}], model="second")
        rollout = await episode.rollout()
    assert credit(rollout) == {"first": (1, 0), "second": (0, 0)}
    first, second = rollout["agents"]
    assert said(first["messages"]) == ["1", "3"] and said(second["messages"]) == ["Well played."]
    assert [said(each) for each in second["earlier_conversations"]] == [["1"]]
    assert [sequence["agent"] for sequence in rollout["sequences"]] == ["second", "first", "second"]
    assert [[s["sequence"] for s in turn["spans"]] for turn in rollout["turns"]] == [[1], [0], [1]]
    assert all(turn["timings"]["model"] > 0 for turn in rollout["turns"])


@pytest.mark.parametrize("action", ["7", say(7)])
async def test_a_side_call_before_a_step_does_not_get_its_turn(searching, action):
    async with searching([action, "A title", "Done."], env("Coins")) as run:
        episode = await run.client.reset("coins", "only")
        endpoint, main = await episode.record(), [{"role": "user", "content": "Go."}]
        await ask(endpoint, main, tools=[{"type": "function", "function": {"name": "say"}}])
        await ask(endpoint, [{"role": "user", "content": "Write a title."}])
        await episode.step(main[-1])
        await ask(endpoint, main[:1])
        (turn,) = (await episode.rollout())["turns"]
    assert bool(main[-1].get("tool_calls")) == (action != "7")
    assert (turn["agent"], [span["sequence"] for span in turn["spans"]]) == ("main", [0])


@pytest.mark.parametrize("named", [False, True])
async def test_an_outside_agents_other_conversations_are_kept(searching, named):
    async with searching(list("abcde"), env("Coins")) as run:
        episode = await run.client.reset("coins", "only")
        endpoint, main = await episode.record(), [{"role": "user", "content": "Go."}]
        await ask(endpoint, main)
        for name, parent in (("scout", "main"), ("helper", "scout")):
            headers = {"Agent": name, "Parent": parent, "Role": name + "s"} if named else {}
            await ask(endpoint, [{"role": "user", "content": name}], **headers)
        await episode.step("4")
        await ask(endpoint, [main[0], {"role": "assistant", "content": "Edited."}, main[0]])
        rollout = await episode.rollout()
    found = [(a["name"], a["parent"], a["role"], said(a["messages"])) for a in rollout["agents"]]
    assert found[0] == ("main", None, "main", ["Edited.", "d"])
    assert found[1:] == (
        [("scout", "main", "scouts", ["b"]), ("helper", "scout", "helpers", ["c"])]
        if named
        else [("main.1", "main", "subagent", ["b"]), ("main.2", "main", "subagent", ["c"])]
    )
    assert [said(each) for each in rollout["agents"][0]["earlier_conversations"]] == [["a"]]
    names = [(name, parent) for name, parent, *_ in found]
    assert [(s["agent"], s["parent"]) for s in rollout["sequences"]] == [*names, names[0]]
    assert [turn["agent"] for turn in rollout["turns"]] == [names[2][0]]
