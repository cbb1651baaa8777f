"""Which tasks a run with a curriculum plays."""

import itertools
from collections import Counter

import pytest
from tests.runs.curriculum.cracking import (
    SAFE,
    expert,
    given,
    knows_last,
    one_by_one,
    options,
    position,
)
from tests.support import ENVS, listed

pytestmark = pytest.mark.timeout(120)

IDS = "1easy 1hard 1half 1easy2 1hard2 1broken"


def by_name():
    """A policy that solves easy tasks always, hard ones never, and the others every other time."""
    turn = itertools.cycle(["1", "no"])

    def reply(prompt, _):
        if "Safe" not in prompt:
            return "9"
        name = position(prompt)[0][1:].rstrip("0123456789")
        return {"easy": "1", "hard": "no", "broken": "bug"}.get(name) or next(turn)

    return reply


def names(groups):
    return [group["task_id"][1:] for group in groups]


async def test_mixed_tasks_are_favored_and_the_others_are_retried_in_order(scripted):
    async with scripted(by_name(), **options(ids=IDS)) as client:
        groups = await one_by_one(client, curriculum=True, curriculum_explore=0.5, epochs=4)
    assert names(groups[:3]) == ["easy", "hard", "half"]
    assert names(groups[3::2]) == ["half"] * 11
    assert names(groups[4::2]) == [name[1:] for name in (IDS.split() * 3)[3:13]]
    assert [group["seed"] for group in groups] == list(range(24))


async def test_a_task_leaves_once_it_is_learned_and_returns_once_it_is_in_reach(scripted):
    policy, renamed = by_name(), {"1a": "1half", "1b": "1hard"}

    def reply(prompt, sampling):
        task = position(prompt)[0]
        return policy(prompt.replace(task, renamed[task]), sampling)

    async with scripted(reply, **options(ids="1a 1b")) as client:
        run = await client.start_run(
            "safe", curriculum=True, group_size=2, epochs=15, max_unacked=1
        )
        played = ""
        async for group in run.groups(consumer="test"):
            played += group["task_id"][1]
            if len(played) == 10:
                renamed = {"1a": "1easy", "1b": "1half"}
            await run.ack("test", group["seq"])
    assert played == "aaaaabaaaa" + "aabbbabbbb" + "bbbbbabbbb"


async def test_a_mix_keeps_its_weights_and_a_batch_repeats_no_favored_task(scripted):
    ids = " ".join(f"1{name}{n}" for n in range(8) for name in ("half", "easy"))
    async with scripted(
        by_name(), **options(ids=ids) | {"env": [SAFE, ENVS / "walk.py"]}
    ) as client:
        mix = [{"env": "safe", "weight": 3}, {"env": "walk", "weight": 1, "limit": 2}]
        settings = {"curriculum": True, "group_size": 2, "concurrency": 2, "epochs": 0}
        groups = await listed(await client.start_run(mix=mix, max_groups=40, **settings))
        assert Counter(group["env"] for group in groups) == {"safe": 30, "walk": 10}
        assert sum("half" in name for name in names(groups)) > 20

        pace = {"max_staleness": 0, "groups_per_version": 8, "max_groups": 8}
        groups = await listed(await client.start_run("safe", **settings, **pace))
        assert len({*names(groups)}) == 8


async def test_a_task_stays_favored_while_its_start_point_moves(scripted):
    def reply(prompt, sampling):
        return "no" if "hard" in prompt else expert(prompt, sampling)

    async with scripted(reply, **options(ids="8a 8hard 1b")) as client:
        groups = await one_by_one(client, curriculum=True, start_from="reference", epochs=3)
    assert names(groups) == ["a"] * 5 + ["hard", "b", "a", "hard"]
    assert given(groups)[:5] == [7, 6, 4, 0, 0]


async def test_a_task_whose_start_point_only_swings_is_set_aside(scripted):
    """`swings` always passes with one turn left, and never with two."""
    policy, last_digit = by_name(), knows_last(lambda: 1)

    def reply(prompt, sampling):
        return (last_digit if "swings" in prompt else policy)(prompt, sampling)

    async with scripted(reply, **options(ids="4swings 1half 1easy 1hard")) as client:
        groups = await one_by_one(client, curriculum=True, start_from="reference", epochs=4)
    assert given(groups)[:3] == [3, 2, 3]
    assert names(groups[:5]) == ["swings"] * 3 + ["half"] * 2
    assert "swings" not in names(groups[3:15])


async def test_a_restart_changes_no_choice(scripted):
    setup = options(ids="6a 5b 1c 7none 4d 6e")
    asked = {"curriculum": True, "start_from": "both", "shuffle": True, "epochs": 5}

    def choices(groups):
        return [(g["task_id"], g["seed"], g.get("prefix_turns")) for g in groups]

    async with scripted(policy := knows_last(lambda: 4), **setup) as client:
        whole = await one_by_one(client, **asked)
        run_id = (await client.start_run("safe", group_size=2, max_unacked=1, **asked)).id
    groups = []
    for end in (7, 19, 30):
        async with scripted(policy, **setup) as client:
            async for group in (run := client.run(run_id)).groups(consumer="test"):
                groups.append(group)
                await run.ack("test", group["seq"])
                if len(groups) == end:
                    break
    assert choices(groups) == choices(whole)
    assert len({*given(whole)}) > 3
