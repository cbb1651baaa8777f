"""Answers the clients that wait for a run's evaluations, or ask for one now."""

from __future__ import annotations

import asyncio
import time

from forkgym.errors import BadRequest, Conflict
from forkgym.run_data.evaluations import Evaluation
from forkgym.runs.manager import RunManager
from forkgym.runs.model_protocol import Policy
from forkgym.runs.pending_weight_changes import POLL_SECONDS
from forkgym.runs.run_state import RunState


class EvaluationRequests:
    """Stands between the routes of evaluations and the service's runs."""

    def __init__(self, runs: RunManager, policy: Policy | None) -> None:
        self._runs, self._evaluations, self._policy = runs, runs.evaluations, policy

    async def wait_for(self, run_id: str, seconds: float) -> bool:
        """Wait until none of a run's evaluations is running. Return False if time runs out."""
        deadline = time.monotonic() + seconds
        while True:
            self._runs.get(run_id)
            is_known = await self._runs.start_due_evaluations()
            runs = self._evaluations.runs_of(run_id)
            running = [run for run in runs if run.stored.status == "running"]
            if is_known and not running:
                return True
            for run in running if seconds else ():
                self._check_can_end(run)
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)

    async def start_now(self, run_id: str) -> Evaluation:
        """Evaluate the current version, unless its evaluation is running or done."""
        training, policy = self._runs.get(run_id), self._policy
        if not training.metadata.evaluation:
            raise BadRequest(
                f"Run {run_id} was started without eval_every. To evaluate the current weights, "
                "start a run with hold_weights."
            )
        await self._runs.version_known.wait()
        while True:
            is_known = await self._runs.start_due_evaluations()
            if not is_known or self._runs.weight_changes.is_changing:
                await asyncio.sleep(POLL_SECONDS)
                continue
            if not policy or training.progress.model != policy.name:
                raise Conflict(f"This service does not have the model of run {run_id}.")
            runs = self._evaluations.runs_of(run_id)
            same = [run for run in runs if run.metadata.evaluates_version == policy.version]
            if same and same[0].progress.status in ("running", "done"):
                return self._evaluations.at(run_id, policy.version)
            if wanted := policy.trainer_wanted():
                raise Conflict(f"Nothing can be evaluated now. {wanted.message}")
            if same:
                await self._runs.delete(same[0].id)
            await self._runs.evaluate_current_version(training)

    def _check_can_end(self, run: RunState) -> None:
        """Raise if a client that waits for this evaluation would wait for ever."""
        wanted = self._policy and self._policy.trainer_wanted()
        if wanted and wanted.code:
            raise Conflict(
                f"The evaluation {run.id} cannot go on. {wanted.message}", code=wanted.code
            )
        if run.progress.status == "running" and run.waiting_for and not self._runs.is_sampling(run):
            raise Conflict(run.waiting_for, code="not_served")
