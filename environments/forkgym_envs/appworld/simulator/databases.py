"""Switches one in-memory copy of the apps' databases between tasks and worlds."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from appworld.apps.api_lib import set_local_dbs
from appworld.apps.model_lib import CachedDBHandler, DBChangesTracker, ModelHashHandler
from appworld.common.utils import import_models_module
from sqlmodel import create_engine
from sqlmodel.pool import StaticPool

from forkgym_envs.appworld import sql_log
from forkgym_envs.appworld.dataset_reader import APPS
from forkgym_envs.appworld.simulator.rewindable_connection import RewindableConnection
from forkgym_envs.appworld.sql_log import Position, World

WRITTEN_TABLE = re.compile(r'\["(?:INSERT INTO|UPDATE|DELETE FROM) \W*(\w+)')

Uncharged = Callable[[], AbstractContextManager[object]]


class StartState(NamedTuple):
    """One app's database at the start of a task: a file, and the SQL to apply to it."""

    file: Path
    lines: tuple[bytes, ...] = ()


class AppDatabase:
    """Holds one app's database, and remembers which state it is in."""

    def __init__(self, home: str, app: str, base: StartState) -> None:
        self.app, self.connection = app, RewindableConnection()
        self.connection.load_file(base.file)
        self.connection.start_task(())
        self._file = base.file
        self._start: StartState | None = base
        self._position: Position | None = Position()
        self._before_last_call: Position | None = Position()
        # AppWorld reads the name of the copy from this URL.
        url = f"sqlite:///file:{home.removeprefix(':memory:')}/{app}.db?mode=memory&uri=true"
        engine = create_engine(url, creator=lambda: self.connection, poolclass=StaticPool)
        CachedDBHandler.set(f"{home}/{app}.db", engine, DBChangesTracker(engine))

    def holds(self, start: StartState, world: Mapping[str, Any]) -> bool:
        return start == self._start and sql_log.end(world, self.app) == self._position

    def switch_to(self, start: StartState, world: Mapping[str, Any]) -> None:
        """Apply the SQL that is missing, after undoing any that the world does not have."""
        position, self._position = self._position, None
        if start != self._start:
            self._start = None
            if start.file != self._file:
                self.connection.load_file(start.file)
                self._file = start.file
            self.connection.start_task(start.lines)
            self._start = start
            position = self._before_last_call = Position()
        elif not self._leads_to(world, position):
            # A refused call leaves SQL that its world lacks. Undoing it must not replay the log.
            if self._leads_to(world, self._before_last_call):
                self.connection.undo_last_call()
            else:
                self.connection.start_world()
                self._before_last_call = Position()
            position = self._before_last_call
        assert position
        self.connection.replay(sql_log.lines(world, self.app, position.calls))
        self._position = sql_log.end(world, self.app)

    def finish(self, world: World | None) -> bool:
        """Log in `world` what was committed, or forget it. Return whether there was anything."""
        self.connection.rollback()
        lines, self.connection.committed = self.connection.committed, None
        if lines is not None:
            self._before_last_call = self._position
        if lines:
            self._position = None
            if world is not None:
                self._position = sql_log.append(world, self.app, lines)
        return bool(lines)

    def _leads_to(self, world: Mapping[str, Any], position: Position | None) -> bool:
        return position is not None and sql_log.passes_through(world, self.app, position)


class Databases:
    """Holds the twelve databases. Each is switched only when something uses it."""

    def __init__(self, name: str, data: Path, uncharged: Uncharged) -> None:
        self.home, self._data, self._uncharged = f":memory:{name}", data, uncharged
        self.apps = {app: AppDatabase(self.home, app, _base(data, app)) for app in APPS}
        self._used: list[AppDatabase] = []
        self.failure: Exception | None = None
        self._hooks = [
            (database.connection, functools.partial(self._prepare, database))
            for database in self.apps.values()
        ]
        self.select()

    def select(self) -> None:
        """Point the apps at this copy."""
        set_local_dbs(self.home, self.home, list(APPS))

    def open(self, task_id: str, world: Mapping[str, Any]) -> None:
        """Show `world` to whatever uses the databases until `close`."""
        self._task_id, self._world, self.failure = task_id, world, None
        for connection, prepare in self._hooks:
            connection.before_use = prepare

    def close(self, world: World | None) -> list[str]:
        """Keep what was committed in `world`, if one is given. Return the apps that committed."""
        used, self._used = self._used, []
        written = [database.app for database in used if database.finish(world)]
        if self.failure:  # The apps may have caught it, but it is no fault of the policy's.
            raise RuntimeError(
                f"Could not load the databases of {self._task_id}."
            ) from self.failure
        return written

    def mark_changed_tables(self) -> None:
        """Set the counters by which evaluators skip the tables that have not changed."""
        ModelHashHandler.reset(self.home)
        for app in APPS:
            for name in written_models(self._world, app):
                ModelHashHandler.data[self.home][app][name] = 1

    def _prepare(self, database: AppDatabase) -> None:
        self._used.append(database)
        try:
            start = _start_state(self._data, self._task_id, database.app)
            if not database.holds(start, self._world):
                with self._uncharged():
                    database.switch_to(start, self._world)
        except Exception as error:
            self.failure = error
            raise


def written_models(world: Mapping[str, Any], app: str) -> list[str]:
    """Return the names of the app's models whose tables the world's SQL writes to."""
    found = map(WRITTEN_TABLE.match, sql_log.lines(world, app))
    if not (written := {match[1] for match in found if match}):
        return []
    models = import_models_module(app).SQLModel.models()
    return [model.__name__ for model in models if model.__tablename__ in written]


def _base(data: Path, app: str) -> StartState:
    return StartState(data / "base_dbs" / f"{app}.db")


@functools.lru_cache(maxsize=1024 * len(APPS))
def _start_state(data: Path, task_id: str, app: str) -> StartState:
    """Read a task's `dbs` folder, which holds either changes to the base or whole files."""
    folder = data / "tasks" / task_id / "dbs"
    if (whole := folder / f"{app}.db").exists():
        return StartState(whole)
    lines = (folder / f"{app}.jsonl").read_bytes().splitlines()
    return _base(data, app)._replace(lines=tuple(line for line in lines if line.strip()))
