"""Puts a run's tasks in order. The same request and tasks always give the same plan."""

from __future__ import annotations

import asyncio
import hashlib
import heapq
import itertools
import random
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

from forkgym.environment import Task
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.episodes.served_environment_by_name import Environments, environment_named
from forkgym.errors import BadRequest
from forkgym.records import Shaping
from forkgym.run_data.settings import Part, RunRequest
from forkgym.runs.task_fingerprint_bytes import canonical_bytes
from forkgym.sampling.sampler import Assignment


class TaskPlan:
    """Lists the task of each group. `total` is the number of groups, or None if there is no end."""

    def __init__(self, request: RunRequest, parts: list[list[Assignment]]) -> None:
        self._request, self._parts = request, parts
        self.epoch_size = sum(map(len, parts))
        ends = filter(None, (self.epoch_size * request.plan.epochs, request.plan.max_groups))
        self.total = min(ends, default=None)

    @classmethod
    async def of(cls, request: RunRequest, envs: Environments) -> TaskPlan:
        """Select the tasks that a request asks for, and return their plan."""
        parts = [
            await _select_tasks(environment_named(envs, part.env), part, number, request)
            for number, part in enumerate(request.parts())
        ]
        return cls(request, parts)

    def __iter__(self) -> Iterator[Assignment]:
        """Interleave the parts of the mix by their weights. Each part cycles through its tasks."""
        turns = [
            self._weighted_tasks(n, part.weight) for n, part in enumerate(self._request.parts())
        ]
        merged = (turn[-1] for turn in heapq.merge(*turns))
        return itertools.islice(merged, self.epoch_size * self._request.plan.epochs or None)

    def order(self, part: int, epoch: int) -> Sequence[Assignment]:
        """Return one part's tasks, in the order that they have in an epoch."""
        if not self._request.plan.shuffle:
            return self._parts[part]
        # Only random() gives the same values in every version of Python.
        draw = random.Random(f"{self._request.sampling.rollout.seed}/{part}/{epoch}").random
        return sorted(self._parts[part], key=lambda _: draw())

    def assignments(self) -> Iterator[Assignment]:
        """Yield the tasks of every part once."""
        return itertools.chain(*self._parts)

    async def fingerprint(self) -> str:
        """Return a hash that changes when a task, a reward key or a reward weight changes."""
        return await asyncio.to_thread(self._digest, {})

    async def had_fingerprint(self, fingerprint: str) -> bool:
        """Return whether an older form of these tasks had the given fingerprint."""
        assignments = [assignment for part in self._parts for assignment in part]
        forms = [_former_forms(env, assignments) for env in {part[0].env for part in self._parts}]

        def search() -> bool:
            choices = itertools.product(*forms)
            return any(self._digest(ChainMap(*choice)) == fingerprint for choice in choices)

        return await asyncio.to_thread(search)

    def _weighted_tasks(
        self, part: int, weight: float | None
    ) -> Iterator[tuple[float, int, Assignment]]:
        """Yield one part's tasks endlessly, each with its sort key in the merged order."""
        tasks, count = self._parts[part], itertools.count(0.5)
        for epoch in itertools.count():
            order = self.order(part, epoch)
            yield from ((next(count) / (weight or len(tasks)), part, task) for task in order)

    def _digest(self, former: Mapping[tuple[str, str, str], Task]) -> str:
        digest = hashlib.sha256()
        for assignments in self._parts:
            env = assignments[0].env
            weights = {key: env.reward_weights.get(key, 0.0) for key in env.reward_defaults}
            digest.update(canonical_bytes([env.name, env.reward_defaults, weights]))
            for assignment in assignments:
                task = former.get((env.name, assignment.split, assignment.task.id), assignment.task)
                digest.update(canonical_bytes([assignment.split, task.id, task.data, task.private]))
        return digest.hexdigest()


async def _select_tasks(
    env: ServedEnvironment, part: Part, number: int, request: RunRequest
) -> list[Assignment]:
    """Select one part's tasks. For the reference policy, also fetch their solutions."""
    request.sampling.check_fits(
        env.name, has_players=bool(env.players), scores_groups=env.scores_groups
    )
    shaping = _shaping_of(env, part, request)
    if part.task_ids:
        chosen = [await env.task(task_id, part.split) for task_id in part.task_ids][: part.limit]
    else:
        split = env.split(part.split)
        tasks = itertools.islice((await env.tasks(split)).values(), part.limit)
        chosen = [(split, task) for task in tasks]
        if not chosen:
            raise BadRequest(f"The split {split} of {env.name} has no tasks. Choose another.")
    shard, shards = request.plan.shard_numbers()
    if not (chosen := chosen[shard::shards]):
        raise BadRequest(
            f"{env.name} has no task left for shard {request.plan.shard}. Use fewer shards."
        )
    if request.plan.policy == "model":
        return [Assignment(env, *pair, shaping=shaping, part=number) for pair in chosen]
    solutions = await env.runtime.task_source.solutions([task for _, task in chosen])
    found = [
        Assignment(env, *pair, solution, shaping, part=number)
        for pair, solution in zip(chosen, solutions, strict=True)
    ]
    if unsolved := [assignment for assignment in found if not assignment.solution]:
        raise BadRequest(
            f"{len(unsolved)} of these {len(chosen)} tasks have no reference solution, such as "
            f"{unsolved[0].task.id} in {unsolved[0].split}. Choose other tasks, or use the "
            "policy 'model'.",
            code="no_solution",
        )
    return found


def _shaping_of(env: ServedEnvironment, part: Part, request: RunRequest) -> Shaping | None:
    settings = request.sampling.shaping
    if part.reward_weights is not None:
        settings = settings.model_copy(update={"reward_weights": part.reward_weights})
    try:
        return settings.for_environment(
            env.name, env.reward_defaults, has_players=bool(env.players)
        )
    except BadRequest as error:
        if request.source.mix and part.reward_weights is None:
            raise BadRequest(
                f"{error} In a mix, each part can have reward_weights of its own, and {{}} keeps "
                "its environment's reward."
            ) from None
        raise


def _former_forms(
    env: ServedEnvironment, assignments: Sequence[Assignment]
) -> Iterator[dict[tuple[str, str, str], Task]]:
    """Yield each older form of an environment's tasks, keyed by its name, split and task id.

    The first mapping is empty, and stands for the current form.
    """
    yield {}
    splits = list({assignment.split for assignment in assignments if assignment.env is env})
    for forms in zip(*map(env.former_tasks, splits), strict=False):
        yield {
            (env.name, split, task.id): task
            for split, tasks in zip(splits, forms, strict=True)
            for task in tasks
        }
