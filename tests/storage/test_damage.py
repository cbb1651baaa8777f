"""A damaged store delivers what is intact, names what is not, and stops no trainer."""

import asyncio
import contextlib
import json
import os
import random
import re
import shutil
import sqlite3
from types import SimpleNamespace

import httpx
import pytest
from tests.runs.tagging_engine import oldest, version_folder
from tests.storage.damaging import (
    change_group,
    digests,
    flip_bit,
    overwrite,
    root_of,
    sql,
    zero_page,
    zero_page_of_group,
)
from tests.support import TALLY, listed, paused, read_groups, run_gym, status_when

from forkgym import GymError
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.storage.group_reader import GroupReader
from forkgym.storage.schema import PAGE_SIZE

pytestmark = pytest.mark.timeout(180)

ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", 1))  # Raise it for a longer search.


def long_reply(prompt, sampling):
    return f"{sampling.seed % 10}{sampling.seed:x>1800}"  # A group then takes several pages.


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / "runs.sqlite"


@pytest.fixture
def service(scripted):
    return lambda: scripted(long_reply, env=TALLY, max_model_len=99999)


@pytest.fixture
async def originals(service):
    """The groups of two stored runs, by run id."""
    async with service() as client:
        runs = [
            await client.start_run("tally", epochs=epochs, max_tokens=2048) for epochs in (2, 1)
        ]
        return {run.id: await listed(run) for run in runs}


async def get(client, path, **query):
    async with httpx.AsyncClient() as http:
        return await http.get(client._url + path, params=query)


async def lines_of(client, run_id):
    reply = await get(client, f"/v1/runs/{run_id}/stream")
    return [json.loads(line) for line in reply.content.splitlines()]


def without(groups, *seqs):
    return [group for group in groups if group["seq"] not in seqs]


async def test_the_loss_of_all_groups_is_one_warning_and_shows_at_once(
    service, originals, file, caplog
):
    run_id = next(iter(originals))
    zero_page(file, root_of(file, "groups"))
    async with service() as client:
        assert await listed(run := client.run(run_id)) == []
        assert "24 damaged groups" in (await run.status())["damage"]
    warnings = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    (warning,) = [each for each in warnings if "left out" in each]
    assert "seq 1 to 24" in warning


@pytest.mark.parametrize("kind", ["bit", "page"])
async def test_a_damaged_group_is_named_everywhere_and_the_others_arrive(
    service, originals, file, kind, caplog, tmp_path
):
    (run_id, groups), (other_id, others) = originals.items()
    if kind == "bit":
        change_group(file, run_id, 13)
    else:
        zero_page_of_group(file, 13)
    named = rf"Run {run_id} has a damaged group.*seq 13 in {file}\. Check the disk"

    before, out = digests(file.parent), tmp_path / "out.jsonl"
    flags = ("--state-dir", file.parent, "--format", "groups", "--out", out)
    assert re.search(named, run_gym("export", run_id, *flags).stderr)
    assert read_groups(out) == without(groups, 13)
    assert digests(file.parent) == before

    async with service() as client:
        run = client.run(run_id)
        assert await listed(run) == without(groups, 13)
        said = {r.levelname for r in caplog.records if re.match(named, r.getMessage())}
        assert said == {"ERROR", "WARNING"}  # The service's line, and the client's.
        lines = await lines_of(client, run_id)
        assert re.match(named, lines[12].pop("message"))
        dropped = {"type": "dropped", "seq": 13, "reason": "damaged"}
        assert lines[:-1] == [*groups[:12], dropped, *groups[13:]]
        assert [len(batch.groups) async for batch in run.batches(12)] == [12, 11]
        assert await listed(client.run(other_id)) == others
        page = await get(client, "/page/group", run=run_id, number=groups[12]["seed"])
        assert f"(seq 13) of run {run_id} is damaged in {file}" in page.json()["error"]["message"]
    async with service() as client:
        status, other = await client.runs()
    assert re.match(named, status["damage"])
    assert (status["dropped"], other["damage"]) == ({"damaged": 1}, None)


