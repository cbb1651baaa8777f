"""Defines the worker actor, which runs episodes and whole rollouts on a node of the cluster."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import logging
import pickle
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from forkgym import log_context, metrics
from forkgym.engines.busy_time import Span
from forkgym.environment import Action, Message, Step, Task
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.errors import GymError
from forkgym.records import Shaping
from forkgym.run_data.settings import RunRequest
from forkgym.runs.finished_group import FinishedGroup, GroupHeading, finish_group
from forkgym.runs.group_source import Member, member_of
from forkgym.runtimes.protocol import EnvInstance
from forkgym.runtimes.service_calls.instance_wrapper import last_calls
from forkgym.runtimes.service_calls.recording import RecordedCalls, replayed_calls
from forkgym.runtimes.time_limits.fair_timeout import StepBudget, step_budget
from forkgym.sampling.prefixes.trajectory import Prefix
from forkgym.sampling.sampler import Assignment, Sampler
from forkgym.second_models.settings import SecondModelSettings
from forkgym_servers.cluster import routed_experts_store
from forkgym_servers.cluster.batched_calls import BatchCallee
from forkgym_servers.cluster.replica_pool_mirror import ReplicaPoolMirror, Snapshot, VerifyRequest
from forkgym_servers.cluster.second_model_actor import RemoteModelPool
from forkgym_servers.cluster.tokenizer_files import TokenizerFiles
from forkgym_servers.cluster.worker_config import WorkerConfig, signatures
from forkgym_servers.cluster.worker_sample_cache import PickledSample, RecentSamples
from forkgym_servers.setup_from_settings import (
    allow_open_files,
    hosted_model,
    load_environments,
    outside_agents,
    process_reward,
    tidy,
    with_own_agents,
)

MAX_LOG_LINES = 10_000
MAX_RUNS = 64

Content = PickledSample | FinishedGroup
"""A worker returns its sample, or the finished group if the job has a heading."""


class Job(NamedTuple):
    """A job holds everything that a worker needs for one call of `Sampler.sample`."""

    run_id: str
    pickled_request: bytes
    workers: int
    env: str
    split: str
    task: Task
    solution: list[Action] | None
    shaping: Shaping | None
    prefix: Prefix | None
    seed: int
    sampling_seed: int
    log_fields: dict[str, str]
    heading: GroupHeading | None
    """This is given if the sample makes up its whole group, and needs no further scoring."""


@dataclass(frozen=True)
class Report:
    """A worker reports its load, its metrics and its log lines."""

    episodes: int
    finished_turns: list[int]
    """This counts each replica's finished turns since the last report."""
    families: bytes
    """These Prometheus metric families stay pickled until someone asks for the metrics."""
    log: list[dict[str, Any]]
    busy: Sequence[list[Span]] = ()
    """This says when the worker had calls at each replica since it last told."""


