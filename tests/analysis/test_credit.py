"""Turn rewards, players and group scores in the store, reports, exports and rescoring."""

import itertools
import json
import random
from pathlib import Path

import httpx
import pyarrow.parquet
import pytest
from tests.agents.teams import call
from tests.analysis.groups import group as group_of
from tests.images.samples import noise, url
from tests.sampling.credit import NIM, by_turn, env, said, say
from tests.sampling.searching import choosing
from tests.sampling.test_subagent_credit import FILE as TEAMS
from tests.sampling.test_subagent_credit import two_teams
from tests.support import ENVS, read_groups, run_gym

from forkgym import group_packing

RED = url(noise())
TURNS = {"group_size": 6, "advantage": "turn_returns", "discount": 0.5, "max_turns": 4}


def write_groups(path, *groups):
    Path(path).write_text("".join(json.dumps(group) + "\n" for group in groups))


def rescored(gym, name, *arguments):
    gym("rescore", name, *arguments, "--out", "new.jsonl")
    return read_groups("new.jsonl")


def test_a_game_is_stored_reported_and_exported(gym, sample):
    groups = sample(NIM, choosing("1123x"), **TURNS)
    run, rollouts = groups[0]["run_id"], [r for group in groups for r in group["rollouts"]]
    gym("export", run, "--format", "groups", "--out", "groups.jsonl")
    assert read_groups("groups.jsonl") == groups
    summary, wins = gym.summary("groups.jsonl"), sum(rollout["reward"] for rollout in rollouts)
    assert summary["roles"]["first"] == {"agents": 18, "reward": pytest.approx(wins / 18)}
    forfeits = sum(rollout["turns"][-1]["reward"] == -0.5 for rollout in rollouts)
    assert summary["turn_rewards"] == pytest.approx(-0.5 * forfeits / 18) and forfeits
    assert summary["lengths"]["turns"]["max"] == max(len(r["turns"]) for r in rollouts)
    assert "role second" in gym("report", run).stdout

    gym("export", run, "--format", "parquet", "--out", "rows.parquet")
    for row, rollout in zip(
        pyarrow.parquet.read_table("rows.parquet").to_pylist(), rollouts, strict=True
    ):
        assert by_turn(row) == by_turn(rollout)
        assert [a["reward"] for a in row["agents"]] == [a["reward"] for a in rollout["agents"]]
    gym("export", run, "--format", "sft", "--out", "sft.jsonl")
    winners = [a for r in rollouts for a in r["agents"] if a["reward"] and said(a["messages"])]
    assert {agent["name"] for agent in winners} == {"first", "second"}
    assert [(row["agent"], said(row["messages"])) for row in read_groups("sft.jsonl")] == [
        (agent["name"], said(agent["messages"])) for agent in winners
    ]


@pytest.mark.parametrize(
    ("name", "replies"),
    [(NIM, "1123x"), (env("Auction"), [say(1), say(2), "Hm."]), (env("Coins"), "1230")],
)
def test_rescoring_with_the_same_environment_changes_nothing(gym, sample, name, replies):
    groups = sample(name, choosing(replies), **TURNS)
    assert rescored(gym, name, groups[0]["run_id"]) == groups


def test_rescoring_gives_new_turn_rewards_and_needs_a_files_settings(gym, sample):
    groups = sample(env("Coins"), choosing("1230"), **TURNS)
    write_groups("old.jsonl", *groups)
    doubled = (env("DoubledCoins"), "old.jsonl", "--saved-as", "coins")
    assert "Pass --advantage," in gym.refusal("rescore", *doubled)
    by_turns = (*doubled, "--advantage", "turn_returns")
    assert "Pass --discount and --step-weight," in gym.refusal("rescore", *by_turns)
    (new,) = rescored(gym, *by_turns, "--discount", 0.5)
    for before, now in zip(groups[0]["rollouts"], new["rollouts"], strict=True):
        assert [t["reward"] for t in now["turns"]] == [2 * t["reward"] for t in before["turns"]]
        expected = [2 * gain - before["advantage"] for gain in by_turn(before)]
        assert by_turn(now) == pytest.approx(expected)
    (plain,) = rescored(gym, *doubled, "--advantage", "centered")
    assert not any("advantages" in s for r in plain["rollouts"] for s in r["sequences"])

    for rollout in groups[0]["rollouts"]:  # This is how earlier versions wrote it.
        del rollout["turns"], rollout["sequences"][0]["advantages"]
    write_groups("old.jsonl", *groups)
    assert rescored(gym, *doubled) == groups
    assert "has no `turns`" in gym.refusal("rescore", *doubled, "--advantage", "turn_returns")


