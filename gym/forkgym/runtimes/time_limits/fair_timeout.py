"""Provides a timeout that counts only time that the policy's code used or chose to wait.

Used time is CPU time, plus the time in which the code was seen asleep while not waiting for the
service. All other time is left out, whatever held the code up: a busy core, a CPU quota, the GIL, a
freeze or a stalled service. So even an unforeseen delay is never charged to the policy.

A sandbox cannot slow itself down to escape its limit, because it can neither lower its priority nor
yield.

A step that its caller cancels is a failure, because nothing shows that the policy was at fault.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from contextvars import ContextVar
from dataclasses import dataclass
from types import TracebackType
from typing import Literal, NamedTuple, Protocol

from forkgym.endings import FailureKind
from forkgym.errors import GymError
from forkgym.runtimes.service_calls.call_scope_and_replay import call_scope

# The seconds between samples are a small share of the limit, within these bounds.
SHORTEST_INTERVAL, LONGEST_INTERVAL, SAMPLES_PER_LIMIT = 0.005, 1.0, 50
# Code that gets less than `STARVED_SHARE` of a core for `STARVED_SECONDS` is given up.
STARVED_SECONDS, STARVED_SHARE = 60.0, 0.001

# Samples are jittered, or code could predict them and sleep only in between.
_jitter = random.Random().uniform


class Starved(GymError):
    """The machine did not let the code run. This is a failure, and never the policy's doing."""

    code = FailureKind.STARVED.value


class StepTimedOut(GymError):
    """The action has used up its `StepBudget`."""

    code = FailureKind.STEP_TIMEOUT.value


@dataclass(slots=True)
class StepBudget:
    """A budget holds the seconds that one action may use, and the seconds that it has used.

    Only the call of the environment's `step` draws on it. Restoring, forking and scoring an episode
    do not.
    """

    limit: float
    used: float = 0.0
    resolution: float = math.inf
    """This is the smallest other limit that `used` counts toward. It sets the sampling rate."""


step_budget: ContextVar[StepBudget | None] = ContextVar("step_budget", default=None)
"""This holds the budget of the step that the current asyncio task is running, if it has one."""


Queueing = Literal["no", "maybe", "yes", "stuck"]
"""This says whether the code is waiting behind other episodes.

Time spent in "maybe" is charged, and refunded if a "yes" follows. Code is "stuck" when it waits
behind a call that has outlasted its own limit.
"""


class Sample(NamedTuple):
    """A sample records what the code was doing at one instant."""

    asleep: bool
    """The code waits by its own choice."""
    still: bool = False
    """The code has not run at all since the last sample."""
    queueing: Queueing = "no"
    excused: bool = False
    """The code waits for work that has a deadline of its own, so it is not being starved."""


class Usage(Protocol):
    """Observes one call of the policy's code, wherever that runs."""

    def sample(self) -> Sample: ...

    def seconds(self, slept: float, elapsed: float) -> float:
        """Return the time used so far, given the call's time asleep and its wall-clock time."""
        ...


class FairTimeout:
    """This works like `asyncio.timeout`, but counts used time instead of wall-clock time.

    It raises `TimeoutError` after `seconds`, `StepTimedOut` at the end of `budget`, and `Starved`
    if the code hardly gets to run. A block that ends over a limit raises too, so that the verdict
    does not depend on when the service got to look. With infinite `seconds`, only the budget ends
    the block, and the caller needs a deadline of its own.
    """

    def __init__(self, usage: Usage, seconds: float, budget: StepBudget | None = None) -> None:
        self._usage, self._seconds, self._budget = usage, seconds, budget
        self._limit = min(seconds, budget.limit) if budget else seconds
        finest = min(self._limit, budget.resolution) if budget else seconds
        self._max_interval = max(
            SHORTEST_INTERVAL, min(finest / SAMPLES_PER_LIMIT, LONGEST_INTERVAL)
        )
        self._used = self._slept = self._watched = self._used_before_watch = 0.0
        self._measured = self._refunded = self._refundable = self._stuck = 0.0
        self._was_asleep = self._starved = False
        self._calls = call_scope.get()
        # Reading this clock is a system call, so a step that ends before its first sample skips it.
        self._loop_cpu: float | None = None

    async def __aenter__(self) -> None:
        self._deadline = asyncio.timeout(None)
        await self._deadline.__aenter__()
        self._began = time.monotonic()
        self._schedule_sample(self._began, max(SHORTEST_INTERVAL, self._max_interval / 2))

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._timer.cancel()
        self._measure(time.monotonic())
        if self._budget:
            self._budget.used = self._used
        try:
            await self._deadline.__aexit__(kind, error, trace)
        except TimeoutError:
            raise self._expiry_error() from None
        if not error and self._used >= self._limit:
            raise self._expiry_error()

    def _schedule_sample(self, now: float, interval: float) -> None:
        self._sampled_at, self._interval = now, interval
        self._timer = asyncio.get_running_loop().call_later(interval, self._check)

    def _measure(self, now: float) -> None:
        self._measured = max(self._measured, self._usage.seconds(self._slept, now - self._began))
        self._used = self._measured - self._refunded

    def _refund_queueing(self, queueing: Queueing, gained: float) -> None:
        """Refund the time that the code has turned out to spend queueing behind other episodes."""
        self._refundable = 0.0 if queueing == "no" else self._refundable + gained
        if queueing in ("yes", "stuck"):
            self._refunded, self._refundable = self._refunded + self._refundable, 0.0
            self._used = self._measured - self._refunded

    def _check(self) -> None:
        """Take a sample, then either expire the timeout or schedule the next sample."""
        now = time.monotonic()
        passed, on_time = now - self._sampled_at, 2 * self._interval
        waited = self._calls and self._calls.has_waited_since(self._sampled_at)
        sample = Sample(asleep=False, excused=True) if waited else self._usage.sample()
        asleep, still, queueing, excused = sample
        if asleep and (passed <= on_time or (still and self._was_asleep)):
            self._slept += passed
        # This sample is late, so the machine may have been frozen. Count only the time in which the
        # service itself ran.
        elif asleep and self._loop_cpu is not None:
            self._slept += min(on_time, time.thread_time() - self._loop_cpu)
        self._was_asleep = asleep
        before = self._measured
        self._measure(now)
        self._refund_queueing(queueing, self._measured - before)
        self._stuck += min(passed, on_time) if queueing == "stuck" else 0.0
        self._watched += 0.0 if excused else min(passed, on_time)
        if self._watched >= STARVED_SECONDS and self._seconds < math.inf:
            self._starved = self._used - self._used_before_watch < STARVED_SHARE * self._watched
            self._watched, self._used_before_watch = 0.0, self._used
        if self._starved or max(self._used, self._stuck) >= self._limit:
            self._deadline.reschedule(0)
        else:
            self._loop_cpu = time.thread_time()
            self._schedule_sample(now, self._max_interval * _jitter(0.5, 1.0))

    def _expiry_error(self) -> Exception:
        """Return the exception that explains why the block was ended."""
        if self._used < self._limit <= self._stuck:
            return Starved(
                f"The step waited {self._limit:g} s for a lock, while a call of another episode "
                "that was timed out or cancelled ran on. A thread cannot be stopped, so give the "
                "work that holds the lock a timeout of its own."
            )
        if self._used < self._limit:
            return Starved(
                f"The episode's code got almost no CPU time for {STARVED_SECONDS:g} s. Lower the "
                "concurrency, and check that nothing has stopped or frozen its process."
            )
        if self._limit < self._seconds:
            return StepTimedOut(f"The action used more than step_timeout ({self._limit:g} s).")
        return TimeoutError()
