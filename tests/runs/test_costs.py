"""Stalled readers and finished runs cost a service little. These count bytes and calls."""

import asyncio
import contextlib
import json
import resource
import socket
import tracemalloc

import httpx
import orjson
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.client.test_stream_and_batches import sequences
from tests.runs.tagging_engine import version_folder
from tests.storage.format_1 import made_up_group, write_store
from tests.support import TALLY, eventually, listed, metric, served, status_when

from forkgym import group_packing
from forkgym.client import Client
from forkgym.run_data.metadata import RunMetadata
from forkgym.runs.ndjson import group_line
from forkgym.runs.run_state import RunState
from forkgym.storage.errors import StoreError
from forkgym.storage.offline_reading import stored_runs
from forkgym.storage.slow_reader_spool import Spool
from forkgym.storage.sqlite_store import Changes, Store

pytestmark = pytest.mark.timeout(180)


@settings(derandomize=True, max_examples=100, database=None, deadline=None)
@given(st.lists(st.lists(sequences(), max_size=3), max_size=4))
def test_a_line_in_pieces_is_the_json_of_the_whole_group(rollouts):
    group = {"env": "é\n\0", "rollouts": [{"sequences": some} for some in rollouts]}
    line = b"".join(group_line(Spool(None, group_packing.pack(group)), 3))
    assert line == orjson.dumps({"type": "group", "seq": 3} | group) + b"\n"


@pytest.mark.parametrize(
    ("path", "shared"),
    [
        ("/v1/runs/a/stream", 0),
        ("/v1/runs/a/stream", 59_000),
        ("/v1/runs/a/stream?format=binary", 0),
        ("/page/group?run=a&number=0", 0),
    ],
)
async def test_a_stalled_reader_holds_little_of_a_large_group(scripted, tmp_path, path, shared):
    write_store(tmp_path / "state", {"a": [made_up_group("a", 0, 32, 60_000, shared)]})
    async with scripted(["1"], env=TALLY) as client:
        url, loop = httpx.URL(client._url), asyncio.get_running_loop()

        async def stalled():
            reader = socket.socket()
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.setblocking(False)
            await loop.sock_connect(reader, (url.host, url.port))
            reader.send(f"GET {path} HTTP/1.1\r\nHost: {url.host}\r\n\r\n".encode())
            received = 0
            while received < 20_000:
                received += len(await loop.sock_recv(reader, 4096))
            return reader

        with await stalled():  # The first request imports and caches what any would.
            tracemalloc.start()
            with await stalled(), await stalled():
                await client.runs()
                held, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    assert held < 2 * 1_500_000


@pytest.mark.slow
def test_a_large_group_arrives_whole_also_from_a_full_disk(tmp_path):
    group = made_up_group("a", 0, 12, 20_000)
    group["rollouts"][0]["sequences"][0] |= {
        "advantages": [0.5] * 9000 + [0.25] * 11_000,
        "routed_experts": {"dtype": "uint8", "data": "AQID" * 50_000 + "BA=="},
    }
    write_store(tmp_path, {"a": [group]})
    wanted = {"type": "group", "seq": 1} | group
    with served(TALLY, "--no-model", "--state-dir", tmp_path) as service:
        process = psutil.Process(service.process.pid)
        files = len(process.open_files())
        for most in (resource.RLIM_INFINITY, 1_300_000):
            process.rlimit(resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))
            lines = httpx.get(f"{service.url}/v1/runs/a/stream").content.splitlines()
            assert json.loads(lines[0]) == wanted
            with Client(service.url) as client:
                assert list(client.run("a").groups()) == [wanted]
        eventually(lambda: len(process.open_files()) == files)
        assert metric(service, "runs", status="done") == 1


async def test_reading_a_group_takes_no_longer_in_a_large_store(tmp_path):
    async def steps_to_read_the_last(groups):
        numbers, steps = range(groups), []
        changes = Changes([(n, b"packed") for n in numbers], [(n + 1, n, 0) for n in numbers])
        with contextlib.closing(Store(tmp_path / str(groups))) as store:
            await store.save(1, b"{}", changes)
            await store.read(lambda r: r.rows.db.set_progress_handler(lambda: steps.append(1), 1))
            (entry,) = await store.page(1, groups - 1, groups)
            assert entry.packed.read(0, 6) == b"packed"
            return len(steps)

    assert await steps_to_read_the_last(2000) == await steps_to_read_the_last(2)


async def test_finished_runs_cost_an_update_nothing_and_still_judge_staleness(
    tagged, scripted, tmp_path, monkeypatch
):
    runs = {f"r{n}": [made_up_group(f"r{n}", 0, 1, 2000)] for n in range(30)}
    write_store(tmp_path / "state", runs, max_staleness=1)
    calls = []

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: calls.append(name) or method(*a))

    for owner, name in ((Store, "save"), (RunState, "advance_version"), (RunMetadata, "status")):
        count(owner, name)
    async with tagged() as client, httpx.AsyncClient() as http:
        for version in (1, 2):
            await client.update_weights(version, version_folder(tmp_path, version))
        assert 'forkgym_runs{status="done"} 30' in (await http.get(f"{client._url}/metrics")).text
    assert calls == []

    assert {status["policy_version"] for status in stored_runs(tmp_path / "state")} == {2}
    async with scripted(["1"], env=TALLY) as client:  # This service has another model.
        assert (await client.run("r3").status())["policy_version"] == 2
        assert await listed(client.run("r4")) == []
        assert len(await listed(client.run("r4"), include_stale=True)) == 1
    (tmp_path / "state/weights.json").unlink()
    async with tagged() as client:  # The weights start over, which only new runs go by.
        await client.update_weights(1, version_folder(tmp_path, 1))
        new = await client.start_run("tally", limit=1, max_staleness=0)
        await status_when(new, lambda status: status["status"] == "done")
        assert (len(await listed(new)), await listed(client.run("r5"))) == (1, [])


async def test_the_count_of_runs_follows_a_resume_and_a_delete(scripted):
    async def counts():
        lines = (await http.get(f"{client._url}/metrics")).text.splitlines()
        return [line.removeprefix("forkgym_runs") for line in lines if "forkgym_runs{" in line]

    async with scripted(["1"], env=TALLY) as client, httpx.AsyncClient() as http:
        run = await client.start_run("tally", limit=2, max_unacked=1)
        await run.cancel()
        assert await counts() == ['{status="cancelled"} 1.0']
        await run.resume()
        async for group in run.groups():
            await run.ack("trainer", group["seq"])
        assert await counts() == ['{status="done"} 1.0']
        await run.delete()
        assert await counts() == []


async def test_the_status_counts_no_group_that_is_not_committed(tagged, monkeypatch):
    save = Store.save

    async def failing(store, run, progress, changes):
        if any(number for number, _ in changes.groups):
            raise StoreError("The disk is full.")
        await save(store, run, progress, changes)

    async with tagged() as client, httpx.AsyncClient() as http:
        monkeypatch.setattr(Store, "save", failing)
        asked = {"max_staleness": 1, "groups_per_version": 1, "concurrency": 1}
        run = await client.start_run("tally", **asked)
        status = await status_when(run, lambda s: "disk is full" in (s["pause_reason"] or ""))
        assert (status["groups_done"], status["groups_held"], status["groups_running"]) == (1, 0, 1)
        text = (await http.get(f"{client._url}/metrics")).text
        assert f'forkgym_groups_held{{run_id="{run.id}"}} 0.0' in text
        monkeypatch.setattr(Store, "save", save)
        await status_when(run, lambda s: (s["groups_held"], s["groups_running"]) == (1, 0))
