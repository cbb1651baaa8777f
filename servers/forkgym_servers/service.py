"""Wires a service together: it builds the parts, and starts and stops them in order."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from forkgym.agents.outside_agent_recording import Recording
from forkgym.analysis.evaluation_figures import evaluation_figures
from forkgym.analysis.saved_groups import SavedGroups
from forkgym.engines.protocol import TrainerWanted
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.episodes.served_environment_by_name import environment_named
from forkgym.errors import GymError, Unavailable
from forkgym.runs.evaluation_requests import EvaluationRequests
from forkgym.runs.manager import RunManager
from forkgym.runs.model_protocol import HostedPolicy
from forkgym.runs.sampler_factory import SamplerFactory
from forkgym.runs.weight_update_holds import WeightHolds
from forkgym.sampling.sampler import OutsideAgent
from forkgym.storage.sqlite_store import Store
from forkgym_servers import setup_from_settings
from forkgym_servers.model.served_model import Model
from forkgym_servers.run_request_builder import evaluation_request, run_request
from forkgym_servers.settings import Settings
from forkgym_servers.trackers.run_tracking import RunTracking

if TYPE_CHECKING:
    from forkgym_servers.cluster.cluster import Cluster

log = logging.getLogger("forkgym")

TIDY_SECONDS = 1.0
CLOSE_SECONDS = 5.0
QUIET_SHARE = 0.2  # A client that is silent for this share of drain_timeout counts as gone.


class Service:
    """Holds the environments, the model, the live episodes and the runs of one service.

    With `resumes_runs` off, runs that a restart interrupted stay paused.
    """

    runs: RunManager
    weight_holds: WeightHolds
    evaluation_requests: EvaluationRequests

    def __init__(
        self,
        specs: Sequence[str],
        settings: Settings,
        *,
        resumes_runs: bool = True,
        cluster: Cluster | None = None,
    ) -> None:
        self._resumes_runs, self.cluster = resumes_runs, cluster
        self._tracking = RunTracking(settings.trackers, settings.runtime.state_dir)
        self.envs = setup_from_settings.load_environments(specs, settings)
        self.settings = setup_from_settings.with_own_agents(settings, self.envs)
        if cluster:
            cluster.move_to_workers(self.envs)
        self.model, self.hosted = None, setup_from_settings.hosted_model(settings.inference)
        if not (self.hosted or settings.inference.no_model):
            self.model = setup_from_settings.model(settings, cluster)
        self.process_reward = setup_from_settings.process_reward(settings.scorer)
        files = [*map(str, settings.successes.success_files)]
        self._success_files = SavedGroups(files, settings.runtime.state_dir) if files else None
        self.pool = EpisodeRegistry(settings.runtime)
        self.recordings: WeakKeyDictionary[LiveEpisode, Recording] = WeakKeyDictionary()
        self._starting: list[asyncio.Task[None]] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the service. The environments and the model get ready in the background."""
        setup_from_settings.allow_open_files()
        async with contextlib.AsyncExitStack() as stack:
            store = stack.enter_context(contextlib.closing(Store(self.settings.runtime.state_dir)))
            agents: Mapping[str, OutsideAgent | None]
            if self.cluster:
                agents = dict.fromkeys(self.settings.outside_agents())
            else:
                loading = setup_from_settings.outside_agents(self.settings, self.pool)
                agents = await stack.enter_async_context(loading)
            for env in self.envs.values():
                stack.push_async_callback(env.stop)
                self._starting.append(env.start(self.settings.plan.split))
            if self.model:
                stack.push_async_callback(self.model.stop)
                await self.model.start()
            if self.hosted:
                stack.push_async_callback(self.hosted.close)
            if self.process_reward:
                stack.push_async_callback(self.process_reward.close)
            policy = HostedPolicy(self.hosted) if self.hosted else self.model
            teachers = await stack.enter_async_context(
                setup_from_settings.teachers(self.settings, self.envs)
            )
            samplers = SamplerFactory(
                self.pool, self.process_reward, self.cluster, agents, teachers
            )
            self.runs = RunManager(
                store, self.envs, policy, samplers, evaluation_figures, self._success_files
            )
            self.weight_holds = WeightHolds(self.runs, policy)
            self.evaluation_requests = EvaluationRequests(self.runs, policy)
            if self.cluster:
                cluster_task = asyncio.create_task(self.cluster.run(self.model, self.runs))
                stack.push_async_callback(_cancel_and_wait, cluster_task)
            stack.push_async_callback(self._close_episodes)
            if self.model:
                self.model.on_version = self.runs.note_version
            await stack.enter_async_context(self._tracking.following(self.runs))
            stack.push_async_callback(self.runs.stop)
            await self.runs.load(resume=self._resumes_runs)
            self._tracking.catch_up()
            stack.callback(asyncio.create_task(self._expire_idle_episodes()).cancel)
            yield

    async def environments_ready(self) -> None:
        """Wait until every environment has started. Raise the cause if one cannot."""
        await asyncio.gather(*map(asyncio.shield, self._starting))

    @property
    def live_episodes(self) -> int:
        return len(self.pool) + (sum(self.cluster.workers.values()) if self.cluster else 0)

    async def drain(self) -> None:
        """Take no new work, and give what is in flight `drain_timeout` to finish."""
        self.pool.draining, seconds = True, self.settings.service.drain_timeout
        log.info("Stopping. The work in flight has %g s to finish.", seconds)
        deadline, quiet = time.monotonic() + seconds, seconds * QUIET_SHARE
        while not (self.runs.drain() and self.pool.is_quiet(quiet) and not self._has_model_calls):
            if time.monotonic() > deadline:
                log.warning(
                    "Work was still in flight. Its groups are sampled again after a restart."
                )
                return
            await asyncio.sleep(0.05)

    @property
    def _has_model_calls(self) -> bool:
        return isinstance(self.model, Model) and any(
            r.calls for r in self.model.replica_pool.replicas
        )

    def trainer_wanted(self) -> TrainerWanted | None:
        """Return what the trainer must do before the model can sample again, if anything."""
        return self.model.trainer_wanted() if isinstance(self.model, Model) else None

    def env(self, name: str) -> ServedEnvironment:
        return environment_named(self.envs, name)

    async def start_run(self, given: Mapping[str, Any], idempotency_key: str | None) -> str:
        """Start a run with the given settings over the service's defaults, and return its id."""
        if self.pool.draining:
            raise Unavailable("The service is stopping, and starts no run. Try again soon.")
        request = run_request(
            given,
            self.settings,
            self.envs,
            model=self.hosted or self.model,
            has_process_reward=bool(self.process_reward),
            has_cluster=bool(self.cluster),
        )
        evaluation = evaluation_request(
            request, self.settings, self.envs, self.hosted or self.model
        )
        return await self.runs.start(request, idempotency_key, evaluation)

    async def _close_episodes(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.pool.stop(), CLOSE_SECONDS)

    async def _expire_idle_episodes(self) -> None:
        """Keep closing the episodes that have been idle too long, and let the runtimes clean up."""
        async with asyncio.TaskGroup() as closing:  # A slow close() must not hold up the rest.
            while True:
                await asyncio.sleep(min(TIDY_SECONDS, self.settings.runtime.idle_timeout / 2))
                if self.model and self.model.paused:  # Recorded agents are waiting, not idle.
                    for episode in self.recordings:
                        episode.last_used = time.monotonic()
                for episode in self.pool.expire():
                    self.recordings.pop(episode, None)
                    closing.create_task(episode.discard())
                await setup_from_settings.tidy(self.envs.values())


@contextlib.asynccontextmanager
async def service_for(
    specs: Sequence[str], settings: Settings, *, resumes_runs: bool = True
) -> AsyncIterator[Service]:
    """Yield a service that is not running yet, joined to its Ray cluster if it has one."""
    async with contextlib.AsyncExitStack() as stack:
        cluster = None
        if settings.cluster.ray:
            if not importlib.util.find_spec("ray"):
                raise GymError("--ray needs Ray. In forkgym's folder, run: pip install '.[ray]'")
            from forkgym_servers.cluster.cluster import Cluster

            cluster = await stack.enter_async_context(Cluster.joined(specs, settings))
        yield Service(specs, settings, resumes_runs=resumes_runs, cluster=cluster)


async def _cancel_and_wait(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
