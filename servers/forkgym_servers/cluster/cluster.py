"""Gives the service the runtimes, engines and samplers that it uses on a Ray cluster."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import ray

from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import GymError
from forkgym.run_data.settings import RunRequest
from forkgym.runs.manager import RunManager
from forkgym_servers.cluster.engine_actor import ClusterEngine
from forkgym_servers.cluster.engine_broadcast import EngineBroadcast
from forkgym_servers.cluster.remote_runtime import ClusterRuntime
from forkgym_servers.cluster.remote_sampler import ClusterSampler
from forkgym_servers.cluster.routed_experts_store import new_experts_store
from forkgym_servers.cluster.second_model_actor import new_second_model_actor
from forkgym_servers.cluster.worker_config import WorkerConfig, signatures
from forkgym_servers.cluster.worker_pool import CHECK_SECONDS, WorkerHandle, WorkerPool
from forkgym_servers.model import hardware
from forkgym_servers.model.engine_process import EngineSpec
from forkgym_servers.model.served_model import Model
from forkgym_servers.settings import Settings

log = logging.getLogger("forkgym")

CONNECT_SECONDS = 10.0


class Cluster:
    """A `Cluster` owns the service's Ray actors, which end with the service.

    Ray must already be connected.
    """

    def __init__(self, specs: Sequence[str], settings: Settings) -> None:
        engine = settings.inference.engine
        # vLLM's GPU build needs GPU nodes, even if none has joined yet.
        expects_gpu = engine == "vllm" and not hardware.vllm_is_cpu_build()
        self.gpus = int(ray.cluster_resources().get("GPU", 0))
        self.has_gpu = expects_gpu or bool(self.gpus)
        self.routes_held = 0
        self._worker_config, self._broadcast = WorkerConfig.of(specs, settings), EngineBroadcast()
        self._worker_pool = WorkerPool(
            settings.cluster.ray_workers, self._prepare, self._broadcast.deliver
        )
        self._worker_pool.on_report = self._broadcast.record_report
        self._worker_pool.on_busy = self._broadcast.record_busy
        self._experts_store = new_experts_store()
        self._envs: Mapping[str, ServedEnvironment] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def joined(cls, specs: Sequence[str], settings: Settings) -> AsyncIterator[Cluster]:
        """Connect to the cluster that `--ray` names, and disconnect on exit."""
        address = str(settings.cluster.ray)
        await _check_reachable(address)
        _log_rays_notices()
        options = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:  # On the main thread, Ray would take over SIGTERM.
            await asyncio.to_thread(ray.init, address, **options)
        except Exception as error:
            raise GymError(
                f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())[:400]} "
                "Run this on one of its nodes, with the same versions of Ray and Python."
            ) from None
        try:
            yield cls(specs, settings)
        finally:
            await asyncio.to_thread(ray.shutdown)

    def move_to_workers(self, envs: Mapping[str, ServedEnvironment]) -> None:
        """Move these environments' episodes to the workers, by replacing each one's runtime."""
        self._envs = envs
        self._second_models = {name: env.models.settings() for name, env in envs.items()}
        asked = [model for models in self._second_models.values() for model in models.values()]
        self._second_model_actor = new_second_model_actor(asked) if asked else None
        self._signatures = signatures(envs, self._worker_config.settings)
        for name, env in envs.items():
            env.runtime = ClusterRuntime(name, env.runtime, self._worker_pool, env.volatile)

    def engine(self, spec: EngineSpec, index: int) -> ClusterEngine:
        return ClusterEngine(self._worker_config, self.has_gpu, spec, index)

    def sampler(self, run_id: str, request: RunRequest) -> ClusterSampler:
        return ClusterSampler(self._worker_pool, run_id, request)

    async def run(self, model: Model | None, runs: RunManager) -> None:
        """Run the workers, tell them about the engines, and free consumed routed experts."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._worker_pool.run())
            tasks.create_task(self._release_routed_experts(runs))
            if model:
                with contextlib.suppress(GymError):
                    await model.wait_until_loaded()
                    chosen = self._worker_config.settings.inference.model_format
                    await self._broadcast.publish(
                        model.replica_pool, model.tokenizer_folder, chosen
                    )

    @property
    def workers(self) -> dict[str, int]:
        """Return the number of episodes that each worker is running for runs."""
        return {member.label: member.report.episodes for member in self._worker_pool.members}

    def families(self) -> Iterator[tuple[str, list[Any]]]:
        """Yield each worker's label with the Prometheus metric families that it last reported."""
        for member in self._worker_pool.members:
            yield member.label, pickle.loads(member.report.families)

    async def _prepare(self, member: WorkerHandle) -> None:
        """Start a worker, and check that its environments match the service's."""
        settings = self._worker_config.settings
        splits = {name: env.split(settings.plan.split) for name, env in self._envs.items()}
        arguments = self._worker_config, splits, self._experts_store.handle
        second_models = self._second_models, self._second_model_actor
        theirs = await member.call(
            "start", *arguments, *second_models, timeout=settings.runtime.env_timeout
        )
        for name, own in self._signatures.items():
            for what, ours in own.items():
                if theirs[name][what] != ours:
                    raise GymError(
                        f"Its {name} differs in its {what} from the service's. Install the same "
                        "code on every node."
                    )

    async def _release_routed_experts(self, runs: RunManager) -> None:
        """Keep freeing the routed experts of groups that no trainer still needs."""
        while True:
            await asyncio.sleep(CHECK_SECONDS / 2)
            wanted = {
                run_state.id: set(
                    map(run_state.request.group_seed, run_state.groups_needed_in_ray())
                )
                for run_state in runs.open_runs()
                if run_state.request.delivery.routes_by_ref
            }
            if wanted or self.routes_held:
                # If the store has died, the rollouts fail and name the cause.
                with contextlib.suppress(GymError):
                    self.routes_held = await self._experts_store.call("keep_only", wanted)


def _log_rays_notices() -> None:
    """Patch Ray so that its notices, such as that of a dead node, go to the service's log.

    Ray 2 prints them in colour and over many lines, even with `log_to_driver` off, which would
    break a log of JSON lines.
    """

    def to_log(notice: Mapping[str, Any], *_: object, **__: object) -> None:
        log.warning("Ray says: %s", " ".join(" ".join(notice["lines"]).split())[:400])

    if hasattr(ray._private.worker, "print_to_stdstream"):
        vars(ray._private.worker)["print_to_stdstream"] = to_log


async def _check_reachable(address: str) -> None:
    """Fail fast on a bad address.

    Ray itself would retry for minutes or, for some addresses, start a new cluster.
    """
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise GymError(f"--ray must be HOST:PORT of a cluster's head, or auto; not {address!r}.")
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except OSError as error:
        raise GymError(
            f"Nothing answers at {address} ({error or 'timed out'}). Start Ray there with "
            "`ray start --head`, or check --ray."
        ) from None
    writer.close()
