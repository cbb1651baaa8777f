"""Defines what a run needs from the model that it samples from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from forkgym.engines.hosted_api import HostedModel
from forkgym.engines.protocol import Engine, TrainerWanted


class Policy(Protocol):
    """Describes the service's model. Its properties are valid once `engine()` has returned."""

    @property
    def name(self) -> str: ...

    @property
    def origin(self) -> str:
        """Return the name or folder that the engines loaded the model from."""
        ...

    @property
    def former_origin(self) -> str:
        """Return what an earlier release stored as the `origin` of this same model."""
        ...

    @property
    def version(self) -> int: ...

    @property
    def paused(self) -> bool: ...

    def trainer_wanted(self) -> TrainerWanted | None:
        """Return what the trainer must do before the model can sample again, if anything."""
        ...

    async def engine(self) -> Engine | HostedModel: ...


@dataclass(frozen=True)
class HostedPolicy:
    """Presents a hosted model as a `Policy` that is always ready and is never updated."""

    model: HostedModel
    version = 0
    paused = False

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def origin(self) -> str:
        return self.model.name

    former_origin = origin

    def trainer_wanted(self) -> None:
        return None

    async def engine(self) -> HostedModel:
        return self.model
