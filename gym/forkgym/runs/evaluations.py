"""Knows which evaluations of training runs exist and which are due, and reports their results.

Each evaluation is a run of its own, with `hold_weights`. So its groups cannot enter the training
stream, and it is stored, resumed and spread over a cluster like any other run. Which evaluations
are due follows from stored data alone, so a crash at any point neither loses nor repeats one.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator

from forkgym import group_packing
from forkgym.errors import GymError, NotFound
from forkgym.records import Group
from forkgym.run_data.evaluation_figures import EvaluationFigures
from forkgym.run_data.evaluations import Evaluation, evaluations_of
from forkgym.run_data.metadata import RunMetadata
from forkgym.run_data.resumable_progress import Progress
from forkgym.runs.evaluation_schedule import is_due
from forkgym.runs.model_protocol import Policy
from forkgym.runs.pending_weight_changes import WeightChanges
from forkgym.runs.run_state import RunState
from forkgym.runs.single_weight_version_checks import has_all_groups

log = logging.getLogger("forkgym")

Summarize = Callable[[Iterable[Group]], EvaluationFigures]


class Evaluations:
    """Knows the evaluations of every run. `RunManager` starts and stops them.

    Each of `listeners` is called, on the event loop, with an evaluation that has just ended.
    """

    def __init__(self, policy: Policy | None, changes: WeightChanges, summarize: Summarize) -> None:
        self._policy, self._changes, self._summarize = policy, changes, summarize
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

    # These methods take an evaluation from its start to its end.

    @property
    def any_followed(self) -> bool:
        """Return whether any run asks to be evaluated."""
        return bool(self._training)

    def due(self, sampling: Container[str]) -> list[RunState]:
        """Return the training runs to evaluate now. `sampling` has the ids of those that sample."""
        if not ((policy := self._policy) and self._changes.weights_are_steady):
            return []
        return [
            run
            for run in self._training.values()
            if run.progress.model == policy.name
            and not run.closed
            and (run.progress.status == "done" or run.id in sampling)
            and is_due(run, policy.version, self._last_version(run))
        ]

    def may_soon_be_due(self, sampling: Container[str]) -> bool:
        """Return whether a training run is still finding its model, so `due` cannot judge it."""
        runs = self._training.values()
        return any(run.progress.model is None and run.id in sampling for run in runs)

    def warn_of_next_version(self, cause: str) -> None:
        """Warn that the current version's complete evaluations may have sampled newer weights."""
        if not (policy := self._policy):
            return
        for run in (run for each in self._by_training_run.values() for run in each.values()):
            progress = run.progress
            is_current = (progress.model, progress.version) == (policy.name, policy.version)
            if is_current and has_all_groups(run) and not progress.warning:
                warning = (
                    f"The evaluation {run.metadata.evaluation_of}@{progress.version} may have "
                    f"sampled the next version too. {cause}"
                )
                run.record_warning(warning)
                log.warning("%s", warning)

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

    def _last_version(self, training: RunState) -> int | None:
        """A crash can leave an evaluation that its training run has not recorded."""
        newest = next(reversed(self._by_training_run.get(training.id, {}).values()), None)
        versions = (
            training.progress.evaluated_version,
            newest.metadata.evaluates_version if newest else None,
        )
        return max((version for version in versions if version is not None), default=None)


def new_evaluation(training: RunState, version: int) -> tuple[RunMetadata, Progress]:
    """Describe a new evaluation. It fails if the tasks or the model are not the training run's."""
    template, model = training.metadata.evaluation, training.progress
    assert template
    own = {"run_id": secrets.token_hex(6), "created": time.time(), "evaluation_of": training.id}
    metadata = template.model_copy(update=own | {"evaluates_version": version})
    progress = Progress(
        model=model.model, origin=model.origin, tokenizer=model.tokenizer, version=version
    )
    return metadata, progress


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