def test_rescoring_takes_a_new_discount_once_the_other_settings_are_known(gym, sample):
    coins, usual = env("Coins"), {"group_size": 6, "advantage": "turn_returns", "max_turns": 4}
    (group,) = sample(coins, choosing("1230"), limit=1, **usual)
    write_groups("old.jsonl", group)
    (new,) = rescored(gym, coins, group["run_id"], "--discount", 0.5)
    assert new != group
    flags = ("--advantage", "turn_returns", "--discount", 0.5)
    assert rescored(gym, coins, "old.jsonl", *flags) == [new]


async def test_rescoring_does_not_assume_the_baseline_of_subagents(searching, tmp_path):
    rollouts = await two_teams(searching, "Judged", agent_baseline="rollout")
    write_groups(
        old := tmp_path / "old.jsonl",
        group_of("any", rollouts) | {"env": "judged", "split": "train", "seed": 0},
    )
    flags = ("rescore", f"{TEAMS}:Judged", old, "--advantage", "centered")
    assert "Pass --agent-baseline," in run_gym(*flags).stderr


def test_rescoring_scores_the_group_again(gym, sample):
    (group,) = sample(env("Contest"), choosing(["a", "aa", "aaa"]), group_size=5)
    assert rescored(gym, env("Contest"), group["run_id"]) == [group]
    (new,) = rescored(gym, env("ReversedContest"), group["run_id"], "--saved-as", "contest")
    lengths = [rollout["rewards"]["reward/length"] for rollout in group["rollouts"]]
    assert [rollout["advantage"] for rollout in new["rollouts"]] == pytest.approx(
        [sum(lengths) / 5 - length for length in lengths]
    )
    write_groups("one.jsonl", group | {"rollouts": [group["rollouts"][0] | {"advantage": 0}]})
    failing = (env("PairwiseContest"), "one.jsonl", "--saved-as", "contest")
    assert "ZeroDivisionError" in gym.refusal("rescore", *failing)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: r["turns"][0].update(reward="lots"), "reward"),
        (lambda r: r["turns"][0].update(agent="third"), "'third' is not among"),
        (lambda r: r["turns"][0]["spans"][0].update(end=10**6), "must lie within a sequence"),
        (lambda r: r["agents"][0].update(parent="second"), "must come after its parent"),
    ],
)
def test_a_file_with_bad_turns_or_agents_is_refused(gym, sample, spoil, message):
    (group,) = sample(NIM, ["1"], limit=1)
    spoil(group["rollouts"][0])
    write_groups("bad.jsonl", group)
    assert message in gym.refusal("report", "bad.jsonl")


def test_packing_keeps_every_conversation_and_stores_what_repeats_once(sample):
    (group,) = sample(NIM, ["1"], limit=1)
    (rollout,), draw = group["rollouts"], random.Random(0)
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": RED}}]}
    history = [picture, *({"role": "user", "content": f"text {n}"} for n in range(30))]
    for agent in rollout["agents"]:
        agent["earlier_conversations"] = [history[: draw.randint(1, 31)] for _ in range(9)] + [[]]
    rollout["turns"][0]["note"], rollout["turns"][1]["info"] = "unknown", {"x": 1}
    rollout["turns"][2]["info"] = rollout["info"] = {"x": True}
    before = json.dumps(group)
    packed = group_packing.pack(group)
    assert json.dumps(group_packing.unpack(packed, group["seq"])) == before == json.dumps(group)
    assert packed.count(b'"text 0"') <= 4 and RED.encode() not in packed


async def test_both_encodings_of_the_stream_agree(searching):
    async with searching(choosing("123"), NIM) as run, httpx.AsyncClient(trust_env=False) as http:
        group = await run.group("linear", **TURNS)
        stream = await http.get(f"{run.url}/v1/runs/{group['run_id']}/stream")
    assert json.loads(stream.text.splitlines()[0]) == group


def test_exports_heed_tools_that_changed(gym, sample):
    def reply(prompt, sampling):
        return next(second) if "Now glue it." in prompt else call("hammer")

    second = itertools.cycle([call("glue"), "Done."])
    workshop = f"{ENVS / 'changing_tools.py'}:Workshop"
    (group,) = sample(workshop, reply, limit=1, sampler="mcts", max_turns=2)
    gym("export", group["run_id"], "--format", "dpo", "--out", "dpo.jsonl")
    (row,) = read_groups("dpo.jsonl")
    assert row["chosen"][0]["tool_calls"][0]["function"]["name"] == "glue"
    assert [tool["function"]["name"] for tool in json.loads(row["tools"])] == ["hammer", "glue"]
    done = gym("export", group["run_id"], "--format", "sft", "--out", "sft.jsonl")
    assert "the tools changed" in done.output
