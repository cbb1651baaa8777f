"""Runs that earn nothing in one known way each, which the report must name."""

import re

import pytest
from tests.analysis.diagnosis.setups import ORDERS, call, turn_of
from tests.analysis.groups import group, rollout, save
from tests.support import listed

from forkgym.analysis.diagnosis.advice import CAUSES
from forkgym.analysis.report import Report
from forkgym_servers.settings import Settings

LOOKING = [call("look", page=page) for page in range(60)]
SETUPS = [  # Replies, settings, the causes in their order, and the first one's setting.
    ([call("cancel", order=7)], {}, [], None),
    ([call("give_up")], {}, ["unexplained"], None),
    (["<tool_call>cancel(7</tool_call>"], {}, ["unreadable_call", "only_errors"], "model_format"),
    (["Consider it done."], {}, ["no_call", "only_errors"], None),
    (
        [call("cancel", order=7)],
        {"max_tokens": 20},
        ["cut_off", "unreadable_call", "only_errors"],
        "max_tokens",
    ),
    (LOOKING, {}, ["max_turns"], "max_turns"),
    (LOOKING[:1], {}, ["repeated_reply"], "temperature"),
    (LOOKING, {"max_response_tokens": 60}, ["max_tokens"], "max_response_tokens"),
    ([call("cancel", order=1), call("give_up")], {}, ["errors"], None),
]


async def diagnosed(client, **settings):
    report = Report(diagnose=True)
    for each in await listed(await client.start_run("orders", task_ids=["quick"], **settings)):
        report.add(each)
    return report.summaries()[0]["zero_rewards"]


def causes(zeros):
    return [row["cause"] for row in zeros["causes"]]


async def test_each_way_to_earn_nothing_is_named_and_no_other(scripted):
    def reply(prompt, _):
        return replies[min(turn_of(prompt), len(replies)) - 1]

    async with scripted(reply, ORDERS) as client:
        for replies, settings, expected, setting in SETUPS:  # noqa: B007
            zeros = await diagnosed(client, max_turns=4, group_size=2, **settings)
            assert causes(zeros) == expected
            assert (zeros["rollouts"], zeros["scored"]) == (2 * bool(expected), 2)
            assert [row["setting"] for row in zeros["causes"][:1]] == [setting] * bool(expected)
        replies = LOOKING
        zeros = await diagnosed(client, max_context_tokens=1500)
        assert "context_length" in causes(zeros) and "cut_off" not in causes(zeros)


@pytest.mark.parametrize(
    ("incidents", "cause"),
    [
        ({"step_timeout": 1}, "step_timeout"),
        ({"timeout": 2}, "timeout"),
        ({"grade_timeout": 1, "ungraded": 1}, "grade_timeout"),
        ({"run_apart_memory": 1}, "grader_limit"),
        ({"compaction": 3}, "unexplained"),
    ],
)
def test_limits_on_time_and_memory_are_named(gym, incidents, cause):
    found = gym.summary(save([group("a", [rollout(0, incidents=incidents)])]))
    assert causes(found["zero_rewards"]) == [cause]


def test_every_setting_that_is_advised_exists():
    assert {each.setting for each in CAUSES.values()} <= {None, *Settings.fields()}


def answered(reward, *observations, opening=(), **more):
    messages = [{"role": "user", "content": "Error: fix this bug."}, *opening]
    for text in observations:
        messages += [
            {"role": "assistant", "content": "Error: no"},
            {"role": "tool", "content": text},
        ]
    return rollout(reward, messages=messages, **more)


