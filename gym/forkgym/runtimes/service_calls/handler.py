"""Defines the handler that answers an episode's service calls."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

Command = Literal["reset", "step", "reward", "grade"]


@dataclass(frozen=True)
class ServiceCall:
    """Holds one request of an environment, and says where it came from."""

    request: Any
    command: Command
    trusted: bool
    """This is false if the policy's code in a sandbox may have written the request."""
    identity: bytes
    """This hashes the request, with the number of equal ones that the command made before it."""


Handler = Callable[[ServiceCall], Awaitable[Any]]
"""Returns a JSON value. A `ToolError` only goes to the caller. Other errors fail the episode."""
