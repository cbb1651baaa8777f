"""A store of format 1 is read as it is, and upgraded whatever befalls the upgrade."""

import contextlib
import os
import random
import signal
import subprocess
import sys

import pytest
from tests.release.harness import unpack
from tests.storage.damaging import change_group, digests, flip_bit, root_of, sql, zero_page
from tests.storage.format_1 import made_up_group, write_store
from tests.support import TALLY, listed

from forkgym import GymError
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.storage.offline_reading import stored_runs
from forkgym.storage.sqlite_store import Store

PAGE = 4096  # Format 1 was written with SQLite's default.
pytestmark = pytest.mark.timeout(180)

ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", 1))
UPGRADE = """
import os, resource, sys
from pathlib import Path
from forkgym.storage import checksummed_rows
from forkgym.storage.sqlite_store import Store

folder, fault = sys.argv[1:]
write = checksummed_rows.write

def dying(db, table, rows):
    write(db, table, rows)
    if table is checksummed_rows.VERSIONS:  # One of the last writes.
        os.kill(os.getpid(), 9)
    db.execute("PRAGMA cache_size = 1")  # So that the unfinished transaction reaches the disk.

if fault == "kill":
    checksummed_rows.write = dying
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
Store(Path(folder))
"""


@pytest.fixture
def state(tmp_path):
    """The folder of a killed service of release 0.1.0."""
    return unpack("0.1.0", "data.tar.xz", tmp_path) / "state"


@pytest.fixture
def file(state):
    sql(state / "runs.sqlite", "PRAGMA wal_checkpoint(TRUNCATE)")
    return state / "runs.sqlite"


def contents(state):
    """Each run's readable groups, and all that the reader said of them."""
    found, notes = {}, []
    for status in stored_runs(state):
        saved = SavedGroups([status["run_id"]], state)
        try:
            found[status["run_id"]] = list(saved)
        except GymError as error:
            notes.append(str(error))
        notes += saved.notes
    return found, " ".join(notes)


def upgrade(state):
    Store(state).close()
    assert sql(state / "runs.sqlite", "PRAGMA user_version") == [(2,)]


def test_readers_change_nothing_in_either_format_and_find_the_same(state):
    def unchanged_read():
        before, found = digests(state), contents(state)
        assert digests(state) == before
        return found, stored_runs(state)

    after_a_kill = unchanged_read()
    assert "damaged" not in after_a_kill[0][1] and len(after_a_kill[0][0]) > 4
    sql(state / "runs.sqlite", "PRAGMA wal_checkpoint(TRUNCATE)")
    assert unchanged_read() == after_a_kill
    upgrade(state)
    assert unchanged_read() == after_a_kill


def test_after_the_upgrade_a_flipped_bit_in_an_old_group_is_found(state, file):
    originals, _ = contents(state)
    run_id, groups = next(iter(originals.items()))
    upgrade(state)
    change_group(file, run_id, 2)
    found, notes = contents(state)
    assert found == originals | {run_id: [groups[0], *groups[2:]]}
    assert f"Run {run_id} has a damaged group, which is left out: seq 2 in {file}" in notes


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_an_upgrade_that_is_cut_short_leaves_format_1_whole(state, file, fault):
    originals = contents(state)
    command = [sys.executable, "-c", UPGRADE, state, fault]
    done = subprocess.run(command, capture_output=True, text=True)
    if fault == "kill":
        assert done.returncode == -signal.SIGKILL
        assert file.with_name("runs.sqlite-wal").stat().st_size > PAGE
    else:
        assert "The store is unchanged. Check that its disk works and has room" in done.stderr
    assert contents(state) == originals
    assert sql(file, "PRAGMA user_version") == [(1,)]
    upgrade(state)
    assert contents(state) == originals


