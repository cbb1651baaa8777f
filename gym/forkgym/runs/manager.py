"""A service's runs: start one, find one, stop one."""

from __future__ import annotations

import asyncio
import logging
import secrets

from forkgym.errors import BadRequest, GymError, NotFound
from forkgym.hosting.pool import EpisodePool
from forkgym.hosting.served import ServedEnvironment
from forkgym.records import RunStatus
from forkgym.runs.journal import Journal
from forkgym.runs.scheduler import Assignment, EngineSource, Scheduler
from forkgym.runs.settings import RunRequest
from forkgym.runs.store import Store

log = logging.getLogger("forkgym")

INTERRUPTED = "The service stopped during this run. Its finished groups are kept."


class Runs:
    def __init__(self, store: Store, pool: EpisodePool, engine: EngineSource) -> None:
        self._store, self._pool, self._engine = store, pool, engine
        self._journals: dict[str, Journal] = {}
        self._active: dict[str, asyncio.Task[None]] = {}

    async def load(self) -> None:
        for status in await self._store.runs():
            journal = self._journals[status["run_id"]] = Journal(self._store, status)
            await journal.finish("failed", INTERRUPTED)

    async def start(self, env: ServedEnvironment, request: RunRequest) -> str:
        assignments = await _assign(env, request)
        status: RunStatus = {
            "run_id": secrets.token_hex(6),
            "status": "running",
            "error": None,
            "groups_total": len(assignments),
            "groups_done": 0,
            "rollouts_done": 0,
            "rollouts_failed": 0,
            "retries": 0,
            "settings": request.model_dump(mode="json"),
        }
        await self._store.save(status)
        run_id = status["run_id"]
        journal = self._journals[run_id] = Journal(self._store, status)
        scheduler = Scheduler(request, env, self._pool, self._engine, journal)
        self._active[run_id] = asyncio.create_task(_conduct(scheduler, assignments, journal))
        self._active[run_id].add_done_callback(lambda _: self._active.pop(run_id))
        return run_id

    def get(self, run_id: str) -> Journal:
        if run_id not in self._journals:
            raise NotFound(
                f"There is no run {run_id!r:.60} in {self._store.path}. Check the id and the "
                "--state-dir.",
                code="unknown_run",
            )
        return self._journals[run_id]

    async def cancel(
        self, run_id: str, status: str = "cancelled", error: str | None = None
    ) -> None:
        journal = self.get(run_id)
        if task := self._active.get(run_id):
            task.cancel()
            await asyncio.wait([task])
        await journal.finish(status, error)

    async def stop(self) -> None:
        await asyncio.gather(*(self.cancel(run, "failed", INTERRUPTED) for run in [*self._active]))


async def _conduct(scheduler: Scheduler, assignments: list[Assignment], journal: Journal) -> None:
    try:
        await scheduler.run(assignments)
    except Exception as error:
        expected = isinstance(error, GymError)
        log.error("Run %s failed: %s", journal.status["run_id"], error, exc_info=not expected)
        await journal.finish("failed", str(error) if expected else repr(error))
    else:
        await journal.finish("done")


async def _assign(env: ServedEnvironment, request: RunRequest) -> list[Assignment]:
    if request.task_ids:
        chosen = [await env.task(task_id, request.split) for task_id in request.task_ids]
    else:
        split = env.split(request.split)
        chosen = [(split, task) for task in (await env.tasks(split)).values()]
        if not chosen:
            raise BadRequest(f"The split {split} of {env.name} has no tasks. Choose another.")
    chosen = chosen[: request.limit]
    if request.policy == "model":
        return [Assignment(split, task) for split, task in chosen]
    solutions = await env.host.solutions([task for _, task in chosen])
    assignments = [Assignment(*pair, found) for pair, found in zip(chosen, solutions, strict=True)]
    if unsolved := [assignment for assignment in assignments if not assignment.solution]:
        raise BadRequest(
            f"{len(unsolved)} of these {len(chosen)} tasks have no reference solution, such as "
            f"{unsolved[0].task.id} in {unsolved[0].split}. Choose other tasks, or let the model "
            "play.",
            code="no_solution",
        )
    return assignments
