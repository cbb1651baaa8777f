"""What survives a kill, a full disk and a change of tasks, and what can be deleted."""

import asyncio
import contextlib
import itertools
import json
import resource
import shutil
import subprocess
import threading
from collections import Counter
from types import SimpleNamespace

import httpx
import psutil
import pytest
from tests.support import (
    COUNTER,
    GYM,
    TALLY,
    clean_environment,
    eventually,
    free_port,
    listed,
    paused,
    read_groups,
    refusal,
    run_gym,
    served,
    status_when,
)

from forkgym import GymError
from forkgym.client import Client

pytestmark = pytest.mark.timeout(180)


def test_after_kill_9_a_run_goes_on_and_its_reader_with_it(tmp_path):
    flags = (TALLY, "--no-model", "--state-dir", tmp_path, "--port", free_port())
    body = {"env": "tally", "policy": "reference", "epochs": 100, "group_size": 2}
    body |= {"request_rate": 1500}
    seen = []

    def start(url):
        reply = httpx.post(f"{url}/v1/runs", json=body, headers={"Idempotency-Key": "k"})
        return reply.json()["run_id"]

    with served(*flags) as service:
        run = Client(service.url).run(start(service.url))
        reader = threading.Thread(target=lambda: seen.extend(run.groups()), daemon=True)
        reader.start()
        eventually(lambda: len(seen) > 50)
        service.process.kill()
    with served(*flags) as service:
        assert start(service.url) == run.id
        reader.join(120)
        assert seen == list(run.groups())
        status = run.status()
        attempts = httpx.get(f"{service.url}/v1/runs/{run.id}/attempts?limit=9999").json()
    assert [group["seq"] for group in seen] == list(range(1, 1201))
    assert sorted(group["seed"] for group in seen) == list(range(1200))
    outcomes = Counter(attempt["outcome"] for attempt in attempts["attempts"])
    assert outcomes == {"scored": 2400, "interrupted": status["interrupted"]}
    assert status["interrupted"] > 0


def test_a_killed_collector_resumes_and_edited_tasks_are_refused(tmp_path, tasks):
    tasks(*map(str, range(300)))
    out = tmp_path / "out.jsonl"
    command = ["rollout", TALLY, "--policy", "reference", "--request-rate", "300"]
    command += ["--state-dir", str(tmp_path / "state"), "--out", str(out)]
    with subprocess.Popen([GYM, *command], env=clean_environment()) as collector:
        eventually(lambda: out.exists() and out.read_bytes().count(b"\n") > 10)
        collector.kill()
    with out.open("a") as file:
        file.write('{"type": "gro')
    before = out.read_text()
    first = [json.loads(line) for line in before.splitlines()[:10]]
    command += ["--resume", first[0]["run_id"]]
    assert "cannot go on with 4" in refusal(*command, "--group-size", 4)
    tasks(*map(str, range(299)), "edited")
    assert "its tasks, reward keys or reward weights have changed" in refusal(*command)
    assert out.read_text() == before
    tasks(*map(str, range(300)))
    assert run_gym(*command).returncode == 0
    assert read_groups(out)[:10] == first
    assert sorted(group["seed"] for group in read_groups(out)) == list(range(300))


async def test_a_restarted_service_refuses_changed_tasks_and_waits_for_a_missing_env(
    scripted, tasks
):
    tasks("a", "b", "c")
    async with scripted(["1"], env=TALLY) as client:
        await paused(run := await client.start_run("tally", max_unacked=1))
    async with scripted(["1"], env=COUNTER) as client:
        assert "needs tally" in (await paused(client.run(run.id)))["pause_reason"]
    for prompts, own in ((("a", "b", "x"), {}), ("abc", {"reward_weights": {"reward/turns": 1}})):
        tasks(*prompts)
        async with scripted(["1"], env=TALLY, envs={"tally": own}) as client:
            run = client.run(run.id)
            status = await status_when(run, lambda status: status["status"] == "failed")
            assert (status["groups_done"], "have changed" in status["error"]) == (1, True)
            with pytest.raises(GymError, match="have changed"):
                await run.resume()
    async with scripted(["1"], env=TALLY) as client:
        await (run := client.run(run.id)).resume()
        async for group in run.groups():
            await run.ack("trainer", group["seq"])
        assert group["seq"] == 3


