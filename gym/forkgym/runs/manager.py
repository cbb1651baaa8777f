"""Manages all the runs of a service: it starts, finds, cancels, resumes and deletes them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from forkgym.episodes.served_environment_by_name import Environments
from forkgym.errors import Conflict, GymError, NotFound, Unavailable
from forkgym.records import RunStatus
from forkgym.run_data.metadata import RunMetadata
from forkgym.run_data.resumable_progress import Progress
from forkgym.run_data.settings import RunRequest
from forkgym.runs.distillation import check_teacher
from forkgym.runs.evaluations import Evaluations, Summarize, new_evaluation
from forkgym.runs.model_protocol import Policy
from forkgym.runs.pending_weight_changes import WeightChanges, waiting_message
from forkgym.runs.resume_checks import rebuild_plan
from forkgym.runs.resume_errors import NotServed
from forkgym.runs.run_executor import RunExecutor
from forkgym.runs.run_state import RunState
from forkgym.runs.run_status import status_of
from forkgym.runs.sampler_factory import SamplerFactory
from forkgym.runs.single_weight_version_checks import needs_its_version
from forkgym.runs.task_plan import TaskPlan
from forkgym.storage.damage_tolerant_reader import StoredRun, StoreReader
from forkgym.storage.errors import StoreError
from forkgym.storage.sqlite_store import Store

log = logging.getLogger("forkgym")

MODEL_PAUSED = "The model is being updated or restarted. GET /v1/weights says more."


class RunManager:
    """Holds the state of every stored run, and one sampling task for each active run.

    Weight updates, metrics and draining visit only the open runs, so finished runs cost nothing.
    """

    def __init__(
        self,
        store: Store,
        envs: Environments,
        policy: Policy | None,
        samplers: SamplerFactory,
        summarize: Summarize,
        success_files: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        self._store, self._envs, self._policy, self._samplers = store, envs, policy, samplers
        self.states: dict[str, RunState] = {}
        self.version_known = asyncio.Event()
        self.on_sampling: Callable[[RunState], None] = lambda _: None
        self.on_deleted: Callable[[RunState], None] = lambda _: None
        self._open: dict[str, RunState] = {}
        self._finished_counts: Counter[str] = Counter()  # This counts the runs outside `_open`.
        self._by_idempotency_key: dict[str | None, RunState] = {}
        self._sampling_tasks: dict[str, asyncio.Task[None]] = {}
        self._version_task: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()  # It is held to stop, resume, delete or evaluate a run.
        self.stopped = False
        self.weight_changes = WeightChanges(policy)
        self.evaluations = Evaluations(policy, self.weight_changes, summarize)
        self._executor = RunExecutor(
            store,
            envs,
            policy,
            samplers,
            success_files,
            version_known=self.version_known,
            weight_changes=self.weight_changes,
            evaluations=self.evaluations,
            start_due_evaluations=self.start_due_evaluations,
        )

    async def load(self, *, resume: bool) -> None:
        """Load the stored runs. With `resume`, continue those that a restart interrupted."""
        for stored, withheld in await self._store.read(_runs_with_withheld_seqs):
            run_state = self._add(RunState(self._store, stored, withheld))
            if run_state.damage:
                log.error("%s", run_state.damage)
            await run_state.recover()
            if resume:
                self.evaluations.follow(run_state)
            if run_state.progress.status == "running":
                run_state.set_waiting_for("It was interrupted. Resume it.")
                if resume:
                    # Groups without routed experts must go before a trainer can read them again.
                    with contextlib.suppress(NotServed):
                        self._samplers.check_served(run_state.id, run_state.request)
                        await run_state.resample_lost_groups()
                    self._start_sampling(run_state, None)
        self._version_task = asyncio.create_task(self._wait_for_version())

    async def start(
        self, request: RunRequest, idempotency_key: str | None, evaluation: RunRequest | None = None
    ) -> str:
        """Store a new run, start sampling it, and return its id.

        `evaluation` is the request for each of its evaluations, if it has `eval_every`.

        Repeating an idempotency key returns the same run. The key is stored with the run, because a
        restart can lose the reply too.
        """
        if idempotency_key and (run_state := self._by_idempotency_key.get(idempotency_key)):
            if run_state.request != request:
                raise Conflict(
                    f"That Idempotency-Key started run {run_state.id}, with other settings. "
                    "Use a new key.",
                    code="idempotency_conflict",
                )
            return run_state.id
        for run_id in request.adaptive.success_runs if request.adaptive.uses_successes else ():
            self.get(run_id)
        plan, progress = await TaskPlan.of(request, self._envs), Progress()
        engine = None
        if self._policy and request.plan.policy == "model" and self.version_known.is_set():
            with contextlib.suppress(Unavailable):  # The run itself reports that.
                self._executor.require_readable(request, engine := await self._policy.engine())
        metadata = RunMetadata(
            run_id=secrets.token_hex(6),
            created=time.time(),
            request=request,
            groups_total=plan.total,
            fingerprint=await plan.fingerprint(),
            idempotency_key=idempotency_key,
            teacher_model=await check_teacher(self._samplers.teachers, request, engine),
            evaluation=await self._evaluation_template(evaluation) if evaluation else None,
        )
        run = await self._store.create(metadata.model_dump_json().encode(), progress.dump())
        run_state = self._add(RunState(self._store, StoredRun(run, metadata, progress)))
        self._start_sampling(run_state, plan)
        return run_state.id

    async def start_due_evaluations(self) -> bool:
        """Start every evaluation that is due. Return False if a run is still finding its model."""
        if not (self.evaluations.any_followed and self._policy):
            return True
        if not self.version_known.is_set():
            return False
        if self.evaluations.due(self._sampling_tasks):
            # A caller that is cancelled must not leave a run half started.
            await asyncio.shield(self._start_all_due(self._policy))
        return not self.evaluations.may_soon_be_due(self._sampling_tasks)

    async def evaluate_current_version(self, training: RunState) -> None:
        """Start an evaluation, unless this version has one or the weights are changing."""
        async with self._changing:
            self.get(training.id)  # It may have been deleted meanwhile.
            runs, policy = self.evaluations.runs_of(training.id), self._policy
            versions = {run.metadata.evaluates_version for run in runs}
            if policy and self.weight_changes.weights_are_steady and policy.version not in versions:
                await self._start_evaluation(training, policy.version)

    def is_sampling(self, run_state: RunState) -> bool:
        return run_state.id in self._sampling_tasks

    def get(self, run_id: str) -> RunState:
        if self.stopped:
            raise Unavailable("The service is stopping.")
        if run_id not in self.states:
            raise NotFound(
                f"There is no run {run_id!r:.60} in {self._store.path}. Check the id and the "
                "--state-dir.",
                code="unknown_run",
            )
        return self.states[run_id]

    def status(self, run_id: str) -> RunStatus:
        run_state = self.get(run_id)
        model_is_paused = (
            self._policy and self._policy.paused and run_state.request.plan.policy == "model"
        )
        status = status_of(run_state, MODEL_PAUSED if model_is_paused else None)
        if status["pause_reason"] and (held := self.why_weights_wait()):
            status["pause_reason"] = f"{status['pause_reason']} {held}"
        return status

    def weight_holders(self) -> list[RunState]:
        """Return the runs that are sampling, and that need the current version."""
        return [
            run
            for run in self.open_runs()
            if needs_its_version(run)
            and self.is_sampling(run)
            and self._policy
            and run.progress.version == self._policy.version
        ]

    def why_weights_wait(self) -> str | None:
        """Say which run a change of the weights is waiting for, if one is."""
        holders = self.weight_holders() if self.weight_changes.waiting else []
        return waiting_message(holders[0]) if holders else None

    def open_runs(self) -> list[RunState]:
        """Return the runs that can still sample, or whose routed experts in Ray may be read."""
        for run_state in [] if self._changing.locked() else list(self._open.values()):
            status = run_state.progress.status
            is_over = "running" not in (status, run_state.stored.status)
            if (
                is_over
                and run_state.id not in self._sampling_tasks
                and not run_state.groups_needed_in_ray()
            ):
                self._finished_counts[status] += 1
                del self._open[run_state.id]
        return list(self._open.values())

    def status_counts(self) -> Counter[str]:
        """Count the stored runs by their status."""
        return (
            Counter(self.status(each.id)["status"] for each in self.open_runs())
            + self._finished_counts
        )

    def note_version(self) -> None:
        """Pass the model's weight version on to the runs. Call this whenever it changes."""
        if self._policy and self.version_known.is_set() and not self.stopped:
            self._store.note_version(self._policy.name, self._policy.version)
            for run_state in self.open_runs():
                needs_version = (
                    run_state.id in self._sampling_tasks
                    or run_state.request.delivery.max_staleness is not None
                )
                if needs_version and run_state.progress.model == self._policy.name:
                    run_state.advance_version(self._policy.version)

    async def resume(self, run_id: str) -> None:
        """Continue a run that was cancelled, has failed, or was left paused."""
        run_state = self.get(run_id)
        if (plan := await self._plan_to_resume(run_state, bind=True)) is None:
            if run_state.progress.evaluations_ended:  # The run was cancelled after it was done.
                await self._resume_evaluations(run_state)
            return
        async with self._changing:
            if self.get(run_id) and run_id not in self._sampling_tasks:
                self._reopen(run_state)
                await run_state.resample_lost_groups()
                await run_state.set_status("running")
                self._start_sampling(run_state, plan)
        await self._resume_evaluations(run_state)

    async def can_resume(self, run_id: str) -> bool:
        """Return whether `resume` would start sampling, or raise what it would raise."""
        return await self._plan_to_resume(self.get(run_id), bind=False) is not None

    async def _plan_to_resume(self, run_state: RunState, *, bind: bool) -> TaskPlan | None:
        """Check that a run can go on, and return its plan, or None if it is sampling or done.

        With `bind`, the run also records the model that it will sample from.
        """
        run_id = run_state.id
        run_state.check_intact()
        run_state.catch_up_version()
        is_done = run_state.progress.status == "done" and not run_state.lacks_routed_experts
        if run_id in self._sampling_tasks or is_done:
            return None
        # An evaluation that was cancelled after its last group has yet to compute its figures.
        lacks_figures = run_state.metadata.evaluation_of and run_state.progress.status != "failed"
        if run_state.progress.exhausted and not (run_state.lacks_routed_experts or lacks_figures):
            raise Conflict(
                f"Run {run_id} has sampled all its groups, and failed ones are not sampled again. "
                "Start a new run.",
                code="run_over",
            )
        plan = await rebuild_plan(run_state, self._envs)
        await self._executor.checked_engine(run_state, resumed=True, bind=bind)
        self._samplers.check_served(run_id, run_state.request)
        return plan

    async def cancel(self, run_id: str) -> None:
        """Stop a run and its evaluations."""
        async with self._changing:
            run_state = self.get(run_id)
            for each in (run_state, *self.evaluations.runs_of(run_id)):
                await self._interrupt(each, "cancelled")
            if run_state.metadata.evaluation and run_state.progress.status == "done":
                await run_state.set_evaluations_ended(True)

    async def fail(self, run_state: RunState, error: str) -> None:
        """Stop a run that cannot go on, unless it has ended meanwhile."""
        async with self._changing:
            if not self.stopped and await self._interrupt(run_state, "failed", error):
                log.error("Run %s failed: %s", run_state.id, error)

    async def delete(self, run_id: str) -> None:
        """Delete a run that is over, with its evaluations."""
        async with self._changing:
            run_state = self.get(run_id)
            if run_state.progress.status == "running":
                raise Conflict(f"Run {run_id} is not over. Cancel it first.", code="run_active")
            for each in (*self.evaluations.runs_of(run_id), run_state):
                await self._interrupt(each, "cancelled")
                await self._store.delete(each.number)
                self._reopen(each)
                del self.states[each.id], self._open[each.id]
                self._by_idempotency_key.pop(each.metadata.idempotency_key, None)
                self.evaluations.forget(each)
                self.on_deleted(each)
                await each.close_after_deletion()
            await self._store.shrink()

    def drain(self) -> bool:
        """Start no more groups, and return whether those in flight are all stored."""
        for run_state in (open_runs := self.open_runs()):
            run_state.begin_draining()
        return all(run_state.is_idle for run_state in open_runs)

    async def stop(self) -> None:
        """Stop sampling. Running runs keep their stored status, so a restart resumes them."""
        self.stopped = True
        if self._version_task:
            self._version_task.cancel()
        await asyncio.gather(*map(self._stop_sampling, self.open_runs()))
        for run_state in list(self.states.values()):  # This waits only for unsaved changes.
            await run_state.close()

    def _add(self, run_state: RunState) -> RunState:
        self.states[run_state.id] = self._open[run_state.id] = run_state
        self._by_idempotency_key[run_state.metadata.idempotency_key] = run_state
        self.evaluations.add(run_state)
        return run_state

    def _reopen(self, run_state: RunState) -> None:
        """Move a finished run back among the open runs.

        Call this with `_changing` held, which keeps the run open until its status changes.
        """
        if run_state.id not in self._open:
            self._finished_counts[run_state.progress.status] -= 1
            self._open[run_state.id] = run_state

    async def _evaluation_template(self, request: RunRequest) -> RunMetadata:
        """Find an evaluation's tasks now, so that a mistake is refused before any training."""
        plan = await TaskPlan.of(request, self._envs)
        return RunMetadata(
            run_id="",
            created=0,
            request=request,
            groups_total=plan.total,
            fingerprint=await plan.fingerprint(),
            idempotency_key=None,
        )

    async def _start_all_due(self, policy: Policy) -> None:
        async with self._changing:
            while due := self.evaluations.due(self._sampling_tasks):
                try:
                    await self._start_evaluation(due[0], policy.version)
                except StoreError as error:  # The next version will be due in its place.
                    log.error("Run %s cannot be evaluated now. %s", due[0].id, error)
                    return

    async def _start_evaluation(self, training: RunState, version: int) -> None:
        """Store an evaluation's run. It starts like a resumed one, which checks its tasks."""
        metadata, progress = new_evaluation(training, version)
        run = await self._store.create(metadata.model_dump_json().encode(), progress.dump())
        self._start_sampling(
            self._add(RunState(self._store, StoredRun(run, metadata, progress))), None
        )
        training.note_evaluation(version)

    async def _resume_evaluations(self, training: RunState) -> None:
        """Evaluate a cancelled run again, from its cancelled evaluation if that is current."""
        if training.progress.evaluations_ended:
            await training.set_evaluations_ended(False)
            self.evaluations.follow(training)
        for run in self.evaluations.runs_of(training.id):
            is_current = self._policy and run.progress.version == self._policy.version
            if is_current and run.progress.status == "cancelled":
                with contextlib.suppress(GymError):  # Training matters more, and has resumed.
                    await self.resume(run.id)
        await self.start_due_evaluations()

    async def _interrupt(self, run_state: RunState, status: str, error: str | None = None) -> bool:
        """Stop sampling, and end the run with this status. Return False if it had ended."""
        await self._stop_sampling(run_state)
        if was_running := run_state.progress.status == "running":
            await self._executor.end(run_state, status, error)
        return was_running

    async def _stop_sampling(self, run_state: RunState) -> None:
        if task := self._sampling_tasks.get(run_state.id):
            task.cancel()
            await asyncio.wait([task])

    def _start_sampling(self, run_state: RunState, plan: TaskPlan | None) -> None:
        if not self.stopped:
            run_state.set_waiting_for(None)
            self.evaluations.follow(run_state)
            self.on_sampling(run_state)
            task = self._sampling_tasks[run_state.id] = asyncio.create_task(
                self._executor.sample_until_over(run_state, plan)
            )
            task.add_done_callback(lambda _: self._sampling_tasks.pop(run_state.id))

    async def _wait_for_version(self) -> None:
        """Wait for the model's weight version, which readers need to judge staleness."""
        if self._policy:
            with contextlib.suppress(GymError):
                await self._policy.engine()
        self.version_known.set()
        self.note_version()
        for run_state in self.states.values():
            run_state.wake()
        await self.start_due_evaluations()


def _runs_with_withheld_seqs(store: StoreReader) -> list[tuple[StoredRun, list[int]]]:
    """Return each stored run, with the seqs that are withheld from its trainers."""

    def withheld(run: StoredRun) -> list[int]:
        delivery = run.metadata.request.delivery
        if delivery.max_staleness is None and not (delivery.routes_by_ref or run.progress.damaged):
            return []
        return store.stale(run.number, run.progress)

    return [(run, withheld(run)) for run in store.runs()]
