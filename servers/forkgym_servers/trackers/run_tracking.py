"""Follows a service's runs, and moves each stored point to its journal and on to the trackers."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from forkgym.run_data.evaluations import Evaluation
from forkgym.run_data.tracker_tally import Point
from forkgym.runs.manager import RunManager
from forkgym.runs.run_state import RunState
from forkgym.tracking import point_schedule
from forkgym.tracking.point_sums import safe_name
from forkgym_servers.trackers.chart_point_journal import Journal
from forkgym_servers.trackers.protocol import TrackedRun
from forkgym_servers.trackers.registry import installed_destinations
from forkgym_servers.trackers.sender import Sender
from forkgym_servers.trackers.settings import SHORT_FLUSH_SECONDS, TrackerSettings

log = logging.getLogger("forkgym")

POLL_SECONDS = 0.2
LISTED_TASKS = 100


@dataclass
class _Followed:
    state: RunState
    is_sampled_here: bool
    """If not, the run goes only to the trackers that an earlier service left incomplete."""
    senders: list[Sender] = field(default_factory=list)
    opened: tuple[TrackedRun, Journal] | None = None
    has_failed: bool = False


class RunTracking:
    """Connects runs to trackers. A run never waits for anything here.

    A run that was tracked once is counted under every later service, even one without trackers, so
    that no point lacks a group.
    """

    def __init__(self, settings: TrackerSettings, state_dir: Path) -> None:
        self._settings, self._folder = settings, state_dir.absolute() / "trackers"
        self._destinations = installed_destinations(settings.tracker)
        self._followed: dict[str, _Followed] = {}
        self._senders: list[Sender] = []
        self._has_runs = asyncio.Event()
        self._stopping = asyncio.Event()

    @contextlib.asynccontextmanager
    async def following(self, runs: RunManager) -> AsyncIterator[None]:
        """Track `runs`. Enter this before they are loaded, and leave it after they have stopped."""
        self._runs = runs
        self._senders = [Sender(destination, self._folder) for destination in self._destinations]
        runs.on_sampling, runs.on_deleted = self._follow, self._forget
        runs.evaluations.listeners.append(self._add_evaluation)
        polling = asyncio.create_task(self._keep_polling())
        if (seconds := self._settings.tracker_flush_timeout) is None:
            seconds = SHORT_FLUSH_SECONDS
        try:
            yield
        except asyncio.CancelledError:  # This is Ctrl-C.
            seconds = min(seconds, SHORT_FLUSH_SECONDS)
            raise
        finally:
            self._stopping.set()
            self._has_runs.set()
            try:
                await polling
                await asyncio.gather(*(sender.flush(seconds) for sender in self._senders))
            finally:
                await asyncio.gather(*(sender.stop() for sender in self._senders))

    def catch_up(self) -> None:
        """Send what an earlier service left unsent. Call this once the runs are loaded."""
        for state in self._runs.states.values():
            if state.progress.tally and not state.damage:
                self._count_evaluations(state)
                self._followed.setdefault(state.id, _Followed(state, is_sampled_here=False))
                self._has_runs.set()

    def _follow(self, state: RunState) -> None:
        if state.progress.tally is None and self._senders and not state.metadata.evaluation_of:
            intervals = self._settings.tracker_interval, self._settings.transcript_interval
            state.set_tally(point_schedule.new_tally(state.progress, *intervals))
        old = state.progress.tally
        is_turned_off = not (self._settings.transcript_interval or state.closed)
        if is_turned_off and old and old["transcript_interval"]:
            # This is stored, so that forgetting the flag at a later restart uploads nothing.
            state.set_tally({**old, "transcript_interval": 0})
        if state.progress.tally is not None:
            self._followed.setdefault(state.id, _Followed(state, True)).is_sampled_here = True
            self._has_runs.set()

    def _add_evaluation(self, evaluation: Evaluation) -> None:
        """Make an evaluation a point of its training run, which may be done by now."""
        state = self._runs.states.get(evaluation["evaluation_of"])
        if state and state.progress.tally:
            self._count_evaluations(state)
            self._follow(state)

    def _count_evaluations(self, state: RunState) -> None:
        if (old := state.progress.tally) and not state.closed:
            new = point_schedule.with_evaluations(old, self._runs.evaluations.of(state.id))
            if new is not old:
                state.set_tally(new)

    def _forget(self, state: RunState) -> None:
        if state.progress.tally is not None:
            self._followed.pop(state.id, None)
            for sender in self._senders:
                sender.forget(state.id)
            with contextlib.suppress(OSError):
                for path in self._folder.glob(f"{state.id}.*"):
                    path.unlink()

    async def _keep_polling(self) -> None:
        while True:
            await self._has_runs.wait()
            is_last_round = self._stopping.is_set()
            for followed in list(self._followed.values()):
                try:
                    await self._advance(followed, is_last_round)
                except Exception as error:
                    if not followed.has_failed:
                        log.error(
                            "Trackers get no points of run %s until %s can be written: %s",
                            *(followed.state.id, self._folder, error),
                            exc_info=not isinstance(error, OSError),
                        )
                    followed.has_failed = True
            if is_last_round:
                return
            if self._followed or self._stopping.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), POLL_SECONDS)
            else:
                self._has_runs.clear()

    async def _advance(self, followed: _Followed, is_last_round: bool) -> None:
        """Journal the points that are in the store, since only those are sure to stay true."""
        state = followed.state
        wanted = [
            sender
            for sender in self._senders
            if sender not in followed.senders
            and (followed.is_sampled_here or sender.marker(state.id).exists())
        ]
        if wanted or (_unsaved(state) and not followed.opened):
            await asyncio.to_thread(self._open, followed, wanted)
        if followed.opened:
            run, journal = followed.opened
            if points := _unsaved(state):
                await asyncio.to_thread(journal.append, points)
                followed.has_failed = False
                if state.progress.tally and not state.closed:
                    state.set_tally(
                        point_schedule.without_saved(state.progress.tally, points[-1]["number"])
                    )
        if self._followed.get(state.id) is not followed:  # The run was deleted meanwhile.
            self._forget(state)
            return
        status = state.progress.status
        is_over = status != "running" and not (
            state.progress.tally and state.progress.tally["unsaved"]
        )
        for sender in followed.senders:
            sender.update(run, journal, status if is_over or is_last_round else None)
        if is_over:
            del self._followed[state.id]

    def _open(self, followed: _Followed, senders: Sequence[Sender]) -> None:
        """Read the run's journal, and mark the run as incomplete in these trackers."""
        state = followed.state
        self._folder.mkdir(exist_ok=True)
        if not followed.opened:
            journal = Journal(self._folder / f"{state.id}.points")
            followed.opened = _described(state, self._settings), journal
            if (stored := state.stored.tally) and journal.last_number > stored["points"]:
                log.warning(
                    "The store has lost groups of run %s that its points had counted. Trackers "
                    "keep those points, and new ones for the same steps are dropped.",
                    state.id,
                )
        for sender in senders:
            sender.marker(state.id).touch()
            followed.senders.append(sender)


def _unsaved(state: RunState) -> list[Point]:
    return list(state.stored.tally["unsaved"]) if state.stored.tally else []


def _described(state: RunState, service: TrackerSettings) -> TrackedRun:
    settings = state.request.flat(mode="json")
    if len(settings["task_ids"]) > LISTED_TASKS:
        settings["task_ids"] = f"{len(settings['task_ids'])} tasks"
    envs = "-".join(dict.fromkeys(part.env for part in state.request.parts()))
    own_interval = state.progress.tally and state.progress.tally["transcript_interval"]
    sends_transcripts = bool(service.transcript_interval and own_interval)
    return TrackedRun(state.id, f"{safe_name(envs)}-{state.id}", settings, sends_transcripts)
