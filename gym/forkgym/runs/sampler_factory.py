"""Makes the sampler of each run, either in this process or on a cluster's workers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from forkgym.engines.hosted_api import HostedModel
from forkgym.engines.protocol import Engine
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.run_data.settings import RunRequest
from forkgym.runs.distillation import Distillation
from forkgym.runs.group_source import GroupSource, LocalSource
from forkgym.runs.resume_errors import NotServed
from forkgym.runs.run_clock import RunClock
from forkgym.runs.run_state import RunState
from forkgym.sampling.sampler import OutsideAgent, Sampler
from forkgym.sampling.search.process_reward import ProcessReward
from forkgym.second_models.teacher import Teacher


class SamplingCluster(Protocol):
    """Provides samplers whose rollouts run on other machines."""

    def sampler(self, run_id: str, request: RunRequest) -> GroupSource[Any]: ...


@dataclass(frozen=True)
class SamplerFactory:
    """Holds the parts of a service that a sampler needs."""

    episodes: EpisodeRegistry
    process_reward: ProcessReward | None
    cluster: SamplingCluster | None
    agents: Mapping[str, OutsideAgent | None] = field(default_factory=dict)
    """The outside agents by name. Each is None if a cluster's workers run it."""
    teachers: Mapping[str, Teacher] = field(default_factory=dict)

    def check_served(self, run_id: str, request: RunRequest) -> None:
        """Raise `NotServed` if the run needs a part that this service was started without."""
        if request.sampling.search.process_reward_weight and not self.process_reward:
            raise NotServed(f"Run {run_id} needs its --process-reward. Serve that to go on.")
        if (agent := request.plan.agent) and agent not in self.agents:
            raise NotServed(f"Run {run_id} needs the agent {agent}. Serve that to go on.")
        if (teacher := request.plan.teacher) and teacher not in self.teachers:
            raise NotServed(f"Run {run_id} needs the teacher {teacher}. Serve that to go on.")
        if request.delivery.routes_by_ref and not self.cluster:
            raise NotServed(f"Run {run_id} keeps routed experts in Ray. Give --ray to go on.")

    def distillation(
        self, run_state: RunState, engine: Engine | HostedModel | None, clock: RunClock
    ) -> Distillation | None:
        """Return what adds the teacher's logprobs to the run's groups, if the run has a teacher."""
        if not (teacher := run_state.request.plan.teacher):
            return None
        self.check_served(run_state.id, run_state.request)
        return Distillation(run_state, self.teachers[teacher], cast(Engine, engine), clock)

    def create(
        self, run_id: str, request: RunRequest, engine: Engine | HostedModel | None
    ) -> GroupSource[Any]:
        self.check_served(run_id, request)
        if self.cluster:
            return self.cluster.sampler(run_id, request)
        agent = self.agents.get(request.plan.agent or "")
        sampler = Sampler(request.sampling, self.episodes, engine, self.process_reward, agent)
        return LocalSource(sampler, request)
