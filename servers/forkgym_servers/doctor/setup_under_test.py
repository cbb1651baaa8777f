"""Holds what the checks share: the user's settings, and whatever earlier checks have started."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import SecretStr

from forkgym.checking.environment_under_test import NotApplicable
from forkgym.engines.replica import Replica
from forkgym.environment import Task
from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.runtimes.protocol import References
from forkgym_servers.doctor import nvidia_smi
from forkgym_servers.model.served_model import Model
from forkgym_servers.settings import Settings

if TYPE_CHECKING:
    from forkgym_servers.cluster.cluster import Cluster

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Options:
    """These are the command's own flags."""

    skip: Sequence[str] = ()
    tasks: int = 3
    check_timeout: float | None = None
    disturb_servers: bool = False
    shared_dir: Path | None = None
    keep_logs: Path | None = None


class StartedEnvironment(NamedTuple):
    """This is an environment that could start, with one of its tasks."""

    env: ServedEnvironment
    split: str
    task: Task
    references: References


@dataclass
class SetupUnderTest:
    """`settings` are the user's own. `scratch` is a folder that is removed at the end."""

    specs: Sequence[str]
    settings: Settings
    options: Options
    scratch: Path
    cleanup: contextlib.AsyncExitStack
    is_ray_node: bool = False

    # The checks fill in these fields.
    failed: set[str] = field(default_factory=set)
    started: dict[str, StartedEnvironment] = field(default_factory=dict)
    cluster: Cluster | None = None
    model: Model | None = None
    url: str | None = None
    """The private service listens here."""
    gpu_memory: Callable[[], Awaitable[dict[str, int]]] = nvidia_smi.used_memory
    """This returns the MiB in use on each GPU that an engine may have, by its UUID."""
    gpu_memory_before_start: dict[str, int] = field(default_factory=dict)
    rollout_tokens: int = 0
    concurrency: int | None = None

    @cached_property
    def private(self) -> Settings:
        """Return the settings for what the checks start, which share no port or state folder.

        An incomplete sandbox has a line of its own, and must not stop the other checks.
        """
        return self.settings.replace(
            host="127.0.0.1",
            port=0,
            api_key=SecretStr(secrets.token_hex(16)),
            state_dir=self.scratch / "state",
            require_sandbox=False,
            tracker=[],  # The checks' runs are not the user's.
        )

    @property
    def api_key(self) -> str:
        assert self.private.http.api_key
        return self.private.http.api_key.get_secret_value()

    @property
    def uses_running_servers(self) -> bool:
        return bool(self.settings.inference.model_url)

    @property
    def starts_engines(self) -> bool:
        return not (self.settings.inference.no_model or self.uses_running_servers)

    def require_local_engines(self) -> None:
        if not self.starts_engines:
            raise NotApplicable("The service starts no engine.")
        if self.settings.cluster.ray and not self.is_ray_node:
            raise NotApplicable("The engines run on Ray's nodes, which have their own lines.")

    def require_tokens(self) -> None:
        if self.settings.inference.no_model:
            raise NotApplicable("The service has no model.")
        if self.settings.inference.engine == "openai":
            raise NotApplicable("A hosted model gives no tokens, and each request costs money.")

    def require_own_engines(self) -> None:
        if self.uses_running_servers and not self.options.disturb_servers:
            raise NotApplicable(
                "A training run may be using the servers at --model-url. If none is, pass "
                "--disturb-servers."
            )

    def loaded_model(self) -> Model:
        """Return the model, whose tokenizer is loaded although no replica may have started."""
        self.require_tokens()
        if self.model is None:
            raise NotApplicable("It needs model to pass.")
        return self.model

    async def serving(self) -> tuple[Model, dict[int, Replica]]:
        """Return the model and its serving replicas by number, once none of them is starting."""
        model = self.loaded_model()
        replicas = model.replica_pool.replicas
        for number, replica in enumerate(replicas):
            if f"replica {number}" not in self.failed:
                await self.settled(replica)
        found = {
            number: replica
            for number, replica in enumerate(replicas)
            if replica.serving and f"replica {number}" not in self.failed
        }
        if not found:
            raise NotApplicable("No replica is serving.")
        return model, found

    async def settled(self, replica: Replica) -> None:
        """Wait until a replica serves, or will not serve without help."""
        model = self.loaded_model()
        while not (replica.serving or replica.unanswered_since or model.error):
            if replica.up and not (await model.weights()).lock.locked():
                return
            await asyncio.sleep(POLL_SECONDS)
