"""Runs that are slow in one known way each, which the report must name.

A busy machine can lengthen any part. So a test asserts only lower bounds and sums, or waits until
the part that it holds up has become the largest.
"""

import asyncio
import random
import re
import time

import pytest
from tests.agents.teams import TEAM, ask, following
from tests.analysis.diagnosis.setups import ORDERS, call, turn_of
from tests.analysis.groups import group, rollout, save, searched
from tests.runs.conftest import engine, tagged  # noqa: F401
from tests.runs.tagging_engine import version_folder
from tests.sample_envs.orders import SLOW_SECONDS
from tests.support import listed, paused, status_when

from forkgym.analysis.diagnosis.run_time import run_time
from forkgym.analysis.report import Report
from forkgym.engines.busy_time import BusyTime
from forkgym.runs import run_clock
from forkgym.sampling.search.delivered_tree import leaf_paths

SLOW = SLOW_SECONDS * 0.99


def time_of(groups):
    report = Report(diagnose=True)
    for each in groups:
        report.add(each)
    return report.summaries()[0]["time"]


async def sampled(client, task, **settings):
    return await listed(await client.start_run("orders", task_ids=[task], **settings))


async def until_named(client, task, finding):
    """A stall of the machine can outweigh the slow part once, but not every time."""
    for _ in range(10):
        if re.search(finding, (found := time_of(await sampled(client, task)))["finding"]):
            return found
    pytest.fail(found["finding"])


async def test_the_slow_part_of_a_rollout_is_named(scripted):
    first, delay = call("look", page=1), 0

    async def reply(prompt, _):
        await asyncio.sleep(delay)
        return first if turn_of(prompt) == 1 else call("cancel", order=7)

    async with scripted(reply, ORDERS) as client:
        found = await until_named(client, "reset", "went to resetting")
        assert found["seconds"]["reset"] >= SLOW and found["unknown"] == []
        found = await until_named(client, "grader", "environment.* was cancel with scoring")
        assert found["tools"][0]["seconds"] >= SLOW
        first = call("search")
        found = await until_named(client, "quick", r"environment.* was search\.")
        assert found["tools"][0]["steps"] == 1 and found["tools"][0]["max"] >= SLOW
        first, delay = call("look", page=1), SLOW_SECONDS / 2
        found = await until_named(client, "quick", "went to the model")
        assert found["seconds"]["model"] >= SLOW


@pytest.mark.parametrize("sampler", ["tree", "mcts"])
async def test_a_search_counts_each_shared_turn_once(scripted, sampler):
    async def reply(prompt, sampling):
        await asyncio.sleep(0.005)  # A reply that is counted twice must show beside the rounding.
        return call("look", page=sampling.seed % 1000) if turn_of(prompt) < 3 else call("give_up")

    sizes = {"group_size": 6} if sampler == "tree" else {"width": 2, "max_iterations": 6}
    async with scripted(reply, ORDERS) as client:
        (found,) = await sampled(client, "quick", sampler=sampler, **sizes)
    spent, leaves = time_of([found]), found["rollouts"]
    steps = sum(node["kind"] == "turn" for node in found["tree"]["nodes"])
    assert sum(tool["steps"] for tool in spent["tools"]) == steps < 3 * len(leaves)
    stepped = sum(tool["seconds"] for tool in spent["tools"])
    assert spent["seconds"]["environment"] >= stepped - 0.0001 * steps
    assert spent["seconds"] == found["tree"]["timings"] and spent["seconds"]["forks"] > 0
    if sampler == "tree":  # MCTS also samples replies that it merges, and no leaf holds.
        replies = {
            node: turn
            for leaf, path in zip(leaves, leaf_paths(found["tree"]["nodes"]), strict=True)
            for node, turn in zip(path[1:], leaf["turns"], strict=True)
        }
        once = sum(turn["timings"]["model"] for turn in replies.values())
        assert spent["seconds"]["model"] == pytest.approx(once, abs=0.0001 * (steps + 1))


