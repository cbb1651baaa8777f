"""A prefix must end before the turn that solves its task, or its group is paid for nothing."""

import pytest
from tests.runs.curriculum.cracking import first_group, given, one_by_one
from tests.support import ENVS, listed

pytestmark = pytest.mark.timeout(120)


def chores(**options):
    return {"env": ENVS / "chores.py", "envs": {"chores": {"options": options}}}


def diligent(prompt, _):
    return "bye" if "3 done." in prompt else "one"


@pytest.mark.parametrize("sampler", [{}, {"sampler": "tree"}, {"sampler": "mcts", "max_forks": 3}])
async def test_a_model_that_does_nothing_earns_nothing(scripted, caplog, sampler):
    ids = "all-bye one-one-one-bye one-all-look-look-look-look-bye"
    async with scripted(["bye"], **chores(ids=ids)) as client:
        groups = await one_by_one(client, "chores", start_from="reference", epochs=2, **sampler)
    assert given(groups) == [0, 2, 1] * 2
    assert {r["reward"] for group in groups for r in group["rollouts"]} == {0}
    assert [g["rollouts"][0]["incidents"] for g in groups] == [{"bad_prefix": 1}] + [{}] * 5
    assert caplog.text.count("task all-bye of chores solves it in its first turn") == 1


async def test_both_falls_back_to_a_success_from_the_first_group_on(scripted):
    replies = [diligent]
    ids = "all-bye all-look-bye all-look-look-bye one-all-bye"
    async with scripted(lambda *asked: replies[0](*asked), **chores(ids=ids)) as client:
        await listed(earlier := await client.start_run("chores", group_size=1))
        replies[0] = lambda *_: "bye"
        asked = {"start_from": "both", "success_runs": [earlier.id], "epochs": 2}
        groups = await one_by_one(client, "chores", **asked)
    assert given(groups) == [2, 2, 2, 1] * 2
    assert {(r["reward"], *r["incidents"]) for g in groups for r in g["rollouts"]} == {(0,)}


async def test_both_keeps_the_runs_own_success_in_place_of_such_a_solution(scripted):
    replies = iter(["one", "one", "one", "bye"])
    async with scripted(lambda *_: next(replies, "bye"), **chores()) as client:
        groups = await one_by_one(client, "chores", start_from="both", group_size=1, epochs=3)
    assert given(groups) == [0, 0, 1]


async def test_a_success_that_its_first_turn_solves_gives_way_to_a_longer_one(scripted):
    played = ["all bye", "bye", "bye", "bye", "one one one bye"]
    replies = iter(" ".join(played).split())
    async with scripted(lambda *_: next(replies, "bye"), **chores()) as client:
        asked = {"start_from": "successes", "group_size": 1, "epochs": 7}
        groups = await one_by_one(client, "chores", **asked)
    assert given(groups) == [0, 0, 0, 0, 0, 0, 1]
    tried = [number for number, group in enumerate(groups) if group["rollouts"][0]["incidents"]]
    assert tried == [2]


@pytest.mark.parametrize(
    ("passing", "turns", "incidents"), [({"min_reward": 0.5}, 1, {}), ({}, 0, {"bad_prefix": 1})]
)
async def test_a_solution_that_passes_only_by_min_reward_may_end_before_its_last_action(
    scripted, passing, turns, incidents
):
    options = chores(ids="one-one-bye-look", scored="share")
    async with scripted(["bye"], **options) as client:
        group = await first_group(client, "chores", **passing)
    assert given([group]) == [turns]
    assert group["rollouts"][0]["incidents"] == incidents


@pytest.mark.parametrize(
    ("scored", "solution", "turns"),
    [("counted", "one-one-one-bye", 2), ("counted", "one-one-one", 2), ("unless_lost", "a-b-c", 2)],
)
async def test_a_pass_that_can_still_be_bettered_or_lost_is_given(
    scripted, scored, solution, turns
):
    async with scripted(["bye"], **chores(ids=solution, scored=scored)) as client:
        assert given([await first_group(client, "chores")]) == [turns]
