"""Chooses each group's task within one part of a mix, and favors the tasks that still teach.

Some groups take the next task in the usual order, so every task keeps coming up. The others go to
the favored task that has waited longest. No choice looks at more than one task, so a million tasks
cost no more for each group than ten.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any

from forkgym.runs.live_run_notes import RunNotes, task_key
from forkgym.sampling.sampler import Assignment

CURSOR, RESULTS = "cursor", "results"


class Result(StrEnum):
    """Says how one group did."""

    NONE_PASSED = "0"
    ALL_PASSED = "1"
    MIXED = "m"
    UNSCORED = "?"
    MOVED_EARLIER = "e"
    """Every rollout passed, and the task's next group gets a shorter prefix."""
    MOVED_LATER = "l"
    """No rollout passed, and the task's next group gets a longer prefix."""


SWUNG_BACK = Result.MOVED_LATER + Result.MOVED_EARLIER


def is_favored(recent: str) -> bool:
    """Return whether the pass rate over a task's last two groups is neither 0 nor 1.

    >>> [is_favored(recent) for recent in ("m", "m0", "01", "0", "00", "11", "m?", "?0")]
    [True, True, True, False, False, False, False, False]

    A task is also favored while its start point looks for a mixed group. If the point has gone
    from too hard straight to too easy, it would swing for ever, and none of its groups would teach.

    >>> [is_favored(recent) for recent in ("e", "ee", "el", "ll", "lm", "le")]
    [True, True, True, True, True, False]
    """
    if recent[-1] == Result.UNSCORED or recent == SWUNG_BACK:
        return False
    scored = set(recent) - {Result.UNSCORED.value}
    return scored not in ({Result.NONE_PASSED}, {Result.ALL_PASSED})


def key_of(assignment: Assignment) -> str:
    return task_key(assignment.env.name, assignment.split, assignment.task.id)


class TaskChooser:
    """Chooses among one part's tasks. `order` gives them in their usual order for an epoch.

    A favored task is not chosen again while a group of it runs, or before `rest` more groups of
    the part have started.
    """

    def __init__(
        self,
        part: int,
        order: Callable[[int], Sequence[Assignment]],
        notes: RunNotes,
        explore: float,
        rest: int,
    ) -> None:
        self._part, self._order, self._notes = part, order, notes
        self._explore, self._rest = explore, rest
        self._groups = self._in_order = 0  # These count all choices, and those in the usual order.
        self._epoch, self._tasks = 0, order(0)
        self._recent: dict[str, str] = {}
        # Each waiting task is paired with the value of `_groups` at its last start.
        self._waiting: OrderedDict[str, tuple[Assignment, int]] = OrderedDict()
        self._running: Counter[str] = Counter()
        self._last_start: dict[str, int] = {}

    def restore(
        self, cursors: Mapping[str, Any], results: Mapping[str, Any], wanted: set[str]
    ) -> dict[str, Assignment]:
        """Go on from a run's notes, and return the tasks with the `wanted` keys. This blocks."""
        self._groups, self._in_order = cursors.get(str(self._part), (0, 0))
        found, favored = {}, []
        for assignment in self._tasks if results or wanted else ():
            if (key := key_of(assignment)) in wanted:
                found[key] = assignment
            if note := results.get(self._note_key(key)):
                self._recent[key], started = note
                if is_favored(self._recent[key]):
                    favored.append((key, (assignment, started)))
        self._waiting = OrderedDict(sorted(favored, key=lambda item: item[1][1]))
        return found

    def choose(self) -> Assignment:
        """Return the task of the part's next group, and count it as running."""
        before, after = (math.ceil(n * self._explore) for n in (self._groups, self._groups + 1))
        first = next(iter(self._waiting.values()), None)
        if after == before and first and self._groups - first[1] >= self._rest:
            assignment = first[0]
        else:
            (assignment,) = self.upcoming(1)
            self._in_order += 1
        self._groups += 1
        self._notes.put(CURSOR, str(self._part), (self._groups, self._in_order))
        self.mark_running(assignment)
        return assignment

    def upcoming(self, most: int) -> Sequence[Assignment]:
        """Return the next tasks in the usual order, up to the end of their epoch."""
        epoch, at = divmod(self._in_order, len(self._tasks))
        if epoch != self._epoch:
            self._epoch, self._tasks = epoch, self._order(epoch)
        return self._tasks[at : at + most]

    def mark_running(self, assignment: Assignment) -> None:
        self._waiting.pop(key := key_of(assignment), None)
        self._running[key] += 1
        self._last_start[key] = self._groups

    def learn(self, assignment: Assignment, result: Result | None) -> None:
        """Note that a group has ended. Without a `result`, nothing is remembered of its task."""
        key = key_of(assignment)
        started = self._last_start[key]
        self._running[key] -= 1
        if is_last := not self._running[key]:
            del self._running[key], self._last_start[key]
        if result:
            recent = self._recent[key] = self._recent.get(key, "")[-1:] + result.value
            self._notes.put(RESULTS, self._note_key(key), (recent, started))
            if is_last and is_favored(recent):
                self._waiting[key] = assignment, started

    def _note_key(self, key: str) -> str:
        return f"{self._part}{key}"
