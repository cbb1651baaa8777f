"""The sums behind a run's view, checked against the groups themselves."""

import asyncio
import json
import tarfile
from statistics import fmean

import httpx
import pytest
from tests.servers.web.serving import site
from tests.servers.web.test_reading import ask
from tests.storage.damaging import sql
from tests.support import ROOT, TALLY, status_when

from forkgym.storage.offline_reading import StoredGroups
from forkgym.storage.sqlite_store import Store
from forkgym_servers.settings import Settings
from forkgym_servers.web import summary_queries
from forkgym_servers.web.damaged_summary_filter import query_intact
from forkgym_servers.web.rollout_files import FileCatalog
from forkgym_servers.web.run_catalog import StoreCatalog
from forkgym_servers.web.site import viewer


def digit(prompt, sampling):
    return "99"[: sampling.seed % 3] or "0"


def means(charts):
    """The mean of each sum over the rollouts of every version."""
    names = {row[3] for row in charts["sums"]}
    own = {name: [row for row in charts["sums"] if row[3] == name] for name in names}
    return {name: sum(r[4] for r in rows) / sum(r[5] for r in rows) for name, rows in own.items()}


async def test_reward_keys_cover_dropped_groups_and_those_stored_without_totals(
    tmp_path, monkeypatch
):
    async with site(tmp_path, [TALLY], digit) as web:
        whole, groups = await web.finished("tally", group_size=2)
        thinned, kept = await web.finished("tally", group_size=2, drop_zero_variance=True)
        rollouts = [rollout for group in groups.values() for rollout in group["rollouts"]]
        success = [rollout["rewards"]["reward/success"] for rollout in rollouts]
        expected = {
            "solved": success.count(1) / 24,
            "key:reward/success": fmean(success),
            "key:reward/turns": 2,
        }
        assert len(kept) < 12 and 0 < expected["solved"] < 1
        charts = await asyncio.to_thread(ask, web.url, "charts", run=thinned)
        assert means(charts) == pytest.approx(expected)

    sql(tmp_path / "runs.sqlite", "DROP TABLE totals")
    monkeypatch.setattr("forkgym_servers.web.reward_totals.READING_SECONDS", -1)
    async with site(tmp_path, [TALLY], digit) as web:
        for unread in range(11, -1, -1):
            charts = await asyncio.to_thread(ask, web.url, "charts", run=whole)
            assert charts["unread"] == unread
        assert means(charts) == pytest.approx(expected)
        assert (await web.finished("tally", limit=1))[1]


async def test_a_start_from_the_middle_never_counts_as_a_true_start(tmp_path):
    def line(reward, **fields):
        rollout = {"messages": [], "sequences": [], "stop_reason": "done", "failure": None}
        rollout |= {"reward": reward, "rewards": {"reward/success": reward}}
        return json.dumps(
            {"env": "e", "split": "s", "task_id": "t", "rollouts": [rollout]} | fields
        )

    file = tmp_path / "groups.jsonl"
    file.write_text("\n".join([line(0), line(1, prefix_turns=3), line(1, prefix_turns=2)]))
    store = Store(tmp_path / "state")
    await FileCatalog(store).load(file)

    async def query(*arguments):
        return await store.read(lambda reader: query_intact(reader, 1, *arguments))

    for start, numbers in [("true", [0]), ("middle", [2, 1]), (None, [2, 1, 0])]:
        found = await query(summary_queries.rollouts, summary_queries.Filter(start=start))
        assert [row["number"] for row in found["rows"]] == numbers
    charts = await query(summary_queries.charts, 0, None)
    assert [(row["rollouts"], row["reward"]) for row in charts["versions"]] == [(1, 0)]
    assert [(row["rollouts"], row["prefix_turns"]) for row in charts["middle"]] == [(2, 2.5)]
    assert [row[2:6] for row in charts["sums"] if row[3] == "solved"] == [
        (0, "solved", 0, 1),
        (1, "solved", 2, 2),
    ]

    sql(store.path, "UPDATE totals SET prefix_turns = 0 WHERE number = 1")
    charts = await query(summary_queries.charts, 0, None)
    assert [(row["rollouts"], row["reward"]) for row in charts["versions"]] == [(1, 0)]
    assert "damaged" in charts["damage"]
    store.close()


async def test_the_first_releases_store_shows_its_reward_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("forkgym_servers.web.reward_totals.READING_SECONDS", 600)
    with tarfile.open(ROOT / "tests/release/recordings/0.1.0/data.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder, compared = min(tmp_path.rglob("runs.sqlite")).parent, 0
    app = httpx.ASGITransport(viewer(Settings(), [StoreCatalog(folder)], None))
    async with httpx.AsyncClient(transport=app, base_url="http://127.0.0.1/page") as http:
        for status in (await http.get("runs")).json():
            run = {"run": status["run_id"]}
            assert (await http.get("curriculum", params=run)).json()["tasks"] == []
            shown = means((await http.get("charts", params=run)).json())
            groups = list(StoredGroups(folder, status["run_id"]))
            scored = [r["rewards"] for g in groups for r in g["rollouts"] if not r["failure"]]
            for key in scored[0] if scored and not status["groups_held"] else ():
                expected = fmean(rewards[key] for rewards in scored if key in rewards)
                assert shown[f"key:{key}"] == pytest.approx(expected)
                compared += 1
    assert compared


async def test_a_failure_in_a_group_that_never_finished_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("forkgym.sampling.retries.RETRY_DELAYS", (0.001, 0.001))
    replies = ["no digit"] * 3 + ["hang"]
    async with site(tmp_path, [TALLY], lambda *_: replies.pop()) as web:
        run = await web.gym.start_run("tally", limit=1, group_size=2)
        await status_when(run, lambda _: not replies)
        await status_when(run, lambda status: len(status["slowest"]) == 1)
        await run.cancel()
        status = await run.status()
        charts = await asyncio.to_thread(ask, web.url, "charts", run=run.id)
    assert (len(status["failures"]), status["retries"], charts["interrupted_failures"]) == (3, 2, 1)
