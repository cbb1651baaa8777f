"""Chooses an environment's runtime by the name in its `isolation` attribute."""

from __future__ import annotations

from collections.abc import Callable

from forkgym.environment import Environment
from forkgym.errors import BadRequest
from forkgym.runtimes.container.runtime import ContainerRuntime
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.forkserver.runtime import ForkServerRuntime
from forkgym.runtimes.inprocess.runtime import InProcessRuntime
from forkgym.runtimes.protocol import Runtime
from forkgym.runtimes.settings import RuntimeSettings

RUNTIMES: dict[str, Callable[[EnvSpec, Environment, RuntimeSettings], Runtime]] = {
    "none": InProcessRuntime,
    "process": ForkServerRuntime,
    "sandbox": ForkServerRuntime,
    "container": ContainerRuntime,
}


def runtime_for(env_spec: EnvSpec, sample: Environment, settings: RuntimeSettings) -> Runtime:
    """Build the runtime. `sample` is an instance that is only there to have its attributes read."""
    isolation: object = sample.isolation
    if not isinstance(isolation, str) or isolation not in RUNTIMES:
        raise BadRequest(f"{env_spec.name}: isolation must be one of {', '.join(RUNTIMES)}.")
    if isolation == "none" and (sample.requirements or env_spec.python):
        isolation = "process"  # The service cannot import from the environment's own packages.
    return RUNTIMES[isolation](env_spec, sample, settings)
