"""What a run has learned outlasts kill -9 and a damaged store, with any number of tasks."""

import asyncio
import contextlib
import sqlite3
from collections import Counter, defaultdict

import httpx
import pytest
from tests.runs.curriculum.cracking import SAFE, CoinEngine, expert, given, one_by_one, options
from tests.servers.model.fake_vllm import save_model
from tests.support import ENVS, eventually, listed, served

from forkgym.client import Client
from forkgym.storage import rebuild_damaged_store, run_notes
from forkgym.storage.sqlite_store import Changes, Store

pytestmark = pytest.mark.timeout(400)

GROUPS = 240


def sample_through_kills(engine, folder):
    """Return a run's groups and attempts, after its service was killed twice."""
    ids = " ".join(f"{3 + n % 4}{'easy' * (n % 2)}{n}" for n in range(30))
    flags = (SAFE, "--model-url", engine.url, "--state-dir", folder, "--option", f"ids={ids}")
    asked = {"curriculum": True, "start_from": "both", "shuffle": True, "group_size": 4}
    run_id = None
    for done in (60, 140):
        with served(*flags) as service, Client(service.url) as gym:
            run_id = run_id or gym.start_run("safe", epochs=8, concurrency=24, **asked).id
            eventually(lambda: gym.run(run_id).status()["groups_done"] >= done, 120)  # noqa: B023
            service.process.kill()
    with served(*flags) as service, Client(service.url) as gym:
        groups, attempts, after = list(gym.run(run_id).groups()), [], 0
        url = f"{service.url}/v1/runs/{run_id}/attempts"
        while (page := httpx.get(url, params={"after": after}, trust_env=False).json())["attempts"]:
            attempts += page["attempts"]
            after = attempts[-1]["number"]
    return groups, attempts


@pytest.mark.slow
async def test_after_kill_9_no_group_is_lost_doubled_or_given_another_task(tmp_path):
    engine = await CoinEngine(save_model(tmp_path / "model")).start()
    try:
        groups, attempts = await asyncio.to_thread(sample_through_kills, engine, tmp_path / "state")
    finally:
        await engine.stop()
    numbers = sorted(int(group["group_id"].rpartition("-")[2]) for group in groups)
    assert numbers == list(range(GROUPS))
    tasks = defaultdict(set)
    for attempt in attempts:
        tasks[attempt["group_id"]].add(attempt["task_id"])
    assert tasks == {group["group_id"]: {group["task_id"]} for group in groups}
    assert Counter(attempt["outcome"] for attempt in attempts)["interrupted"] > 1
    assert {len(group["rollouts"]) for group in groups} == {4}
    assert sum("easy" in group["task_id"] for group in groups[-80:]) < 25


@pytest.mark.slow
async def test_a_million_tasks_are_favored_from_the_first_groups_on(scripted):
    def reply(prompt, sampling):
        return expert(prompt, None) if "easy" in prompt or sampling.seed % 2 else "no"

    async with scripted(reply, f"{ENVS}/safe.py:ManySafes") as client:
        (name,) = [env["name"] for env in await client.envs()]
        asked = {"curriculum": True, "start_from": "reference", "group_size": 8, "concurrency": 16}
        groups = await listed(await client.start_run(name, max_groups=100, **asked))
    assert sum("half" in group["task_id"] for group in groups) > 60  # A quarter of the tasks are.
    assert len({group["task_id"] for group in groups}) >= 20


@pytest.mark.parametrize("name", ["notes", "sqlite_autoindex_notes_1"])
async def test_a_damaged_page_costs_only_the_notes_on_it(tmp_path, caplog, name):
    written = {f"task {number:04}": b"a success" * 10 for number in range(1000)}
    with contextlib.closing(Store(tmp_path)) as store:
        run = await store.create(b"", b"")
        await store.save(run, b"", Changes(notes={("kind", k): v for k, v in written.items()}))
    with contextlib.closing(sqlite3.connect(store.path)) as db:
        leaves = "SELECT pgoffset, pgsize, ncell FROM dbstat WHERE name = ? AND pagetype = 'leaf'"
        offset, size, on_the_page = db.execute(leaves, (name,)).fetchall()[1]
    with store.path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(size))

    def read_and_copy(reader):
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            run_notes.copy(reader.rows, run, db)
            copied = dict(db.execute("SELECT key, value FROM notes"))
        return dict(run_notes.read_all(reader.rows, run, "kind")), copied

    with contextlib.closing(Store(tmp_path)) as store:
        read, copied = await store.read(read_and_copy)
    assert read == copied and read.items() <= written.items()
    assert len(read) == len(written) - on_the_page * (name == "notes")
    assert "their tasks start afresh" in caplog.text


async def test_notes_outlast_a_rebuild_and_go_with_their_run(scripted, tmp_path):
    def query(statement):
        with contextlib.closing(sqlite3.connect(tmp_path / "state/runs.sqlite")) as db, db:
            return db.execute(statement).fetchall()

    async with scripted(expert, **options(ids="8a 8b")) as client:
        run = await client.start_run("safe", start_from="reference", epochs=3, max_unacked=1)
        async for group in run.groups(consumer="test"):
            if group["seq"] == 4:
                break
            await run.ack("test", group["seq"])
    query(
        "UPDATE notes SET value = CAST('8' AS BLOB) WHERE kind = 'turns_left' AND key LIKE '%8b%'"
    )
    with contextlib.closing(Store(tmp_path / "state")) as store:
        await store.read(rebuild_damaged_store.rebuild)
    async with scripted(expert, **options(ids="8a 8b")) as client:
        await (run := client.run(run.id)).delete_consumer("test")
        groups = []
        async for group in run.groups(consumer="again"):
            groups.append(group)
            await run.ack("again", group["seq"])
        assert given(groups) == [7, 7, 6, 6, 4, 7]  # The damaged task starts as a new one would.
        assert query("SELECT count(*) FROM notes") != [(0,)]
        await run.delete()
        assert query("SELECT count(*) FROM notes") == [(0,)]
        assert given(await one_by_one(client, start_from="reference")) == [7, 7]
