"""Replays one attempt at each task of a split, and writes the files of a benchmark's submission."""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from forkgym.analysis.export.one_attempt_per_task import Attempt, SingleAttempts, counted, some
from forkgym.analysis.export.submission_format import SubmissionFormat
from forkgym.analysis.report import Report
from forkgym.analysis.rollout_replay import replay, split_into_turns
from forkgym.concurrency import gather_or_cancel
from forkgym.environment import Task
from forkgym.episode import State
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.forking.replay import Diverged, RecordedTurn
from forkgym.runtimes.recovery import LOSSES
from forkgym.sampling.retries import with_retries

UNTOUCHED = "Each is written as if the policy had done nothing"
NOTES = {
    "missing": f"The sources lack {{}}. {UNTOUCHED}, so the score is too low.",
    "failed": f"The rollouts of {{}} failed. {UNTOUCHED}, so the score may be too low.",
    "unplayable": f"The rollouts of {{}} cannot be replayed. {UNTOUCHED}, so the score may be "
    "too low.",
    "ungraded": f"The grader cannot score what the policy did in {{}}. {UNTOUCHED}, so that the "
    "benchmark's own evaluation does not stop there.",
    "undone": "In {}, a step timed out, crashed or ran out of memory, and was undone. The "
    "benchmark's own harness may keep such a step's work, so say this when you report the score.",
    "reference": "The reference solution was played in {}, so this is not the score of a model. Do "
    "not submit it.",
}


class _Played(NamedTuple):
    last: State
    turns: list[RecordedTurn]
    files: Mapping[str, str]


@dataclass(kw_only=True)
class Submission:
    """Writes `attempts` in the format of `env`, which must be running.

    With `keep_failed`, a task that has no usable attempt is written as untouched. `report` gets the
    scores of what was written.
    """

    env: ServedEnvironment
    form: SubmissionFormat
    pool: EpisodeRegistry
    attempts: SingleAttempts
    concurrency: int
    keep_failed: bool
    report: Report = field(default_factory=Report)

    def __post_init__(self) -> None:
        self._slots = asyncio.Semaphore(self.concurrency)
        self._noted: dict[str, set[str]] = defaultdict(set)
        self._replay_error = ""

    async def write(self, folder: Path, progress: Callable[[int], None]) -> None:
        """Write the files of every task of the split, and tell `progress` how many are done."""
        tasks = await self.env.tasks(self.attempts.split)
        self._check_coverage(tasks)
        written = itertools.count(1)

        async def write_task(task: Task) -> None:
            async with self._slots:
                played = await self._play_attempt(task) or await self._play(task, None)
            for name, text in played.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text.encode())
            self._add_to_report(task, played.last)
            progress(next(written))

        await gather_or_cancel(map(write_task, tasks.values()))
        if len(self._noted["unplayable"]) == len(self.attempts.by_task):
            raise GymError(f"No rollout can be replayed. The last cause: {self._replay_error}")

    def notes(self) -> list[str]:
        """Return what a reader of the submission's score must know."""
        notes = [
            text.format(counted(ids)) for key, text in NOTES.items() if (ids := self._noted[key])
        ]
        if self._replay_error:
            notes.append(f"The last replay that went wrong: {self._replay_error}")
        if len(run_ids := self.attempts.run_ids) > 1:
            notes.append(
                f"The rollouts come from {len(run_ids)} runs ({some(run_ids)}). The score holds "
                "only if those had one model and one config, and no rollout was chosen by reward."
            )
        return notes

    def _check_coverage(self, tasks: Mapping[str, Task]) -> None:
        split, failed = self.attempts.split, self.attempts.failed
        seen = self.attempts.by_task.keys() | failed
        if unknown := seen - tasks.keys():
            raise BadRequest(
                f"The split {split} of {self.env.name} lacks {counted(unknown)} of these groups. "
                "Give the options and the data that the run had."
            )
        missing = tasks.keys() - seen
        if (missing or failed) and split in self.form.ranked_splits and not self.keep_failed:
            causes = [f"The sources lack {counted(missing)}."] * bool(missing)
            causes += [f"The rollouts of {counted(failed)} failed."] * bool(failed)
            raise BadRequest(
                f"A submission needs an attempt at all {len(tasks)} tasks of {split}. "
                f"{' '.join(causes)} Sample those with --task-ids and give that run as a further "
                "source, or pass --keep-failed to write them as not attempted."
            )
        self._noted.update(missing=set(missing), failed=failed)

    async def _play_attempt(self, task: Task) -> _Played | None:
        """Replay the attempt at `task`. Return None if the task is to be written as untouched."""
        if not (attempt := self.attempts.by_task.get(task.id)):
            return None
        try:
            played = await self._play(task, attempt)
        except GymError as error:
            self._give_up(task, error)
            return None
        if played.last.incidents.get("ungraded"):
            self._noted["ungraded"].add(task.id)
            return None
        if played.last.incidents.keys() & {*LOSSES} or _last_step_was_cut_off(attempt):
            self._noted["undone"].add(task.id)
        if not attempt.sampled:
            (solution,) = await self.env.runtime.task_source.solutions([task])
            if solution and solution == [turn.action for turn in played.turns]:
                self._noted["reference"].add(task.id)
        return played

    async def _play(self, task: Task, attempt: Attempt | None) -> _Played:
        """Play `attempt` or no action at all. A failure is retried, but a divergence is not."""

        async def once() -> _Played:
            seed = attempt.seed if attempt else 0
            turns: list[RecordedTurn] = []
            async with self.pool.borrowed(self.env, self.attempts.split, task, seed) as episode:
                backend, opening = episode.backend, episode.state.observation
                if attempt:
                    await replay(episode, attempt.rollout, self.env.volatile)
                    _, turns = split_into_turns(attempt.rollout["messages"], len(opening))
                last = await episode.close()
            if last.failure:
                return _Played(last, turns, {})
            assert backend
            pairs = [(turn.action, turn.outcome) for turn in turns]
            return _Played(last, turns, await self.form.files(task, pairs, backend.ask_backend))

        played = await with_retries(once, lambda result: result.last.failure, permanent=())
        if failure := played.last.failure:
            raise GymError(failure["message"], code=failure["kind"])
        if attempt and played.last.rewards != (saved := attempt.rollout["rewards"]):
            raise Diverged(f"Its rewards are now {played.last.rewards}, and were {saved}.")
        return played

    def _give_up(self, task: Task, error: GymError) -> None:
        if not self.keep_failed:
            diverged = isinstance(error, Diverged)
            fix = "Give the options, data and limits that the run had" if diverged else "Fix that"
            raise GymError(
                f"The rollout of task {task.id!r} cannot be replayed, so nothing was written. "
                f"{error}\n{fix}, or pass --keep-failed to write such tasks as not attempted."
            )
        self._noted["unplayable"].add(task.id)
        self._replay_error = f"{task.id}: {error}"

    def _add_to_report(self, task: Task, last: State) -> None:
        scores = {"reward": last.reward, "rewards": last.rewards, "stop_reason": last.stop_reason}
        rollout = scores | {"failure": None, "messages": [], "sequences": []}
        group = {"env": self.env.name, "split": self.attempts.split, "task_id": task.id}
        self.report.add(group | self.env.labels_field(task) | {"rollouts": [rollout]})


def _last_step_was_cut_off(attempt: Attempt) -> bool:
    """A replay leaves such a step out, so only the saved rollout counts it."""
    return bool(attempt.rollout.get("incidents", {}).get("step_timeout"))
