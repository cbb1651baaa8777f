"""Defines where a run's groups come from, which is this process or a cluster's workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from forkgym.engines.busy_time import Span
from forkgym.episode import Failure
from forkgym.records import env_reward
from forkgym.run_data.settings import RunRequest
from forkgym.runs.finished_group import FinishedGroup, GroupHeading, finish_group
from forkgym.sampling.sampler import Assignment, Sample, Sampler

Content = TypeVar("Content")


class Ending(NamedTuple):
    """Says how one rollout ended, for the log and the metrics."""

    episode_id: str
    stop_reason: str
    reward: float
    failure: Failure | None


@dataclass(slots=True)
class Member(Generic[Content]):
    """Stands for one sample of a group. Only the source that made it reads its `content`."""

    content: Content
    failure: Failure | None
    endings: list[Ending]
    busy: Sequence[list[Span]] = ()
    """From a cluster's worker, this says when it had calls at each replica since it last told."""


def member_of(sample: Sample, content: Content) -> Member[Content]:
    endings = [
        Ending(r["id"], r["stop_reason"], env_reward(r), r["failure"]) for r in sample.rollouts
    ]
    return Member(content, sample.failure, endings)


class GroupSource(Protocol[Content]):
    """Samples the members of one run's groups, and combines them."""

    async def sample(
        self, heading: GroupHeading, assignment: Assignment, seed: int, sampling_seed: int
    ) -> Member[Content]:
        """Make one attempt at one member, with the seeds that `Sampler.sample` takes."""
        ...

    async def finish(
        self, heading: GroupHeading, assignment: Assignment, contents: Sequence[Content]
    ) -> FinishedGroup:
        """Combine the last attempt of each member, as `finish_group` does."""
        ...

    def opened(self, content: Content) -> Sample:
        """Return a member's rollouts. This works only if the environment scores whole groups."""
        ...


@dataclass(frozen=True)
class LocalSource:
    """Samples and finishes groups in this process."""

    sampler: Sampler
    request: RunRequest

    async def sample(
        self, heading: GroupHeading, assignment: Assignment, seed: int, sampling_seed: int
    ) -> Member[Sample]:
        sample = await self.sampler.sample(assignment, seed, sampling_seed)
        return member_of(sample, sample)

    async def finish(
        self, heading: GroupHeading, assignment: Assignment, contents: Sequence[Sample]
    ) -> FinishedGroup:
        return finish_group(heading, contents, self.request)

    def opened(self, content: Sample) -> Sample:
        return content
