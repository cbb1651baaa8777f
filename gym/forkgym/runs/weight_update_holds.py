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
from collections.abc import Awaitable, Callable
from typing import TypeVar

from forkgym.errors import Full, Unavailable
from forkgym.runs.manager import RunManager
from forkgym.runs.model_protocol import Policy
from forkgym.runs.pending_weight_changes import POLL_SECONDS, Change, waiting_message
from forkgym.runs.run_state import RunState
from forkgym.runs.single_weight_version_checks import needs_its_version, weights_changed

log = logging.getLogger("forkgym")

T = TypeVar("T")

# forkgym's own client waits for an update as long as it takes. Other clients call vLLM's routes.
DEFAULT_TIMEOUTS: dict[Change, float] = {"update": 3600, "stop": 240}
STOPPING = (
    "The service is stopping, and a run still needs the current weights. Repeat the request after "
    "the restart."
)
SENT_WITHOUT_PAUSE = (
    "The update named no folder, so the servers' weights had already changed. Call /pause before "
    "you send weights to them."
)


class WeightHolds:
    """Stands between the trainer's routes and the model."""

    def __init__(self, runs: RunManager, policy: Policy | None) -> None:
        self._runs, self._policy, self._changes = runs, policy, runs.weight_changes
        self._counted_until = 0.0  # Several requests may wait at once, and that time counts once.
        # A trainer that repeats its request does not start a run's `hold_timeout` again.
        self._waited_since: dict[str, float] = {}

    async def wait(self, change: Change, patience: float | None) -> None:
        """Wait until the change may go ahead. Call `apply` next, with no await in between.

        After `patience` seconds, this raises an error that asks the trainer to try again.
        """
        arrived, in_progress = time.monotonic(), self._changes.in_progress
        self._changes.waiting += 1
        try:
            while True:
                if self._waited_since and self._runs.stopped:
                    raise Unavailable(STOPPING, code="engine_unavailable")
                # An update that is under way may make an evaluation due.
                is_known = not in_progress["update"] and await self._runs.start_due_evaluations()
                holders = self._runs.weight_holders()
                blocking = [run for run in holders if self._blocks(run, change, arrived)]
                if is_known and not blocking and not in_progress["update"]:
                    return
                if blocking and patience is not None and time.monotonic() - arrived >= patience:
                    raise Full(
                        f"{waiting_message(blocking[0])} Repeat the request, or cancel that run.",
                        code="weights_held",
                    )
                await self._sleep_on_account_of(blocking)
        except asyncio.CancelledError:
            for run in self._runs.weight_holders()[:1]:
                log.warning(
                    "%s The trainer hung up, so its request is dropped. Raise its HTTP timeout, or "
                    "lower the run's hold_timeout.",
                    waiting_message(run),
                )
            raise
        finally:
            self._changes.waiting -= 1

    def note_weights_sent_without_pause(self) -> None:
        """React to weights that replaced the current version at an unknown time.

        A held run that still samples will fail. An evaluation that has all its groups may have got
        some from the new weights, so it keeps its figures and gets a warning.
        """
        for run in self._runs.weight_holders():
            run.note_overtaken(SENT_WITHOUT_PAUSE)
        self._runs.evaluations.warn_of_next_version(SENT_WITHOUT_PAUSE)

    def apply(self, change: Change, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Carry out a change, to its end even if the trainer hangs up, and see to the runs."""

        async def carry_out() -> T:
            try:
                return await work()
            finally:
                self._changes.in_progress[change] -= 1
                await self._fail_overtaken_runs()
                await self._runs.start_due_evaluations()

        self._changes.in_progress[change] += 1
        return asyncio.shield(carry_out())

    async def _sleep_on_account_of(self, runs: list[RunState]) -> None:
        began = time.monotonic()
        await asyncio.sleep(POLL_SECONDS)
        began, self._counted_until = max(began, self._counted_until), time.monotonic()
        self._changes.waited += (self._counted_until - began) * bool(runs)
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
            log.info("%s", waiting_message(run))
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
        held = {run.id for run in self._runs.weight_holders()}
        self._waited_since = {run: at for run, at in self._waited_since.items() if run in held}
