"""Carries the configuration that a process on another node needs to act as the service would."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from forkgym.data.settings import DataSettings
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym_servers.cluster.source_digest import source_digest
from forkgym_servers.settings import Settings

FORWARDED_PREFIXES = ("APPWORLD_", "HF_", "VLLM_", "NCCL_")
MACHINE_SPECIFIC = ("VLLM_HOST_IP", "NCCL_SOCKET_IFNAME")


@dataclass(frozen=True)
class WorkerConfig:
    specs: Sequence[str]
    settings: Settings
    folder: str
    variables: dict[str, str]

    @classmethod
    def of(cls, specs: Sequence[str], settings: Settings) -> WorkerConfig:
        """Build the config from this process's settings and environment variables.

        Data settings are left out, because tasks come from the service. So is the service's API
        key.
        """
        no_data = DataSettings().model_dump()
        envs = {name: own.replace(**no_data) for name, own in settings.service.envs.items()}
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(FORWARDED_PREFIXES) and name not in MACHINE_SPECIFIC
        }
        theirs = settings.replace(**no_data, envs=envs, api_key=None)
        return cls(specs, theirs, os.getcwd(), variables)

    def adopt(self) -> None:
        """Apply the variables and working directory here. The node's own variables win."""
        for name, value in self.variables.items():
            os.environ.setdefault(name, value)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        with contextlib.suppress(OSError):
            os.chdir(self.folder)


def signatures(
    envs: Mapping[str, ServedEnvironment], settings: Settings
) -> dict[str, dict[str, object]]:
    """Describe what must match on every node for the same policy to earn the same rewards."""
    found = {name: _signature(env) for name, env in envs.items()}
    for name, agent in settings.outside_agents().items():
        file = Path((agent.function or "").rpartition(":")[0]).expanduser()
        found[f"agent {name}"] = {"source": source_digest(file)}
    return found


def _signature(env: ServedEnvironment) -> dict[str, object]:
    return {
        "version of forkgym": version("forkgym"),
        "source": source_digest(Path(env.source) if env.source else None),
        "reward keys": env.reward_defaults,
        "tools": env.tools,
    }
