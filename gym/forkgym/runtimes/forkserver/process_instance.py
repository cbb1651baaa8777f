"""Controls an environment instance that runs in a worker process of its own."""

from __future__ import annotations

import asyncio
import copy
import hashlib
import math
import signal
from dataclasses import dataclass
from typing import Any, Self

from forkgym.environment import Action, Environment, Message, Step, Task, overrides
from forkgym.runtimes import return_value_checks
from forkgym.runtimes.close_episode_once import Closer
from forkgym.runtimes.env_adapter.referenced_paths import Holdings
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.forkserver.backend_relay_interface import Relay
from forkgym.runtimes.forkserver.grader_process import grade, parse_rewards
from forkgym.runtimes.forkserver.warm_processes import TaskProcess
from forkgym.runtimes.forkserver.worker_process import TimedOut, WorkerProcess
from forkgym.runtimes.forkserver.worker_socket import WorkerLost
from forkgym.runtimes.service_calls.deadline import timeout_apart_from_calls
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.runtimes.time_limits.fair_timeout import FairTimeout, step_budget

GRACE_SECONDS = 15.0  # A method may run this long after its episode ends. Then it is interrupted.
INTERRUPT_SECONDS = 10.0


@dataclass(frozen=True)
class EpisodeOrigin:
    """Holds what an episode starts from. `visible_task` is the part that its process may see."""

    environment: type[Environment]
    task_process: TaskProcess
    task: Task
    visible_task: Task
    seed: int
    settings: RuntimeSettings
    closer: Closer
    volatile: VolatileText
    relay: Relay | None = None

    async def new_process(self, *, confine: bool) -> WorkerProcess:
        """Return a new fork of the task process, which has yet to be reset."""
        process = await self.task_process.fork_episode(confine=confine)
        process.relay = self.relay and self.relay.fork()
        return process

    async def new_sandbox(self) -> WorkerProcess:
        """Return a new confined process that has been reset and has run no action."""
        process = await self.new_process(confine=True)
        try:
            timeout = self.settings.env_timeout
            await process.call("reset", self.visible_task, self.seed, timeout=timeout)
        except BaseException:
            process.release()
            raise
        return process


class ProcessInstance:
    """Implements `EnvInstance` for a process that runs only the environment's own code.

    Whatever goes wrong in such a process is a failure, and never the policy's fault.
    """

    confined = False

    def __init__(self, origin: EpisodeOrigin) -> None:
        self._origin = origin
        self._process: WorkerProcess | None = None
        self._evidence = ""
        self._has_grader = overrides(origin.environment, "grade")
        self._command: asyncio.Task[Any] | None = None
        origin.closer.track(self)

    async def reset(self) -> list[Message]:
        origin = self._origin
        self._process = await origin.new_process(confine=self.confined)
        opening = await self._call("reset", origin.visible_task, origin.seed)
        self._evidence = opening["evidence"]
        return return_value_checks.opening(opening["observation"], confined=self.confined)

    async def step(self, action: Action) -> Step:
        if budget := step_budget.get():
            async with FairTimeout(self._live().tree_usage(), math.inf, budget):
                result = await self._call("step", action)
        else:
            result = await self._call("step", action)
        self._evidence = result["evidence"]
        return return_value_checks.step_from(result, action)

    async def score(self) -> dict[str, float]:
        if self._has_grader:
            return await self._grade(self._evidence, self._origin.settings.env_timeout)
        return parse_rewards(await self._call("reward"))

    async def holdings(self, began_ns: int) -> Holdings:
        return Holdings(**await self._call("holdings", began_ns))

    async def fork(self) -> Self:
        await self.idle()
        return self._twin(await self._live().fork())

    def digest(self) -> str:
        evidence = self._origin.volatile.removed_from_json(self._evidence)
        return hashlib.sha256(evidence.encode(errors="replace")).hexdigest()[:16]

    async def close(self) -> None:
        await self._origin.closer.close(self)

    # The methods below implement `Closable`.

    @property
    def running(self) -> str:
        return self._command.get_name() if self._command and not self._command.done() else ""

    def grace_periods(self) -> tuple[float, float]:
        return GRACE_SECONDS, INTERRUPT_SECONDS

    def interrupt(self) -> None:
        if self._process and self.running:
            self._process.process_tree.signal(self._process.pid, signal.SIGINT)

    async def idle(self) -> None:
        while self._command and not self._command.done():
            await asyncio.wait([self._command])

    async def run_close(self) -> None:
        if self._process is None:  # It never began a reset.
            return
        if not self._process.alive:
            raise WorkerLost("The episode's process is gone.")
        await self._process.call("close", timeout=self._origin.settings.env_timeout)

    def release(self) -> None:
        self._drop_process()
        self._origin.task_process.release()

    async def _call(self, method: str, *arguments: Any) -> Any:
        """Run a method in the process. The process survives a cancel or timeout, to be closed."""
        seconds = self._origin.settings.env_timeout
        try:
            async with timeout_apart_from_calls(seconds):
                await self.idle()
                call = self._live().call(method, *arguments, timeout=None)
                self._command = asyncio.create_task(call, name=method)
                self._command.add_done_callback(lambda done: done.cancelled() or done.exception())
                result = await asyncio.shield(self._command)
        except TimeoutError:
            raise TimedOut(
                f"{method}() did not return within {seconds:g} s. "
                "Raise --env-timeout if it needs longer."
            ) from None
        self._command = None
        return result

    def _drop_process(self) -> None:
        if self._process:
            self._process.release()
        self._process = None

    def _twin(self, process: WorkerProcess | None) -> Self:
        twin = copy.copy(self)
        twin._process, twin._command = process, None
        self._origin.closer.track(twin)
        self._origin.task_process.hold()
        return twin

    def _live(self) -> WorkerProcess:
        if self._process is None:
            raise WorkerLost("The episode's process is gone.")
        return self._process

    async def _grade(self, evidence: str, timeout: float) -> dict[str, float]:
        origin = self._origin
        return await grade(origin.task_process.warm, origin.task, evidence, timeout, self.confined)
