"""Builds a task's images and package mirrors, and starts containers from them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forkgym import Container, ContainerImage, ContainerLimits, GymError
from forkgym.container_images import ImageStore, OfflinePackages
from forkgym_envs.terminal.grading.original_image_files import ImageFiles
from forkgym_envs.terminal.task_spec import ContainerSpec, HealthCheck, TaskSpec

log = logging.getLogger("forkgym")

ROOT = ("", "0", "root")
HEALTH_PAUSE_SECONDS = 0.25
# Harbor gives an entry point the arguments `sh -c "sleep infinity"`. Ours end at once, so that a
# fork need not replay the episode for an idle process. One that never returns is left running.
RUN_ENTRY_POINT = """
"$@" sh -c : < /dev/null > /dev/null 2>&1 &
for _ in {1..100}; do kill -0 $! 2> /dev/null || break; sleep 0.1; done
"""


@dataclass(frozen=True)
class Mirror:
    """Holds the mount and the variables with which scripts install packages offline."""

    mounts: Mapping[str, Path] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    packages: OfflinePackages | None = None


@dataclass(frozen=True)
class BuiltContainer:
    """Holds all that is needed to start a container without the network."""

    spec: ContainerSpec
    image: ContainerImage
    """This has the task's folder and variables, and the image's own user."""
    limits: ContainerLimits
    mirror: Mirror = field(default_factory=Mirror)

    async def start(self) -> Container:
        """Start the container and its entry point, and wait until its health check passes."""
        env = {**self.image.env, **self.mirror.env}
        image = replace(self.image, env=env, user=self.spec.user or self.image.user)
        container = await Container.start(image, limits=self.limits, mounts=self.mirror.mounts)
        try:
            if image.entrypoint:
                argv = ["bash", "-c", RUN_ENTRY_POINT, "entrypoint", *image.entrypoint]
                await container.execute(argv, user=self.image.user or "root")
            if self.spec.health_check:
                await _wait_until_healthy(container, self.spec.health_check)
        except BaseException:
            await container.close()
            raise
        return container


@dataclass(frozen=True)
class BuiltTask:
    """Holds the policy's container, the verifier's (which may be the same) and its packages."""

    policy: BuiltContainer
    verifier: BuiltContainer
    verifier_mirror: Mirror


async def build_task(store: ImageStore, spec: TaskSpec, limits: Mapping[str, Any]) -> BuiltTask:
    """Build all that the task needs, or find it in the cache. `limits` override the task's."""
    policy = await _build(store, spec.container, limits, bool(spec.solution_folder))
    if spec.solution_folder:
        mirror = await _mirror(store, policy.image, spec.solution_folder / "solve.sh", "packages")
        policy = replace(policy, mirror=mirror)
    verifier = await _build(store, spec.separate.container, limits) if spec.separate else policy
    mirror = Mirror()
    if tests := spec.verifier.folder:
        image = replace(verifier.image, env={**verifier.image.env, **spec.verifier.env})
        mirror = await _mirror(store, image, tests / "test.sh", "verifier", policy.mirror.packages)
    return BuiltTask(policy, verifier, mirror)


async def _build(
    store: ImageStore, spec: ContainerSpec, limits: Mapping[str, Any], has_solution: bool = False
) -> BuiltContainer:
    if isinstance(spec.image, Path) and (spec.image / "Dockerfile").is_file():
        image = await store.build(spec.image, timeout=spec.build_seconds)
    else:
        image = await store.get(spec.image)
    setup = spec.setup
    if has_solution and (spec.user or image.user).partition(":")[0] not in ROOT:
        setup += "\nmkdir -p -m 777 /solution"  # The user could not make it to run the solution.
    image = replace(image, workdir=spec.workdir or image.workdir)
    if setup or spec.setup_files:
        image = await store.derive(image, setup, spec.setup_files, timeout=spec.build_seconds)
    env = {**image.env, **spec.env}
    if spec.preferred_programs and ImageFiles(image.layers).is_folder(spec.preferred_programs):
        env["PATH"] = f"{spec.preferred_programs}:{env['PATH']}"
    return BuiltContainer(
        spec, replace(image, env=env), ContainerLimits(**{**spec.limits, **limits})
    )


async def _mirror(
    store: ImageStore,
    image: ContainerImage,
    script: Path,
    name: str,
    including: OfflinePackages | None = None,
) -> Mirror:
    files = {f"/{script.parent.name}": script.parent}
    packages = await store.offline_packages(
        image, [script], files=files, name=name, including=including
    )
    if packages.unavailable:
        missing = "; ".join(packages.unavailable)
        log.warning("%s downloads what cannot be had offline: %.500s", script, missing)
    return Mirror(
        {packages.mount_point: packages.folder}, packages.env(image.env["PATH"]), packages
    )


async def _wait_until_healthy(container: Container, check: HealthCheck) -> None:
    left = check.seconds
    while (result := await container.execute(["sh", "-c", check.command], seconds=left)).status:
        if (left := left - result.seconds - HEALTH_PAUSE_SECONDS) <= 0:
            raise GymError(
                f"The task's health check `{check.command}` did not pass in {check.seconds:g} s. "
                f"It last printed: {result.output[-500:]!r}"
            )
        await asyncio.sleep(HEALTH_PAUSE_SECONDS)
