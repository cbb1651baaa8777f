"""Runs a backend's methods in a trusted worker, on whichever world the service names.

The service owns every world, and gives each state of one a new version number. A worker only keeps
copies, so that a world need not be sent again for each call.
"""

from __future__ import annotations

import pickle
import random
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from forkgym.backend import Refused, backend_of
from forkgym.environment import Environment, overrides
from forkgym.runtimes.env_adapter.plain_results import plain_rewards
from forkgym.runtimes.forkserver.worker import backend_messages, backend_state_mapping
from forkgym.runtimes.forkserver.worker.backend_call_cpu_clock import CallCpuClock
from forkgym.runtimes.forkserver.worker.backend_functions import BackendFunctions
from forkgym.runtimes.forkserver.worker.backend_messages import MAX_REPLY, MAX_WORLD
from forkgym.runtimes.forkserver.worker.backend_state_mapping import (
    Changes,
    Commit,
    WorldView,
    size_of,
)
from forkgym.runtimes.forkserver.worker.run_sync import run_sync
from forkgym.tools.json_schema import ToolError

MAX_KEPT_BYTES = 64 << 20


class Result(NamedTuple):
    """Holds what a method returned, and how it changed the world."""

    value: Any
    commit: Commit | None = None
    done: bool = False

    def pickled(self) -> bytes:
        """Pickle plain tuples, which is several times faster than pickling classes."""
        return pickle.dumps((self.value, self.commit and tuple(self.commit), self.done), 5)


@dataclass
class _Copy:
    pickled_task: bytes
    entries: dict[str, bytes]
    size: int
    """This counts the entries' bytes."""


class BackendHost:
    def __init__(self, environment: Environment, zygote: str) -> None:
        cls = backend_of(type(environment))
        assert cls
        self._environment = environment
        self._backend = backend = cls.__new__(cls)
        backend.options, backend.cache_dir = environment.options, environment.cache_dir
        self._clock: CallCpuClock | None = None  # Only a worker has one.
        vars(backend)["uncharged"] = self._loading  # `__init__` or `warm` may keep the method.
        backend.__init__()  # type: ignore[misc]
        run_sync(backend.warm(zygote))
        self._functions = BackendFunctions(backend)
        self._copies: dict[int, _Copy] = {}  # The one that was used last comes last.
        self._kept_bytes = 0
        self._charge_loading = False
        self._entered: int | None = None

    def start_worker(self, clock: CallCpuClock) -> None:
        self._clock = clock

    def serve(
        self,
        method: str,
        argument: Any,
        version: int,
        next_version: int,
        charge_loading: bool,
        sent: tuple[bytes, dict[str, bytes]] | None,
    ) -> Result | None:
        """Run one of the four methods below. Return None if the world must be `sent` first."""
        assert self._clock
        copy = self._take_copy(version)
        if sent:
            copy = _Copy(*sent, sum(size_of(*item) for item in sent[1].items()))
        if copy is None:
            return None
        entered, self._entered, self._charge_loading = self._entered, None, charge_loading
        if entered != version:  # The last episode may have changed its copy of the task.
            self._backend.task = pickle.loads(copy.pickled_task)
            if method != "reset":
                self._backend.world = WorldView(copy.entries)
                with self._loading():
                    run_sync(self._backend.enter())
        self._backend.world = world = WorldView(copy.entries)
        try:
            with self._clock.running():
                result: Result = getattr(self, f"_{method}")(argument, world, copy)
        except ToolError as error:
            if method != "call":
                raise
            self._keep_copy(version, copy)
            return Result(backend_messages.encode_error(error))
        if result.commit:
            version = next_version
        self._entered = version if method == "call" else None
        self._keep_copy(version, copy)
        return result

    def _loading(self) -> AbstractContextManager[None]:
        return self._clock.running(self._charge_loading) if self._clock else nullcontext()

    def _reset(self, seed: int, world: WorldView, copy: _Copy) -> Result:
        random.seed(seed)
        run_sync(self._backend.reset(self._backend.task, seed))
        return Result(None, _commit(world.changes(), copy))

    def _call(self, request: bytes, world: WorldView, copy: _Copy) -> Result:
        value = self._functions.call(request)
        try:
            reply, changes = backend_messages.encode_result(value), world.changes()
        except RecursionError:  # An argument can be parsed at a depth that cannot be stored.
            raise Refused("The result or the world would be nested too deeply.") from None
        if len(reply) > MAX_REPLY:
            raise Refused(f"The reply would be larger than {MAX_REPLY >> 20} MB.")
        if not changes:
            return Result(reply)
        commit = _commit(changes, copy)
        try:
            return Result(reply, commit, bool(run_sync(self._backend.done())))
        except ToolError as error:  # It is too late to refuse the call.
            raise RuntimeError(f"done() raised {error!r}") from error

    def _grade(self, *_: object) -> Result:
        rewards = run_sync(self._backend.grade())
        if overrides(type(self._environment), "grade"):
            rewards = run_sync(self._environment.grade(self._backend.task, rewards))
        return Result({str(key): value for key, value in plain_rewards(rewards).items()})

    def _ask(self, question: tuple[str, tuple[Any, ...]], *_: object) -> Result:
        method, arguments = question
        value = run_sync(getattr(self._backend, method)(*arguments))
        return Result(backend_messages.encode_result(value))

    def _take_copy(self, version: int) -> _Copy | None:
        if copy := self._copies.pop(version, None):
            self._kept_bytes -= _weight(copy)
        return copy

    def _keep_copy(self, version: int, copy: _Copy) -> None:
        self._kept_bytes += _weight(copy)
        while self._kept_bytes > MAX_KEPT_BYTES and self._copies:
            self._take_copy(next(iter(self._copies)))
        self._copies[version] = copy


def _weight(copy: _Copy) -> int:
    return copy.size + len(copy.pickled_task) + 4 * backend_state_mapping.ENTRY_OVERHEAD


def _commit(changes: Changes, copy: _Copy) -> Commit:
    commit = Commit.of(changes, copy.entries, copy.size)
    if commit.size > MAX_WORLD:
        raise Refused(f"The episode's world would be larger than {MAX_WORLD >> 20} MB.")
    backend_state_mapping.apply(changes, copy.entries)
    copy.size = commit.size
    return commit
