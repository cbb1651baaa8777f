"""Starts the evaluations of training runs, and reports their results.

Each evaluation is a run of its own, with `hold_weights`. So its groups cannot enter the training
stream, and it is stored, resumed and spread over a cluster like any other run. Which evaluations
are due follows from stored data alone, so a crash at any point neither loses nor repeats one.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from forkgym import group_packing
from forkgym.errors import BadRequest, Conflict, GymError, NotFound
from forkgym.records import Group
from forkgym.run_data.evaluation_figures import EvaluationFigures
from forkgym.run_data.evaluations import Evaluation, evaluations_of
from forkgym.run_data.metadata import RunMetadata
from forkgym.run_data.resumable_progress import Progress
from forkgym.runs.evaluation_schedule import is_due
from forkgym.runs.model_protocol import Policy
from forkgym.runs.one_version_checks import has_all_groups
from forkgym.runs.run_state import RunState
from forkgym.runs.weight_holds import POLL_SECONDS, HeldRuns, WeightHolds
from forkgym.storage.errors import StoreError

log = logging.getLogger("forkgym")

Summarize = Callable[[Iterable[Group]], EvaluationFigures]

SENT_WITHOUT_PAUSE = (
    "The update named no folder, so the servers' weights had already changed. Call /pause before "
    "you send weights to them."
)


class Runs(HeldRuns, Protocol):
    """Gives access to a service's runs. `changing` is held while one is stopped or deleted."""

    version_known: asyncio.Event
    changing: asyncio.Lock

    def get(self, run_id: str) -> RunState: ...

    async def add_evaluation(self, metadata: RunMetadata, progress: Progress) -> None: ...

    async def resume(self, run_id: str) -> None: ...

    async def delete(self, run_id: str) -> None: ...


