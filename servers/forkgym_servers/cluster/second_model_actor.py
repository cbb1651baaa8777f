"""Sends the requests of all workers to second models, from one actor on the service's node.

So a model's limits hold for the whole cluster, the members of a group share their opening on any
nodes, and no worker needs a key.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable
from typing import Any

import ray

from forkgym.second_models.client import Completion
from forkgym.second_models.pool import LocalModelPool
from forkgym.second_models.settings import SecondModelSettings
from forkgym_servers.cluster.actor_calls import Actor, Callee, on_node
from forkgym_servers.setup_from_settings import allow_open_files

LABEL = "The actor that calls second models"


class _SecondModels(Callee):
    def __init__(self, keys: dict[str, str]) -> None:
        super().__init__()
        allow_open_files()
        os.environ.update(keys)
        self.complete = LocalModelPool().complete


def new_second_model_actor(models: Iterable[SecondModelSettings]) -> Any:
    """Start the actor on this node with the keys of `models`, and return its handle."""
    keys = {str(model.api_key_variable): model.key() for model in models if model.key()}
    node = on_node(ray.get_runtime_context().get_node_id())
    return Actor(_SecondModels, LABEL, keys, scheduling_strategy=node, max_restarts=-1).handle


class RemoteModelPool:
    """Implements `ModelPool` in a worker."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._actor = handle, Actor.of(handle, LABEL)

    async def complete(
        self, name: str, settings: SecondModelSettings, body: dict[str, Any], opening: Hashable
    ) -> Completion:
        if self._actor.lost:  # Ray starts the actor again.
            self._actor = Actor.of(self._handle, LABEL)
        completion: Completion = await self._actor.call("complete", name, settings, body, opening)
        return completion

    async def close(self) -> None:
        """Do nothing, since the actor ends with the service."""
