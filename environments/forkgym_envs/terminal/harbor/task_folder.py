"""Reads a Harbor task's folder."""

from __future__ import annotations

import functools
import os
import re
import shlex
from pathlib import Path, PurePosixPath

from forkgym import GymError
from forkgym.container_images import check_dockerfile
from forkgym_envs.terminal.harbor import compose_file
from forkgym_envs.terminal.harbor.task_config import (
    EnvironmentConfig,
    TaskConfig,
    parse_config,
    resolved,
    unsupported,
)
from forkgym_envs.terminal.harbor.verifier import HarborVerifier
from forkgym_envs.terminal.shell_actions import command_to_write
from forkgym_envs.terminal.task_spec import (
    Artifact,
    ContainerSpec,
    HealthCheck,
    SeparateVerifier,
    TaskSpec,
)

MARKERS = ("task.toml", "instruction.md", "task.yaml")
CANARY_LINES = re.compile(r"\A(?:\s*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))+", re.I)
ARTIFACTS = "/logs/artifacts"
# Harbor mounts these folders. A user other than root could not create them, or /solution.
MAKE_FOLDERS = f"mkdir -p /logs/agent /logs/verifier {ARTIFACTS} && chmod 777 /logs/*"
MAX_SOURCE_BYTES = 1_000_000


def read_task_folder(folder: Path) -> TaskSpec:
    """Return the task in `folder`, or raise `GymError` if it is incomplete or unsupported."""
    if (folder / "task.yaml").exists() and not (folder / "task.toml").exists():
        raise GymError(
            "This task has Terminal-Bench 1's task.yaml. Convert it with `harbor tasks migrate`."
        )
    config = parse_config(_text(folder, "task.toml"))
    instruction = CANARY_LINES.sub("", _text(folder, "instruction.md")).strip()
    if not instruction:
        raise GymError("instruction.md is empty.")
    for name in ("tests", "solution"):
        _check_files(folder, name)
    container = _container(folder, "environment", config.environment, config.agent.user)
    separate, has_own_tests = _separate_verifier(folder, config)
    has_solution = (folder / "solution/solve.sh").is_file()
    solution_env = resolved(config.solution.env, "solution.env")
    return TaskSpec(
        instruction=instruction,
        container=container,
        verifier=HarborVerifier(
            folder=None if has_own_tests else folder / "tests",
            script=""
            if has_own_tests and not (folder / "tests/test.sh").exists()
            else _script(folder, "tests/test.sh"),
            test_source=_source_in(folder / "tests"),
            user=config.verifier.user,
            env=resolved(config.verifier.env, "verifier.env"),
            seconds=config.verifier.timeout_sec,
        ),
        separate=separate,
        seconds=config.agent.timeout_sec,
        solution=functools.partial(_solving_command, folder / "solution", solution_env)
        if has_solution
        else None,
        solution_folder=folder / "solution" if has_solution else None,
        editable=config.metadata.forkgym.editable,
    )


def _container(
    folder: Path, name: str, config: EnvironmentConfig, user: str | None
) -> ContainerSpec:
    context = folder / name
    has_dockerfile = (context / "Dockerfile").is_file()
    has_compose_file = (context / compose_file.FILE).is_file()
    limits = {
        "cpus": config.cpus,
        "memory_mb": config.memory_mb or config.memory,
        "disk_mb": config.storage_mb or config.storage,
    }
    is_uploaded = name == "environment" and not has_dockerfile and not has_compose_file
    container = ContainerSpec(
        image=config.docker_image or context,
        setup=MAKE_FOLDERS,
        setup_files={".": context} if is_uploaded and any(context.glob("*")) else {},
        build_seconds=config.build_timeout_sec,
        user=user,
        workdir=config.workdir,
        env=resolved(config.env, "environment.env"),
        limits={name: value for name, value in limits.items() if value},
        health_check=_health_check(config),
    )
    if has_compose_file:
        text = _text(folder, f"{name}/{compose_file.FILE}")
        container = compose_file.with_compose_file(container, text)
    if not config.docker_image:
        if not has_dockerfile:
            raise GymError(f"The task has no {name}/Dockerfile, and task.toml has no docker_image.")
        check_dockerfile(context / "Dockerfile")
    return container