async def test_the_tools_of_subagents_count_and_the_step_that_waits_for_them_does_not(scripted):
    script = following(main=[ask("a"), "Done."], a=[call("add", n=1), "one"])
    async with scripted(script, f"{TEAM}:Team") as client:
        spent = time_of(await listed(await client.start_run("team")))
    assert {tool["tool"] for tool in spent["tools"]} == {"add", "text actions"}


@pytest.fixture
def often_saved(monkeypatch):
    monkeypatch.setattr(run_clock, "SAVE_SECONDS", 0.05)


def is_mostly(part):
    def holds(status):
        seconds = status["seconds"]
        return seconds and seconds[part] > 0.8 * sum(seconds[k] for k in ("sampling", "trainer"))

    return holds


async def test_a_slow_trainer_is_named_and_the_count_survives_a_restart(
    tagged,  # noqa: F811
    often_saved,
    gym,
):
    began = time.monotonic()
    async with tagged() as client:
        run = await client.start_run("tally", groups_per_version=2, max_staleness=0)
        await paused(run)
        before = await status_when(run, is_mostly("trainer"), seconds=100)
    async with tagged() as client:
        waited = before["seconds"]["trainer"] + 0.2
        await status_when(client.run(run.id), lambda s: s["seconds"]["trainer"] > waited)
    (found,) = (await asyncio.to_thread(gym.report, run.id, "--state-dir", "state"))["runs"]
    seconds = found["seconds"]
    assert found["slowest"] == "trainer" and "max_staleness" in found["findings"][0]
    assert seconds["sampling"] == before["seconds"]["sampling"] > 0 and seconds["complete"]
    total = seconds["sampling"] + seconds["trainer"] + seconds["other"]
    assert seconds["trainer"] <= seconds["engines_idle"] < total < time.monotonic() - began


async def test_engines_are_not_idle_during_a_slow_reply_but_are_during_a_pause(
    tagged,  # noqa: F811
    engine,  # noqa: F811
    often_saved,
    tmp_path,
):
    answer = asyncio.Event()
    engine.delay = lambda prompt: answer.wait() if "\nt0 " in prompt else asyncio.sleep(0)
    async with tagged() as client:
        run = await client.start_run("tally", limit=2)

        def is_busy(status):
            seconds = status["seconds"]
            return seconds and seconds["engines_idle"] < 0.2 * seconds["sampling"]

        status = await status_when(run, is_busy, seconds=100)
        assert (run_time(status)["slowest"], status["seconds"]["trainer"]) == ("sampling", 0)
        # The rollouts stay in flight while the weights change.
        await client.update_weights(1, version_folder(tmp_path, 1))
        answer.set()
        await listed(run)
        assert (await run.status())["seconds"]["trainer"] > 0


def test_a_run_whose_groups_were_all_pruned_still_says_where_its_time_went(gym, sample):
    (only,) = sample(ORDERS, [call("give_up")], prune=1, limit=1)
    report = gym.report(only["run_id"])
    assert report["summaries"] == [] and report["runs"][0]["seconds"]["sampling"] > 0
    assert re.search("engines idle +not known", gym("report", only["run_id"]).stdout)


def test_idle_engines_during_sampling_get_the_setting_that_would_help():
    seconds = {
        "sampling": 10,
        "trainer": 0,
        "evaluations": 0,
        "other": 0,
        "engines_idle": 9,
        "complete": False,
    }
    for settings, name in (({}, "concurrency"), ({"request_rate": 1}, "request_rate")):
        found = run_time({"run_id": "a", "seconds": seconds, "settings": settings})["findings"]
        assert "idle 90%" in found[1] and f"Raise {name}" in found[1]
        assert "older forkgym" in found[2]
    status = {"run_id": "a", "seconds": seconds | {"teacher": 6}, "settings": {}}
    sampled, taught, idle, _ = run_time(status)["findings"]
    assert "sampled 62%" in sampled and "teacher 38%" in taught and "Raise" not in idle


