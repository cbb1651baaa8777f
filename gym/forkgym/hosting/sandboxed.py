"""An episode whose process runs the policy's code, and so may be hung, crashed or taken over.

Once an action has run, whatever goes wrong in that process counts as the policy's doing. An error
from it cannot be told from a forged one, and a failure would be a way to avoid a zero.

A step counts only when its state can be had again: by replaying it, or from a standby fork taken
after it. So when the process is lost, the episode goes on from its state before that step.
"""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import dataclass
from typing import Any, Self

from forkgym.environment import Action, Message, Step, overrides
from forkgym.hosting import checks
from forkgym.hosting.channel import Lost
from forkgym.hosting.forked import ForkedWorld, Origin, numbers
from forkgym.hosting.host import EnvironmentFailure
from forkgym.hosting.process import Process, TimedOut

log = logging.getLogger("forkgym")

MAX_REPLAY_SECONDS = 2.0
UNDONE = "Nothing that it did was kept: the episode goes on from its state before this step."
MALFORMED = (EnvironmentFailure, KeyError, TypeError, ValueError, AttributeError)


class Unrestorable(Exception):
    """No standby is left, and a replay does not lead to the same state."""


@dataclass(frozen=True)
class Played:
    """A step that counted: its action, and a hash of its observation and evidence."""

    action: Action
    outcome: int


def _outcome(result: dict[str, Any]) -> int:
    return hash((repr(result["observation"]), result["evidence"]))


def _out_of_memory(error: Exception) -> bool:
    return str(error).startswith("MemoryError")


class SandboxedWorld(ForkedWorld):
    confined = True

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._history: tuple[Played, ...] = ()
        self._first_evidence = ""
        self._standby: Process | None = None
        self._standby_turn = 0
        self._replay_seconds = 0.0

    async def reset(self) -> list[Message]:
        opening = await super().reset()
        self._first_evidence = self._evidence
        if not overrides(self._origin.environment, "replayable"):
            await self._stand_by(0)
        return opening

    async def step(self, action: Action) -> Step:
        try:
            process = await self._restored()
        except Unrestorable:
            text = "The episode's process was lost and cannot be restored, so the episode ends."
            return Step(checks.answer(action, text), truncated=True, info={"lost": "unrestorable"})
        timeout = self._origin.settings.code_timeout
        try:
            return await self._play(process, action)
        except TimedOut:
            cause, text = "timeout", f"Execution timed out after {timeout:g} seconds."
        except Lost:
            cause, text = "crash", "Execution crashed or exited its process, or flooded it."
        except MALFORMED as error:
            log.info("A step of %s broke its sandbox: %.300r", self._origin.task.id, str(error))
            cause, text = "error", f"Execution broke the environment: {error!s:.300}."
            if _out_of_memory(error):
                limit = self._origin.settings.code_memory
                cause, text = "memory", f"MemoryError: execution needed more than {limit} MB."
        except BaseException:
            self._drop_process()
            raise
        self._drop_process()
        return Step(checks.answer(action, f"{text} {UNDONE}"), info={"lost": cause})

    async def score(self) -> dict[str, float]:
        """What the policy has made impossible to score earns the default rewards."""
        if not self._history:
            if not self._grades_apart:
                await self._restored()
            return await super().score()
        return await (self._score_apart() if self._grades_apart else self._score_inside())

    async def fork(self) -> Self:
        try:
            process = await (await self._restored()).fork()
        except (EnvironmentFailure, Unrestorable):  # The branch is restored when it first acts.
            process = None
        if self._standby:
            self._standby.hold()
        return self._twin(process)

    def release(self) -> None:
        super().release()
        if self._standby:
            self._standby.release()

    def _close_timeout(self) -> float:
        return self._origin.settings.code_timeout

    async def _play(self, process: Process, action: Action) -> Step:
        started = time.monotonic()
        result = await process.call("step", action, timeout=self._origin.settings.code_timeout)
        step = checks.step_from(result, action, confined=True)
        if not isinstance(result["evidence"], str):
            raise Lost("The process sent a malformed reply.")
        replay_seconds = self._replay_seconds + time.monotonic() - started
        if not (step.done or step.truncated) and (
            not result["replayable"] or replay_seconds > MAX_REPLAY_SECONDS
        ):
            await self._stand_by(len(self._history) + 1)
            replay_seconds = 0.0
        self._history += (Played(action, _outcome(result)),)
        self._evidence, self._replay_seconds = result["evidence"], replay_seconds
        return step

    async def _stand_by(self, turn: int) -> None:
        standby = await self._live().fork()
        if self._standby:
            self._standby.release()
        self._standby, self._standby_turn = standby, turn

    async def _restored(self) -> Process:
        """The episode's process, made again if it has been lost."""
        if self._process and self._process.alive:
            return self._process
        self._drop_process()
        process, turn = None, 0
        if self._standby:
            with contextlib.suppress(EnvironmentFailure):
                process, turn = await self._standby.fork(), self._standby_turn
        if process is None:
            process, _ = await self._fresh_process()
        try:
            for played in self._history[turn:]:
                timeout = self._origin.settings.code_timeout + MAX_REPLAY_SECONDS
                result = await process.call("step", played.action, timeout=timeout)
                if _outcome(result) != played.outcome:
                    raise Unrestorable
        except BaseException as error:
            process.release()
            if isinstance(error, MALFORMED):
                raise Unrestorable from None
            raise
        self._process = process
        return process

    async def _score_apart(self) -> dict[str, float]:
        timeout = self._origin.settings.grade_timeout
        for _ in range(2):  # A grader that was killed from outside succeeds the second time.
            try:
                return await self._grade(self._evidence, timeout)
            except TimedOut:
                break
            except Lost:
                continue
            except EnvironmentFailure as error:
                if not _out_of_memory(error):
                    raise
        # The evidence is to blame only if the grader works without it. If not, this raises.
        await self._grade(self._first_evidence, timeout)
        return {}

    async def _score_inside(self) -> dict[str, float]:
        try:
            process = await self._restored()
        except Unrestorable:
            return {}
        try:
            result = await process.call("reward", timeout=self._origin.settings.grade_timeout)
            return checks.complete(numbers(result), self._origin.environment.reward_defaults)
        except MALFORMED:
            self._drop_process()
        # As above: a reward() that fails before any action is the environment's bug.
        process, _ = await self._fresh_process()
        try:
            result = await process.call("reward", timeout=self._origin.settings.grade_timeout)
            checks.complete(numbers(result), self._origin.environment.reward_defaults)
        finally:
            process.release()
        return {}
