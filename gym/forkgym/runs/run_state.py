"""Owns the state of one run. Every change to a run goes through a method of `RunState`."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence

from forkgym import metrics
from forkgym.episode import Failure
from forkgym.records import Attempt, RunSeconds
from forkgym.run_data import damage_messages
from forkgym.run_data.evaluation_figures import EvaluationFigures
from forkgym.run_data.read_only_progress import ProgressView
from forkgym.run_data.seq_ranges import SeqRanges, has_seq, with_seq
from forkgym.run_data.tracker_tally import Tally
from forkgym.runs import staleness
from forkgym.runs.finished_group import Drop, FinishedGroup
from forkgym.runs.live_run_notes import RunNotes
from forkgym.runs.withheld_groups import WithheldGroups
from forkgym.storage.background_writer import BackgroundWriter
from forkgym.storage.damage_tolerant_reader import StoredRun, StoreReader
from forkgym.storage.errors import StoreDamaged
from forkgym.storage.schema import NO_GROUP
from forkgym.storage.sqlite_store import Store
from forkgym.tracking.point_schedule import with_complete_windows_closed, with_group

log = logging.getLogger("forkgym")

FAILURES_KEPT = 5


class RunState:
    """Applies each event of a run to its progress, and queues the matching writes to the store.

    Other code reads `progress`, which is current, or `stored`, which would survive a crash.
    """

    def __init__(self, store: Store, run: StoredRun, withheld: Sequence[int] = ()) -> None:
        self.store, self.number, self.damage = store, run.number, run.damage
        self.metadata, self.id, self.request = (
            run.metadata,
            run.metadata.run_id,
            run.metadata.request,
        )
        self.progress: ProgressView = run.progress
        self.waiting_for: str | None = None
        self.teacher_outage: str | None = None
        self.overtaken_because: str | None = None
        self.closed = self.draining = False
        self._progress = run.progress
        self._writer = BackgroundWriter(
            store, None if self.damage else self.number, self._progress, self.wake
        )
        self.notes = RunNotes(store, self.number, self._writer)
        self._withheld = WithheldGroups(withheld)
        self._attempts: dict[int, Attempt] = {}  # These belong to groups that are not stored yet.
        self._experts_in_ray: dict[int, int] = {}  # This maps a group's seq to its index.
        self._experts_lost = False
        self._on_activity: Callable[[], None] | None = None  # It is set while a scheduler runs.
        self._changed = asyncio.Event()

    # These members read the state.

    @property
    def stored(self) -> ProgressView:
        return self._writer.stored

    @property
    def write_error(self) -> str | None:
        """Return why the store cannot be written at the moment, such as a full disk."""
        return self._writer.error

    @property
    def open_attempts(self) -> Collection[Attempt]:
        """Return the attempts that have no outcome yet, oldest first."""
        return self._attempts.values()

    @property
    def is_idle(self) -> bool:
        """Return whether no attempt is open and every change is on the disk."""
        return not self._attempts and not self._writer.has_unsaved_changes

    @property
    def idle_because(self) -> str | None:
        """Return what the run waits for, unless it still has groups to sample or store."""
        is_sampling = self._on_activity and self._progress.running  # Attempts may not have begun.
        return self.waiting_for if self.is_idle and not is_sampling else None

    @property
    def lacks_routed_experts(self) -> bool:
        """Return whether the leading consumer has unread groups whose routed experts are lost."""
        consumed = max(self._progress.consumers.values(), default=self._progress.released)
        return self._experts_lost and self._deliverable(self._progress, consumed) > 0

    def unacknowledged(self, progress: ProgressView) -> int:
        """Count the groups that the slowest consumer has yet to acknowledge."""
        return self._deliverable(progress, progress.acknowledged)

    def groups_needed_in_ray(self) -> set[int]:
        """Return the index of each group whose routed experts in Ray may still be read."""
        if not self.request.delivery.routes_by_ref:
            return set()
        progress, acknowledged = self._progress, self._progress.acknowledged
        self._experts_in_ray = {s: i for s, i in self._experts_in_ray.items() if s > acknowledged}
        running = progress.running if progress.status == "running" else ()
        return {*running, *progress.held, *self._experts_in_ray.values()}

    def check_intact(self) -> None:
        """Raise `StoreDamaged` if the run's metadata or progress is lost."""
        if self.damage:
            raise StoreDamaged(self.damage)

    # These events concern the run as a whole.

    async def recover(self) -> None:
        """Take over a run from an earlier service, and mark its open attempts as interrupted."""
        self._experts_lost = bool(self.request.delivery.routes_by_ref)
        if self._progress.status != "running":
            return

        def running(store: StoreReader) -> list[Attempt]:
            return store.running_attempts(self.number, self._progress.attempts)

        if left := await self.store.read(running):
            self._attempts = {attempt["number"]: attempt for attempt in left}
            self._interrupt_attempts()
            await self._save()

    def bind_model(self, name: str, origin: str, tokenizer: str | None, version: int) -> None:
        """Record which model the run samples from."""
        progress = self._progress
        if progress.model is None and self.request.hold.hold_weights:
            progress.version = version
        progress.model, progress.origin, progress.tokenizer = name, origin, tokenizer
        self.advance_version(version)

    def update_task_fingerprint(self, fingerprint: str) -> None:
        self._progress.tasks = fingerprint

    def advance_version(self, version: int) -> None:
        """Record a weight update, and release the groups that were held for the next batch.

        A run with `hold_weights` keeps the version that it began with.
        """
        if version > self._progress.version and not self.request.hold.hold_weights:
            self._progress.version, self._progress.released_in_version = version, 0
            self._release_groups()

    def catch_up_version(self) -> None:
        """Give a finished run its model's latest version. Weight updates skip finished runs."""
        for progress in (self._progress, self._writer.stored):
            if version := self.store.versions.missed_version(self.number, self.request, progress):
                progress.version, progress.released_in_version = version, 0

    def set_waiting_for(self, reason: str | None) -> None:
        """Record why no new group starts. The status shows the reason once the run is idle."""
        self.waiting_for = reason
        if self._on_activity:
            self._on_activity()

    def note_overtaken(self, cause: str) -> None:
        """Record why a change of the weights did not wait for this run. The first cause counts."""
        self.overtaken_because = self.overtaken_because or cause

    def add_trainer_wait(self, seconds: float) -> None:
        """Count time that a change of the weights waited for this run. The next write stores it."""
        self._progress.trainer_waited += seconds

    def note_evaluation(self, version: int) -> None:
        """Record that an evaluation of this run has started."""
        self._progress.evaluated_version = max(version, self._progress.evaluated_version or 0)
        self._writer.save()

    async def set_evaluations_ended(self, ended: bool) -> None:
        """Record whether further evaluations of this finished run are kept from starting."""
        self._progress.evaluations_ended = ended
        await self._save()

    def record_figures(self, figures: EvaluationFigures) -> None:
        """Keep an evaluation's results, which are stored together with its final status."""
        self._progress.figures = figures

    def record_warning(self, warning: str) -> None:
        """Record why this evaluation may not be of one version alone."""
        self._progress.warning = warning
        self._writer.save()

    def set_tally(self, tally: Tally) -> None:
        """Replace what the run keeps for trackers. From then on, every group is counted in it."""
        self._progress.tally = tally
        self._writer.save()

    def begin_draining(self) -> None:
        """Let the groups in flight finish, and start no new one."""
        self.draining = True

    def mark_exhausted(self) -> None:
        """Record that the run has sampled all its groups."""
        self._progress.exhausted = True

    async def set_status(self, status: str, error: str | None = None) -> None:
        """Change the status while nothing is sampling. A run that ends releases its held groups."""
        self._progress.status, self._progress.error, self.waiting_for = status, error, None
        self._progress.ended = None if status == "running" else time.time()
        self._interrupt_attempts()
        self._release_groups()
        await self._save()

    async def close(self) -> None:
        """Write what can still be written, and end the streams of the run's readers."""
        if self._writer.has_unsaved_changes:
            await self._save()
        self.closed = True
        await self._writer.close()
        self.wake()

    async def close_after_deletion(self) -> None:
        """Cancel any write in progress, and close a run that the store has deleted."""
        await self._writer.close()
        await self.close()

    # These events come from sampling.

    def begin_sampling(self, on_activity: Callable[[], None]) -> None:
        """Note that a scheduler runs. `on_activity` is called when its work may have changed."""
        self._on_activity = on_activity

    def end_sampling(self) -> None:
        self._on_activity = None

    def record_seconds(self, seconds: RunSeconds, *, save: bool = False) -> None:
        """Replace the totals of the run's time. Without `save`, the next write stores them."""
        self._progress.seconds = seconds
        if save:
            self._writer.save()

    def start_group(self, index: int) -> None:
        self._progress.started = max(self._progress.started, index + 1)
        self._progress.running[index] = self._progress.version

    async def start_attempt(self, index: int, env: str, task_id: str, member: int) -> Attempt:
        """Return a new attempt once it is on the disk, so that no crash can hide it."""
        number = self._progress.attempts = self._progress.attempts + 1
        attempt: Attempt = {
            "number": number,
            "group_id": f"{self.id}-{index}",
            "env": env,
            "task_id": task_id,
            "member": member,
            "began": time.time(),
            "ended": None,
            "outcome": "running",
            "failure": None,
        }
        self._attempts[number] = self._writer.changes.attempts[number] = attempt
        if self._on_activity:
            self._on_activity()
        await self._writer.save().wait()
        return attempt

    def end_attempt(self, attempt: Attempt, failure: Failure | None) -> None:
        """Note that an attempt has ended. Its outcome stays open until its group is stored."""
        attempt["ended"], attempt["failure"] = time.time(), failure

    def retry_attempt(self, attempt: Attempt) -> None:
        """Close a failed attempt that a new one is about to replace."""
        self._progress.retries += 1
        self._close_attempt(attempt, "retried")
        self._writer.save()

    def end_group(self, index: int, attempts: Sequence[Attempt], group: FinishedGroup) -> None:
        """Store a finished group, and release it as soon as the staleness bound allows.

        Of a dropped group, only the summaries and totals of its rollouts are stored.
        """
        now = time.time()
        self._writer.changes.summaries += [row._replace(ended=now) for row in group.summaries]
        self._writer.changes.totals += group.totals
        if tally := self._progress.tally:
            self._progress.tally = with_group(tally, group.figures, index, self._progress)
        del self._progress.running[index]
        if isinstance(group.packed, Drop):
            self._count_drop(group.packed.reason)
            for attempt in attempts:
                self._close_attempt(attempt, "dropped")
        else:
            self._writer.changes.groups.append((index, group.packed))
            self._hold_group(index, attempts, group)
        self._release_groups()
        if self._on_activity:
            self._on_activity()

    async def resample_lost_groups(self) -> None:
        """Schedule again the unread groups whose routed experts ended with the last service.

        This takes those groups out of the stream, so call it only when the run is about to resume.
        """
        if not self._experts_lost:
            return
        progress, self._experts_lost = self._progress, False
        consumed = max(progress.consumers.values(), default=progress.released)
        unread = range(consumed + 1, progress.released + 1)
        deliverable = {seq for seq in unread if seq not in self._withheld}
        places = await self.store.read(lambda store: store.places(self.number, unread))
        lost, progress.held = list(progress.held), {}
        for seq, index in places:
            if seq in deliverable:
                lost.append(index)
                self._writer.changes.stream.append((seq, NO_GROUP, 0))
                self._withhold(seq, count_as_stale=False)
                self._count_drop("routes_lost")
                progress.released_in_version = max(progress.released_in_version - 1, 0)
        if lost:
            self._writer.changes.resampled += lost
            progress.running |= dict.fromkeys(lost, progress.version)
            progress.status, progress.error, progress.exhausted = "running", None, False
            await self._save()

    # These events come from readers.

    def judge_staleness(self, seq: int, oldest: int, consumer: str | None) -> bool:
        """Return whether a reader may get a group whose oldest token has version `oldest`.

        A stale group counts as dropped only if a trainer loses it. A reader without a consumer name
        is taken for the trainer if the run has no consumers and nobody has read the group before.
        """
        self.catch_up_version()
        progress = self._progress
        is_first_read, progress.judged = seq > progress.judged, max(seq, progress.judged)
        if not staleness.is_stale(oldest, progress, self.request.delivery):
            return True
        if consumer or (is_first_read and not progress.consumers):
            self._withhold(seq, count_as_stale=seq > max(progress.consumers.values(), default=0))
        return False

    def record_damage(self, seqs: Sequence[int]) -> None:
        """Count the groups that a reader found damaged, and free their places for new groups."""
        progress, newly_found = self._progress, SeqRanges()
        for seq in seqs:
            if has_seq(progress.damaged, seq):
                continue
            progress.damaged = with_seq(progress.damaged, seq)
            newly_found = with_seq(newly_found, seq)
            self._count_drop("damaged")
            if seq not in self._withheld and self._trainer_needs(seq):
                progress.released_in_version = max(progress.released_in_version - 1, 0)
                progress.replaced += 1
            self._withhold(seq, count_as_stale=False)
        if newly_found:
            log.error("%s", damage_messages.of_groups(self.store.path, self.id, newly_found))
            self._release_groups()

    async def acknowledge(self, consumer: str, seq: int) -> None:
        """Move a consumer forward to `seq`. An acknowledgement never moves it back."""
        current = self._progress.consumers.get(consumer, self._progress.pruned)
        await self.move_consumer(consumer, max(seq, current))

    async def move_consumer(self, consumer: str, seq: int) -> None:
        """Put a new or known consumer at `seq`."""
        await self._set_consumers(self._progress.consumers | {consumer: seq})

    async def remove_consumer(self, consumer: str) -> None:
        consumers = self._progress.consumers
        await self._set_consumers({name: s for name, s in consumers.items() if name != consumer})

    async def prune(self, seq: int) -> None:
        """Delete the groups up to `seq`, and give their space back to the disk."""
        self._mark_pruned(seq)
        await self._save()
        await self.store.shrink()

    # These methods wait for a change.

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds. It is checked again after each write."""
        while not condition():
            await self.next_change()

    async def next_change(self) -> None:
        """Wait for the next write, or for a call of `wake`."""
        await self._changed.wait()

    def wake(self) -> None:
        """Make every waiting task check its condition again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _save(self) -> None:
        """Wait for the write. On a full disk, return early: the write follows once it has room."""
        saved = self._writer.save()
        await self.until(lambda: saved.is_set() or bool(self._writer.error) or self.closed)

    def _hold_group(self, index: int, attempts: Sequence[Attempt], group: FinishedGroup) -> None:
        progress, rows, failures = self._progress, group.summaries, group.failures
        versions = (row.version for row in rows if not row.failure and row.version is not None)
        progress.held[index] = min(versions, default=progress.version)
        progress.rollouts_done += len(rows)
        progress.rollouts_failed += len(failures)
        for attempt in attempts:
            outcome = "failed" if attempt["failure"] else "scored"
            if failures and len(attempts) < len(rows):  # Some branches of a search have failed.
                attempt["failure"] = failures[-1]
            self._close_attempt(attempt, outcome)

    def _release_groups(self) -> None:
        """Give a seq to each held group that the staleness bound lets into the stream."""
        progress = self._progress
        while (index := staleness.next_release(progress, self.request.delivery)) is not None:
            oldest = progress.held.pop(index)
            progress.released += 1
            self._writer.changes.stream.append((progress.released, index, oldest))
            metrics.STALENESS.observe(progress.version - oldest)
            if self.request.delivery.routes_by_ref:
                self._experts_in_ray[progress.released] = index
            if staleness.is_stale(oldest, progress, self.request.delivery):
                self._withhold(progress.released, count_as_stale=True)
            else:
                progress.released_in_version += 1
                progress.last_batch_version = progress.version
        if progress.tally:  # Each event that can complete a version ends here.
            progress.tally = with_complete_windows_closed(progress.tally, progress)
        self._writer.save()

    def _deliverable(self, progress: ProgressView, after: int) -> int:
        """Count the groups after a seq, except withheld ones, which no reader would acknowledge."""
        return progress.released - after - self._withheld.count_between(after, progress.released)

    def _trainer_needs(self, seq: int) -> bool:
        """Return whether a trainer has yet to read a seq, or may reread it for this batch."""
        progress = self._progress
        is_in_batch = self._deliverable(progress, seq) < progress.released_in_version
        consumed = max(progress.consumers.values(), default=progress.judged)
        return seq > consumed or (bool(self.request.delivery.groups_per_version) and is_in_batch)

    def _withhold(self, seq: int, *, count_as_stale: bool) -> None:
        if seq not in self._withheld:
            self._withheld.add(seq)
            if count_as_stale:
                self._count_drop("stale")
            self._writer.changes.stale.append((seq,))
            self._writer.save()

    def _count_drop(self, reason: str) -> None:
        dropped = self._progress.dropped  # Snapshots share this dict, so it is replaced.
        self._progress.dropped = dropped | {reason: dropped.get(reason, 0) + 1}

    async def _set_consumers(self, consumers: dict[str, int]) -> None:
        self.check_intact()
        self._progress.consumers = consumers
        if (keep := self.request.delivery.keep_acked) is not None:
            self._mark_pruned(self._progress.acknowledged - keep)
        await self._save()

    def _mark_pruned(self, seq: int) -> None:
        if seq > self._progress.pruned:
            self._progress.pruned = self._writer.changes.prune = seq
            self._withheld.forget_up_to(seq)

    def _interrupt_attempts(self) -> None:
        self._progress.interrupted += len(self._attempts)
        for attempt in list(self._attempts.values()):
            self._close_attempt(attempt, "interrupted")

    def _close_attempt(self, attempt: Attempt, outcome: str) -> None:
        attempt = self._attempts.pop(attempt["number"]).copy()
        attempt["outcome"] = outcome
        self._writer.changes.attempts[attempt["number"]] = attempt
        if attempt["failure"]:
            self._progress.failures = [*self._progress.failures[1 - FAILURES_KEPT :], attempt]
