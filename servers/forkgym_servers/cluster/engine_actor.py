"""Runs a replica's engine on whichever node of the cluster has the GPUs for it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

import ray

from forkgym.engines.http_connection import Connection, TransientError
from forkgym.errors import GymError
from forkgym_servers.cluster.actor_calls import Actor, Callee, NodeLost
from forkgym_servers.cluster.engine_auth_proxy import open_proxy
from forkgym_servers.cluster.worker_config import WorkerConfig
from forkgym_servers.model import hardware, parallelism
from forkgym_servers.model.download import MODEL_FILES, download
from forkgym_servers.model.engine_process import EngineSpec, Launched, LocalEngine, private_folder
from forkgym_servers.model.weights import checkpoint_checks

log = logging.getLogger("forkgym")

WAIT_SECONDS = 30.0
READ_SECONDS = 300.0


class EngineActor(Callee):
    """This actor runs one engine on its node.

    Ray has set the actor's CUDA_VISIBLE_DEVICES, which the engine inherits.
    """

    async def node_address(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def start(
        self, worker_config: WorkerConfig, spec: EngineSpec, index: int
    ) -> tuple[int, str, str]:
        """Launch the engine, and return its proxy's port, the proxy's key and its GPU ids."""
        worker_config.adopt()
        hardware.choose_engine(spec.kind)
        self._cleanup = contextlib.AsyncExitStack()
        scratch = Path(self._cleanup.enter_context(private_folder()))
        file = (
            worker_config.settings.runtime.state_dir / "logs" / f"model-{os.getpid()}-{index}.log"
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        if not spec.folder.is_dir():
            await download(
                spec.name, MODEL_FILES, scratch=scratch, log=file, cache_dir=spec.cache_dir
            )
        if not spec.folder.is_dir():
            raise GymError(f"{spec.folder} is not there. Give every node the same path to it.")
        self._engine = LocalEngine(spec, scratch / "engine.sock", file)
        self._launched = await self._cleanup.enter_async_context(self._engine.launched())
        key = secrets.token_hex(24)
        self._proxy = await open_proxy(await self.node_address(), key, scratch / "engine.sock")
        return (
            self._proxy.sockets[0].getsockname()[1],
            key,
            os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        )

    async def content_digest(self, folder: str) -> str:
        """Return the digest of this node's copy of a checkpoint."""
        return await asyncio.to_thread(checkpoint_checks.content_digest, folder)

    async def ended(self) -> str:
        """Wait until the engine exits, and return the reason."""
        return await self._launched.ended()

    async def stop(self) -> str:
        """Stop the engine, and return the part of its log that could explain a crash."""
        await self._cleanup.aclose()
        return self._engine.crash_log()


class ClusterEngine:
    """The service launches a replica's engine on a remote node through this class.

    Each launch has a new port and key, so a worker with an old snapshot cannot reach new weights.
    """

    def __init__(
        self, worker_config: WorkerConfig, gpu: bool, spec: EngineSpec, index: int
    ) -> None:
        self._worker_config, self._spec, self._index = worker_config, spec, index
        self._gpus = gpu * parallelism.gpus_used(spec.vllm_args)
        self._crash_log, self.node_lost = "", False

    @contextlib.asynccontextmanager
    async def launched(self) -> AsyncIterator[Launched]:
        # Ray's default strategy packs actors together, which keeps whole GPU nodes free.
        spread = "DEFAULT" if self._gpus else "SPREAD"
        name = f"The node of replica {self._index}"
        actor = Actor(EngineActor, name, num_gpus=self._gpus, scheduling_strategy=spread)
        self._crash_log, address = "", "?"

        async def ended() -> str:
            try:
                return str(await actor.call("ended"))
            except GymError as error:
                return str(error)

        async def check_same(folder: str) -> None:
            """Refuse a stale copy on that node, which would serve under the new version."""
            ours = await asyncio.to_thread(checkpoint_checks.content_digest, folder)
            try:
                theirs = await actor.call("content_digest", folder, timeout=READ_SECONDS)
            except NodeLost as error:
                raise TransientError(str(error)) from None
            if theirs != ours:
                raise checkpoint_checks.BadWeights(
                    f"{folder} holds other weights on {address} than on the service's node. Put "
                    "it on a shared file system, or wait until it has been copied."
                )

        try:
            address = await self._wait_for_node(actor)
            port, key, gpus = await actor.call(
                "start", self._worker_config, self._spec, self._index
            )
            await check_same(str(self._spec.folder))
            log.info("Replica %d is on %s%s.", self._index, address, gpus and f", GPUs {gpus}")
            host = f"[{address}]" if ":" in address else address
            server = Connection(f"http://{host}:{port}", api_key=key)
            try:
                yield Launched(server, ended, check_same)
            finally:
                await server.close()
        finally:
            if address != "?":
                with contextlib.suppress(GymError):
                    crash_log = await actor.call("stop", timeout=WAIT_SECONDS)
                    self._crash_log = f"On {address}: {crash_log}"
            self.node_lost = bool(actor.lost)
            actor.give_up("was stopped")

    def crash_log(self) -> str:
        return self._crash_log

    async def _wait_for_node(self, actor: Actor) -> str:
        """Wait until Ray places the actor, and return its node's address.

        The wait has no limit, since nodes can join later. Calls to the model have their own
        deadlines.
        """
        warning = f"Replica {self._index} is waiting for a node with {self._gpus} free GPUs."
        reminder = asyncio.get_running_loop().call_later(WAIT_SECONDS, log.warning, warning)
        try:
            return str(await actor.call("node_address"))
        finally:
            reminder.cancel()
