"""Keeps a replica in service: finds its server, watches it, and restarts it if it is embedded."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from forkgym.engines.http_connection import Connection, ServedModel
from forkgym.engines.protocol import EngineError
from forkgym.engines.replica import Replica
from forkgym.errors import GymError
from forkgym_servers.model.engine_process import Launcher

logger = logging.getLogger("forkgym")

CHECK_SECONDS = 1.0
FAILED_CHECKS = 3
FRUITLESS_RESTARTS = 3

Admit = Callable[[Replica, Connection, list[ServedModel]], Awaitable[None]]
Check = Callable[[], Awaitable[None]]


async def wait_for_models(server: Connection, patience: float) -> list[ServedModel]:
    """Return the server's models, retrying for up to `patience` seconds while it starts."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return await server.models()
        except EngineError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.2)


async def supervise_remote(
    replica: Replica, server: Connection, admit: Admit, check: Check
) -> None:
    """Watch an external server, and admit it again each time that it comes back."""
    pause, replica.starting = CHECK_SECONDS, True
    while True:
        try:
            await admit(replica, server, await server.models())
            pause = CHECK_SECONDS / 16 if replica.up else pause
            logger.warning("%s", why := await _watch(replica, check))
        except GymError as error:
            why = str(error)
        replica.mark_down(why, for_good=True)
        await asyncio.sleep(pause)
        pause = min(2 * pause, CHECK_SECONDS)


@dataclass
class EmbeddedSupervisor:
    """This supervises an engine whose process the service starts."""

    kind: str
    name: str
    launcher: Launcher
    start_timeout: float
    may_start: asyncio.Event
    """This is clear while the engines sleep, since a trainer may be using their GPUs' memory."""

    async def supervise(self, replica: Replica, admit: Admit) -> GymError:
        """Restart the engine whenever it dies, and return the cause once that is futile.

        It is futile if the engine never loaded, or if several restarts in a row served no turn.
        """
        fruitless = 0
        while True:
            turns = replica.finished_turns
            what = await self._run_once(replica, admit)
            why = f"The {self.kind} engine {what}. {self.launcher.crash_log()}".strip()
            fruitless = 0 if replica.finished_turns > turns else fruitless + 1
            if (
                not (replica.start_count or self.launcher.node_lost)
                or fruitless > FRUITLESS_RESTARTS
            ):
                replica.mark_down(why, for_good=True)
                return GymError(why)
            replica.mark_down(why)
            logger.warning("%s\nStarting it again.", why)
            await self.may_start.wait()

    async def _run_once(self, replica: Replica, admit: Admit) -> str:
        """Run the engine's process once, and return how it ended."""
        async with contextlib.AsyncExitStack() as cleanup:
            try:
                engine = await cleanup.enter_async_context(self.launcher.launched())
            except GymError as error:
                return f"could not start ({error})"
            replica.before_load, replica.starting = engine.before_load, True
            ended = asyncio.ensure_future(engine.ended())
            serving = asyncio.create_task(self._serve(replica, engine.server, admit))
            cleanup.callback(ended.cancel)
            cleanup.push_async_callback(asyncio.wait, [serving])
            cleanup.callback(serving.cancel)
            await asyncio.wait([ended, serving], return_when=asyncio.FIRST_COMPLETED)
            what = "died" if replica.start_count else f"could not load {self.name}"
            replica.mark_down(f"The {self.kind} engine is being restarted.")
            if serving.done():
                await asyncio.wait([ended], timeout=CHECK_SECONDS)
            return f"{what} ({ended.result() if ended.done() else serving.result()})"

    async def _serve(self, replica: Replica, server: Connection, admit: Admit) -> str:
        try:
            models = await wait_for_models(server, self.start_timeout)
        except EngineError:
            return f"not ready after {self.start_timeout:g} s, which is --engine-start-timeout"
        await admit(replica, server, models)
        return await _watch(replica, replica.backend.check_health)


async def _watch(replica: Replica, check: Check) -> str:
    """Wait until the server is gone, and return the reason."""
    failures = 0
    while replica.up:
        try:
            async with replica.while_up():
                await asyncio.sleep(CHECK_SECONDS)
                await check()
            failures = 0
        except EngineError as error:
            if (failures := failures + 1) == FAILED_CHECKS:
                return str(error)
    return replica.trouble or ""
