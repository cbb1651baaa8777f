"""Declares the settings that limit episodes and say where environments keep their files."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field, field_validator

from forkgym.composed_settings import SettingsPart
from forkgym.runtimes.option_flag_parsing import split_assignment


class RuntimeSettings(SettingsPart):
    """These settings say where episodes run, and how much time and memory they may use."""

    option: list[str] = Field(
        default=[],
        description="Set an option of an environment, as NAME=VALUE or ENV.NAME=VALUE. Repeat it "
        "for several options.",
    )
    cache_dir: Path = Field(
        default=Path("~/.cache/forkgym"),
        validate_default=True,
        description="Keep downloads and the environments' virtual environments in this folder. "
        "Several services can share it.",
    )
    state_dir: Path = Field(
        default=Path(".forkgym"),
        validate_default=True,
        description="Keep stored runs and the model's log in this folder.",
    )
    container_dir: Path = Field(
        default=Path("/var/tmp"),
        description="Keep the files that containers change below this folder, on a local disk.",
    )
    max_episodes: int = Field(
        default=4096,
        ge=1,
        description="Allow this many live episodes at once, including those of runs. Beyond that, "
        "a client gets a 429 and a run waits.",
    )
    min_free_memory: int = Field(
        default=1024,
        ge=0,
        description="Start a process for a new episode only while this many MB of memory stay "
        "free, both on the machine and within any Docker or cgroup limit on the service.",
    )
    max_templates: int = Field(
        default=16,
        ge=0,
        description="Keep the loaded state of this many idle tasks in memory, each in a process, "
        "so that their next episodes start quickly.",
    )
    idle_timeout: float = Field(
        default=3600,
        gt=0,
        description="Drop a client's episode, or an idle task's loaded state, after this many "
        "seconds without a call.",
    )
    code_timeout: float = Field(
        default=100, gt=0, description="Let one step of a sandboxed episode use this many seconds."
    )
    code_memory: int = Field(
        default=1024,
        ge=32,
        description="Let a sandboxed episode allocate this many MB of address space beyond what "
        "it starts with.",
    )
    grade_timeout: float = Field(
        default=300,
        gt=0,
        description="Let the scoring of a sandboxed episode use this many seconds.",
    )
    backend_workers: int | None = Field(
        default=None,
        ge=1,
        description="Run an environment's backend, its trusted code outside the sandbox, in this "
        "many worker processes. By default there is one for each core, up to eight.",
    )
    env_timeout: float = Field(
        default=3600,
        gt=0,
        description="Allow this many seconds for any call into an environment that has no limit "
        "of its own.",
    )
    require_sandbox: bool = Field(
        default=False, description="Refuse to start if the kernel lacks a part of the sandbox."
    )
    side_python: str | None = Field(
        default=None,
        description="Build the environments' virtual environments with this Python. By default, "
        "the service's own Python is used.",
    )

    @field_validator("cache_dir", "state_dir", "container_dir")
    @classmethod
    def _make_absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("option")
    @classmethod
    def _check_assignments(cls, assignments: list[str]) -> list[str]:
        for assignment in assignments:
            split_assignment(assignment)
        return assignments