def _health_check(config: EnvironmentConfig) -> HealthCheck | None:
    if not (check := config.healthcheck):
        return None
    attempts = max(check.retries, 1) * (check.interval_sec + check.timeout_sec)
    return HealthCheck(check.command, check.start_period_sec + attempts)


def _separate_verifier(folder: Path, config: TaskConfig) -> tuple[SeparateVerifier | None, bool]:
    """Return the verifier's own container, if any, and whether its image holds the tests."""
    own = config.verifier.environment
    if not own and config.verifier.environment_mode != "separate":
        return None, False
    for artifact in config.artifacts:
        if artifact.service not in (None, "main"):
            raise unsupported("artifacts.service", f"the container {artifact.service!r}")
    has_own_tests = bool(own and own.docker_image) or (folder / "tests/Dockerfile").is_file()
    image = (own and own.docker_image) if has_own_tests else config.environment.docker_image
    settings = (own or config.environment).model_copy(update={"docker_image": image})
    container = _container(folder, "tests" if has_own_tests else "environment", settings, None)
    artifacts = [Artifact(each.source, each.exclude) for each in config.artifacts]
    separate = SeparateVerifier(container=container, artifacts=[Artifact(ARTIFACTS), *artifacts])
    return separate, has_own_tests


def _text(folder: Path, name: str) -> str:
    try:
        return (folder / name).read_text("utf-8-sig")
    except FileNotFoundError:
        raise GymError(f"The task has no {name}.") from None
    except UnicodeDecodeError:
        raise GymError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise GymError(f"Cannot read {name}: {error.strerror}.") from None


def _script(folder: Path, name: str) -> str:
    text = _text(folder, name)
    if not text.strip():
        raise GymError(f"{name} is empty.")
    return text


def _check_files(folder: Path, name: str) -> None:
    """Refuse what would make the files in the container differ from those that Harbor sends."""
    for path in (folder / name).rglob("*"):
        shown = path.relative_to(folder)
        if path.name == ".harborignore":
            raise unsupported(path.name, "files to be left out", str(shown))
        if path.is_symlink() and not path.resolve().is_relative_to((folder / name).resolve()):
            raise GymError(f"{shown} is a link out of {name}/. Replace it with a copy.")
        if str(shown) in ("tests/test.sh", "solution/solve.sh") and path.is_file():
            first_line = path.read_bytes().partition(b"\n")[0]
            if first_line.endswith(b"\r") or first_line.startswith((b"\xef\xbb\xbf", b"\xff\xfe")):
                raise GymError(
                    f"{shown} has Windows line endings or a byte order mark, which bash cannot "
                    "read. Save it as plain UTF-8 with line feeds."
                )


def _source_in(tests: Path) -> str:
    """Return the text of every file that could be a part of the tests' code."""
    files = (path for path in sorted(tests.rglob("*")) if path.is_file())
    small = (
        path.read_bytes()
        for path in files
        if path.stat().st_size < MAX_SOURCE_BYTES and path != tests / "test.sh"
    )
    return "\n".join(text.decode(errors="replace") for text in small if b"\0" not in text)


def _solving_command(folder: Path, variables: dict[str, str]) -> str:
    """Return a command that copies the solution into the container, and runs it as Harbor does.

    Its output goes to a file, so that the observation is the same in every episode.
    """
    lines = ["mkdir -p /solution"]
    for path in sorted(folder.rglob("*")):
        target = str(PurePosixPath("/solution", path.relative_to(folder)))
        if path.is_dir():
            lines.append(f"mkdir -p {shlex.quote(target)}")
            continue
        lines.append(command_to_write(target, path.read_bytes()))
        if os.access(path, os.X_OK) or target == "/solution/solve.sh":
            lines.append(f"chmod +x {shlex.quote(target)}")
    assignments = [f"{name}={value}" for name, value in variables.items()]
    run = shlex.join(["env", "DEBIAN_FRONTEND=noninteractive", *assignments])
    log = "/logs/agent/oracle.txt"
    lines.append(f"{run} bash -c /solution/solve.sh < /dev/null > {log} 2>&1 || tail -n 20 {log}")
    return "\n".join(lines)
