"""Defines the limits that a container's commands run under, and what a command returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from forkgym.errors import BadRequest


@dataclass(frozen=True, kw_only=True)
class ContainerLimits:
    """These limits hold for one container, and for each of its forks anew."""

    memory_mb: int = 2048
    """Beyond this much memory in all, the largest process is killed."""
    disk_mb: int = 10240
    """If the changes to the image grow beyond this, all processes are killed."""
    processes: int = 512
    """No user of the container can have more processes and threads than this."""
    output_bytes: int = 16384
    """Of a longer output, the first and the last half of this are kept."""
    seconds: float = 100
    """A command may use this much time: its own sleep, and its CPU time divided by `cpus`."""
    cpus: float = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_positive(f"ContainerLimits.{name}", value)


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    """A result says how a command ended. The code that ran controls its status and output."""

    status: int
    output: str
    """This holds the standard output and the standard error, in the order of their writing."""
    limit: Literal["time", "memory", "disk"] | None = None
    """This names the limit for which a process was killed since the last command ended."""
    omitted: int = 0
    """This many bytes were cut from the middle of the output."""
    seconds: float = 0.0
    shell_restarted: bool = False
    """The shell ended. The next one has the folder and variables from before this command."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """This holds the files from the folders that `execute` was asked to collect, by path."""


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise BadRequest(f"{name} must be a positive number, not {value!r}.")
