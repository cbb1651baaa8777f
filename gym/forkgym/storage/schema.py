"""Defines the formats of runs.sqlite, and checks that a file has one of them."""

from __future__ import annotations

import contextlib
import functools
import sqlite3
import struct
from pathlib import Path

from forkgym.storage import checksummed_rows
from forkgym.storage.errors import StoreDamaged, StoreError, error_code, is_damage

FILE = "runs.sqlite"
FORMAT_VERSION = 2
# A long group takes half the CPU to store that it takes with SQLite's 4 KB. Any size can be read.
PAGE_SIZE = 16384
NO_GROUP = -1  # In the stream, this stands for a group that is being sampled again.

FORMAT_1 = """
CREATE TABLE runs (run INTEGER PRIMARY KEY AUTOINCREMENT, heading BLOB NOT NULL);
CREATE TABLE progress (run INTEGER PRIMARY KEY, progress BLOB NOT NULL);
CREATE TABLE groups (run INTEGER, number INTEGER, packed BLOB NOT NULL, PRIMARY KEY (run, number));
CREATE TABLE stream (
    run INTEGER, seq INTEGER, number INTEGER NOT NULL, oldest INTEGER NOT NULL,
    PRIMARY KEY (run, seq)
) WITHOUT ROWID;
CREATE TABLE stale (run INTEGER, seq INTEGER, PRIMARY KEY (run, seq)) WITHOUT ROWID;
CREATE TABLE attempts (
    run INTEGER, number INTEGER, outcome TEXT NOT NULL, attempt BLOB NOT NULL,
    PRIMARY KEY (run, number)
) WITHOUT ROWID;
CREATE INDEX running_attempts ON attempts (run) WHERE outcome = 'running';
CREATE TABLE summaries (
    run, number, member, kept, has_tree, ended, env, task_id, version, reward, advantage,
    stop_reason, failure, turns, tokens, new_tokens, seconds, PRIMARY KEY (run, number, member)
) WITHOUT ROWID;
CREATE TABLE spellings (tokenizer TEXT PRIMARY KEY, spellings BLOB NOT NULL);
PRAGMA user_version = 1
"""
# The checksums of groups have a table of their own, so that adding them rewrites no group.
FORMAT_2 = """
ALTER TABLE runs ADD COLUMN checksum;
ALTER TABLE progress ADD COLUMN checksum;
ALTER TABLE stream ADD COLUMN checksum;
ALTER TABLE stale ADD COLUMN checksum;
ALTER TABLE attempts ADD COLUMN checksum;
ALTER TABLE summaries ADD COLUMN checksum;
ALTER TABLE spellings ADD COLUMN checksum;
CREATE TABLE group_crcs (run, number, crc, checksum, PRIMARY KEY (run, number)) WITHOUT ROWID;
CREATE TABLE versions (id INTEGER PRIMARY KEY, versions, checksum);
CREATE TABLE runs_copy (run INTEGER PRIMARY KEY, heading, checksum);
CREATE TABLE progress_copy (run INTEGER PRIMARY KEY, progress, checksum);
CREATE TABLE stream_copy (run, seq, number, oldest, checksum, PRIMARY KEY (run, seq)) WITHOUT ROWID;
CREATE TABLE stale_copy (run, seq, checksum, PRIMARY KEY (run, seq)) WITHOUT ROWID;
CREATE TABLE group_crcs_copy (run, number, crc, checksum, PRIMARY KEY (run, number)) WITHOUT ROWID;
CREATE TABLE versions_copy (id INTEGER PRIMARY KEY, versions, checksum);
PRAGMA user_version = 2
"""
STEPS = (FORMAT_1, FORMAT_2)
# Format 2 has these from its first image on.
IMAGE_TABLES = """
CREATE TABLE IF NOT EXISTS images (sha256 TEXT PRIMARY KEY, file BLOB);
CREATE TABLE IF NOT EXISTS image_uses (
    run, number, sha256, PRIMARY KEY (run, number, sha256)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS uses_of_images ON image_uses (sha256)
"""
# A store that was last written without this table gets it when a service opens it.
TOTALS_TABLE = """
CREATE TABLE IF NOT EXISTS totals (
    run, number, part, env, split, version, prefix_turns, scored, sums, checksum,
    PRIMARY KEY (run, number, part)
) WITHOUT ROWID
"""

MAGIC = b"SQLite format 3\0"
HEADER_BYTES = 100
RESTORE = "Restore the state folder from a backup, or choose another --state-dir."


class Truncated(StoreDamaged):
    """Reports a file that is shorter than its header says. Its first part can still be read."""