def test_a_full_disk_pauses_a_run_and_nothing_is_lost(tmp_path):
    with served(TALLY, "--no-model", "--state-dir", tmp_path) as service:
        limit = psutil.Process(service.process.pid).rlimit
        run = Client(service.url).start_run("tally", policy="reference", epochs=0, max_unacked=100)
        eventually(lambda: run.status()["status"] == "paused")
        run.ack("trainer", 0)
        size = (tmp_path / "runs.sqlite-wal").stat().st_size
        limit(resource.RLIMIT_FSIZE, (size + 30_000, resource.RLIM_INFINITY))
        run.ack("trainer", 100)
        eventually(lambda: "has room" in (run.status()["pause_reason"] or ""))
        status = run.status()
        assert (status["status"], str(tmp_path) in status["pause_reason"]) == ("paused", True)
        assert status["groups_done"] < 200
        assert len(list(itertools.islice(run.groups(), 100))) == 100
        run.ack("trainer", 100)
        limit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        eventually(lambda: run.status()["groups_done"] == 200)
        run.cancel()
        groups = []
        with contextlib.suppress(GymError):
            groups.extend(run.groups())
    assert sorted(group["seed"] for group in groups) == list(range(200))


async def test_a_second_service_on_the_same_folder_is_refused(scripted):
    async with scripted(["1"]):
        with pytest.raises(GymError, match="Another service is using"):
            async with scripted(["1"]):
                pass


async def test_rewind_and_prune(scripted, tmp_path):
    async def seqs(**place):
        return [group["seq"] for group in await listed(run, **place)]

    def size():
        return sum(file.stat().st_size for file in (tmp_path / "state").glob("runs.*"))

    async with scripted(["1" * 900], env=TALLY) as client:
        run = await client.start_run("tally", epochs=10)
        assert len(await seqs(consumer="logger")) == 120
        await run.ack("trainer", 119)
        await run.rewind("trainer", 117)
        with pytest.raises(GymError, match="Only 0 groups are acknowledged by every consumer"):
            await run.prune(100)
        await run.ack("logger", 120)
    async with scripted(["1"], env=TALLY) as client:
        run, full = client.run(run.id), size()
        assert await seqs(consumer="trainer") == [118, 119, 120]
        await run.prune()
        assert size() < full / 3
        assert await seqs(after=117) == [118, 119, 120]
        for refused in (seqs(after=116), seqs(consumer="new"), run.rewind("trainer", 116)):
            with pytest.raises(GymError, match=r"first 117 groups .* are pruned") as error:
                await refused
            assert error.value.status == 410
        assert (await run.status())["consumers"] == {"logger": 120, "trainer": 117}
        await run.delete()
        assert await client.runs() == []
    async with scripted(["1"], env=TALLY) as client:
        assert await client.runs() == []


async def test_keep_acked_prunes_as_the_run_goes(scripted):
    async with scripted(["1"], env=TALLY) as client:
        run = await client.start_run("tally", epochs=0, max_unacked=4, keep_acked=3)
        groups = run.groups(consumer="trainer")
        for _ in range(20):
            await run.ack("trainer", (await anext(groups))["seq"])
        assert (await run.status())["pruned"] == 17
        await run.rewind("trainer", 17)
        assert (await anext(run.groups(consumer="trainer")))["seq"] == 18
        with pytest.raises(GymError, match="Cancel it first"):
            await run.delete()


async def test_a_cancelled_run_records_what_it_cut_short_and_can_go_on(scripted):
    go = asyncio.Event()

    async def reply(prompt, sampling):
        if "t3 " in prompt:
            await go.wait()
        return "1"

    async with scripted(reply, env=TALLY) as client:
        run = await client.start_run("tally", group_size=2)
        await status_when(run, lambda status: status["groups_done"] == 11)
        assert (await run.cancel())["interrupted"] == 2
        go.set()
        await run.resume()
        assert sorted(group["seed"] for group in await listed(run)) == list(range(12))


async def test_a_nearly_full_disk_pauses_a_run_and_pruning_frees_it(scripted, monkeypatch):
    def disk_usage(folder):
        used = sum(file.stat().st_size for file in folder.glob("runs.*"))
        return SimpleNamespace(total=4_000_000, free=4_000_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    async with scripted(["1" * 9000], env=TALLY, max_model_len=99999) as client:
        run = await client.start_run("tally", epochs=0, concurrency=2, max_tokens=9999)
        full = await status_when(run, lambda s: s["pause_reason"] and s["groups_done"] > 4)
        assert "nearly full" in full["pause_reason"]
        await run.ack("trainer", full["groups_done"])
        await run.prune()
        await status_when(run, lambda status: status["groups_done"] > full["groups_done"] + 3)
