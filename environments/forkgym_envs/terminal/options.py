"""Declares the options of the environment `terminal`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from forkgym import GymError
from forkgym_envs.terminal.swe.rows import OFFICIAL_IMAGE, image_name


@dataclass
class TerminalOptions:
    """The environment's README describes each option."""

    tools: bool = True
    command_seconds: float = 120
    output_bytes: int = 10_000
    memory_mb: int | None = None
    disk_mb: int | None = None
    rewards: list[str] = field(default_factory=list)
    main_reward: str | None = None
    editable: list[str] = field(default_factory=list)
    image_aliases: dict[str, str] = field(default_factory=dict)
    swe_image: str = OFFICIAL_IMAGE

    def check(self) -> None:
        for name in ("command_seconds", "output_bytes", "memory_mb", "disk_mb"):
            if (value := getattr(self, name)) is not None and not 0 < value < 10**9:
                raise GymError(f"The option {name} must be above 0, and below a billion.")
        if relative := next((path for path in self.editable if not path.startswith("/")), None):
            raise GymError(f"The option editable needs paths that start with /, not {relative!r}.")
        image_name(self.swe_image, {"instance_id": "a__b-1", "repo": "a/b", "version": "1"})

    def container_limits(self) -> dict[str, Any]:
        """Return the limits that replace those of every task."""
        limits = {name: getattr(self, name) for name in ("output_bytes", "memory_mb", "disk_mb")}
        return {name: value for name, value in limits.items() if value}
