"""Prefixes from the rollouts of this run, of an earlier run, and of a file."""

import json

import pytest
from tests.runs.curriculum.cracking import (
    expert,
    first_group,
    given,
    knows_last,
    one_by_one,
    options,
    position,
)
from tests.support import listed

from forkgym import GymError

pytestmark = pytest.mark.timeout(120)


def replies(group):
    return [m["content"] for m in group["rollouts"][0]["messages"] if m["role"] == "assistant"]


async def played_with(client, policies, playing, **settings):
    """Play one group with each policy in turn. `playing` holds the current one."""
    playing[:] = policies
    run = await client.start_run(
        "safe", start_from="successes", epochs=len(policies), max_unacked=1, **settings
    )
    groups = []
    async for group in run.groups(consumer="test"):
        groups.append(group)
        playing.pop(0)
        await run.ack("test", group["seq"])
    return groups


def dawdler(prompt, sampling):
    return "wait" if prompt.count("wait") < 2 and "At 1." not in prompt else expert(prompt, None)


async def test_a_run_returns_to_its_own_success_with_that_episodes_seed(scripted):
    playing, novice = [], knows_last(lambda: 1)
    async with scripted(lambda *call: playing[0](*call), **options()) as client:
        policies = [novice, expert, novice, novice, novice, novice]
        groups = await played_with(client, policies, playing, seed=10)
        assert given(groups) == [0, 0, 0, 1, 2, 3]
        assert [group["seed"] for group in groups] == [10, 11, 12, 11, 11, 11]
        assert [group["rollouts"][0]["reward"] for group in groups] == [0, 1, 0, 0, 0, 1]
        assert groups[-1]["rollouts"][0]["messages"] == groups[1]["rollouts"][0]["messages"]

        groups = await played_with(client, [dawdler, expert, novice, novice], playing)
        assert replies(groups[0]) == ["wait", "wait", "1", "2", "3", "4"]
        assert (replies(groups[-1]), groups[-1]["seed"]) == (["1", "no"], 1)


async def test_of_groups_that_run_together_the_shortest_success_is_kept(scripted):
    def reply(prompt, sampling):
        dawdles = "seed 1." in prompt and prompt.count("wait") < 20
        return "wait" if dawdles else expert(prompt, sampling)

    async with scripted(reply, **options()) as client:
        asked = {"start_from": "successes", "group_size": 1}
        run = await client.start_run("safe", epochs=2, keep_acked=0, **asked)
        groups = await listed(run)
        assert [len(replies(group)) for group in groups] == [4, 24]
        async for group in run.groups(consumer="test"):
            await run.ack("test", group["seq"])
        assert (await run.status())["pruned"] == 2
        group = await first_group(client, success_runs=[run.id], **asked)
    assert (given([group]), group["seed"]) == ([3], 0)


async def test_a_success_that_no_longer_replays_is_forgotten(scripted):
    playing = []
    async with scripted(lambda *call: playing[0](*call), **options(noisy=True)) as client:
        groups = await played_with(client, [expert, *[lambda *_: "no"] * 3], playing)
    assert given(groups) == [0, 0, 0, 0]
    assert [group["seed"] for group in groups] == [0, 1, 2, 3]
    assert [g["rollouts"][0]["incidents"].get("bad_prefix", 0) for g in groups] == [0, 0, 1, 0]
    assert [group["rollouts"][0]["reward"] for group in groups] == [1, 0, 0, 0]


async def test_the_successes_of_an_earlier_run_outlast_that_run(scripted):
    def only_a(prompt, sampling):
        return "no" if position(prompt)[0] == "4b" else expert(prompt, sampling)

    async with scripted(only_a, **options(ids="4a 4b 4none")) as client:
        earlier = await client.start_run("safe", seed=7)
        await listed(earlier)
        asked = {"start_from": "successes", "success_runs": [earlier.id]}
        with pytest.raises(GymError, match="no rollout that solved one of this run's tasks"):
            await first_group(client, task_ids=["4b"], **asked)
        groups = await one_by_one(client, **asked | {"start_from": "both"})
        assert [replies(group)[0] for group in groups] == ["given 1", "given 1", "1"]

        run = await client.start_run("safe", epochs=2, max_unacked=1, keep_acked=0, **asked)
        groups = []
        async for group in run.groups(consumer="test"):
            if not groups:
                await earlier.delete()
            groups.append(group)
            await run.ack("test", group["seq"])
        assert given(groups) == [3, 0, 3, 2, 0, 2]
        assert [group["seed"] for group in groups] == [7, 1, 9, 7, 4, 9]
        assert (await run.status())["pruned"] == 6
        assert given([await first_group(client, **asked | {"success_runs": [run.id]})]) == [3]


async def test_the_service_offers_the_successes_in_its_files(scripted, tmp_path):
    async with scripted(expert, **options(ids="4a 4b")) as client:
        groups = sorted(await listed(await client.start_run("safe")), key=lambda g: g["seed"])
    del groups[0]["rollouts"][0]["turns"]  # An older forkgym wrote none.
    groups[1]["rollouts"][0]["messages"][3]["content"] = "no"  # This would set off the alarm.
    (file := tmp_path / "old.jsonl").write_text("\n".join(map(json.dumps, groups)))
    async with scripted(expert, success_files=[file], **options(ids="4a 4b")) as client:
        kept, edited = await one_by_one(client, start_from="successes", seed=5)
    assert (given([kept, edited]), kept["seed"], edited["seed"]) == ([3, 0], 0, 6)
    assert [(r["reward"], r["incidents"]) for r in edited["rollouts"]] == [
        (1, {"bad_prefix": 1})
    ] * 2
    with pytest.raises(GymError, match=r"Cannot read .*gone\.jsonl"):
        async with scripted(expert, success_files=[tmp_path / "gone.jsonl"], **options()):
            pass