@pytest.mark.parametrize("change", ["number = (number + 1) % 12", "oldest = 5"])
async def test_a_damaged_place_gives_neither_another_group_nor_a_false_version(
    service, originals, file, change
):
    run_id, groups = next(iter(originals.items()))
    sql(file, f"UPDATE stream SET {change} WHERE seq IN (3, 5)")
    sql(file, f"UPDATE stream_copy SET {change} WHERE seq = 5")
    async with service() as client:
        run = client.run(run_id)
        assert await listed(run) == without(groups, 5)
        await run.ack("trainer", 5)
        await run.prune()
        assert await listed(run, after=5) == groups[5:]


async def test_groups_that_changed_places_are_not_delivered(service, originals, file):
    run_id, groups = next(iter(originals.items()))
    for table in ("groups", "group_crcs", "group_crcs_copy"):
        for old, new in ((0, 99), (1, 0), (99, 1)):
            sql(file, f"UPDATE {table} SET number = ? WHERE run = 1 AND number = ?", new, old)
    async with service() as client:
        assert await listed(client.run(run_id)) == [group for group in groups if group["seed"] > 1]


@pytest.mark.parametrize(
    "table", ["runs", "progress", "stream", "group_crcs_copy", "sqlite_autoindex_groups_1"]
)
async def test_a_lost_page_of_a_small_table_loses_nothing_and_runs_go_on(
    service, originals, file, table
):
    zero_page(file, root_of(file, table))
    async with service() as client:
        for run_id, groups in originals.items():
            assert await listed(client.run(run_id)) == groups
        assert len(await listed(await client.start_run("tally"))) == 12
        for run_id, groups in originals.items():
            assert await listed(client.run(run_id)) == groups
    assert sql(file, "PRAGMA integrity_check") == [("ok",)]
    assert len(list(file.parent.glob("runs.damaged-*.sqlite"))) == 1


async def test_a_rebuild_waits_for_room(service, originals, file, monkeypatch):
    zero_page(file, root_of(file, "progress"))
    async with service() as client:
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=9, free=9))
            with pytest.raises(GymError, match=r"too damaged to take writes.* MB of room"):
                await client.start_run("tally")
        assert len(await listed(await client.start_run("tally"))) == 12


async def test_a_crash_between_the_renames_of_a_rebuild_loses_nothing(service, originals, file):
    file.rename(file.with_name("runs.rebuilt.sqlite"))
    file.with_name("runs.sqlite-wal").write_bytes(b"of the damaged file")
    async with service() as client:
        assert {run_id: await listed(client.run(run_id)) for run_id in originals} == originals


@pytest.mark.parametrize(("table", "column"), [("runs", "heading"), ("progress", "progress")])
async def test_a_run_whose_record_is_lost_is_not_trusted_and_harms_no_other(
    service, originals, file, table, column
):
    (run_id, groups), (other_id, others) = originals.items()
    for name in (table, f"{table}_copy"):
        changed = f"CAST(replace(CAST({column} AS TEXT), ':24', ':25') AS BLOB)"
        sql(file, f"UPDATE {name} SET {column} = {changed} WHERE run = 1")
    named = f"The record of run {run_id}'s .* in {file} is damaged"
    saved = SavedGroups([run_id], file.parent)
    assert list(saved) == groups
    assert re.search(named, " ".join(saved.notes))
    for _ in range(2):
        async with service() as client:
            run, found = client.run(run_id), []
            with pytest.raises(GymError, match=named):
                async for group in run.groups():
                    found.append(group)
            assert found == groups
            for refused in (listed(run, consumer="trainer"), run.ack("trainer", 1), run.resume()):
                with pytest.raises(GymError, match=named):
                    await refused
            assert (await run.status())["status"] == "failed"
            assert await listed(client.run(other_id)) == others
    async with service() as client:
        await client.run(run_id).delete()
    async with service() as client:
        assert [status["run_id"] for status in await client.runs()] == [other_id]