class Worker(BatchCallee):
    """The service calls this actor's methods by name, through an `Actor` or a `BatchCaller`."""

    def __init__(self) -> None:
        super().__init__()
        self.recent_samples = RecentSamples()

    async def start(
        self,
        worker_config: WorkerConfig,
        splits: Mapping[str, str],
        experts_store: Any,
        second_models: Mapping[str, dict[str, SecondModelSettings]],
        second_model_actor: Any,
    ) -> Any:
        """Start each environment's runtime on its first split, and return their signatures."""
        worker_config.adopt()
        allow_open_files()
        gc.set_threshold(50_000)
        settings = self._settings = worker_config.settings
        self._log: deque[dict[str, Any]] = deque(maxlen=MAX_LOG_LINES)
        log_context.send_to(_LogBuffer(self._log), events=settings.service.log_format == "json")
        self._envs = load_environments(worker_config.specs, settings)
        for name, env in self._envs.items():
            env.models.adopt(second_models[name], RemoteModelPool(second_model_actor))
        self._episodes, self._experts_store = EpisodeRegistry(settings.runtime), experts_store
        self._hosted, self._process_reward = (
            hosted_model(settings.inference),
            process_reward(settings.scorer),
        )
        self._replica_pool: ReplicaPoolMirror | None = None
        self._has_replica_pool = asyncio.Event()
        self._samplers: dict[str, Sampler] = {}
        self._instances: dict[str, EnvInstance] = {}
        self._stack = contextlib.AsyncExitStack()
        self._agents = await self._stack.enter_async_context(
            outside_agents(with_own_agents(settings, self._envs), self._episodes)
        )
        await asyncio.gather(*(env.runtime.start(splits[name]) for name, env in self._envs.items()))
        return signatures(self._envs, settings)

    async def stop(self) -> list[dict[str, Any]]:
        """Close every episode, and return the log lines that no report has carried yet."""
        await asyncio.gather(*(env.runtime.stop() for env in self._envs.values()))
        await self._stack.aclose()
        return list(self._log)

    async def report(self, seconds: int) -> Report:
        """Report after `seconds`, or within a second if there is something to log."""
        for _ in range(seconds):
            await asyncio.sleep(1)
            await tidy(self._envs.values())
            if self._log:
                break
        finished = []
        for replica in self._replica_pool.replicas if self._replica_pool else ():
            finished.append(replica.finished_turns)
            replica.finished_turns = 0
        log = [self._log.popleft() for _ in range(len(self._log))]
        metrics.QUEUED.labels("episode").set(self._episodes.waiting)
        metrics.QUEUED.labels("model").set(self._replica_pool.waiting if self._replica_pool else 0)
        families = pickle.dumps(list(metrics.REGISTRY.collect()))
        return Report(len(self._episodes), finished, families, log, self._take_busy_spans())

    async def follow(self, snapshot: Snapshot, tokenizer: TokenizerFiles | None) -> None:
        """Apply a snapshot of the replica pool. Only the first comes with the tokenizer's files."""
        if tokenizer:
            arguments = len(snapshot.replicas), self._settings.inference.engine_timeout, tokenizer
            self._replica_pool = await asyncio.to_thread(ReplicaPoolMirror, *arguments)
        assert self._replica_pool
        await self._replica_pool.follow(snapshot)
        self._has_replica_pool.set()

    async def next_verify_request(self, *answered: Any) -> VerifyRequest:
        """Take the service's verdict on the last request, if any, and wait for the next request."""
        await self._has_replica_pool.wait()
        assert self._replica_pool
        if answered:
            self._replica_pool.answer(*answered)
        return await self._replica_pool.next_verify_request()

    async def sample(self, job: Job) -> Member[Content]:
        log_context.add(**job.log_fields)
        request = _request(job.pickled_request)
        sampler = await self._sampler(job, request)
        assignment = Assignment(
            self._envs[job.env], job.split, job.task, job.solution, job.shaping, job.prefix
        )
        sample = await sampler.sample(assignment, job.seed, job.sampling_seed)
        if request.delivery.routes_by_ref:
            await routed_experts_store.move_to_store(
                self._experts_store, job.run_id, job.seed, sample.rollouts
            )
        if job.heading:
            content: Content = finish_group(job.heading, [sample], request)
        else:
            content = PickledSample.of(sample)
            if not assignment.env.scores_groups:  # The service finishes the groups that it scores.
                self.recent_samples.add(content)
        member = member_of(sample, content)
        member.busy = self._take_busy_spans()  # The next report may come after the run has ended.
        return member

    def _take_busy_spans(self) -> list[list[Span]]:
        replicas = self._replica_pool.replicas if self._replica_pool else ()
        return [replica.busy.take() for replica in replicas]

    async def finish_own(
        self, heading: GroupHeading, keys: Sequence[str], pickled_request: bytes
    ) -> FinishedGroup | None:
        """Finish a group, unless this worker lacks one of the samples with these keys."""
        samples = self.recent_samples.take(keys)
        return await self.finish(heading, samples, pickled_request) if samples else None

    async def finish(
        self, heading: GroupHeading, samples: Sequence[bytes], pickled_request: bytes
    ) -> FinishedGroup:
        """Finish a group from its pickled samples, which any workers may have played."""
        return finish_group(heading, [*map(pickle.loads, samples)], _request(pickled_request))

    # The methods below serve episodes that the service drives one step at a time. The service
    # chooses the name of each environment instance.

    async def open(
        self, name: str, env: str, split: str, task: Task, seed: int, calls: RecordedCalls | None
    ) -> tuple[list[Message], RecordedCalls]:
        """Return the first observation, and the service calls that a replay takes as `calls`."""
        self._episodes.claim(self._envs[env], 1)
        instance, opening = await self._envs[env].open(split, task, seed, calls)
        await self._register(name, instance)
        return opening, last_calls(instance)

    async def step(
        self, name: str, action: Action, budget: StepBudget | None, calls: RecordedCalls | None
    ) -> tuple[Step, str, float, RecordedCalls]:
        """Return the step, the digest of the state after it, its seconds and its service calls."""
        # Each call runs in its own task, so no other step sees this budget.
        step_budget.set(budget)
        replayed_calls.set(calls)
        instance = self._instances[name]
        step = await instance.step(action)
        return step, instance.digest(), budget.used if budget else 0.0, last_calls(instance)

    async def score(self, name: str) -> dict[str, float]:
        return await self._instances[name].score()

    async def fork(self, name: str, env: str, twin: str) -> None:
        self._episodes.claim(self._envs[env], 1)
        await self._register(twin, await self._instances[name].fork())

    async def close(self, name: str) -> None:
        await self.cancel(name)  # The call that creates this instance may still be running.
        if instance := self._instances.pop(name, None):
            await instance.close()

    async def _register(self, name: str, instance: EnvInstance) -> None:
        """Register an instance, and close it at once if the service has already closed its name."""
        self._instances[name] = instance
        if name in self._cancelled:
            with contextlib.suppress(GymError):
                await self.close(name)

    async def _sampler(self, job: Job, request: RunRequest) -> Sampler:
        """Return the run's sampler, and give it this worker's share of the request rate."""
        uses_model = request.plan.policy == "model"
        if uses_model and not self._hosted:
            await self._has_replica_pool.wait()
        if job.run_id not in self._samplers:
            engine = (self._hosted or self._replica_pool) if uses_model else None
            settings, agent = request.sampling, self._agents.get(request.plan.agent or "")
            sampler = Sampler(settings, self._episodes, engine, self._process_reward, agent)
            self._samplers = dict([*self._samplers.items(), (job.run_id, sampler)][-MAX_RUNS:])
        rate = request.sampling.group.request_rate
        if (rate_limiter := self._samplers[job.run_id].rate_limiter) and rate:
            rate_limiter.per_second = rate / job.workers
        return self._samplers[job.run_id]


@functools.lru_cache(MAX_RUNS)
def _request(pickled: bytes) -> RunRequest:
    """Unpickle a run's request once, since every job of the run carries it."""
    request: RunRequest = pickle.loads(pickled)
    return request


class _LogBuffer(logging.Handler):
    """This handler buffers log records until a report carries them to the service."""

    def __init__(self, lines: deque[dict[str, Any]]) -> None:
        super().__init__()
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        kept = {"name": record.name, "levelno": record.levelno, "levelname": record.levelname}
        fields = {"created": record.created, "fields": log_context.fields_of(record)}
        self._lines.append({**kept, **fields, "msg": self.format(record)})
