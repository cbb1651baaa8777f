"""The service's model: loaded in the background, watched, and stopped with the service."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Literal

from forkgym.errors import GymError, Unavailable
from forkgym.hosting.program import Program
from forkgym.policy.engine import EngineError, StreamingEngine
from forkgym.policy.hub import TOKENIZER_FILES
from forkgym.policy.tokenizer import Tokenizer
from forkgym.policy.vllm import ServedModel, VllmEngine, VllmServer
from forkgym_servers.model import commands, machine
from forkgym_servers.model.download import MODEL_FILES, download
from forkgym_servers.model.settings import ModelSettings

logger = logging.getLogger("forkgym")

GPU_MODEL = "Qwen/Qwen3-8B"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

READY_TIMEOUT = 3600.0
ENGINE_START_TIMEOUT = 1800.0
REMOTE_TIMEOUT = 10.0

PROBLEM = re.compile(r"(?:Error|Exception|error): ")


class Model:
    """A model in a process that we start, or on a vLLM that is already running.

    `cache_dir` is for a cache folder that the user chose, and stands in for GYM_CACHE_DIR.
    """

    def __init__(
        self, settings: ModelSettings, log_dir: Path, *, cache_dir: Path | None = None
    ) -> None:
        _check(settings)
        self._settings = settings
        self._kind = "vllm" if settings.model_url else machine.choose_engine(settings.engine)
        self._gpu = not settings.model_url and machine.runs_on_gpu(self._kind)
        self.name = settings.model or settings.model_url or (GPU_MODEL if self._gpu else CPU_MODEL)
        self.status: Literal["loading", "ready", "failed"] = "loading"
        self.error: str | None = None
        self._log = log_dir / f"model-{os.getpid()}.log"
        self._download = functools.partial(download, log=self._log, cache_dir=cache_dir)
        self._engine: StreamingEngine | None = None
        self._settled = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Begin to load, and return at once."""
        self._task = self._task or asyncio.create_task(self._run())

    async def engine(self) -> StreamingEngine:
        """The engine, as soon as it is ready."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(READY_TIMEOUT):
                await self._settled.wait()
        if self._engine is None:
            raise Unavailable(self.error or f"{self.name} is still loading. See {self._log}.")
        return self._engine

    async def stop(self) -> None:
        """End the download or the engine, and wait until its processes are gone."""
        if self._task is not None:
            if self.status != "failed" and not self._task.cancelling():  # Else it is cleaning up.
                self._task.cancel()
            await asyncio.wait([self._task])
        self._fail(self.error or "The model was stopped with the service.")

    async def _run(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            try:
                self._log.parent.mkdir(parents=True, exist_ok=True)
                self._log.write_bytes(b"")  # Containers reuse pids, and old errors would mislead.
                scratch = Path(cleanup.enter_context(_private_folder()))
                if url := self._settings.model_url:
                    await self._use_remote(url, scratch, cleanup)
                else:
                    await self._run_embedded(scratch, cleanup)
            except Exception as error:
                expected = isinstance(error, GymError)
                self._fail(str(error) if expected else f"{self.name} did not load: {error!r}")
                logger.error("%s", self.error, exc_info=not expected)

    async def _run_embedded(self, scratch: Path, cleanup: contextlib.AsyncExitStack) -> None:
        self._announce()
        began = time.monotonic()
        folder = await self._download(self.name, MODEL_FILES, scratch=scratch)
        tokenizer = await asyncio.to_thread(Tokenizer.load, folder)
        socket = scratch / "engine.sock"
        command = commands.engine_command(
            self._kind,
            gpu=self._gpu,
            folder=folder,
            name=self.name,
            socket=socket,
            max_model_len=self._settings.max_model_len,
            vllm_args=self._settings.vllm_args,
        )
        environment = commands.engine_environment(self._kind, gpu=self._gpu)
        with self._log.open("ab") as output:
            program = await Program.start(command, env=environment, output=output)
        cleanup.push_async_callback(program.stop)
        server = VllmServer("http://localhost", socket=socket)
        cleanup.push_async_callback(server.close)

        ended = asyncio.create_task(program.wait())
        listing = asyncio.create_task(_models(server, ENGINE_START_TIMEOUT))
        cleanup.callback(ended.cancel)
        cleanup.callback(listing.cancel)
        await asyncio.wait([ended, listing], return_when=asyncio.FIRST_COMPLETED)
        if ended.done():
            raise self._failure(f"could not load {self.name} ({_cause(ended.result())})")
        if listing.exception():
            raise self._failure(f"was not ready after {ENGINE_START_TIMEOUT:.0f} s")
        self._ready(server, listing.result()[0], tokenizer)
        logger.info("%s is ready, after %.0f s.", self.name, time.monotonic() - began)
        raise self._failure(f"died ({_cause(await ended)}), so restart the service")

    async def _use_remote(
        self, url: str, scratch: Path, cleanup: contextlib.AsyncExitStack
    ) -> None:
        server = VllmServer(url)
        cleanup.push_async_callback(server.close)
        models = await _models(server, REMOTE_TIMEOUT)
        served = next((model for model in models if model.name == self._settings.model), models[0])
        source = self._settings.model or served.root
        try:
            folder = await self._download(source, TOKENIZER_FILES, scratch=scratch)
            tokenizer = await asyncio.to_thread(Tokenizer.load, folder)
        except GymError as error:
            raise GymError(
                f"Name the tokenizer of {served.name} at {url} with --model. {error}"
            ) from error
        self._ready(server, served, tokenizer)
        logger.info(
            "Using %s at %s. Its logprobs ignore temperature, top_p and top_k unless it runs with "
            "--logprobs-mode processed_logprobs.",
            *(served.name, url),
        )
        await asyncio.Future()

    def _announce(self) -> None:
        where = "GPU" if self._gpu else "CPU"
        logger.info(
            "Loading %s with %s on the %s. Log: %s", self.name, self._kind, where, self._log
        )
        if self._settings.model is None and not self._gpu:
            logger.info("This small model only shows the plumbing. Choose another with --model.")
        if self._settings.vllm_args and self._kind != "vllm":
            logger.info("vllm_args are not used, because the engine is %s.", self._kind)

    def _ready(self, server: VllmServer, served: ServedModel, tokenizer: Tokenizer) -> None:
        limits = [limit for limit in (served.max_model_len, self._settings.max_model_len) if limit]
        if not limits:
            raise GymError(f"{server.label} does not state its context. Give --max-model-len.")
        self._engine = VllmEngine(
            server,
            model=served.name,
            tokenizer=tokenizer,
            max_model_len=min(limits),
            exact_logprobs=not self._settings.model_url,
        )
        self.name, self.status = served.name, "ready"
        self._settled.set()

    def _fail(self, message: str) -> None:
        self._engine, self.status, self.error = None, "failed", message
        self._settled.set()

    def _failure(self, what: str) -> GymError:
        lines = "".join(f"\n  {line}" for line in _problems(self._log))
        return GymError(f"The {self._kind} engine {what}. Its log is {self._log}{lines}")


def _check(settings: ModelSettings) -> None:
    commands.check_vllm_args(settings.vllm_args)
    if url := settings.model_url:
        if not url.startswith(("http://", "https://")):
            raise GymError(f"--model-url must start with http:// or https://, and is {url!r}.")
        if settings.engine == "transformers":
            raise GymError("--model-url names a running vLLM. Drop it or --engine transformers.")
        if settings.vllm_args:
            raise GymError("vllm_args cannot change a running vLLM. Drop them or --model-url.")


async def _models(server: VllmServer, patience: float) -> list[ServedModel]:
    deadline = time.monotonic() + patience
    while True:
        try:
            return await server.models()
        except EngineError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.2)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """A socket's path may be at most 107 bytes long, which rules out a deep TMPDIR."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="forkgym-", dir=parent, ignore_cleanup_errors=True)


def _cause(code: int) -> str:
    if code == -9:
        return "killed, perhaps for lack of memory"
    return f"signal {-code}" if code < 0 else f"exit code {code}"


def _problems(log: Path) -> list[str]:
    """The last errors in a log, or else its last lines. vLLM names the cause before the effect."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 65536, 0))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines()]
    chosen = [line for line in lines if PROBLEM.search(line)] or [line for line in lines if line]
    return [line[:500] for line in dict.fromkeys(chosen)][-3:]
