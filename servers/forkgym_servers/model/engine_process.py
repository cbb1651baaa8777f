"""Launches an engine's process on this machine."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from forkgym.engines.http_connection import Connection
from forkgym.engines.replica import accept_any_folder
from forkgym.runtimes.supervision.supervised_process import SupervisedProcess
from forkgym_servers.model import engine_commands, hardware
from forkgym_servers.model.crash_log import crash_cause_in


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """This describes the engine that every replica runs."""

    kind: str
    name: str
    folder: Path
    cache_dir: Path | None
    max_model_len: int | None
    vllm_args: Mapping[str, Any]
    routed_experts: bool


class Launched(NamedTuple):
    """This is a handle on an engine that has been launched."""

    server: Connection
    ended: Callable[[], Awaitable[str]]
    """Calling this waits until the process exits, and returns the reason."""
    before_load: Callable[[str], Awaitable[None]] = accept_any_folder


class Launcher(Protocol):
    """A launcher starts one replica's engine, on this machine or on a cluster's node."""

    node_lost: bool
    """This is true if the engine last died with its machine, which says nothing about the model."""

    def launched(self) -> contextlib.AbstractAsyncContextManager[Launched]:
        """Start the engine, and stop it when the context exits."""
        ...

    def crash_log(self) -> str:
        """Return what the engine's log says about its last exit."""
        ...


@dataclass
class LocalEngine:
    """This launcher runs the engine as a subprocess that listens on a unix socket."""

    spec: EngineSpec
    socket: Path
    log: Path
    devices: str | None = None
    node_lost: bool = False
    _log_start: int = 0  # This is the offset in the log at which the latest launch began.

    @contextlib.asynccontextmanager
    async def launched(self) -> AsyncIterator[Launched]:
        spec, gpu = self.spec, hardware.runs_on_gpu(self.spec.kind)
        command = engine_commands.engine_command(
            spec.kind,
            gpu=gpu,
            folder=spec.folder,
            name=spec.name,
            socket=self.socket,
            max_model_len=spec.max_model_len,
            vllm_args=spec.vllm_args,
            routed_experts=spec.routed_experts,
        )
        environment = engine_commands.engine_environment(spec.kind, command, gpu=gpu)
        # vLLM's own sockets have names of 36 characters, and would otherwise go in TMPDIR.
        environment.setdefault("VLLM_RPC_BASE_PATH", str(self.socket.parent))
        if self.devices:
            environment["CUDA_VISIBLE_DEVICES"] = self.devices
        self.socket.unlink(missing_ok=True)
        with self.log.open("ab") as output:
            self._log_start = output.tell()
            process = await SupervisedProcess.start(command, env=environment, output=output)

        async def ended() -> str:
            return _describe_exit(await process.wait())

        server = Connection("http://localhost", socket=self.socket)
        try:
            yield Launched(server, ended)
        finally:
            try:
                await server.close()
            finally:
                await process.stop()

    def crash_log(self) -> str:
        return crash_cause_in(self.log, self._log_start)


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """Create a folder for sockets, avoiding a TMPDIR too deep for their limit of 107 bytes."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 50 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="forkgym-", dir=parent, ignore_cleanup_errors=True)


def _describe_exit(code: int) -> str:
    if code == -9:
        return "killed, perhaps for lack of memory"
    return f"signal {-code}" if code < 0 else f"exit code {code}"
