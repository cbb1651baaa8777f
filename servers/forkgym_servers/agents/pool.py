"""Holds the outside agents of one process, and lets them play the episodes of runs."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from forkgym.agents.outside_agent_rollout import AgentExit, OutsideRollout
from forkgym.agents.protocol import AgentSetup
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.records import Rollout
from forkgym_servers.agents.function_and_command_agents import Command, Function, Kind
from forkgym_servers.agents.gateway import Gateway
from forkgym_servers.agents.launcher import Launcher
from forkgym_servers.http_server import listen, serving_app
from forkgym_servers.settings import HttpSettings, Settings

FOLDER_PREFIX = "forkgym-agents-"


class AgentPool:
    """Has a fork server for each of the service's agents, and one gateway for them all."""

    def __init__(self, settings: Settings, gateway: Gateway, folders: Path) -> None:
        self._gateway, self._settings = gateway, settings.outside_agents()
        self._agents: dict[str, tuple[Kind, Launcher]] = {}
        for name, own in self._settings.items():
            kind = Function(own) if own.function else Command(name, own, folders)
            timeout = settings.runtime.env_timeout
            self._agents[name] = kind, Launcher(name, own.function, kind.shared_variables, timeout)

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls, settings: Settings, registry: EpisodeRegistry
    ) -> AsyncIterator[AgentPool]:
        """Load every agent, or raise if one cannot be. None outlives the block."""
        async with contextlib.AsyncExitStack() as stack:
            gateway = Gateway(settings, registry)
            pool = cls(settings, gateway, stack.enter_context(_folder_for_commands()))
            port = stack.enter_context(listen(HttpSettings(port=0)))
            gateway.url = await stack.enter_async_context(serving_app(gateway, port, settings))
            launchers = [launcher for _, launcher in pool._agents.values()]
            for launcher in launchers:
                stack.push_async_callback(launcher.stop)
            starts = (launcher.start() for launcher in launchers)
            for error in filter(None, await asyncio.gather(*starts, return_exceptions=True)):
                raise error
            yield pool

    async def play(self, name: str, episode: LiveEpisode, setup: AgentSetup) -> Rollout:
        """Let the agent called `name` play `episode`, and return the scored rollout."""
        kind, launcher = self._agents[name]
        rollout = OutsideRollout(name, episode, setup)
        reply_tool = self._settings[name].reply_tool
        async with self._gateway.opened_to(rollout, episode, rollout.engine, reply_tool) as access:

            async def agent(stop: asyncio.Future[None]) -> AgentExit:
                return kind.exit(rollout, await launcher.run(kind.job(rollout, access), stop))

            return await rollout.run(agent)


@contextlib.contextmanager
def _folder_for_commands() -> Iterator[Path]:
    """Yield a temporary folder, and first remove any that a killed service has left.

    A folder is locked while its service lives, and is empty until it has been locked.
    """
    for old in Path(tempfile.gettempdir()).glob(f"{FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):
            if old.lstat().st_uid == os.getuid() and any(old.iterdir()):
                with _locked(old):
                    shutil.rmtree(old)
    made = tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX, ignore_cleanup_errors=True)
    with made as folder, _locked(Path(folder)):
        Path(folder, "in_use").touch()
        yield Path(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
