"""Runs of a real service, sent to a stand-in for W&B. test_real_trackers.py has the libraries."""

import asyncio
import itertools
import json
import os
from collections import Counter
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tests.runs.conftest import engine, tagged, tasks  # noqa: F401
from tests.runs.tagging_engine import version_folder
from tests.servers.trackers.expected import by_version, mean_of, rounded, series_of
from tests.servers.web.test_reading import ask
from tests.support import COUNTER, listed, running, status_when, until

from forkgym import GymError
from forkgym.analysis.report import Report
from forkgym_servers.service import Service
from forkgym_servers.settings_loading import load_settings
from forkgym_servers.trackers import sender

# ruff: noqa: F811
STAND_IN = Path(__file__).with_name("side") / "stand_in"
TRACKED = {"tracker": ["wandb=sums"], "tracker_flush_timeout": 120}
TALLY = "by_version/tally/train/"
DUEL = """
from forkgym import Environment, Step, Task

class Duel(Environment):
    players = {"a": "reward/success", "b": "reward/b"}
    reward_defaults = {"reward/success": 0.0, "reward/b": 0.0}

    def tasks(self, split):
        return [Task(name, {}) for name in ("paid", "unpaid", "free")]

    def reset(self, task, seed):
        self.pay, self.said = 0.5 if task.id == "paid" else None, []
        return "Go."

    def step(self, action):
        self.said.append(len(action.text))
        return Step("Go.", len(self.said) == 2, reward=self.pay, player="b")

    def reward(self):
        return dict(zip(self.players.values(), self.said))
"""


class Board:
    def __init__(self, folder):
        self.folder = folder

    def rows(self, run, project="sums"):
        file = self.folder / f"{project}-{run.id}.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        rows = [json.loads(line) for line in lines]
        assert [row["_step"] for row in rows] == list(range(len(rows)))
        return rows

    def series(self, run):
        return series_of(self.rows(run))

    def only(self, run, prefix):
        """The values of the one point whose names have this prefix."""
        (row,) = [row for row in self.rows(run) if any(name.startswith(prefix) for name in row)]
        return {name.removeprefix(prefix): value for name, value in row.items()}

    async def finished(self, run):
        await until((self.folder / f"sums-{run.id}.finished").exists)


@pytest.fixture
def board(tmp_path, monkeypatch):
    (folder := tmp_path / "board").mkdir()
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    monkeypatch.setenv("WANDB_DIR", str(folder))
    monkeypatch.setattr(sender, "FIRST_RETRY_SECONDS", 0.05)
    return Board(folder)


