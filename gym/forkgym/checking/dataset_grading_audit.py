"""Audits a dataset by playing each row's solution, its wrong solutions and an empty reply."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from forkgym.checking import solution_grading
from forkgym.checking.environment_under_test import EnvironmentUnderTest
from forkgym.checking.solution_grading import Finding
from forkgym.environment import Action, Task
from forkgym.runtimes.protocol import References

# The references of this many tasks are fetched together, since each fetch starts a process.
BATCH = 1000
MAX_AT_ONCE = 8


@dataclass(frozen=True)
class AuditedRow:
    task_id: str
    has_solution: bool
    wrong_solutions: int
    findings: list[Finding]


@dataclass
class Audit:
    """Holds the audited rows in the order of the file."""

    rows: list[AuditedRow]

    @property
    def untrusted(self) -> list[AuditedRow]:
        return [row for row in self.rows if row.findings]

    @property
    def without_solution(self) -> list[AuditedRow]:
        """Return the rows that showed no fault, but have no solution to prove them winnable."""
        return [row for row in self.rows if not row.findings and not row.has_solution]

    @property
    def trusted(self) -> list[AuditedRow]:
        return [row for row in self.rows if not row.findings and row.has_solution]

    @property
    def without_wrong_solutions(self) -> int:
        return sum(not row.wrong_solutions for row in self.trusted)


async def audit(
    subject: EnvironmentUnderTest, tasks: Sequence[Task], on_row: Callable[[AuditedRow], None]
) -> Audit:
    rows: dict[str, AuditedRow] = {}

    async def audit_one(task: Task, references: References) -> None:
        rows[task.id] = await audit_row(subject, task, references)
        on_row(rows[task.id])

    await for_each_task(subject, tasks, audit_one)
    return Audit([rows[task.id] for task in tasks])


async def audit_row(
    subject: EnvironmentUnderTest, task: Task, references: References
) -> AuditedRow:
    solution, found = references.solution, solution_grading.reference_errors(subject, references)
    results = [await solution_grading.check_solution(subject, task, solution)] if solution else []
    if results == [None] and subject.runs_in_containers:
        results.append(await solution_grading.check_solution_in_fork(subject, task, solution))
    for attempt in references.wrong_solutions:
        results.append(await solution_grading.check_wrong_solution(subject, task, attempt))
    if solution != [Action("")]:
        results.append(await solution_grading.check_empty_reply(subject, task))
    findings = list(dict.fromkeys([*found, *filter(None, results)]))
    return AuditedRow(task.id, bool(solution), len(references.wrong_solutions), findings)


async def for_each_task(
    subject: EnvironmentUnderTest,
    tasks: Sequence[Task],
    work: Callable[[Task, References], Awaitable[None]],
) -> None:
    """Call `work` for each task, several at a time if episodes are known to be independent."""
    at_once = MAX_AT_ONCE if subject.calls_model() else len(os.sched_getaffinity(0))
    at_once = at_once if subject.episodes_are_independent else 1

    async def worker(waiting: Iterator[tuple[Task, References]]) -> None:
        for task, references in waiting:
            await work(task, references)

    for start in range(0, len(tasks), BATCH):
        batch = tasks[start : start + BATCH]
        waiting = zip(batch, (await subject.references_of(batch)).values(), strict=True)
        workers = [asyncio.create_task(worker(waiting)) for _ in range(at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            for each in workers:
                each.cancel()
            await asyncio.wait(workers)
        await subject.env.runtime.tidy()
