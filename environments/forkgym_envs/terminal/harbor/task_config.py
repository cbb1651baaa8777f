"""Parses a Harbor task's `task.toml`, and refuses by name what forkgym cannot provide."""

from __future__ import annotations

import functools
import logging
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from forkgym import GymError

log = logging.getLogger("forkgym")

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
User = Annotated[str | None, BeforeValidator(lambda u: str(u) if type(u) is int else u)]
HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
UNSUPPORTED = {
    "steps": "a task of several steps",
    "gpus": "a GPU",
    "tpu": "a TPU",
    "mcp_servers": "MCP servers",
    "skills_dir": "a folder of skills",
    "allowed_hosts": "access to the network",
    "collect": "commands that collect artifacts",
}
IRRELEVANT = {
    *("version", "schema_version", "task", "source", "multi_step_reward_strategy"),
    *("network_mode", "allow_internet", "gpu_types", "destination", "start_interval_sec"),
}


def _megabytes(size: Any) -> Any:
    if isinstance(size, str) and (found := re.fullmatch(r"\s*([\d.]+)\s*([GMK])\s*", size.upper())):
        return int(float(found[1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[found[2]])
    return size


Megabytes = Annotated[Annotated[int, Field(gt=0)] | None, BeforeValidator(_megabytes)]


class Section(BaseModel):
    model_config = ConfigDict(extra="allow")


class HealthCheckConfig(Section):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    retries: int = 3


class EnvironmentConfig(Section):
    docker_image: str | None = None
    os: str = "linux"
    build_timeout_sec: Seconds = 600
    cpus: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    memory_mb: Megabytes = None
    storage_mb: Megabytes = None
    memory: Megabytes = None
    storage: Megabytes = None
    workdir: str | None = None
    env: dict[str, str] = {}
    healthcheck: HealthCheckConfig | None = None


class AgentConfig(Section):
    timeout_sec: Seconds | None = None
    user: User = None


class VerifierConfig(Section):
    timeout_sec: Seconds = 600
    user: User = None
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentConfig | None = None


class SolutionConfig(Section):
    env: dict[str, str] = {}


class ArtifactConfig(Section):
    source: str
    exclude: list[str] = []
    service: str | None = None


class OwnMetadata(Section):
    editable: list[str] = []


class Metadata(BaseModel):
    forkgym: OwnMetadata = OwnMetadata()


class TaskConfig(Section):
    metadata: Metadata = Metadata()
    agent: AgentConfig = AgentConfig()
    verifier: VerifierConfig = VerifierConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    solution: SolutionConfig = SolutionConfig()
    artifacts: list[
        Annotated[ArtifactConfig, BeforeValidator(lambda a: {"source": a} if type(a) is str else a)]
    ] = []


def parse_config(text: str) -> TaskConfig:
    try:
        config = TaskConfig.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise GymError(f"task.toml is not valid TOML: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise GymError(f"task.toml has a bad value for {key}: {first['msg']}.") from None
    for section, key, value in _unread_keys(config, ""):
        if key in UNSUPPORTED and value:
            raise unsupported(f"{section}{key}", UNSUPPORTED[key])
        if key not in UNSUPPORTED and key not in IRRELEVANT:
            _warn_once(section + key)
    for environment in filter(None, (config.environment, config.verifier.environment)):
        if environment.os.lower() != "linux":
            raise unsupported("environment.os", f"the system {environment.os!r}")
    if config.verifier.environment_mode == "shared" and config.verifier.environment:
        raise GymError(
            'task.toml has both verifier.environment_mode = "shared" and verifier.environment. '
            "Remove one."
        )
    return config


def unsupported(key: str, what: str, file: str = "task.toml") -> GymError:
    return GymError(f"{file} asks for {what} ({key}), which forkgym does not support.")


def resolved(variables: Mapping[str, str], section: str, file: str = "task.toml") -> dict[str, str]:
    """Replace each `${NAME:-default}` by its default.

    Harbor reads NAME on the host. We do not, since a downloaded task could then show the service's
    secrets to the policy.
    """
    values = dict(variables)
    for name, value in variables.items():
        if found := HOST_VARIABLE.fullmatch(value):
            if found[2] is None:
                raise unsupported(f"{section}.{name}", f"the host's variable {found[1]}", file)
            values[name] = found[2]
    return values


def _unread_keys(section: BaseModel, prefix: str) -> Iterator[tuple[str, str, Any]]:
    yield from ((prefix, key, value) for key, value in (section.model_extra or {}).items())
    for name in type(section).model_fields:
        value = getattr(section, name)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, BaseModel):
                yield from _unread_keys(each, f"{prefix}{name}.")


@functools.cache
def _warn_once(key: str) -> None:
    log.warning(
        "A task.toml sets %r, which is not a setting that forkgym knows. It is ignored.", key
    )
