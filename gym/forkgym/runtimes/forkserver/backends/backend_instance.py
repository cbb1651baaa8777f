"""Controls a sandboxed episode whose state and grading belong to a backend."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from forkgym.environment import Action, Message, Step
from forkgym.runtimes.forkserver.backends.episode_state_snapshot import World
from forkgym.runtimes.forkserver.backends.relay import BackendRelay
from forkgym.runtimes.forkserver.backends.undone_step_leak_check import may_hold_leaks
from forkgym.runtimes.forkserver.backends.worker_pool import BackendUsage
from forkgym.runtimes.forkserver.process_instance import EpisodeOrigin
from forkgym.runtimes.forkserver.sandboxed_instance import SandboxedInstance
from forkgym.runtimes.forkserver.worker.backend_messages import decode_reply
from forkgym.runtimes.forkserver.worker_process import TimedOut, WorkerProcess
from forkgym.runtimes.protocol import CountedStep, EnvironmentFailure, Scores
from forkgym.runtimes.time_limits.fair_timeout import FairTimeout


def _relay(holder: WorkerProcess | EpisodeOrigin) -> BackendRelay:
    assert isinstance(holder.relay, BackendRelay)
    return holder.relay


class BackendInstance(SandboxedInstance):
    """Implements `EnvInstance` and `HasBackend`.

    A process's relay has the world that its calls change. That world becomes the episode's only
    when the step has been kept.
    """

    def __init__(self, origin: EpisodeOrigin) -> None:
        super().__init__(origin)
        self._has_grader = True
        self._pool = _relay(origin).pool
        self._first_world = self._world = _relay(origin).world
        self._unreported_refusals = 0

    async def reset(self) -> list[Message]:
        opening = await super().reset()
        self._first_world = self._world = _relay(self._live()).world
        return opening

    async def step(self, action: Action) -> Step:
        return CountedStep(**vars(await super().step(action)), incidents=self._take_incidents())

    async def score(self) -> Scores:
        """Return the rewards, with the refusals of a step that was cut off before it returned."""
        try:
            return Scores(await super().score(), self._take_incidents())
        except EnvironmentFailure as error:
            error.incidents += self._take_incidents()
            raise

    async def ask_backend(self, method: str, *arguments: Any) -> Any:
        reply, _ = await self._pool.run("ask", (method, arguments), self._world, BackendUsage())
        return decode_reply(reply)

    def digest(self) -> str:
        return f"{self._world.digest:016x}"

    async def _play(self, process: WorkerProcess, action: Action) -> Step:
        relay = _relay(process)
        earlier = relay.refusals  # Those of a reset or a replay are not this step's.
        try:
            step = await super()._play(process, action)
        finally:
            self._unreported_refusals += relay.refusals - earlier
        self._world = relay.world
        return step

    async def _restore(self) -> WorkerProcess:
        if standby := self._recovery.standby:
            task_process = await self._origin.task_process.warm.ready()
            if may_hold_leaks(standby.pid, task_process.pid):
                self._recovery.release()  # The episode is then replayed from its reset.
        return await super()._restore()

    def _step_from(self, result: dict[str, Any], action: Action) -> Step:
        step = super()._step_from(result, action)
        return replace(step, done=True) if _relay(self._live()).world.done else step

    def _shown_error(self, error: EnvironmentFailure, process: WorkerProcess) -> str:
        """Withhold a text in which the policy could keep the reply to a call that is undone."""
        if _relay(process).calls_in_command:
            return "it raised an exception, which is in the service's log"
        return super()._shown_error(error, process)

    def _take_incidents(self) -> Counter[str]:
        refusals, self._unreported_refusals = self._unreported_refusals, 0
        return +Counter(refused=refusals)

    async def _score_with_grader(self) -> dict[str, float]:
        return await self._grade_world(self._world)

    async def _score_control(self) -> None:
        await self._grade_world(self._first_world)

    async def _grade_world(self, world: World) -> dict[str, float]:
        usage, seconds = BackendUsage(), self._origin.settings.grade_timeout
        try:
            async with FairTimeout(usage, seconds):
                rewards: dict[str, float] = (await self._pool.run("grade", None, world, usage))[0]
        except TimeoutError:
            raise TimedOut(f"grade() did not return within {seconds:g} s.") from None
        return rewards
