"""What the page is told of runs, checked against their streams."""

import asyncio
import json
from statistics import fmean

import httpx
import pytest
from tests.servers.web.serving import site
from tests.support import TALLY, eventually, listed, refusal, served, status_when

from forkgym.engines.scripted import byte_tokenizer
from forkgym_servers.web.run_catalog import StoreCatalog


def digit(prompt, sampling):
    return f"{sampling.seed % 3} é跳"


def ask(url, route, expect=200, **values):
    reply = httpx.get(f"{url}/page/{route}", params=values, trust_env=False)
    assert reply.status_code == expect, reply.text
    return reply.json()


@pytest.fixture
async def web(tmp_path, monkeypatch):
    (tmp_path / "tasks").write_text("\n".join(["broken", *"abcdefghijk"]))
    monkeypatch.setenv("TALLY_TASKS", str(tmp_path / "tasks"))
    monkeypatch.setattr("forkgym.sampling.retries.RETRY_DELAYS", (0.001, 0.001))
    async with site(tmp_path / "state", [TALLY], digit) as web:
        web.ask = lambda *route, **values: asyncio.to_thread(ask, web.url, *route, **values)
        yield web


async def test_filters_find_just_the_rollouts_that_the_stream_has(web):
    run, groups = await web.finished("tally", group_size=5)
    every = [
        (n, m, g["task_id"], r) for n, g in groups.items() for m, r in enumerate(g["rollouts"])
    ]
    for wanted, holds in [
        ({"task": "t1"}, lambda task, _: task in ("t1", "t10", "t11")),
        ({"task": "%"}, lambda *_: False),
        ({"task": "' OR 1=1 --"}, lambda *_: False),
        ({"max_reward": 0}, lambda _, r: not r["reward"] and not r["failure"]),
        ({"min_reward": 0.15, "version": 0}, lambda _, r: r["reward"] >= 0.15),
        ({"stop_reason": "failed"}, lambda task, _: task == "t0"),
        ({"stop_reason": "failed: environment_error"}, lambda task, _: task == "t0"),
        ({"stop_reason": "failed: engine_error"}, lambda *_: False),
        ({"env": "tally", "task": "t2"}, lambda task, _: task == "t2"),
        ({"env": "other"}, lambda *_: False),
    ]:
        found = await web.ask("rollouts", run=run, order="oldest", **wanted)
        expected = sorted((n, m) for n, m, task, rollout in every if holds(task, rollout))
        assert [(row["number"], row["member"]) for row in found["rows"]] == expected
        assert found["total"] == len(expected)
    assert found["stop_reasons"] == ["done", "failed", "failed: environment_error"]
    pages = [await web.ask("rollouts", run=run, order="worst", offset=n) for n in (0, 50)]
    scored = sorted(r["reward"] for *_, r in every if not r["failure"])
    assert [row["reward"] for page in pages for row in page["rows"]] == [*scored, *[None] * 5]


async def test_charts_count_dropped_and_pruned_groups_but_no_failure_as_a_zero(web):
    _, whole = await web.finished("tally", group_size=2)
    run = await web.gym.start_run("tally", group_size=2, drop_zero_variance=True, keep_acked=1)
    kept = await listed(run, consumer="trainer")
    await run.ack("trainer", len(kept))
    await status_when(run, lambda status: status["pruned"] == len(kept) - 1)
    assert 1 < len(kept) < 11
    charts = await web.ask("charts", run=run.id)
    rewards = [r["reward"] for g in whole.values() for r in g["rollouts"] if not r["failure"]]
    assert [(v["rollouts"], v["reward"]) for v in charts["versions"]] == [
        (22, pytest.approx(fmean(rewards)))
    ]
    assert [tuple(row.values()) for row in charts["endings"]] == [
        ("done", None, 22),
        ("failed", "environment_error", 2),
    ]
    assert [*map(sum, zip(*charts["bars"], strict=True))] == [24, 22 * 2 * 8]
    assert (await web.ask("rollouts", run=run.id))["total"] == 2
    assert "pruned" in (await web.ask("group", 404, run=run.id, number=0))["error"]["message"]


async def test_a_trees_tokens_count_once(web):
    run, groups = await web.finished("tally", task_ids=["t1"], sampler="tree")
    (row,) = (await web.ask("trees", run=run))["rows"]
    assert (row["leaves"], row["tokens"]) == (6, groups[0]["tree"]["tokens"])


async def test_a_stored_run_is_not_said_to_be_running_without_a_caution(web, tmp_path):
    await web.finished("tally", task_ids=["t1"])
    await web.gym.start_run("tally", max_unacked=1)
    done, unfinished = (shown.status for shown in await StoreCatalog(tmp_path / "state").runs())
    assert not done["notes"] and "may have stopped" in unfinished["notes"][0]


async def test_bad_questions_are_refused(web):
    run, _ = await web.finished("tally", task_ids=["t1"])
    for status, route, values in [
        (404, "charts", {"run": "none"}),
        (404, "tokens", {"number": 0, "member": 1}),
        (400, "group", {"number": 2**64}),
        (400, "rollouts", {"order": "reward; DROP TABLE runs"}),
        (400, "rollouts", {"min_reward": "nan"}),
        (400, "trees", {"offset": -1}),
        (404, "../web/..%2Fsite.py", {}),
    ]:
        await web.ask(route, status, **{"run": run} | values)


async def test_a_bad_address_is_explained_in_plain_words(web):
    run, _ = await web.finished("tally", task_ids=["t1"])
    fix = "Set number to the number of one of the run's groups, such as 0."
    for route, values, message in [
        *(("group", {"number": n}, f"has number={n}. {fix}") for n in ("x", -1, 1.5, 2**64)),
        ("group", {}, f"has no number. {fix}"),
        ("tokens", {"number": 0, "member": "x"}, "has member=x. Set member to the number of one"),
        ("rollouts", {"order": "odd"}, "has order=odd, which is not valid. Leave it out."),
    ]:
        refused = await web.ask(route, 400, run=run, **values)
        assert refused["error"]["message"].startswith(f"The address {message}")


async def test_gym_view_reads_runs_and_files_with_no_model(web, tmp_path):
    run, groups = await web.finished("tally", group_size=2)
    other, _ = await web.finished("tally", task_ids=["t1"])
    lines = [json.dumps(groups[number]) + "\r\n" for number in range(12)]
    (file := tmp_path / "my runs.jsonl").write_text("".join(lines), "utf-8-sig")
    (sequence,) = groups[3]["rollouts"][1]["sequences"]

    def view():
        flags = ["--state-dir", tmp_path / "state"]
        with served(run, file, *flags, command="view", wait="/") as viewer:
            eventually(lambda: ask(viewer.url, "runs")[-1]["status"] == "file")
            assert [each["run_id"] for each in ask(viewer.url, "runs")] == [run, str(file)]
            stored, copied = (
                ask(viewer.url, "tokens", run=name, number=3, member=1)[0] for name in (run, file)
            )
            assert stored | {"texts": None} == copied == sequence | {"texts": None}
            assert "".join(stored["texts"]) == byte_tokenizer().decode(sequence["token_ids"])
            assert ask(viewer.url, "service") is None
            foreign = {"headers": {"Origin": "https://site.example"}, "trust_env": False}
            assert httpx.get(f"{viewer.url}/page/runs", **foreign).status_code == 403
        assert other in refusal("view", other[:-1], *flags)
        file.write_text(lines[1] + '{"rollouts": 1}\n')
        assert "line 2, is not a group" in refusal("view", file, "--port", 0)

    await asyncio.to_thread(view)