def connect(target: Path | str) -> sqlite3.Connection:
    """Open a path, or a `file:` URI that is given as text."""
    db = sqlite3.connect(target, uri=isinstance(target, str), check_same_thread=False)
    db.text_factory = lambda text: text.decode(errors="replace")  # Bad text fails its checksum.
    db.execute("PRAGMA cell_size_check = ON")
    db.execute("PRAGMA temp_store = MEMORY")
    return db


def prepare_new_file(db: sqlite3.Connection) -> None:
    """Set what SQLite fixes when it writes a file's first page."""
    db.execute(f"PRAGMA page_size = {PAGE_SIZE}")
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")


def prepare_writer(db: sqlite3.Connection) -> None:
    """Set up the connection that writes. It must come after any `prepare_new_file`."""
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = FULL")  # A power cut must not take back a delivered seq.
    # This is SQLite's default of 2 MB, which a new file's larger pages would otherwise multiply.
    db.execute("PRAGMA cache_size = -2000")


def begin_format(db: sqlite3.Connection, version: int) -> None:
    """Begin a transaction that takes the tables from format `version` to the current one."""
    db.execute("BEGIN IMMEDIATE")
    for statement in ";".join([*STEPS[version:], TOTALS_TABLE]).split(";"):
        db.execute(statement)
    checksummed_rows.keep_copies(db)


def check_format(db: sqlite3.Connection, path: Path) -> int:
    """Return the file's format, which is 0 for a new file. Raise if its tables do not match."""
    try:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{path} has format {version}, and this forkgym reads up to {FORMAT_VERSION}. "
                "Upgrade forkgym, or choose another --state-dir. If no newer forkgym has used "
                "the file, its header is damaged: restore it from a backup."
            )
        roots = [root for (root,) in db.execute("SELECT rootpage FROM sqlite_master") if root]
        has_images = db.execute("SELECT 1 FROM sqlite_master WHERE name LIKE 'image%'").fetchall()
        optional = (IMAGE_TABLES * bool(has_images), TOTALS_TABLE * has_totals(db))
        expected = _expected_layout(max(version, 0), optional)
        fits = _layout(db, list(expected)) == expected and len(set(roots)) == len(roots)
        if fits and (version > 0 or not roots):
            return int(version)
    except UnicodeDecodeError:  # SQLite's own message quotes the damaged text.
        pass
    except sqlite3.Error as error:
        is_unparsed = error_code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
        if not (is_unparsed or is_damage(error)):
            raise
        check_header(path)
        _check_length(path)
    raise StoreDamaged(
        f"The header of {path}, or the list of tables that follows it, is damaged, so no run in "
        f"it can be read. {RESTORE}"
    )


def has_totals(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'totals'").fetchall())


def check_header(path: Path) -> None:
    """Raise `StoreDamaged` if the file does not start with a valid SQLite header.

    Call this only while no connection writes the file, because closing the file drops this
    process's locks on it.
    """
    header = _header(path)
    if header and len(header) < HEADER_BYTES and MAGIC.startswith(header[: len(MAGIC)]):
        raise StoreDamaged(f"{path} is truncated: only {len(header)} bytes are left. {RESTORE}")
    if header and (not header.startswith(MAGIC) or header[18:24] not in _FIXED_FIELDS):
        raise StoreDamaged(
            f"The header of {path} is damaged, or the file is not a store of forkgym. {RESTORE}"
        )


_FIXED_FIELDS = (b"\1\1\0\x40\x20\x20", b"\2\2\0\x40\x20\x20")  # The second has a WAL.


def _check_length(path: Path) -> None:
    if len(header := _header(path)) == HEADER_BYTES:
        page_size, pages = struct.unpack_from(">H10xI", header, 16)
        if (size := path.stat().st_size) < page_size * pages:
            raise Truncated(
                f"{path} is truncated, or its header is damaged: it has {size:,} bytes, and the "
                f"header says {page_size * pages:,}. If it is a copy, copy the state folder again. "
                "Otherwise restore it from a backup, or save what is left with `gym export` and "
                "choose another --state-dir."
            )


def _header(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(HEADER_BYTES)
    return b""


@functools.cache
def _expected_layout(
    version: int, optional: tuple[str, ...]
) -> dict[str, list[checksummed_rows.Row]]:
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join([*STEPS[:version], *optional]))
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        return _layout(db, [name for (name,) in names])


def _layout(db: sqlite3.Connection, names: list[str]) -> dict[str, list[checksummed_rows.Row]]:
    return {name: db.execute(f"PRAGMA table_info({name})").fetchall() for name in names}