async def test_a_version_is_one_point_once_its_slowest_group_is_in(board, tagged, engine, tmp_path):
    slow = asyncio.Event()

    async def delay(prompt):
        if "t0 " in prompt and "sum" in prompt:
            await slow.wait()

    engine.delay = delay
    async with tagged(**TRACKED, tracker_interval=5, transcript_interval=6) as client:
        bound = {"groups_per_version": 3, "max_staleness": 1}
        run = await client.start_run("tally", group_size=3, **bound)
        groups = []
        async for group in run.groups(consumer="trainer"):
            groups.append(group)
            if len(groups) % 3 == 0 and (version := len(groups) // 3) < 4:
                await client.update_weights(version, version_folder(tmp_path, version))
                slow.set()
    series = board.series(run)
    assert len(by_version(groups)) > 1
    assert rounded(series[TALLY + "mean_reward"]) == rounded(by_version(groups))
    assert series[TALLY + "reward/success"] == series[TALLY + "mean_reward"]
    assert series[TALLY + "groups"] == by_version(groups, len)
    assert series[TALLY + "mixed_versions"][0][1] > 0
    for name, value in {
        "reward/turns": 2,
        "lengths/turns": 2,
        "lengths/sampled_tokens": 6,
        "stop_reasons/done": 1,
        "stop_reasons/failed": 0,
        "incidents/cut_off": 0,
    }.items():
        assert {each for _, each in series[TALLY + name]} == {value}, name
    assert series["by_groups/tally/train/groups"] == [(5, 5), (10, 5), (12, 2)]
    texts = [text for _, text in series["by_groups/tally/train/transcript"]]
    assert len(texts) == 2 and any(f"{run.id}-0, task t0, weight version 0" in t for t in texts)


def summary_of(groups, min_reward=None):
    report = Report(min_reward)
    for group in groups:
        report.add(group)
    return report.summaries()[0]


async def test_a_group_that_spans_an_update_counts_as_in_the_report_and_the_page(
    board, tagged, engine, tmp_path
):
    calls, reached, updated = itertools.count(), asyncio.Event(), asyncio.Event()

    async def delay(prompt):
        if next(calls) == 9:  # This is the last turn of the second group's second rollout.
            reached.set()
            await updated.wait()

    engine.delay = delay
    async with tagged(**TRACKED, min_reward=0.5) as client:
        run = await client.start_run("tally", limit=4, group_size=3, concurrency=1)
        await reached.wait()
        await client.update_weights(1, version_folder(tmp_path, 1))
        updated.set()
        groups = await listed(run)
        page = await asyncio.to_thread(ask, client._url, "charts", run=run.id)
    series, rows = board.series(run), summary_of(groups, 0.5)["versions"]
    assert [row["rollouts"] for row in rows] == [5, 7]
    for name, key in {
        "rollouts": "rollouts",
        "mean_reward": "reward",
        "pass_rate": "solved",
    }.items():
        assert rounded(series[TALLY + name]) == rounded((r["version"], r[key]) for r in rows), name
    assert [each["rollouts"] for each in page["versions"]] == [5, 7]
    passed = sum(rollout["reward"] >= 0.5 for group in groups for rollout in group["rollouts"])
    assert 0 < passed == sum(row[4] for row in page["sums"] if row[3] == "solved")


async def test_turn_rewards_and_roles_are_the_reports(board, scripted, tmp_path):
    (file := tmp_path / "duel.py").write_text(DUEL)
    async with scripted(lambda _, sampling: "x" * (1 + sampling.seed % 5), file, **TRACKED) as gym:
        summary = summary_of(await listed(run := await gym.start_run("duel", group_size=3)))
    point = board.only(run, "by_version/duel/train/")
    assert point["turn_rewards"] == pytest.approx(summary["turn_rewards"]) == 1 / 3
    for role in ("a", "b"):
        assert point[f"role_reward/{role}"] == pytest.approx(summary["roles"][role]["reward"])
    for name, length in summary["lengths"].items():
        assert point[f"lengths/{name}"] == pytest.approx(length["mean"])


async def prometheus_sums(client, kind="true_start"):
    """These are sums over every service that this process has run."""
    async with httpx.AsyncClient(trust_env=False) as http:
        text = (await http.get(f"{client._url}/metrics")).text
    sums = Counter()
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            if name.startswith("forkgym_reward_") and labels["kind"] == kind:
                sums[name.removeprefix("forkgym_reward_"), labels["key"]] += value
    return sums


async def prometheus_growth(client, before, kind="true_start"):
    (sums := await prometheus_sums(client, kind)).subtract(before)
    return sums


async def test_prometheus_leaves_out_the_rewards_of_reference_solutions(scripted):
    async with scripted(["1"], env="game") as client:
        before = await prometheus_sums(client)
        assert await listed(await client.start_run("game", policy="reference", limit=2))
        assert not +await prometheus_growth(client, before)


async def test_failures_drops_shaping_and_search_leave_the_means_true(board, tagged, tasks):
    tasks("broken", *"abcdefg")
    asked = {"group_size": 2, "seed": 3, "max_failure_rate": 1}
    async with tagged(**TRACKED) as client:
        whole = await client.start_run("tally", epochs=4, **asked)
        groups = await listed(whole)
        before = await prometheus_sums(client)
        filtered = await client.start_run("tally", epochs=4, drop_zero_variance=True, **asked)
        kept = await listed(filtered)
        sums = await prometheus_growth(client, before)
        cut = {"max_response_tokens": 3, "mask_truncated": True, "length_penalty": 0.25}
        shaped = await client.start_run("tally", task_ids=["t1"], group_size=2, **cut)
        (masked,) = await listed(shaped)
        search = await client.start_run("tally", task_ids=["t1"], sampler="tree", group_size=3)
        (tree,) = await listed(search)
        with pytest.raises(GymError, match="tracker"):
            await client.start_run("tally", tracker=["tensorboard=/tmp"])

    point = board.only(whole, TALLY)
    assert point["mean_reward"] == pytest.approx(mean_of(groups))
    assert point["pass_rate"] == pytest.approx(mean_of(groups, lambda r: r["reward"] == 1))
    assert point["reward/turns"] == 2  # A failed rollout has -1.
    assert point["stop_reasons/failed"] == point["failures/environment_error"] == 1 / 8

    assert len(kept) < 28 and mean_of(kept) != pytest.approx(mean_of(groups))
    point = board.only(filtered, TALLY)
    assert point["mean_reward"] == pytest.approx(mean_of(groups))
    assert (point["dropped/failed"], point["dropped/zero_variance"]) == (
        1 / 8,
        (28 - len(kept)) / 32,
    )
    assert sums["count", "mean_reward"] == 28
    assert sums["sum", "mean_reward"] == pytest.approx(28 * mean_of(groups))
    assert sums["sum", "reward/turns"] == 56

    point = board.only(shaped, TALLY)
    assert point["mean_reward"] == pytest.approx(mean_of([masked], lambda r: r["env_reward"]))
    assert point["shaped_reward"] == pytest.approx(point["mean_reward"] - 0.75)
    assert (point["masked"], point["lengths/sampled_tokens"]) == (1, 3)

    point = board.only(search, TALLY)
    assert point["search/mean_reward"] == pytest.approx(mean_of([tree]))
    assert "mean_reward" not in point and "pass_rate" not in point


async def test_parallel_threads_have_a_tree_and_still_count_as_ordinary_groups(board, tagged):
    async with tagged(**TRACKED) as client:
        before = {kind: await prometheus_sums(client, kind) for kind in ("true_start", "search")}
        run = await client.start_run("tally", limit=3, group_size=2, sampler="threads")
        groups = await listed(run)
        sums = await prometheus_growth(client, before["true_start"])
        assert not +await prometheus_growth(client, before["search"], "search")
    assert [group["tree"]["sampler"] for group in groups] == ["threads"] * 3
    assert sums["count", "mean_reward"] == 3
    assert sums["sum", "mean_reward"] == pytest.approx(3 * mean_of(groups))
    assert board.only(run, TALLY)["mean_reward"] == pytest.approx(mean_of(groups))
    assert not [name for name in board.series(run) if "/search/" in name]


async def test_evaluations_and_groups_from_the_middle_have_figures_of_their_own(
    board, tagged, tmp_path
):
    async with tagged(**TRACKED) as client:
        before = {k: await prometheus_sums(client, k) for k in ("evaluation", "from_middle")}
        run = await client.start_run(
            "tally",
            limit=2,
            group_size=2,
            start_from="reference",
            groups_per_version=2,
            max_staleness=0,
            eval_every=1,
            eval_split="train",
            eval_limit=3,
        )
        groups = await listed(run)
        await board.finished(run)
        await client.update_weights(1, version_folder(tmp_path, 1))
        await until(lambda: len(board.series(run).get("evaluation/tally/train/tasks", ())) == 2)
        held_out = [each for each in await client.runs() if each["evaluation_of"]]
        expected = [
            (each["policy_version"], mean_of(await listed(client.run(each["run_id"]))))
            for each in held_out
        ]
        for kind, count in {"evaluation": 6, "from_middle": 2}.items():
            growth = await prometheus_growth(client, before[kind], kind)
            assert growth["count", "pass_rate"] == count
    series = board.series(run)
    assert rounded(series["evaluation/tally/train/mean_reward"]) == rounded(sorted(expected))
    assert series["evaluation/tally/train/lengths/turns"] == [(0, 2), (1, 2)]
    assert rounded(series[TALLY + "from_middle/mean_reward"]) == rounded(by_version(groups))
    assert series[TALLY + "from_middle/prefix_turns"] == [(0, 1)]
    assert series[TALLY + "from_middle/lengths/turns"] == [(0, 1)]
    assert series[TALLY + "from_middle/lengths/sampled_tokens"] == [(0, 3)]
    assert TALLY + "mean_reward" not in series
    assert [file.stem for file in board.folder.glob("*.jsonl")] == [f"sums-{run.id}"]


async def test_a_cancelled_run_has_its_last_version_and_counts_on_without_a_tracker(board, tagged):
    async with tagged(**TRACKED) as client:
        run = await client.start_run("tally", limit=6, group_size=2, max_unacked=2)
        await status_when(run, lambda status: status["groups_done"] == 2)
        await run.cancel()
        await board.finished(run)
        await run.resume()
        await run.cancel()
    assert board.series(run)[TALLY + "groups"] == [(0, 2)]
    async with tagged() as client:
        await (run := client.run(run.id)).resume()
        await run.ack("trainer", 2)
        await status_when(run, lambda status: status["groups_done"] == 4)
    async with tagged(**TRACKED) as client:
        run = client.run(run.id)
        await run.ack("trainer", 4)
        groups = await listed(run)
    assert board.series(run)[TALLY + "groups"] == [(0, 2), (0, 6)]
    assert rounded(board.series(run)[TALLY + "mean_reward"]) == rounded(
        by_version(groups[:2]) + by_version(groups)
    )


async def test_a_restart_without_transcripts_keeps_back_new_and_waiting_ones(board, tagged):
    (down := board.folder / "down").touch()
    settings = TRACKED | {"transcript_interval": 1}
    async with tagged(**settings) as client:
        run = await client.start_run("tally", limit=6, group_size=2, max_unacked=2)
        await status_when(run, lambda status: status["groups_done"] == 2)
        await listed(ended := await client.start_run("tally", limit=1, group_size=2))
    down.unlink()
    async with tagged(**settings | {"transcript_interval": 0}) as client:
        await (run := client.run(run.id)).ack("trainer", 2)
        await status_when(run, lambda status: status["groups_done"] == 4)
        await board.finished(ended)
    async with tagged(**settings) as client:
        await (run := client.run(run.id)).ack("trainer", 4)
        await listed(run)
    for each, steps in ((run, [1, 2]), (ended, [1])):
        sent = board.series(each)["by_groups/tally/train/transcript"]
        assert [step for step, _ in sent] == steps
        assert all("was kept back" in text and each.id not in text for _, text in sent)
    assert board.series(run)["by_groups/tally/train/groups"] == [(6, 6)]


async def test_a_tracker_that_was_down_gets_each_point_once(board, scripted, caplog, tmp_path):
    (down := board.folder / "down").touch()
    settings = TRACKED | {"tracker_interval": 1, "transcript_interval": 0}
    async with scripted(lambda *_: "1", **settings) as client:
        await listed(first := await client.start_run("counter"))
        await until(lambda: "The server is down" in caplog.text)
        down.unlink()
        await board.finished(first)
        down.touch()
        await listed(second := await client.start_run("counter"))
        await until(lambda: f"points of run {second.id} wait" in caplog.text)
    assert f"has not confirmed 4 of the 4 points of run {second.id}" in caplog.text
    down.unlink()

    journal = tmp_path / f"state/trackers/{second.id}.points"
    journal.write_bytes(journal.read_bytes().replace(b'"step":2', b'"step":7') + b"half a li")
    async with scripted(lambda *_: "1", **settings | {"tracker": ["wandb=sums", "wandb=new"]}) as c:
        await board.finished(second)
        await c.run(second.id).delete()
    steps = [board.series(run)["by_groups/counter/train/groups"] for run in (first, second)]
    assert steps == [[(1, 1), (2, 1), (3, 1)], [(1, 1), (3, 1)]]
    assert "dropped the point in line 2" in caplog.text
    assert not list(board.folder.glob("new-*")), "Nobody asked to send the old runs there."
    assert not journal.exists()


async def test_a_hung_tracker_holds_up_neither_a_run_nor_the_stop(board, scripted, caplog):
    (board.folder / "hung").touch()
    async with scripted(lambda *_: "1", **TRACKED | {"tracker_flush_timeout": 0.1}) as client:
        run = await client.start_run("counter", epochs=3)
        assert len(await listed(run)) == 9
        await until(lambda: (pid := board.folder / "pid").exists() and pid.read_text())
        process = psutil.Process(int((board.folder / "pid").read_text()))
    assert not running([process])
    assert f"has not confirmed 3 of the 3 points of run {run.id}" in caplog.text


@pytest.mark.parametrize(
    ("tracker", "fix"),
    [
        ("tensorboard", "tensorboard=FOLDER"),
        ("comet=x", "wandb=PROJECT"),
        ("tensorboard=s3://bucket", "local folder"),
        ("wandb=https://wandb.example", "WANDB_BASE_URL"),
        ("mlflow=mlruns", "sqlite:///"),
        ("mlflow=http://me:hunter2@127.0.0.1", "MLFLOW_TRACKING_PASSWORD"),
    ],
)
def test_a_bad_tracker_is_refused_with_a_fix(tracker, fix):
    with pytest.raises(GymError, match=fix) as refused:
        load_settings({"tracker": [tracker]})
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("tracker", ["tensorboard={}", "mlflow=sqlite:///{}/new/mlflow.db"])
def test_a_folder_that_cannot_be_made_is_refused_at_the_start(tracker, tmp_path):
    (file := tmp_path / "notes").touch()
    settings = load_settings({"no_model": True, "tracker": [tracker.format(file)]})
    with pytest.raises(GymError, match=r"notes is a file\. Choose another folder"):
        Service([str(COUNTER)], settings)


def test_a_missing_library_is_refused_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()  # This is W&B's folder of runs, and not its package.
    monkeypatch.setenv("GYM_TRACKER", "wandb=sums")
    settings = load_settings({"no_model": True})
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    with pytest.raises(GymError, match=r"pip install '\.\[wandb\]'"):
        Service([str(COUNTER)], settings)


async def test_the_masked_share_is_of_the_scored_rollouts_as_on_the_web_page(board, tagged, tasks):
    tasks("broken", "a")
    cut = {"max_response_tokens": 3, "mask_truncated": True, "max_failure_rate": 1}
    async with tagged(**TRACKED) as client:
        await listed(run := await client.start_run("tally", group_size=2, **cut))
    point = board.only(run, TALLY)
    assert (point["stop_reasons/failed"], point["masked"]) == (0.5, 1)
