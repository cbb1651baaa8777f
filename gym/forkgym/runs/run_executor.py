"""Carries out one run: it checks the run's model, samples its groups, and records how it ended."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from forkgym import log_context
from forkgym.engines.hosted_api import HostedModel
from forkgym.engines.protocol import Engine
from forkgym.episodes.served_environment_by_name import Environments, environment_named
from forkgym.errors import GymError, Unavailable
from forkgym.run_data.settings import RunRequest
from forkgym.runs.evaluations import Evaluations
from forkgym.runs.model_protocol import Policy
from forkgym.runs.pending_weight_changes import WeightChanges
from forkgym.runs.resume_checks import check_and_bind_model, check_model, rebuild_plan
from forkgym.runs.resume_errors import NotServed
from forkgym.runs.run_clock import RunClock
from forkgym.runs.run_state import RunState
from forkgym.runs.sampler_factory import SamplerFactory
from forkgym.runs.scheduler import Scheduler
from forkgym.runs.task_plan import TaskPlan
from forkgym.storage.errors import StoreError
from forkgym.storage.sqlite_store import Store
from forkgym.tokens import stored_vocabulary
from forkgym.tokens.tokenizer import require_readable

log = logging.getLogger("forkgym")


class RunExecutor:
    """Does the work of a run's sampling task, which `RunManager` starts and cancels.

    It keeps no state of its own, so one instance serves all the runs of a service.
    """

    def __init__(
        self,
        store: Store,
        envs: Environments,
        policy: Policy | None,
        samplers: SamplerFactory,
        success_files: Iterable[Mapping[str, Any]] | None,
        *,
        version_known: asyncio.Event,
        weight_changes: WeightChanges,
        evaluations: Evaluations,
        start_due_evaluations: Callable[[], Awaitable[bool]],
    ) -> None:
        self._store, self._envs, self._policy, self._samplers = store, envs, policy, samplers
        self._success_files = success_files
        self._version_known, self._weight_changes = version_known, weight_changes
        self._evaluations, self._start_due_evaluations = evaluations, start_due_evaluations

    async def sample_until_over(self, run_state: RunState, plan: TaskPlan | None) -> None:
        """Sample a run until it ends, and record the outcome. A resumed run has no `plan` yet."""
        log_context.add(run_id=run_state.id)
        try:
            resumed, plan = plan is None, plan or await rebuild_plan(run_state, self._envs)
            await self._wait_for_version_to_hold(run_state)
            engine = await self.checked_engine(run_state, resumed)
            if run_state.metadata.evaluation:
                await self._start_due_evaluations()
            if resumed and (run_state.progress.started or not run_state.metadata.evaluation_of):
                log.info("Going on with run %s.", run_state.id)
            clock = RunClock(run_state, engine, lambda: self._weight_changes.waited)
            distillation = self._samplers.distillation(run_state, engine, clock)
            request = await distillation.prepare() if distillation else run_state.request
            sampler = self._samplers.create(run_state.id, request, engine)
            log_context.event("run began", resumed=resumed)
            with clock.running():
                await Scheduler(run_state, plan, sampler, self._success_files, distillation).run()
            await self._evaluations.record_figures(run_state)
        except NotServed as error:  # A later start of the service may have the missing part.
            log.warning("%s", error)
            run_state.set_waiting_for(str(error))
        except Exception as error:
            expected = isinstance(error, GymError)
            log.error("Run %s failed: %s", run_state.id, error, exc_info=not expected)
            await self.end(run_state, "failed", str(error) if expected else repr(error))
        else:
            await self.end(run_state, "done")
            log_context.event("run done", groups=run_state.progress.released)
            if run_state.metadata.evaluation:  # The trainer may have posted its final version.
                await self._start_due_evaluations()

    async def end(self, run_state: RunState, status: str, error: str | None = None) -> None:
        try:
            await run_state.set_status(status, error)
        finally:  # The status has changed, even if the wait for its write was cancelled.
            self._evaluations.announce(run_state)

    async def checked_engine(
        self, run_state: RunState, resumed: bool, *, bind: bool = True
    ) -> Engine | HostedModel | None:
        """Wait for the run's model, check that it has not changed, and return its engine."""
        if run_state.request.plan.policy != "model":
            return None
        if (policy := self._policy) is None:
            raise NotServed(f"Run {run_state.id} needs a model. Serve one to go on.")
        await self._version_known.wait()
        try:
            engine = await policy.engine()
        except Unavailable as error:
            if resumed:
                raise NotServed(f"Run {run_state.id} needs its model. {error}") from None
            raise
        self.require_readable(run_state.request, engine)
        if not bind:
            check_model(run_state, policy, engine)
            return engine
        check_and_bind_model(run_state, policy, engine)
        if not isinstance(engine, HostedModel):
            with contextlib.suppress(StoreError):  # The writer reports a full disk itself.
                dump = functools.partial(stored_vocabulary.dump, engine.tokenizer)
                await self._store.save_token_bytes(str(run_state.progress.tokenizer), dump)
        return engine

    def require_readable(self, request: RunRequest, engine: Engine | HostedModel) -> None:
        """Refuse a run in which the model's thoughts or calls would be misread."""
        if not isinstance(engine, HostedModel):
            envs = [environment_named(self._envs, part.env) for part in request.parts()]
            tools = any(env.tools or env.tools_vary for env in envs)
            require_readable(engine.tokenizer, tools=tools)

    async def _wait_for_version_to_hold(self, run_state: RunState) -> None:
        """Keep a new run with `hold_weights` from taking a version that is about to be replaced."""
        request = run_state.request
        is_held = request.hold.hold_weights and request.plan.policy == "model"
        if is_held and run_state.progress.model is None:
            await self._version_known.wait()
            run_state.set_waiting_for("It starts once the trainer has changed the weights.")
            await self._weight_changes.wait_for_steady_weights()
            run_state.set_waiting_for(None)
