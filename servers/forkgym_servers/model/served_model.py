"""Loads the service's model in the background, watches it, and stops it with the service."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal, Protocol

from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.http_connection import Connection, ServedModel, without_password
from forkgym.engines.protocol import StreamingEngine, TrainerWanted
from forkgym.engines.replica import Replica
from forkgym.engines.replica_pool import ReplicaPool
from forkgym.engines.sglang import SglangConnection, SglangEngine
from forkgym.engines.transformers_server import TransformersEngine
from forkgym.engines.vllm import VllmEngine
from forkgym.errors import GymError, Unavailable
from forkgym.tokens.model_files import TOKENIZER_FILES
from forkgym.tokens.tokenizer import Tokenizer
from forkgym_servers.model import hardware, parallelism, supervisor
from forkgym_servers.model.download import MODEL_FILES, download
from forkgym_servers.model.engine_process import EngineSpec, Launcher, LocalEngine, private_folder
from forkgym_servers.model.settings import ModelSettings, check_settings
from forkgym_servers.model.weights import replica_admission
from forkgym_servers.model.weights.current_weights import WeightsState
from forkgym_servers.model.weights.replica_version_checks import Evidence, RemoteEvidence
from forkgym_servers.model.weights.state_file import WeightsStateFile
from forkgym_servers.model.weights.trainer_route_forwarding import TrainerRoutes

logger = logging.getLogger("forkgym")

GPU_MODEL = "Qwen/Qwen3-8B"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CLIENTS: dict[str, type[ServerClient]] = {
    "sglang": SglangEngine,
    "transformers": TransformersEngine,
}

READY_TIMEOUT = 3600.0
REMOTE_TIMEOUT = 10.0

UNSPLIT = (
    "Replica %d did not start when split over its GPUs. %s\nStarting it without tensor "
    "parallelism, which leaves GPUs idle. To choose the split, set tensor_parallel_size."
)

Admission = Callable[[WeightsState, Replica, ServerClient, str], Awaitable[None]]


class EnginePlacer(Protocol):
    """A cluster implements this protocol to run the engines on other machines."""

    has_gpu: bool
    gpus: int
    """This many GPUs had joined the cluster when the service started."""

    def engine(self, spec: EngineSpec, index: int) -> Launcher: ...


class Model:
    """This runs a model in embedded engines, or uses external servers that already run it.

    `log_dir` is in the state folder. `cache_dir`, if the user chose one, overrides GYM_CACHE_DIR.
    With `routed_experts`, an embedded engine records the experts that each token is routed to.
    `admit` takes a server that has answered into service.
    """

    _weights: WeightsState
    tokenizer_folder: Path

    def __init__(
        self,
        settings: ModelSettings,
        log_dir: Path,
        *,
        cache_dir: Path | None = None,
        routed_experts: bool = False,
        cluster: EnginePlacer | None = None,
        admit: Admission = replica_admission.admit,
    ) -> None:
        check_settings(settings)
        self._settings, self._routed_experts = settings, routed_experts
        self._urls, self._admission = settings.model_urls(), admit
        self._cluster, self._cache_dir = cluster, cache_dir
        self._kind: str = settings.engine
        self._gpu = bool(cluster and cluster.has_gpu and not self._urls)
        if self._gpu:
            self._kind = "vllm" if self._kind == "auto" else self._kind
        elif not self._urls:
            self._kind = hardware.choose_engine(self._kind)
            self._gpu = not cluster and hardware.runs_on_gpu(self._kind)
        self._devices = hardware.share_gpus(settings.replicas if self._gpu and not cluster else 1)
        self._check_gpu_shares()
        where = without_password(settings.model_url or "")
        self.name = settings.model or where or (GPU_MODEL if self._gpu else CPU_MODEL)
        self.origin = self.name
        self.error: str | None = None
        self._log = log_dir / f"model-{os.getpid()}.log"
        self._state_file = WeightsStateFile(log_dir.parent / "weights.json")
        self._download = functools.partial(download, log=self._log, cache_dir=cache_dir)
        self.replica_pool = ReplicaPool(
            len(self._urls) or settings.replicas, settings.engine_timeout
        )
        self._began = time.monotonic()
        self._load_finished = asyncio.Event()
        self.on_version: Callable[[], None] = lambda: None
        self._task: asyncio.Task[None] | None = None

    @property
    def status(self) -> Literal["loading", "ready", "paused", "failed"]:
        """Return the status, which is "paused" while no replica is up with the current weights."""
        if self.error or not self._load_finished.is_set():
            return "failed" if self.error else "loading"
        return (
            "ready" if any(replica.serving for replica in self.replica_pool.replicas) else "paused"
        )

    @property
    def former_origin(self) -> str:
        """Return the origin in runs of earlier releases, which knew only an SGLang's alias."""
        return self.name if self._kind == "sglang" else self.origin

    @property
    def on_gpu(self) -> bool:
        """Return whether the engines are embedded and run on GPUs."""
        return self._gpu

    @property
    def version(self) -> int:
        return self.replica_pool.version

    @property
    def paused(self) -> bool:
        """Return whether calls must wait, whether for a replica, an update or the trainer."""
        return self.status == "paused" or (self.status == "ready" and not self.replica_pool.open)

    def trainer_wanted(self) -> TrainerWanted | None:
        """Return what the trainer must do before the model can sample again, if anything."""
        return self._weights.trainer_wanted() if self.paused else None

    async def start(self) -> None:
        """Start loading in the background, and return at once."""
        self._task = self._task or asyncio.create_task(self._run())

    async def wait_until_loaded(self) -> None:
        """Wait without a deadline for the first replica, or raise if loading fails."""
        await self._load_finished.wait()
        await self.engine()

    async def engine(self) -> StreamingEngine:
        """Return the engine once it has loaded, or raise `Unavailable`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(READY_TIMEOUT):
                await self._load_finished.wait()
        if self.status in ("loading", "failed"):
            raise Unavailable(self.error or f"{self.name} is still loading. See {self._log}.")
        return self.replica_pool

    async def weights(self) -> WeightsState:
        await self.engine()
        return self._weights

    async def passthrough(self) -> TrainerRoutes:
        return TrainerRoutes(await self.weights())

    async def describe(self) -> dict[str, Any]:
        """Describe the current weights, and whether each replica serves them."""
        current = (await self.weights()).current
        replicas = [{"serving": r.serving, "reason": r.trouble} for r in self.replica_pool.replicas]
        folders = {"path": None if current.pushed else current.path, "adapter": current.adapter}
        return {"version": current.version, **folders, "replicas": replicas}

    async def stop(self) -> None:
        """End the download or the engines, and wait until their processes are gone."""
        if self._task is not None:
            # In the other cases the task is already cleaning up.
            if self.status != "failed" and not self._task.cancelling():
                self._task.cancel()
            await asyncio.wait([self._task])
        self._fail(self.error or "The model was stopped with the service.")

    async def _run(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            try:
                self._log.parent.mkdir(parents=True, exist_ok=True)
                self._log.write_bytes(b"")  # Containers reuse pids, and old errors would mislead.
                scratch = Path(cleanup.enter_context(private_folder()))
                if self._urls:
                    await self._use_remote(scratch, cleanup)
                else:
                    await self._run_embedded(scratch)
            except Exception as error:
                expected = isinstance(error, GymError)
                self._fail(str(error) if expected else f"{self.name} did not load: {error!r}")
                logger.error("%s", self.error, exc_info=not expected)

    async def _run_embedded(self, scratch: Path) -> None:
        """Download the model and supervise its engines. Raise once every replica is given up."""
        self._log_loading()
        folder = await self._download(self.name, MODEL_FILES, scratch=scratch)
        await self._prepare(folder, folder, origin=str(folder), evidence=Evidence())
        spec = EngineSpec(
            kind=self._kind,
            name=self.name,
            folder=folder,
            cache_dir=self._cache_dir,
            max_model_len=self._settings.max_model_len,
            vllm_args=self._vllm_args_for(folder),
            routed_experts=self._routed_experts,
        )

        def launcher(spec: EngineSpec, index: int) -> Launcher:
            if self._cluster:
                return self._cluster.engine(spec, index)
            log = self._log.with_stem(f"{self._log.stem}-{index}") if index else self._log
            devices = self._devices[index] if self._devices else None
            return LocalEngine(spec, scratch / f"engine-{index}.sock", log, devices)

        async def supervise(spec: EngineSpec, index: int, replica: Replica) -> GymError:
            timeout, may_start = self._settings.engine_start_timeout, self._weights.may_start
            engine = supervisor.EmbeddedSupervisor(
                self._kind, self.name, launcher(spec, index), timeout, may_start
            )
            cause = await engine.supervise(replica, self._admit)
            given = self._settings.vllm_args
            # A split that we chose can fail on a quantized model's blocks, or between two GPUs.
            is_split = parallelism.gpus_used(spec.vllm_args) > parallelism.gpus_used(given)
            if is_split and not replica.start_count:
                logger.warning(UNSPLIT, index, cause)
                replica.mark_down(str(cause))
                await may_start.wait()
                return await supervise(dataclasses.replace(spec, vllm_args=given), index, replica)
            if len(self.replica_pool.replicas) > 1:
                logger.error("Giving up on replica %d. %s", index, cause)
            return cause

        async with asyncio.TaskGroup() as tasks:
            supervisors = [
                tasks.create_task(supervise(spec, *pair))
                for pair in enumerate(self.replica_pool.replicas)
            ]
        raise supervisors[0].result()

    def _check_gpu_shares(self) -> None:
        vllm_args = self._settings.vllm_args
        if not self._devices or self._kind != "vllm" or parallelism.has_own_layout(vllm_args):
            return
        if (needed := parallelism.gpus_used(vllm_args)) > self._gpus_per_replica:
            raise GymError(
                f"vllm_args give each replica {needed} GPUs, but {len(self._devices)} replicas get "
                f"{self._gpus_per_replica} each. Lower --replicas or the parallel sizes."
            )

    @property
    def _gpus_per_replica(self) -> int:
        return len(self._devices[0].split(",")) if self._devices else 1

    def _vllm_args_for(self, folder: Path) -> dict[str, Any]:
        """Return the arguments that use a replica's share of the GPUs, and report idle GPUs."""
        settings = self._settings
        share = self._gpus_per_replica if self._kind == "vllm" else 1
        vllm_args = parallelism.spread_over(share, settings.vllm_args, folder)
        if self._gpu and not parallelism.has_own_layout(vllm_args):
            each = parallelism.gpus_used(vllm_args) if self._kind == "vllm" else 1
            visible = self._cluster.gpus if self._cluster else len(hardware.visible_gpus())
            if (used := settings.replicas * each) < visible:
                advice = "To use the others, change --replicas or tensor_parallel_size."
                logger.warning("The model uses %d of the %d GPUs. %s", used, visible, advice)
        return vllm_args

    async def _use_remote(self, scratch: Path, cleanup: contextlib.AsyncExitStack) -> None:
        """Find out what the external servers serve, and watch them until cancelled."""
        secret = self._settings.model_api_key
        key = secret.get_secret_value() if secret else None
        connect = SglangConnection if self._kind == "sglang" else Connection
        servers = [connect(url, api_key=key) for url in self._urls]
        for server in servers:
            cleanup.push_async_callback(server.close)
        models = await _first_listing(servers)
        served = next((model for model in models if model.name == self._settings.model), models[0])
        self.name, self.origin = served.name, served.root
        source, folder = await self._find_tokenizer(scratch)
        # If --model only names a tokenizer, that model's size may differ from the served one's.
        files = folder if source == served.root else Path(served.root)
        evidence = RemoteEvidence(self.replica_pool, servers)
        cleanup.push_async_callback(evidence.close)
        await self._prepare(folder, files, origin=served.root, evidence=evidence)
        self._set_length(served)
        async with asyncio.TaskGroup() as tasks:
            for replica, server in zip(self.replica_pool.replicas, servers, strict=True):
                check = functools.partial(evidence.check, replica)
                tasks.create_task(supervisor.supervise_remote(replica, server, self._admit, check))

    async def _find_tokenizer(self, scratch: Path) -> tuple[str, Path]:
        """Return the model that has the external servers' tokenizer, and its folder here."""
        # An SGLang may have loaded a folder of its own machine, and serve it under the hub's name.
        reported, causes = dict.fromkeys([self.origin, self.former_origin]), []
        for source in [self._settings.model] if self._settings.model else reported:
            try:
                return source, await self._download(source, TOKENIZER_FILES, scratch=scratch)
            except GymError as error:
                causes.append(error)
        raise GymError(
            f"Name the tokenizer of {self.name} ({self.origin}) with --model. {causes[0]}"
        ) from causes[0]

    async def _prepare(
        self, tokenizer: Path, folder: Path, origin: str, evidence: Evidence
    ) -> None:
        self.replica_pool.tokenizer = await asyncio.to_thread(
            Tokenizer.load, tokenizer, model_format=self._settings.model_format
        )
        self.tokenizer_folder = tokenizer
        self._weights = WeightsState(
            self.replica_pool,
            self._state_file,
            evidence,
            name=self.name,
            folder=folder,
            origin=origin,
        )
        self._weights.on_version = lambda: self.on_version()

    async def _admit(self, replica: Replica, server: Connection, models: list[ServedModel]) -> None:
        """Check that a server has our model, and then try to take it into service."""
        served = next((model for model in models if model.name == self.name), None)
        if served is None:
            raise GymError(f"{server.label} serves {models[0].name}, and not {self.name}.")
        self._set_length(served)
        backend = CLIENTS.get(self._kind, VllmEngine)(
            server,
            model=served.name,
            tokenizer=self.replica_pool.tokenizer,
            max_model_len=self.replica_pool.max_model_len,
            exact_logprobs=not self._urls,
        )
        await self._admission(self._weights, replica, backend, served.root)
        if not self._load_finished.is_set():
            state = "is ready" if replica.serving else "answers, but does not serve yet"
            logger.info("%s %s, after %.0f s.", self.name, state, time.monotonic() - self._began)
            self._load_finished.set()

    def _set_length(self, served: ServedModel) -> None:
        """Lower the pool's context length to the shortest of any replica."""
        known = getattr(self.replica_pool, "max_model_len", self._settings.max_model_len)
        if not (limits := [limit for limit in (served.max_model_len, known) if limit]):
            raise GymError(f"{served.name} does not state its context. Give --max-model-len.")
        self.replica_pool.max_model_len = min(limits)

    def _log_loading(self) -> None:
        where = "GPU" if self._gpu else "CPU"
        logger.info(
            "Loading %s with %s on the %s. Log: %s", self.name, self._kind, where, self._log
        )
        if self._settings.model is None and not self._gpu:
            logger.info("This small model only shows the plumbing. Choose another with --model.")
        if self._settings.vllm_args and self._kind != "vllm":
            logger.info("vllm_args are not used, because the engine is %s.", self._kind)

    def _fail(self, message: str) -> None:
        self.error = message
        self.replica_pool.fail(message)
        self._load_finished.set()


async def _first_listing(servers: list[Connection]) -> list[ServedModel]:
    """Return the models of the first server that answers."""
    asking = [
        asyncio.create_task(supervisor.wait_for_models(server, REMOTE_TIMEOUT))
        for server in servers
    ]
    try:
        for answer in asyncio.as_completed(asking):
            with contextlib.suppress(GymError):
                return await answer
        return asking[0].result()
    finally:
        for task in asking:
            task.cancel()
