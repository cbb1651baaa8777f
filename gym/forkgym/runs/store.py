"""Runs and their groups, in SQLite under the state folder."""

from __future__ import annotations

import asyncio
import fcntl
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import orjson

from forkgym.errors import GymError
from forkgym.records import RunStatus

T = TypeVar("T")

FORMAT_VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE runs (id TEXT PRIMARY KEY, status BLOB NOT NULL);
CREATE TABLE groups (run_id TEXT, seq INTEGER, line BLOB NOT NULL, PRIMARY KEY (run_id, seq));
CREATE TABLE consumers (run_id TEXT, name TEXT, seq INTEGER NOT NULL, PRIMARY KEY (run_id, name));
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
PAGE_BYTES = 4 << 20


class StoreError(GymError):
    code = "store_error"


class Store:
    """One service at a time holds a folder. Each write is a transaction, off the event loop."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "runs.sqlite"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._db = self._connect()
        except BlockingIOError:
            self._lock.close()
            raise StoreError(
                f"Another service is using {folder}. Stop it, or give this one its own --state-dir."
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise StoreError(
                f"Cannot keep runs in {folder}: {error}. Choose another --state-dir."
            ) from None
        self._thread = ThreadPoolExecutor(1, "store")

    async def runs(self) -> list[RunStatus]:
        query = "SELECT status FROM runs ORDER BY rowid"
        return [orjson.loads(row[0]) for row in await self._run(lambda db: [*db.execute(query)])]

    async def save(self, status: RunStatus, line: bytes | None = None) -> None:
        """Store a run's status, together with its newest group if `line` is given."""
        run_id, seq, encoded = status["run_id"], status["groups_done"], orjson.dumps(status)

        def write(db: sqlite3.Connection) -> None:
            if line is not None:
                db.execute("INSERT INTO groups VALUES (?, ?, ?)", (run_id, seq, line))
            db.execute(
                "INSERT INTO runs VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET status = ?",
                (run_id, encoded, encoded),
            )

        await self._run(write)

    async def lines(self, run_id: str, after: int) -> list[bytes]:
        """The next groups after `after`: at least one if there is any, and a few MB at most."""

        def read(db: sqlite3.Connection) -> list[bytes]:
            query = "SELECT line FROM groups WHERE run_id = ? AND seq > ? ORDER BY seq"
            page, size = [], 0
            for (line,) in db.execute(query, (run_id, after)):
                page.append(line)
                if (size := size + len(line)) >= PAGE_BYTES:
                    break
            return page

        return await self._run(read)

    async def acknowledged(self, run_id: str, consumer: str) -> int:
        query = "SELECT seq FROM consumers WHERE run_id = ? AND name = ?"
        row = await self._run(lambda db: db.execute(query, (run_id, consumer)).fetchone())
        return row[0] if row else 0

    async def acknowledge(self, run_id: str, consumer: str, seq: int) -> None:
        statement = (
            "INSERT INTO consumers VALUES (?, ?, ?) "
            "ON CONFLICT (run_id, name) DO UPDATE SET seq = max(seq, excluded.seq)"
        )
        await self._run(lambda db: db.execute(statement, (run_id, consumer, seq)).close())

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()
        self._lock.close()

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, check_same_thread=False)
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self.path} has format {version}, and this forkgym reads up to {FORMAT_VERSION}. "
                "Upgrade forkgym, or choose another --state-dir."
            )
        db.execute("PRAGMA journal_mode = WAL")
        if version == 0:
            db.executescript(SCHEMA)
        return db

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            with self._db:
                return work(self._db)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)
        except sqlite3.Error as error:
            raise StoreError(f"Could not use {self.path}: {error}. Check its disk.") from None
