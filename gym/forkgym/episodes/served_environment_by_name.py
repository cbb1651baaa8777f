"""Finds one of a service's environments by its name."""

from __future__ import annotations

from collections.abc import Mapping

from forkgym.episodes.served_environment import ServedEnvironment
from forkgym.errors import NotFound, suggest

Environments = Mapping[str, ServedEnvironment]


def environment_named(envs: Environments, name: str) -> ServedEnvironment:
    """Return the environment, or raise `NotFound` with the closest name as a hint."""
    if name not in envs:
        raise NotFound(
            f"This service has no environment {name!r:.60}. {suggest(name, envs)}",
            code="unknown_environment",
        )
    return envs[name]
