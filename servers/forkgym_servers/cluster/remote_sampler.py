"""Samples and finishes a run's groups on the cluster's workers.

The service keeps each finished sample as bytes that it does not read, so a lost worker costs only
the rollouts that it was still playing. Once a group is complete, a worker is asked to pack it.
A group of one sample, such as a search, is packed at once by the worker that played it.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import partial
from typing import cast

from forkgym import log_context
from forkgym.agents.rollout import failure_from
from forkgym.errors import Unavailable
from forkgym.run_data.settings import RunRequest
from forkgym.runs.finished_group import FinishedGroup, GroupHeading, finish_group
from forkgym.runs.group_source import Member, member_of
from forkgym.runtimes.forkserver.pickled_tasks import portable
from forkgym.sampling.retries import TOO_LONG
from forkgym.sampling.sampler import Assignment, Sample, lost_sample
from forkgym_servers.cluster.actor_calls import NodeLost
from forkgym_servers.cluster.worker import Content, Job
from forkgym_servers.cluster.worker_pool import WorkerPool
from forkgym_servers.cluster.worker_sample_cache import PickledSample

WORKER_WAIT_SECONDS = 3600.0


class ClusterSampler:
    """Implements `GroupSource` for one run."""

    def __init__(self, worker_pool: WorkerPool, run_id: str, request: RunRequest) -> None:
        self._worker_pool, self._run_id, self._request = worker_pool, run_id, request
        # Workers do not need these lists.
        self._pickled_request = pickle.dumps(request.replace(task_ids=[], mix=[]))

    async def sample(
        self, heading: GroupHeading, assignment: Assignment, seed: int, sampling_seed: int
    ) -> Member[Content]:
        """Sample on one worker. Losing the worker counts as a failure, which the run retries."""
        env, task, solution = assignment.env, assignment.task, assignment.solution
        sampling = self._request.sampling
        members = sampling.group.members  # With a prefix, this one job plays them all.
        is_whole = members == 1 or assignment.prefix
        load = sampling.lines * (members if is_whole else 1)
        worker = await self._worker_pool.choose((env.name, task.id), WORKER_WAIT_SECONDS)
        job = Job(
            run_id=self._run_id,
            pickled_request=self._pickled_request,
            workers=len(self._worker_pool.members),
            env=env.name,
            split=assignment.split,
            task=portable(task),
            solution=list(solution) if solution else None,
            shaping=assignment.shaping,
            prefix=assignment.prefix,
            seed=seed,
            sampling_seed=sampling_seed,
            log_fields=log_context.current(),
            heading=heading if is_whole and not env.scores_groups else None,
        )
        worker.load += load
        try:
            member: Member[Content] = await worker.batched.call("sample", job)
        except NodeLost as error:
            sample = lost_sample(assignment, sampling, failure_from(error))
            return member_of(sample, PickledSample.of(sample))
        finally:
            worker.load -= load
        self._worker_pool.on_busy(member.busy)
        if member.failure and member.failure["kind"] not in TOO_LONG:
            self._worker_pool.suspect([worker])
        return member

    async def finish(
        self, heading: GroupHeading, assignment: Assignment, contents: Sequence[Content]
    ) -> FinishedGroup:
        """Finish a group on a worker, or here if that worker is lost or there is none."""
        if isinstance(contents[0], FinishedGroup):
            return contents[0]
        keys, samples = zip(*cast(Sequence[PickledSample], contents), strict=True)
        request = self._pickled_request
        try:
            worker = await self._worker_pool.choose((assignment.env.name, assignment.task.id), 0)
            call = partial(worker.batched.call, may_wait=True)
            group: FinishedGroup | None = await call("finish_own", heading, keys, request)
            return group or await call("finish", heading, samples, request)
        except (NodeLost, Unavailable):
            return finish_group(heading, [*map(pickle.loads, samples)], self._request)

    def opened(self, content: Content) -> Sample:
        assert isinstance(content, PickledSample)
        sample: Sample = pickle.loads(content.pickled)
        return sample
