"""Where each group starts, as the run learns."""

import pytest
from tests.runs.curriculum.cracking import expert, given, knows_last, one_by_one, options

pytestmark = pytest.mark.timeout(120)


async def test_the_start_moves_earlier_when_solved_and_later_when_all_fail(scripted):
    known = [9]
    async with scripted(knows_last(lambda: known[0]), **options(ids="8a")) as client:
        run = await client.start_run(
            "safe", start_from="reference", group_size=2, epochs=10, max_unacked=1
        )
        groups = []
        async for group in run.groups(consumer="test"):
            groups.append(group)
            known[0] = 9 if len(groups) < 5 else 3
            await run.ack("test", group["seq"])
    assert given(groups) == [7, 6, 4, 0, 0, 0, 2, 4, 5, 2]
    assert [group["rollouts"][0]["reward"] for group in groups] == [1] * 5 + [0, 0, 0, 1, 0]
    assert "prefix_turns" not in groups[3]


@pytest.mark.parametrize(("enough", "expected"), [(0.5, [4, 3, 2]), (0.75, [4, 4, 4])])
async def test_prefix_pass_rate_says_when_to_move(scripted, enough, expected):
    first_replies = iter([True, False] * 3)

    def half(prompt, sampling):
        is_first = prompt.count("assistant") == prompt.count("given") + 1
        return "no" if is_first and not next(first_replies) else expert(prompt, sampling)

    async with scripted(half, **options(ids="5a")) as client:
        groups = await one_by_one(client, start_from="reference", epochs=3, prefix_pass_rate=enough)
    assert given(groups) == expected


async def test_a_new_task_starts_where_the_others_have_got_to(scripted):
    ids = " ".join(f"{7 + n % 3}t{n}" for n in range(16))
    async with scripted(expert, **options(ids=ids)) as client:
        groups = await one_by_one(client, start_from="reference", group_size=1)
    left = [int(group["task_id"][0]) - group.get("prefix_turns", 0) for group in groups]
    assert left[0] == 1
    assert left[:10] == sorted(left[:10])
    assert given(groups[-3:]) == [0, 0, 0]


async def test_new_tasks_stay_near_what_the_policy_can_do(scripted):
    ids = " ".join(f"9t{n}" for n in range(24))
    async with scripted(knows_last(lambda: 3), **options(ids=ids)) as client:
        groups = await one_by_one(client, start_from="reference", group_size=1)
    assert {9 - turns for turns in given(groups[10:])} == {3, 4}


async def test_a_dropped_group_moves_the_start_too(scripted):
    prompts = []

    def watched(prompt, sampling):
        prompts.append(prompt)
        return expert(prompt, sampling) if prompt.count("given") > 2 or sampling.seed % 2 else "no"

    async with scripted(watched, **options(ids="4a")) as client:
        settings = {"start_from": "reference", "drop_zero_variance": True, "group_size": 8}
        groups = await one_by_one(client, epochs=0, max_groups=1, **settings)
    assert prompts[0].count("given") == 3
    assert given(groups) == [2]