async def test_damaged_attempts_summaries_and_token_texts_are_left_out(service, originals, file):
    run_id = next(iter(originals))
    sql(file, "UPDATE attempts SET outcome = 'scorad' WHERE run = 1 AND number = 3")
    sql(file, "UPDATE summaries SET reward = 64.0 WHERE run = 1 AND number = 3")
    sql(file, "UPDATE spellings SET spellings = CAST(substr(spellings, 2) AS BLOB)")
    async with service() as client:

        async def tokens():
            return (await get(client, "/page/tokens", run=run_id, number=0, member=0)).json()[0]

        found = (await get(client, f"/v1/runs/{run_id}/attempts", limit=4)).json()
        assert [attempt["number"] for attempt in found["attempts"]] == [1, 2, 4]
        assert (found["damaged"], found["next"]) == ([3], "4")
        rows = (await get(client, "/page/rollouts", run=run_id, order="best")).json()
        assert (rows["total"], rows["rows"][0]["reward"] <= 1) == (23, True)
        assert str(file) in rows["damage"]
        assert ((await tokens())["texts"], str(file) in (await tokens())["damage"]) == (None, True)
        await listed(await client.start_run("tally", limit=1))
        assert (await tokens())["texts"]
        # The next run also mends damage that comes after the service has found the row intact.
        sql(file, "UPDATE spellings SET spellings = CAST(substr(spellings, 2) AS BLOB)")
        assert "The next run" in (await tokens())["damage"]
        await listed(await client.start_run("tally", limit=1))
        assert (await tokens())["texts"]


@pytest.mark.parametrize(
    "gate",
    [
        {"max_staleness": 0, "groups_per_version": 4},
        {"max_staleness": 1, "groups_per_version": 4},
        {"max_staleness": 0, "groups_per_version": 4, "max_unacked": 4, "max_groups": 12},
        {"max_unacked": 4},
    ],
    ids=str,
)
async def test_other_groups_take_the_places_of_damaged_ones_in_a_batch(
    tagged, file, tmp_path, gate
):
    async with tagged() as client:
        await paused(run := await client.start_run("tally", epochs=0, **gate))
    for seq in (2, 4):
        change_group(file, run.id, seq)
    async with tagged() as client:
        run, seqs = client.run(run.id), []
        batches = run.batches(4, consumer="trainer")
        for version in range(3):
            batch = await asyncio.wait_for(anext(batches), 60)
            seqs.append([group["seq"] for group in batch.groups])
            assert version - min(map(oldest, batch.groups)) <= gate.get("max_staleness", 9)
            await client.update_weights(version + 1, version_folder(tmp_path, version + 1))
            await run.ack("trainer", batch.seq)
        assert seqs == [[1, 3, 5, 6], [7, 8, 9, 10], [11, 12, 13, 14]]
        assert (await run.status())["dropped"] == {"damaged": 2}


async def test_damage_in_what_a_trainer_has_used_changes_no_later_batch(tagged, file, tmp_path):
    async with tagged() as client:
        run = await client.start_run("tally", max_staleness=0, groups_per_version=4)
        await run.ack("trainer", (await anext(run.batches(consumer="trainer"))).seq)
        await client.update_weights(1, version_folder(tmp_path, 1))
        await status_when(run, lambda s: (s["status"], s["groups_done"]) == ("paused", 8))
    change_group(file, run.id, 1)
    async with tagged() as client:
        run = client.run(run.id)
        assert (await anext(run.groups(include_stale=True)))["seq"] == 2
        status = await status_when(run, lambda s: s["damage"] and "Version" in str(s))
    assert (status["groups_done"], status["groups_running"]) == (8, 0)


async def test_a_store_that_cannot_be_read_ends_the_stream_with_its_cause(
    service, originals, monkeypatch
):
    def fail(*_):
        raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setattr(GroupReader, "page", fail)
    async with service() as client:
        with pytest.raises(GymError, match=r"runs.sqlite: disk I/O error. Check that its disk"):
            await listed(client.run(next(iter(originals))))


