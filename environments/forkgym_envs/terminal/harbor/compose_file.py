"""Reads a task's `docker-compose.yaml`, which may only adjust the one container `main`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import yaml

from forkgym import GymError
from forkgym_envs.terminal.harbor.task_config import resolved, unsupported
from forkgym_envs.terminal.task_spec import ContainerSpec

FILE = "docker-compose.yaml"
READ = {"environment", "working_dir"}
WITHOUT_EFFECT = {"container_name", "expose", "platform", "ports", "restart", "stdin_open", "tty"}
HARBOR_DEFAULTS = {
    "build": {"context": "${CONTEXT_DIR}"},
    "image": "${MAIN_IMAGE_NAME}",
    "command": ["sh", "-c", "sleep infinity"],
    "deploy": {"resources": {"limits": {"cpus": "${CPUS}", "memory": "${MEMORY}"}}},
}


def with_compose_file(container: ContainerSpec, text: str) -> ContainerSpec:
    try:
        services = dict(yaml.safe_load(text)["services"])
        main = dict(services.pop("main", None) or {})
        variables = _variables(main.get("environment") or {})
    except (yaml.YAMLError, TypeError, KeyError, ValueError):
        raise GymError(f"{FILE} is not a valid Compose file with `services`.") from None
    if services:
        raise unsupported(", ".join(map(str, services)), "containers beside main", FILE)
    for key, value in main.items():
        if key not in READ | WITHOUT_EFFECT and value != HARBOR_DEFAULTS.get(key):
            raise unsupported(f"services.main.{key}", "a setting of Docker's", FILE)
    if variables.get("TEST_DIR") == "${TEST_DIR}":  # Tasks converted from Terminal-Bench 1 have it.
        variables["TEST_DIR"] = "/tests"
    return replace(
        container,
        env=resolved(variables, "services.main.environment", FILE) | dict(container.env),
        workdir=container.workdir or main.get("working_dir"),
    )


def _variables(listed: Any) -> dict[str, str]:
    if isinstance(listed, list):
        return dict(str(each).split("=", 1) for each in listed if "=" in str(each))
    return {str(name): str(value) for name, value in dict(listed).items() if value is not None}