class Evaluations:
    """Knows the evaluations of every run.

    Each of `listeners` is called, on the event loop, with an evaluation that has just ended.
    """

    def __init__(self, runs: Runs, policy: Policy | None, summarize: Summarize) -> None:
        self._runs, self._policy, self._summarize = runs, policy, summarize
        self.holds = WeightHolds(runs, policy, self.start_due)
        self.listeners: list[Callable[[Evaluation], None]] = []
        self._training: dict[str, RunState] = {}
        self._by_training_run: dict[str, dict[str, RunState]] = defaultdict(dict)

    # These methods keep track of the service's runs.

    def add(self, run: RunState) -> None:
        if training := run.metadata.evaluation_of:
            self._by_training_run[training][run.id] = run

    def follow(self, run: RunState) -> None:
        """Evaluate this run from now on, if it asks for that."""
        if run.metadata.evaluation:
            self._training[run.id] = run

    def forget(self, run: RunState) -> None:
        self._training.pop(run.id, None)
        self._by_training_run.get(run.metadata.evaluation_of or "", {}).pop(run.id, None)

    def runs_of(self, run_id: str) -> list[RunState]:
        """Return the runs that evaluate a training run."""
        return list(self._by_training_run.get(run_id, {}).values())

    # These methods answer clients.

    def of(self, run_id: str) -> list[Evaluation]:
        """Return a run's evaluations by rising version, as far as they are stored."""
        return evaluations_of(run_id, ((r.metadata, r.stored) for r in self.runs_of(run_id)))

    def at(self, run_id: str, version: int) -> Evaluation:
        found = {evaluation["version"]: evaluation for evaluation in self.of(run_id)}
        if version not in found:
            latest = ", ".join(map(str, list(found)[-8:])) or "none"
            raise NotFound(
                f"Run {run_id} has no evaluation of version {version}. Its latest: {latest}.",
                code="unknown_evaluation",
            )
        return found[version]

    async def wait_for(self, run_id: str, seconds: float) -> bool:
        """Wait until none of a run's evaluations is running. Return False if time runs out."""
        deadline = time.monotonic() + seconds
        while True:
            self._runs.get(run_id)
            is_known = await self.start_due()
            running = [run for run in self.runs_of(run_id) if run.stored.status == "running"]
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
            if not await self.start_due() or self.holds.is_changing:
                await asyncio.sleep(POLL_SECONDS)
                continue
            if not policy or training.progress.model != policy.name:
                raise Conflict(f"This service does not have the model of run {run_id}.")
            same = [
                r for r in self.runs_of(run_id) if r.metadata.evaluates_version == policy.version
            ]
            if same and same[0].progress.status in ("running", "done"):
                return self.at(run_id, policy.version)
            if wanted := policy.trainer_wanted():
                raise Conflict(f"Nothing can be evaluated now. {wanted.message}")
            if same:
                await self._runs.delete(same[0].id)
            async with self._runs.changing:
                versions = {run.metadata.evaluates_version for run in self.runs_of(run_id)}
                if self._runs.get(run_id) and self._may_start() and policy.version not in versions:
                    await self._start(training, policy.version)

    # These methods take an evaluation from its start to its end.

    async def start_due(self) -> bool:
        """Start every evaluation that is due. Return False if a run is still finding its model."""
        if not (self._training and self._policy):
            return True
        if not self._runs.version_known.is_set():
            return False
        if self._due():  # A caller that is cancelled must not leave a run half started.
            await asyncio.shield(self._start_all_due(self._policy))
        runs = self._training.values()
        return not any(run.progress.model is None and self._runs.is_sampling(run) for run in runs)

    def note_weights_sent_without_pause(self) -> None:
        """React to weights that replaced the current version at an unknown time.

        A held run that still samples will fail. An evaluation that has all its groups may have got
        some from the new weights, so it keeps its figures and gets a warning.
        """
        self.holds.skip_waiting(SENT_WITHOUT_PAUSE)
        if not (policy := self._policy):
            return
        for run in (run for each in self._by_training_run.values() for run in each.values()):
            progress = run.progress
            is_current = (progress.model, progress.version) == (policy.name, policy.version)
            if is_current and has_all_groups(run) and not progress.warning:
                warning = (
                    f"The evaluation {run.metadata.evaluation_of}@{progress.version} may have "
                    f"sampled the next version too. {SENT_WITHOUT_PAUSE}"
                )
                run.record_warning(warning)
                log.warning("%s", warning)

    async def resume_with(self, training: RunState) -> None:
        """Evaluate a cancelled run again, from its cancelled evaluation if that is current."""
        if training.progress.evaluations_ended:
            await training.set_evaluations_ended(False)
            self.follow(training)
        for run in self.runs_of(training.id):
            is_current = self._policy and run.progress.version == self._policy.version
            if is_current and run.progress.status == "cancelled":
                with contextlib.suppress(GymError):  # Training matters more, and has resumed.
                    await self._runs.resume(run.id)
        await self.start_due()

    async def record_figures(self, run: RunState) -> None:
        """Compute the figures of a run that has sampled all its groups, if it is an evaluation."""
        if run.metadata.evaluation_of:
            await run.until(lambda: run.stored.released == run.progress.released)
            groups = _stored_groups(run, asyncio.get_running_loop())
            run.record_figures(await asyncio.to_thread(self._summarize, groups))

    def announce(self, run: RunState) -> None:
        """Tell the log and the listeners about a run that has ended, if it is an evaluation."""
        if not run.metadata.evaluation_of:
            return
        (ended,) = evaluations_of(run.metadata.evaluation_of, [(run.metadata, run.progress)])
        if ended["status"] == "failed":
            log.warning(
                "Version %d of run %s has no figures, because its evaluation %s failed.",
                *(ended["version"], ended["evaluation_of"], run.id),
            )
        for summary in ended["summaries"]:
            log.info(
                "Version %d of run %s has a mean reward of %s on the split %s of %s.",
                *(ended["version"], ended["evaluation_of"]),
                "none" if summary["reward"] is None else f"{summary['reward']:.3f}",
                *(summary["split"], summary["env"]),
            )
        for listener in self.listeners:
            try:
                listener(ended)
            except Exception:
                log.exception("A listener failed on the evaluation %s.", run.id)

    def _may_start(self) -> bool:
        """Return whether the weights are steady. Sleeping engines may wake with other weights."""
        return not (self.holds.is_changing or (self._policy and self._policy.trainer_wanted()))

    def _due(self) -> list[RunState]:
        if not ((policy := self._policy) and self._may_start()):
            return []
        return [
            run
            for run in self._training.values()
            if run.progress.model == policy.name
            and not run.closed
            and (run.progress.status == "done" or self._runs.is_sampling(run))
            and is_due(run, policy.version, self._last_version(run))
        ]

    def _last_version(self, training: RunState) -> int | None:
        """A crash can leave an evaluation that its training run has not recorded."""
        newest = next(reversed(self._by_training_run.get(training.id, {}).values()), None)
        versions = (
            training.progress.evaluated_version,
            newest.metadata.evaluates_version if newest else None,
        )
        return max((version for version in versions if version is not None), default=None)

    async def _start_all_due(self, policy: Policy) -> None:
        async with self._runs.changing:
            while due := self._due():
                try:
                    await self._start(due[0], policy.version)
                except StoreError as error:  # The next version will be due in its place.
                    log.error("Run %s cannot be evaluated now. %s", due[0].id, error)
                    return

    async def _start(self, training: RunState, version: int) -> None:
        """Start an evaluation. It fails if the tasks or the model are not the training run's."""
        template, model = training.metadata.evaluation, training.progress
        assert template
        own = {"run_id": secrets.token_hex(6), "created": time.time(), "evaluation_of": training.id}
        metadata = template.model_copy(update=own | {"evaluates_version": version})
        progress = Progress(
            model=model.model, origin=model.origin, tokenizer=model.tokenizer, version=version
        )
        await self._runs.add_evaluation(metadata, progress)
        training.note_evaluation(version)

    def _check_can_end(self, run: RunState) -> None:
        """Raise if a client that waits for this evaluation would wait for ever."""
        wanted = self._policy and self._policy.trainer_wanted()
        if wanted and wanted.code:
            raise Conflict(
                f"The evaluation {run.id} cannot go on. {wanted.message}", code=wanted.code
            )
        if run.progress.status == "running" and run.waiting_for and not self._runs.is_sampling(run):
            raise Conflict(run.waiting_for, code="not_served")


def _stored_groups(run: RunState, loop: asyncio.AbstractEventLoop) -> Iterator[Group]:
    """Yield all of a run's groups, a page at a time. Iterate on another thread than `loop`'s."""
    seq, last = 0, run.progress.released
    while seq < last:
        page = asyncio.run_coroutine_threadsafe(
            run.store.page(run.number, seq, last), loop
        ).result()
        if not page or not all(entry.packed for entry in page):
            raise GymError(
                f"Groups of the evaluation {run.id} were pruned or damaged before it ended, so its "
                "figures would be incomplete."
            )
        for seq, _, _, packed, _ in page:
            assert packed
            yield group_packing.unpack(packed.read(0, len(packed)), seq)