def test_errors_that_differ_in_their_numbers_count_as_one_and_once_a_rollout(gym):
    members = [
        answered(1, "Error: There is no order 5."),
        answered(0, "Error: There is no order 12.", "Error: There is no order 13."),
        answered(0, "Error: There is no order -3.5.", "Traceback:\n  line 3\nKeyError: 'id'"),
        answered(0, "0 errors found", '{"error": null}', '{"error": {}}', "ok\n[Exit code 0.]"),
    ]
    zeros = gym.summary(save([group("a", members, group_id="g")]))["zero_rewards"]
    assert [(e["message"], e["rollouts"], e["rewarded"]) for e in zeros["errors"]] == [
        ("Error: There is no order 12.", 2, 1),
        ("KeyError: 'id'", 1, 0),
    ]
    assert zeros["errors"][1]["example"] == {"group_id": "g", "task_id": "a", "member": 2}
    assert [(c["cause"], c["rollouts"]) for c in zeros["causes"]] == [
        ("errors", 2),
        ("unexplained", 1),
    ]
    table = gym("report", "groups.jsonl").stdout
    assert re.search(r"error in 2 +Error: There is no order 12.*\n.*1 of the 1 rollouts", table)
    assert "Example: member 2 of group g, task a." in table


@pytest.mark.parametrize(
    ("observation", "error"),
    [
        ("Execution failed. Traceback:\nThat is not allowed.", "That is not allowed."),
        ("Execution failed. Traceback:\n  File x\nException: 401", "Exception: 401"),
        ('{"error": "No such file."}', "No such file."),
        ('{"error": {"code": 404, "message": "No such user."}}', "No such user."),
        ('{\n  "error": {\n    "message": "No such user."\n  }\n}', "No such user."),
        ([{"type": "text", "text": "x\n" * 9000 + "a.BadError: y"}], "a.BadError: y"),
    ],
)
def test_the_usual_forms_of_an_error_are_found(gym, observation, error):
    (row,) = gym.summary(save([group("a", [answered(0, observation)])]))["zero_rewards"]["errors"]
    assert error in row["message"]


def test_an_error_in_given_turns_is_not_the_policys(gym):
    given = [{"role": "assistant", "content": "?"}, {"role": "tool", "content": "Error: given"}]
    turn = {"agent": "main", "reward": None, "info": {}, "timings": {}, "spans": []}
    member = answered(0, "Fine.", opening=given, turns=[turn])
    found = gym.summary(save([group("a", [member], prefix_turns=1)]))
    assert found["zero_rewards"]["scored"] == 0
    assert causes(found["from_middle"]["zero_rewards"]) == ["unexplained"]


def test_failures_are_grouped_too_and_are_no_zeros(gym):
    failed = [
        rollout(None, failure={"kind": "engine_timeout", "message": f"No reply in {n} s.\x1b[2J"})
        for n in (5, 60)
    ]
    found = gym.summary(save([group("a", failed)]))
    (row,) = found["failure_causes"]
    assert (row["rollouts"], row["setting"]) == (2, "concurrency")
    assert (list(found["failures"].values()), found["zero_rewards"]["rollouts"]) == ([2], 0)
    assert "No reply in 5 s.?[2J" in gym("report", "groups.jsonl").stdout


def test_a_zero_is_the_environments_and_not_the_shaped_reward(gym):
    members = [rollout(0.5) | {"reward": -1, "env_reward": 0.5}, rollout(-0.25)]
    (row,) = gym.summary(save([group("a", members)]))["zero_rewards"]["causes"]
    assert (row["rollouts"], row["example"]["member"]) == (1, 1)


@pytest.mark.parametrize(
    ("answered", "more", "cause"),
    [
        (0, {}, "no_answer"),
        (1, {}, "unexplained"),
        (0, {"incidents": {"cut_off": 1}}, "cut_off"),
        (0, {"incidents": {"ungraded": 1}}, "ungraded"),
        (0, {"stop_reason": "max_turns"}, "max_turns"),
    ],
)
def test_a_missing_answer_is_told_from_a_wrong_one(gym, answered, more, cause):
    member = rollout(0, rewards={"reward/success": 0, "reward/answered": answered}, **more)
    assert causes(gym.summary(save([group("a", [member])]))["zero_rewards"]) == [cause]
