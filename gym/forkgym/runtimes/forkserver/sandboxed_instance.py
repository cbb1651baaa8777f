"""Controls an environment instance whose confined process runs the policy's code.

That code may hang, crash or take over the process. Once an action has run, whatever goes wrong
there counts as the policy's doing: a real error cannot be told from a forged one, and a failure
would be a way to avoid a zero.

If the process is lost, a `Recovery` rebuilds it, and the episode goes on from before that step.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator
from typing import Any, Self

from forkgym.environment import Action, Message, Step, overrides
from forkgym.runtimes import return_value_checks
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.forkserver.grader_process import parse_rewards
from forkgym.runtimes.forkserver.process_instance import EpisodeOrigin, ProcessInstance
from forkgym.runtimes.forkserver.worker_process import TimedOut, WorkerProcess
from forkgym.runtimes.forkserver.worker_socket import WorkerLost
from forkgym.runtimes.protocol import BackendFailure, EnvironmentFailure
from forkgym.runtimes.recovery import (
    MAX_REPLAY_SECONDS,
    Recovery,
    Unrestorable,
    undone_step,
    unrestorable_step,
)
from forkgym.runtimes.time_limits.fair_timeout import Starved, StepBudget, StepTimedOut, step_budget

log = logging.getLogger("forkgym")


def _outcome(
    result: dict[str, Any], process: WorkerProcess, volatile: VolatileText
) -> dict[str, int]:
    """Return what a replay must repeat. Hashes stand in for it, since a reply may be huge."""
    return {
        "observation hash": hash(
            repr(volatile.removed_from(result.get("delegation") or result["observation"]))
        ),
        "evidence hash": hash(volatile.removed_from_json(result["evidence"])),
        "world hash": process.relay.digest() if process.relay else 0,
    }


async def _replay_step(
    origin: EpisodeOrigin, process: WorkerProcess, action: Action
) -> dict[str, int]:
    timeout = origin.settings.code_timeout + MAX_REPLAY_SECONDS
    with _blame_malformed_reply():
        result = await process.call("step", action, timeout=timeout)
        return _outcome(result, process, origin.volatile)


@contextlib.contextmanager
def _blame_malformed_reply() -> Iterator[None]:
    """Report an error in handling a sandbox's reply as a malformed reply.

    An `OSError` is the service's own problem, so it is passed on.
    """
    try:
        yield
    except (EnvironmentFailure, OSError, Starved, StepTimedOut):
        raise
    except Exception as error:
        raise EnvironmentFailure(f"a malformed reply ({type(error).__name__})") from None


class SandboxedInstance(ProcessInstance):
    """Implements `EnvInstance` for a sandbox, in which a step that goes wrong is undone."""

    confined = True

    def __init__(self, origin: EpisodeOrigin) -> None:
        super().__init__(origin)
        play = functools.partial(_replay_step, origin)
        self._recovery: Recovery[WorkerProcess] = Recovery(origin.new_sandbox, play)
        self._first_evidence = ""
        self._was_reset = False

    async def reset(self) -> list[Message]:
        opening = await super().reset()
        self._first_evidence, self._was_reset = self._evidence, True
        if not overrides(self._origin.environment, "replayable"):
            self._recovery.keep_standby(await self._fork_standby())
        return opening

    async def step(self, action: Action) -> Step:
        try:
            process = await self._restore_if_lost()
        except Unrestorable as error:
            log.warning("An episode of %s lost its process, and %s", self._origin.task.id, error)
            return unrestorable_step(action)
        try:
            with _blame_malformed_reply():
                return await self._play(process, action)
        except BaseException as error:
            self._drop_process()
            if isinstance(error, BackendFailure) or not isinstance(error, EnvironmentFailure):
                raise
            cause, text = await self._explain_loss(error, process)
        return undone_step(action, cause, text)

    async def score(self) -> dict[str, float]:
        """Return the rewards. An error is blamed on the policy only if a control can be scored.

        The control is an episode of the same task in which no action has run.
        """
        try:
            return await (
                self._score_with_grader() if self._has_grader else self._score_in_sandbox()
            )
        except EnvironmentFailure as error:
            if self._has_grader and not (isinstance(error, WorkerLost) or error.kind):
                raise  # The grader ran none of the policy's code, so this is its own bug.
            try:
                await self._score_control()
            except EnvironmentFailure as control:
                raise EnvironmentFailure(str(control), control.trace) from None
            ungradable = EnvironmentFailure(str(error), error.trace, "ungradable")
            ungradable.incidents = error.incidents
            if isinstance(error, TimedOut):
                ungradable.incidents["grade_timeout"] += 1
            elif error.kind == "memory":
                ungradable.incidents["grade_memory"] += 1
            raise ungradable from None

    async def fork(self) -> Self:
        try:
            process = await (await self._restore_if_lost()).fork()
        except (EnvironmentFailure, Unrestorable):  # The branch is restored when it first acts.
            process = None
        twin = self._twin(process)
        twin._recovery = self._recovery.fork()
        return twin

    def release(self) -> None:
        super().release()
        self._recovery.release()

    async def run_close(self) -> None:
        """Call `close()`. If the process was killed in a step, restore it first."""
        if not self._was_reset:
            await super().run_close()
            return
        try:
            process = await self._restore_if_lost()
        except Unrestorable as error:
            raise WorkerLost(f"The episode's process was lost, and {error}") from None
        await process.call("close", timeout=self._origin.settings.code_timeout)

    async def _explain_loss(
        self, error: EnvironmentFailure, process: WorkerProcess
    ) -> tuple[str, str]:
        """Return the cause of a lost step, and the explanation that the policy sees."""
        settings = self._origin.settings
        if isinstance(error, TimedOut):
            return "timeout", f"Execution timed out after {settings.code_timeout:g} seconds."
        if error.kind == "memory":
            return "memory", f"MemoryError: execution needed more than {settings.code_memory} MB."
        if isinstance(error, WorkerLost):
            return "crash", "Execution crashed or exited its process, or flooded it."
        # If the control raises too, the bug is not the policy's, and the episode fails.
        await self._call_control("step", Action())
        log.warning(
            "A step of %s raised, and was undone: %s", self._origin.task.id, error.for_log()
        )
        return "error", f"Execution broke the environment: {self._shown_error(error, process)}."

    def _shown_error(self, error: EnvironmentFailure, process: WorkerProcess) -> str:
        return f"{error!s:.300}"

    async def _play(self, process: WorkerProcess, action: Action) -> Step:
        started, timeout = time.monotonic(), self._origin.settings.code_timeout
        budget = step_budget.get() or StepBudget(math.inf)
        result = await process.call("step", action, timeout=timeout, budget=budget)
        step = self._step_from(result, action)
        if not isinstance(result["evidence"], str):
            raise WorkerLost("The process sent a malformed reply.")
        # Time spent queueing for a backend would give every episode of a busy service a standby.
        seconds = budget.used if process.relay else time.monotonic() - started
        outcome, standby = _outcome(result, process, self._origin.volatile), None
        if not (step.done or step.truncated) and (
            not result["replayable"] or self._recovery.replay_is_too_slow(seconds)
        ):
            standby = await self._fork_standby()
        self._recovery.record(action, outcome, seconds)
        if standby:
            self._recovery.keep_standby(standby)
        self._evidence = result["evidence"]
        return step

    def _step_from(self, result: dict[str, Any], action: Action) -> Step:
        step = return_value_checks.step_from(result, action, confined=True)
        return_value_checks.check_player(step, self._origin.environment.players)
        if step.reward is not None and self._has_grader:
            raise EnvironmentFailure(
                "Step.reward cannot come from a sandbox that is graded outside it, because the "
                "policy's code could forge it. Return the reward from grade() instead"
            )
        if step.tools is not None and not overrides(self._origin.environment, "tools_for"):
            raise EnvironmentFailure(
                "Step.tools can come from a sandbox only if the environment defines tools_for(), "
                "because the policy's code could forge it"
            )
        return step

    async def _fork_standby(self) -> WorkerProcess:
        try:
            return await self._live().fork()
        except WorkerLost:
            raise
        except EnvironmentFailure:
            await self._check_machine_can_fork()
            return await self._live().fork()

    async def _check_machine_can_fork(self) -> None:
        """Try to fork the task process. The policy can fake a failed fork only of its own."""
        try:
            (await self._origin.task_process.warm.fork(confine=True)).release()
        except EnvironmentFailure as error:
            raise OSError(f"{error} The machine lacks memory or processes.") from None

    async def _restore_if_lost(self) -> WorkerProcess:
        """Return the episode's process, after rebuilding it if it has been lost."""
        if self._process and self._process.alive:
            return self._process
        self._drop_process()
        self._process = await self._restore()
        return self._process

    async def _restore(self) -> WorkerProcess:
        return await self._recovery.restore()

    async def _score_with_grader(self) -> dict[str, float]:
        timeout = self._origin.settings.grade_timeout
        # A grader that was killed or held up from outside gets a second try.
        with contextlib.suppress(WorkerLost):
            return await self._grade(self._evidence, timeout)
        return await self._grade(self._evidence, timeout)

    async def _score_in_sandbox(self) -> dict[str, float]:
        try:
            process = await self._restore_if_lost()
            with _blame_malformed_reply():
                result = await process.call("reward", timeout=self._origin.settings.grade_timeout)
                return return_value_checks.complete(
                    parse_rewards(result), self._origin.environment.reward_defaults
                )
        except Unrestorable as error:
            raise WorkerLost(f"The episode's process was lost, and {error}") from None
        except EnvironmentFailure:
            self._drop_process()
            raise

    async def _score_control(self) -> None:
        if self._has_grader:
            await self._grade(self._first_evidence, self._origin.settings.grade_timeout)
        else:
            rewards = parse_rewards(await self._call_control("reward"))
            return_value_checks.complete(rewards, self._origin.environment.reward_defaults)

    async def _call_control(self, command: str, *arguments: Any) -> Any:
        """Run a command in a new episode, which the policy has had no chance to tamper with."""
        process = await self._origin.new_sandbox()
        try:
            return await process.call(
                command, *arguments, timeout=self._origin.settings.env_timeout
            )
        finally:
            try:
                if overrides(self._origin.environment, "close"):
                    await process.call("close", timeout=self._origin.settings.code_timeout)
            except EnvironmentFailure as error:
                log.warning("A control episode was not closed: %s", error.for_log())
            finally:
                process.release()