@pytest.mark.parametrize("is_damaged", [False, True])
def test_transactions_that_a_damaged_wal_has_lost_are_logged(state, caplog, is_damaged):
    if is_damaged:
        flip_bit(wal := state / "runs.sqlite-wal", wal.stat().st_size // 2)
    upgrade(state)
    assert ("runs.sqlite-wal is damaged, and its last" in caplog.text) == is_damaged


def test_a_malformed_group_of_format_1_does_not_end_a_report(tmp_path):
    groups = [made_up_group("a", n, 2, 2000) for n in range(3)]
    groups[1]["rollouts"][0]["messages"][0]["role"] = "User"  # One bit away from "user".
    write_store(tmp_path, {"a": groups})
    found, notes = contents(tmp_path)
    assert ([group["seq"] for group in found["a"]], "left out: seq 2" in notes) == ([1, 3], True)


def test_the_upgrade_rewrites_no_group(tmp_path):
    write_store(tmp_path, {"a": [made_up_group("a", n, 16, 8000) for n in range(6)]})
    with contextlib.closing(Store(tmp_path)):
        written = (tmp_path / "runs.sqlite-wal").stat().st_size
        assert written < 40 * PAGE < (tmp_path / "runs.sqlite").stat().st_size / 40


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ("UPDATE groups SET packed = substr(packed, 1, 900) WHERE number = 1", [2]),
        ("UPDATE stream SET oldest = 1 WHERE seq = 2", [2]),
        ("UPDATE stream SET number = 0 WHERE seq = 3", [1, 3]),
        ("DELETE FROM stream WHERE seq = 2", [2]),
        ("UPDATE progress SET progress = x'7b'", []),
        ("UPDATE runs SET heading = x'7b'", []),
    ],
)
def test_damage_from_before_the_upgrade_is_named_before_and_after_it(tmp_path, change, lost):
    write_store(tmp_path, {"a": [made_up_group("a", n, 2, 2000) for n in range(4)]})
    intact = [group for group in contents(tmp_path)[0]["a"] if group["seq"] not in lost]
    sql(tmp_path / "runs.sqlite", change)
    found, notes = contents(tmp_path)
    assert (found, "damaged" in notes) == ({"a": intact}, True)
    upgrade(tmp_path)
    assert contents(tmp_path) == (found, notes)


@pytest.mark.parametrize("table", ["progress", "runs", "sqlite_autoindex_groups_1", "attempts"])
def test_a_zeroed_table_does_not_stop_the_upgrade_or_lose_a_group(state, file, table):
    originals, _ = contents(state)
    zero_page(file, root_of(file, table))
    assert contents(state)[0] == originals
    upgrade(state)
    assert contents(state)[0] == originals


@pytest.mark.slow
def test_an_upgrade_keeps_what_could_be_read_whichever_page_is_zeroed(state, file):
    pristine = file.read_bytes()
    pages = range(1, len(pristine) // PAGE)
    for page in random.Random(0).sample(pages, min(8 * ROUNDS, len(pages))):
        file.write_bytes(pristine)
        zero_page(file, page * PAGE)
        readable, _ = contents(state)
        upgrade(state)
        assert contents(state)[0] == readable, page


def test_a_reader_outlasts_a_service_that_starts_and_upgrades_meanwhile(tmp_path):
    write_store(tmp_path, {"a": [made_up_group("a", n, 16, 8000) for n in range(3)]})
    groups = iter(saved := SavedGroups(["a"], tmp_path))
    first = next(groups)
    upgrade(tmp_path)
    assert ([group["seq"] for group in (first, *groups)], saved.notes) == ([1, 2, 3], [])


async def test_a_stored_run_beyond_the_limits_stays_readable(scripted, tmp_path):
    large = {"stop": [f"s{n}" for n in range(5000)], "step_stop": ["a"] * 65}
    write_store(tmp_path / "state", {"a": [made_up_group("a", 0, 1, 10)]}, **large)
    assert len(contents(tmp_path / "state")[0]["a"]) == 1
    async with scripted(["1"], env=TALLY) as client:
        status = await client.run("a").status()
        assert (status["settings"]["stop"], status["damage"]) == (large["stop"], None)
        assert len(await listed(client.run("a"))) == 1