FILE_FAULTS = {
    "magic": (lambda file: flip_bit(file, 3), "header .* is damaged"),
    "first page": (lambda file: zero_page(file, 0), "header .* is damaged"),
    "format 0": (lambda file: flip_bit(file, 63, 1), "header .* is damaged"),
    "format 1": (lambda file: overwrite(file, 63, b"\1"), "header .* is damaged"),
    "format 3": (lambda file: flip_bit(file, 63, 0), "Upgrade forkgym.*its header is damaged"),
    "column": (lambda file: flip_bit(file, file.read_bytes().index(b"oldest")), "is damaged"),
    "50 bytes": (lambda file: os.truncate(file, 50), "is truncated"),
    "one page": (lambda file: os.truncate(file, PAGE_SIZE), "is truncated"),
}


@pytest.mark.parametrize("fault", FILE_FAULTS)
async def test_a_file_that_cannot_be_opened_gets_a_true_message(service, file, fault):
    async with service() as client:
        await listed(run := await client.start_run("tally", limit=1))
    inflict, message = FILE_FAULTS[fault]
    inflict(file)
    before = file.read_bytes()
    with pytest.raises(GymError, match=message):
        list(SavedGroups([run.id], file.parent))
    with pytest.raises(GymError, match=message):
        async with service():
            pass
    assert file.read_bytes() == before


async def test_what_is_left_of_a_truncated_file_can_be_exported(service, originals, file):
    run_id, groups = next(iter(originals.items()))
    os.truncate(file, file.stat().st_size * 2 // 3 + 5)
    with pytest.raises(GymError, match=r"is truncated.* it has .* bytes.*gym export"):
        async with service():
            pass
    found = list(saved := SavedGroups([run_id], file.parent))
    assert found and all(group in groups for group in found) and found != groups
    assert re.search("is truncated.* damaged group", " ".join(saved.notes))


def damage_at_random(file, pristine, seed):
    """Returns whether the first page, without which nothing can be read, was hit."""
    chance, has_hit_header = random.Random(seed), False
    for left in file.parent.glob("runs.*"):
        left.unlink()
    file.write_bytes(pristine)
    for _ in range(chance.choice([1, 1, 2, 5])):
        pages = chance.choice([22, len(pristine) // PAGE_SIZE])  # Roots come first.
        page = chance.randrange(pages)
        has_hit_header |= page == 0
        # A page's structure is at its start, and the rows of a sparse page are at its end.
        at = chance.choice(
            [chance.randrange(PAGE_SIZE), chance.randrange(32), -chance.randrange(1, 300)]
        )
        if chance.random() < 0.3:
            zero_page(file, page * PAGE_SIZE)
        else:
            flip_bit(file, page * PAGE_SIZE + at % PAGE_SIZE, chance.randrange(8))
    return has_hit_header


async def test_whatever_is_read_from_a_randomly_damaged_file_is_the_original(originals, file):
    pristine, intact = file.read_bytes(), 0
    for seed in range(60 * ROUNDS):
        has_hit_header = damage_at_random(file, pristine, seed)
        for run_id, groups in originals.items():
            try:
                found = list(saved := SavedGroups([run_id], file.parent))
            except GymError as error:
                assert has_hit_header or "damaged group" in str(error), seed
                continue
            assert found == [groups[group["seq"] - 1] for group in found], seed
            assert found == groups or "damaged" in " ".join(saved.notes), seed
            intact += len(found)
    assert intact > 0.8 * 36 * 60 * ROUNDS


@pytest.mark.slow
async def test_a_service_on_a_randomly_damaged_file_delivers_originals_and_goes_on(
    service, originals, file
):
    pristine = file.read_bytes()
    for seed in range(6 * ROUNDS):
        has_hit_header = damage_at_random(file, pristine, seed)
        with contextlib.suppress(GymError) if has_hit_header else contextlib.nullcontext():
            async with service() as client:
                new = await client.start_run("tally", limit=4)
                await listed(new)
                for run_id, groups in originals.items():
                    *lines, end = await lines_of(client, run_id)
                    assert len(lines) == len(groups) or "damaged" in end["error"], seed
                    for line in lines:
                        is_named = line.get("reason") == "damaged"
                        assert is_named or line == groups[line["seq"] - 1], seed
