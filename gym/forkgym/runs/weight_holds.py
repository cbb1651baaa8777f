"""Makes a trainer's changes to the weights wait for the runs that are held to the current version.

A *change* is an update, or a request that stops the engines for one, such as /pause or /sleep. It
waits only while waiting can help: a run cannot finish on engines that the trainer itself has
stopped. It also waits no longer than the run's `hold_timeout`, and the run fails once its version
is gone.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Literal, Protocol, TypeVar

from forkgym.errors import Full, Unavailable
from forkgym.runs.model_protocol import Policy
from forkgym.runs.one_version_checks import needs_its_version, weights_changed
from forkgym.runs.run_state import RunState

log = logging.getLogger("forkgym")

T = TypeVar("T")
Change = Literal["update", "stop", "other"]
"""This is POST /v1/weights, a request that stops the engines, or any other of a trainer's."""

POLL_SECONDS = 0.02
# forkgym's own client waits for an update as long as it takes. Other clients call vLLM's routes.
DEFAULT_TIMEOUTS: dict[Change, float] = {"update": 3600, "stop": 240}
STOPPING = (
    "The service is stopping, and a run still needs the current weights. Repeat the request after "
    "the restart."
)


class HeldRuns(Protocol):
    """Gives access to a service's runs."""

    stopped: bool

    def open_runs(self) -> list[RunState]: ...

    def is_sampling(self, run_state: RunState) -> bool: ...

    async def fail(self, run_state: RunState, error: str) -> None: ...


class WeightHolds:
    """Stands between the trainer's routes and the model.

    `start_due` starts the evaluations that are due, and returns False if it cannot tell yet.
    """

    def __init__(
        self, runs: HeldRuns, policy: Policy | None, start_due: Callable[[], Awaitable[bool]]
    ) -> None:
        self._runs, self._policy, self._start_due = runs, policy, start_due
        self._in_progress: Counter[Change] = Counter()
        self._waiting = 0
        self.waited = 0.0
        """Changes have waited this many seconds in all for held runs."""
        self._counted_until = 0.0  # Several requests may wait at once, and that time counts once.
        # A trainer that repeats its request does not start a run's `hold_timeout` again.
        self._waited_since: dict[str, float] = {}

    @property
    def is_changing(self) -> bool:
        """Return whether a change has stopped waiting, and has not finished yet."""
        return bool(self._in_progress["update"] or self._in_progress["stop"])

    def holders(self) -> list[RunState]:
        """Return the runs that are sampling, and that need the current version."""
        return [
            run
            for run in self._runs.open_runs()
            if needs_its_version(run)
            and self._runs.is_sampling(run)
            and self._policy
            and run.progress.version == self._policy.version
        ]

    def waiting_message(self) -> str | None:
        """Say what a change is waiting for, if one is."""
        return _waits_for(holders[0]) if self._waiting and (holders := self.holders()) else None

    async def wait_for_steady_weights(self) -> None:
        """Wait until no change is waiting or under way, so that a run can take the version."""
        while self._waiting or self.is_changing or (self._policy and self._policy.trainer_wanted()):
            await asyncio.sleep(POLL_SECONDS)

    async def wait(self, change: Change, patience: float | None) -> None:
        """Wait until the change may go ahead. Call `apply` next, with no await in between.

        After `patience` seconds, this raises an error that asks the trainer to try again.
        """
        arrived = time.monotonic()
        self._waiting += 1
        try:
            while True:
                if self._waited_since and self._runs.stopped:
                    raise Unavailable(STOPPING, code="engine_unavailable")
                # An update that is under way may make an evaluation due.
                is_known = not self._in_progress["update"] and await self._start_due()
                blocking = [run for run in self.holders() if self._blocks(run, change, arrived)]
                if is_known and not blocking and not self._in_progress["update"]:
                    return
                if blocking and patience is not None and time.monotonic() - arrived >= patience:
                    raise Full(
                        f"{_waits_for(blocking[0])} Repeat the request, or cancel that run.",
                        code="weights_held",
                    )
                await self._sleep_on_account_of(blocking)
        except asyncio.CancelledError:
            for run in self.holders()[:1]:
                log.warning(
                    "%s The trainer hung up, so its request is dropped. Raise its HTTP timeout, or "
                    "lower the run's hold_timeout.",
                    _waits_for(run),
                )
            raise
        finally:
            self._waiting -= 1

    def skip_waiting(self, cause: str) -> None:
        """Let a change go ahead at once. `cause` is the reason that the held runs will give."""
        for run in self.holders():
            run.note_overtaken(cause)

    def apply(self, change: Change, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Carry out a change, to its end even if the trainer hangs up, and see to the runs."""

        async def carry_out() -> T:
            try:
                return await work()
            finally:
                self._in_progress[change] -= 1
                await self._fail_overtaken_runs()
                await self._start_due()

        self._in_progress[change] += 1
        return asyncio.shield(carry_out())

    async def _sleep_on_account_of(self, runs: list[RunState]) -> None:
        began = time.monotonic()
        await asyncio.sleep(POLL_SECONDS)
        began, self._counted_until = max(began, self._counted_until), time.monotonic()
        self.waited += (self._counted_until - began) * bool(runs)
        for run in runs:
            if run.progress.status == "running":
                run.add_trainer_wait(self._counted_until - began)

    def _blocks(self, run: RunState, change: Change, arrived: float) -> bool:
        """Return whether the change must wait for this run. If not, tell the run why."""
        if self._policy and (wanted := self._policy.trainer_wanted()):
            run.note_overtaken(
                f"The update could not wait, because nothing could be sampled. {wanted.message}"
            )
            return False
        if run.draining:
            raise Unavailable(STOPPING, code="engine_unavailable")
        timeout = run.request.hold.hold_timeout
        timeout = DEFAULT_TIMEOUTS[change] if timeout is None else timeout
        if timeout and run.id not in self._waited_since:
            log.info("%s", _waits_for(run))
        if time.monotonic() - self._waited_since.setdefault(run.id, arrived) < timeout:
            return True
        run.note_overtaken(
            f"The trainer had waited {timeout:g} s for it. Raise hold_timeout, or sample fewer "
            "tasks."
        )
        return False

    async def _fail_overtaken_runs(self) -> None:
        policy = self._policy
        for run in self._runs.open_runs():
            is_held = run.progress.status == "running" and needs_its_version(run)
            is_of_model = policy and run.progress.model == policy.name
            if is_held and policy and is_of_model and run.progress.version < policy.version:
                await self._runs.fail(run, str(weights_changed(run, policy.version)))
        held = {run.id for run in self.holders()}
        self._waited_since = {run: at for run, at in self._waited_since.items() if run in held}


def _waits_for(run: RunState) -> str:
    training = run.metadata.evaluation_of
    return (
        f"A change of the weights waits for run {run.id}, which "
        + (f"evaluates run {training} at" if training else "is held to")
        + f" version {run.progress.version} and has {run.progress.released} of its "
        f"{run.metadata.groups_total} groups."
    )
