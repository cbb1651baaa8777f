"""Runs one API call or one evaluator at a time, on whichever world it is given.

A world is only data: the SQL that its episode has committed, and its logins and logouts. The clock
is the task's, and the `random` stream comes with each call.
"""

from __future__ import annotations

import random
import warnings
from pathlib import Path

from appworld.apps.api_lib import set_local_show_api_response_schemas
from appworld.common.utils import import_models_module

from forkgym import Refused, Task, Ungradable
from forkgym_envs.appworld.api_messages import pack_reply, unpack_call
from forkgym_envs.appworld.clock import Clock
from forkgym_envs.appworld.dataset_reader import APPS
from forkgym_envs.appworld.random_module_state import fastest_stream
from forkgym_envs.appworld.simulator import evaluation, patches, stock_guard_api_failure
from forkgym_envs.appworld.simulator.credentials import Credentials
from forkgym_envs.appworld.simulator.databases import Databases, Uncharged
from forkgym_envs.appworld.simulator.documented_apis import (
    LOGIN_PATH,
    NOT_DOCUMENTED,
    DocumentedApis,
)
from forkgym_envs.appworld.sql_log import World

COMPLETE = ("success", "fail")
GRADING_SEED = 100


class Simulation:
    """Holds the apps, and two copies of their databases for evaluators to compare."""

    def __init__(self, root: Path, uncharged: Uncharged) -> None:
        warnings.filterwarnings("ignore", module="jwt")  # It finds the apps' signing key too short.
        patches.apply()
        stock_guard_api_failure.fail_as_under_the_guard()
        set_local_show_api_response_schemas(True)
        self._apis, self._credentials = DocumentedApis(), Credentials()
        self._start = Databases("start", root / "data", uncharged)
        self._end = Databases("end", root / "data", uncharged)
        self._views = evaluation.collection(self._start), evaluation.collection(self._end)
        self._clock, self._random = Clock(), fastest_stream()
        _warm_models()

    def call(self, task: Task, world: World, call: bytes) -> bytes:
        """Answer an API call from the sandbox, and keep its effects in `world`."""
        try:
            request, random_state = unpack_call(call)
        except ValueError:
            raise Refused("This is not a request for an API.") from None
        self._open(task, world, logging_in=request.path.endswith(LOGIN_PATH))
        self._random.write(random_state)
        self._random.forget_gaussian()
        reply = self._apis.answer(request)
        if reply is NOT_DOCUMENTED or self._credentials.refused:
            self._end.close(None)
            raise Refused(f"{reply.status} {reply.text}")
        if "supervisor" in self._end.close(world):
            reply = reply._replace(task_completed=self._task_completed())
        drawn = self._random.read()
        return pack_reply(reply, b"" if drawn == random_state else drawn)

    def grade(self, task: Task, world: World) -> list[str]:
        """Return the requirements whose tests pass."""
        self._open(task, world, logging_in=False)
        self._start.open(task.id, {})
        self._end.mark_changed_tables()
        self._start.mark_changed_tables()
        random.seed(GRADING_SEED)
        try:
            return evaluation.passed_requirements(task, *self._views)
        except MemoryError:
            raise
        except Exception as error:  # Its text may quote expected values, so only the log gets it.
            raise Ungradable(
                f"The evaluator of {task.id} raised {type(error).__name__}. See the service's log."
            ) from error
        finally:
            self._end.select()
            try:
                self._end.close(None)
            finally:
                self._start.close(None)

    def _open(self, task: Task, world: World, logging_in: bool) -> None:
        self._clock.set(task.data["datetime"])
        self._credentials.open(world, logging_in)
        self._end.open(task.id, world)

    def _task_completed(self) -> bool:
        row = self._end.apps["supervisor"].connection.execute("SELECT status FROM tasks").fetchone()
        return row is not None and row[0] in COMPLETE


def _warm_models() -> None:
    """Have the ORM set up every model before the workers are forked."""
    for app in APPS:
        for model in import_models_module(app).SQLModel.models():
            model.by_id(0)
            model.exists(id=0)