def findings(seconds, groups_total=None, **settings):
    none = dict.fromkeys(("sampling", "trainer", "evaluations", "other", "engines_idle"), 0)
    status = {"run_id": "a", "seconds": none | seconds | {"complete": True}}
    settings = {"concurrency": 64, "group_size": 8} | settings
    return run_time(status | {"groups_total": groups_total, "settings": settings})["findings"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"groups_total": 9}, "Raise concurrency,"),
        ({"groups_total": 8}, "could start at once"),
        ({"groups_total": 8, "width": 16}, "Raise concurrency,"),
        ({"groups_per_version": 4}, "Raise max_staleness,"),
        ({"groups_per_version": 4, "max_staleness": 1}, "Raise concurrency and max_staleness,"),
        ({"groups_per_version": 4, "max_staleness": 2}, "Raise concurrency,"),
        ({"groups_per_version": 4, "max_staleness": 1, "max_unacked": 6}, "Raise max_unacked,"),
    ],
)
def test_idle_engines_get_only_the_limit_that_holds_the_run_back(settings, advice):
    assert advice in findings({"sampling": 10, "engines_idle": 9}, **settings)[-1]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"groups_per_version": 4}, "Raise max_staleness to 1,"),
        ({"groups_per_version": 4, "max_staleness": 1}, "would hardly help"),
        ({"groups_per_version": 4, "max_staleness": 1, "max_unacked": 4}, "max_unacked to 8,"),
        ({"max_unacked": 4}, "Raise max_unacked if"),
        ({}, "had paused the engines"),
    ],
)
def test_a_long_wait_gets_advice_although_sampling_takes_longer(settings, advice):
    seconds = {"sampling": 40, "trainer": 28, "evaluations": 31, "other": 1}
    sampled, evaluated, waited, _ = findings(seconds, **settings)
    assert "sampled 40%" in sampled and "evaluations 31%" in evaluated
    assert "trainer 28%" in waited and advice in waited


def test_a_slow_outside_agent_is_named(gym):
    member = rollout(1, timings={"model": 1, "environment": 1, "agent": 8, "reset": 0}, turns=[])
    spent = gym.summary(save([group("a", [member])]))["time"]
    assert "80%, went to the outside agent" in spent["finding"]


def test_spans_of_several_workers_count_once_where_they_overlap():
    generator, busy, covered, start = random.Random(0), BusyTime(), set(), time.time() - 100
    for _ in range(20):
        spans = [(at := generator.randrange(90), at + generator.randrange(4)) for _ in range(2)]
        busy.merge((start + begin, start + end) for begin, end in spans)
        covered.update(*(range(*span) for span in spans))
        assert busy.seconds() == pytest.approx(len(covered), abs=0.9)


def test_what_old_data_did_not_record_is_not_known_rather_than_zero(gym):
    report = gym.report(save([group("a", [0])]))
    assert (report["summaries"][0]["time"], report["runs"][0]["seconds"]) == (None, None)
    table = gym("report", "groups.jsonl").stdout
    assert len(re.findall("^not known", table, re.M)) == 2 and "0%" not in table
    assert "older forkgym" in run_time({"run_id": "a", "settings": {}})["findings"][0]

    timed = {"timings": {"model": 1, "environment": 3}}
    search = searched("b", {"role": "user", "content": "?"})
    search["rollouts"] = [each | timed for each in search["rollouts"]]
    spent = gym.summary(save([group("a", [rollout(0, **timed)]), search]))["time"]
    assert spent["seconds"] == {"environment": 3, "model": 1}
    assert (spent["tools"], spent["scoring"]) == ([], None)
    assert [re.search(r"\d of \d", text)[0] for text in spent["unknown"]] == [
        "2 of 3",
        "1 of 3",
        "1 of 3",
    ]
