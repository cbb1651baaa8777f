"""The apps' databases: loaded once in the zygote, changed by each task and each episode."""

from __future__ import annotations

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson
from appworld.apps.api_lib import set_local_dbs
from appworld.apps.model_lib import CachedDBHandler, ModelHashHandler

from forkgym_envs.appworld.data import APPS

# What the apps do to their rows, and what full-text search does in turn. An ATTACH could reach the
# start state, and a trigger or view would run again when the evaluator reads.
ROW_CHANGES = {
    *(sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE, sqlite3.SQLITE_READ),
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_TRANSACTION),
}


def _only_row_changes(action: int, subject: str | None, *_: object) -> int:
    allowed = action in ROW_CHANGES or (action, subject) == (sqlite3.SQLITE_PRAGMA, "data_version")
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


class Databases:
    """One in-memory copy of all twelve. Its name is fixed, so nothing is copied for a new task."""

    def __init__(self, name: str) -> None:
        self.home = f":memory:{name}"
        self.select()
        opened = {app: CachedDBHandler.get(f"{self.home}/{app}.db") for app in APPS}
        self._trackers = {app: tracker for app, (_, tracker) in opened.items()}
        self.connections: dict[str, sqlite3.Connection] = {
            app: engine.raw_connection().connection for app, (engine, _) in opened.items()
        }

    def select(self) -> None:
        """Point the apps at this copy."""
        set_local_dbs(self.home, self.home, list(APPS))

    def restore(self, folder: Path, apps: Iterable[str] = APPS) -> None:
        """Copy in the database files of `folder`. No file stays open for an episode to inherit."""
        for app in apps:
            uri = f"{(folder / f'{app}.db').as_uri()}?mode=ro&immutable=1"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as source:
                source.backup(self.connections[app])
            self._trackers[app].reset()
        ModelHashHandler.reset(self.home)

    def load_task(self, folder: Path) -> None:
        """Bring the base state to a task's, whose `dbs` folder holds changes or whole files."""
        whole = [app for app in APPS if (folder / f"{app}.db").exists()]
        self.restore(folder, whole)
        for app in APPS:
            if app not in whole:
                lines = (folder / f"{app}.jsonl").read_bytes().splitlines()
                self._apply(app, (orjson.loads(line) for line in lines if line.strip()))
        ModelHashHandler.load(str(folder), self.home)

    def changes(self) -> dict[str, Any]:
        """The SQL since the task's start, and the counters by which evaluators skip a table."""
        counters = ModelHashHandler.data[self.home]
        return {
            "sql": {app: t.changes for app, t in self._trackers.items() if t.changes},
            "counters": {app: +counted for app, counted in counters.items() if +counted},
        }

    def replay(self, changes: Any) -> None:
        """Apply what `changes()` gave in another process, which may have forged it."""
        for app, statements in changes["sql"].items():
            with self._rows_only(app):
                self._apply(app, statements)
        ModelHashHandler.reset(self.home)
        for app, counted in changes["counters"].items():
            ModelHashHandler.data[self.home][app] = Counter(dict(counted))

    def _apply(self, app: str, statements: Iterable[Any]) -> None:
        connection = self.connections[app]
        for statement, parameters, many in statements:
            (connection.executemany if many else connection.execute)(statement, parameters)
        connection.commit()

    @contextlib.contextmanager
    def _rows_only(self, app: str) -> Iterator[None]:
        self.connections[app].set_authorizer(_only_row_changes)
        try:
            yield
        finally:
            self.connections[app].set_authorizer(None)
