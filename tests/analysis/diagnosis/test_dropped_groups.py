"""A run with drop_zero_variance delivers no group of zeros, and must still say why they are."""

import asyncio
import json
import re
import sqlite3
from pathlib import Path

import httpx
import pytest
from tests.analysis.diagnosis.setups import ORDERS, call, turn_of
from tests.support import listed, run_gym, served, status_when, until

from forkgym import GymError
from forkgym.storage import dropped_groups

DROPPING = {"task_ids": ["quick"], "group_size": 2, "drop_zero_variance": True, "concurrency": 1}
STATE = ("--state-dir", "state")


async def test_a_run_that_dropped_every_group_is_diagnosed_by_its_latest(
    scripted, gym, monkeypatch
):
    monkeypatch.setattr(dropped_groups, "KEPT", 3)
    calls, restarted = 0, False

    async def reply(prompt, _):
        nonlocal calls
        if (calls := calls + 1) > 8 and not restarted:
            await asyncio.Event().wait()
        return call("cancel", order=1) if turn_of(prompt) == 1 else call("give_up")

    async with scripted(reply, ORDERS, drain_timeout=0) as client:
        run = await client.start_run("orders", epochs=4, **DROPPING)
        await status_when(run, lambda status: status["dropped"].get("zero_variance"))
    restarted = True
    async with scripted(reply, ORDERS) as client:
        with pytest.raises(GymError, match=r"Every group was dropped.*gym report"):
            await listed(client.run(run.id))

    report = gym.report(run.id, *STATE)
    ((summary,),) = (each["summaries"] for each in report["dropped"])
    zeros = summary["zero_rewards"]
    assert (report["summaries"], zeros["rollouts"], zeros["scored"]) == ([], 6, 6)
    assert [(e["message"], e["rollouts"]) for e in zeros["errors"]] == [
        ("Error: There is no order 1.", 6)
    ]
    table = gym("report", run.id, *STATE).stdout
    assert re.search(r"in dropped groups: why(.|\n)*no order 1(.|\n)*give_up with scoring", table)
    assert f"latest 3 of 4. To see them, give {run.id}@dropped" in table

    source = f"{run.id}@dropped"
    alone = gym.report(source, *STATE)
    assert (alone["summaries"][0]["zero_rewards"], alone["dropped"]) == (zeros, [])
    gym("export", source, *STATE, "--format", "groups", "--out", "dropped.jsonl")
    groups = [*map(json.loads, Path("dropped.jsonl").read_text().splitlines())]
    assert [group["group_id"] for group in groups] == [f"{run.id}-{n}" for n in (3, 2, 1)]

    with sqlite3.connect("state/runs.sqlite") as db:
        assert db.execute("SELECT count(*) FROM notes").fetchone() == (3,)
        db.execute("DROP TABLE notes")  # An older forkgym kept none.
    db.close()
    assert gym.report(run.id, *STATE)["dropped"] == []
    assert "latest 0 of the 4 groups" in gym("report", source, *STATE).stdout


async def test_dropped_groups_stay_out_of_the_scores_and_the_stream(scripted, gym):
    replies = iter([call("cancel", order=7)] * 3 + [call("give_up")] * 3)
    async with scripted(lambda *_: next(replies), ORDERS) as client:
        run = await client.start_run("orders", epochs=3, **DROPPING)
        assert len(await listed(run)) == 1
    report = gym.report(run.id, *STATE)
    assert (report["summaries"][0]["rollouts"], report["summaries"][0]["reward"]) == (2, 0.5)
    zeros = report["dropped"][0]["summaries"][0]["zero_rewards"]
    assert (zeros["rollouts"], zeros["scored"]) == (2, 4)


def test_groups_that_were_dropped_for_being_solved_are_said_to_be():
    flags = ("--policy", "reference", "--limit", 1, "--group-size", 2, "--drop-zero-variance")
    assert "Every scored rollout earned a reward" in run_gym("rollout", "game", *flags).stdout


async def test_a_run_without_any_group_is_reported_with_its_error(scripted, gym):
    async with scripted([call("give_up")], ORDERS) as client:
        run = await client.start_run("orders", max_prompt_tokens=1, **DROPPING)
        await status_when(run, lambda status: status["status"] == "failed")
    report = gym.report(run.id, *STATE)
    assert (report["summaries"], report["runs"][0]["run_id"]) == ([], run.id)
    table = gym("report", run.id, *STATE).stdout
    assert re.search(r"no groups in (.|\n)*max_prompt_tokens(.|\n)*prompt_too_long 1", table)
    assert "no groups" in gym.refusal("report", run.id, "--baseline", run.id, *STATE)


async def test_gym_rollout_diagnoses_the_groups_that_it_never_got(scripted):
    def reply(prompt, _):
        return call("cancel", order=1) if turn_of(prompt) == 1 else call("give_up")

    async with scripted(reply, ORDERS) as client:
        flags = ("--task-ids", "quick", "--group-size", 2, "--drop-zero-variance")
        asked = ("rollout", "orders", "--url", client._url, *flags)
        done = await asyncio.to_thread(run_gym, *asked, env={"COLUMNS": "200"})
    assert done.returncode == 1 and "Every group was dropped" in done.stderr
    assert re.search(r"in dropped groups: why(.|\n)*no order 1(.|\n)*latest 1 of 1", done.stdout)


@pytest.mark.slow
async def test_the_viewer_diagnoses_and_shows_dropped_groups(scripted, tmp_path):
    async with scripted([call("give_up")], ORDERS) as client:
        run = await client.start_run("orders", **DROPPING)
        await status_when(run, lambda status: status["status"] == "failed")

    def diagnosis(name):
        return httpx.get(f"{viewer.url}/page/diagnosis", params={"run": name}, trust_env=False)

    source, state = f"{run.id}@dropped", tmp_path / "state"
    with served(source, "--state-dir", state, command="view", wait="/") as viewer:
        found = diagnosis(run.id).json()
        assert (found["groups"], found["dropped"]["groups"]) == (0, 1)
        await until(lambda: diagnosis(source).json().get("groups") == 1)
