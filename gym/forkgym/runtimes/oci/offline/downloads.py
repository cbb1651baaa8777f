"""Downloads Debian packages, wheels, uv and Python as the parts of an offline mirror.

Each part is stored as a layer of its own. Its key holds only what decides its content, such as the
Python version and the requirements, so tasks with different images share it.
"""

from __future__ import annotations

import importlib.metadata
import logging
import os
import platform
import shlex
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from forkgym.errors import GymError
from forkgym.runtimes.oci.build_steps import Command, add_command, host_sources, run_command
from forkgym.runtimes.oci.build_subprocesses import run_program, run_worker
from forkgym.runtimes.oci.host_network import host_mirrors
from forkgym.runtimes.oci.layer_cache import LayerCache
from forkgym.runtimes.oci.offline.script_needs import PythonInstall, ScriptNeeds
from forkgym.runtimes.oci.stored_image import Layer, StoredImage, stack_key
from forkgym.runtimes.oci.worker.source_files import IgnoreRules, find_sources
from forkgym.runtimes.oci.worker.tar_writing import write_tar

log = logging.getLogger("forkgym")

OUTPUT, UV, PYTHONS = ".forkgym-out", "/.forkgym-uv", "/.forkgym-python"
EXPORT_PROJECT = 'cd "$1" && uv export --no-hashes --no-emit-workspace 2>/dev/null'
APT_STATE = "cat /var/lib/dpkg/status /etc/apt/sources.list /etc/apt/sources.list.d/* | sha256sum"


def script_text(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


class Downloads:
    """Fetches what `needs` lists, for `image`. `files` are the folders that its scripts see."""

    def __init__(
        self, cache: LayerCache, image: StoredImage, needs: ScriptNeeds, files: Mapping[str, Path]
    ) -> None:
        self._cache, self._needs, self._files = cache, needs, files
        self._image = replace(image, user="")
        self._mounts: dict[str, Path] = {}
        self.parts: list[Layer] = []
        self.unavailable: list[str] = []

    async def fetch(self) -> None:
        """Fill `parts` and `unavailable`."""
        if commands := [" ".join(names) for names in self._needs.apt if names]:
            state = await self._output(f"exec 2>/dev/null; {APT_STATE}")
            script = script_text("download_debs.sh")
            await self._download(f"apt-get install {' '.join(commands)}", state, script, *commands)
        if self._needs.python or self._needs.uv_projects or self._needs.uv is not None:
            uv = await self._uv(self._needs.uv or importlib.metadata.version("uv"))
            self._mounts[UV] = (await self._cache.folders([uv]))[0] / "uv"
            self.parts += [uv] * (self._needs.uv is not None)
        if any(name.startswith(("python", "pip")) for names in self._needs.apt for name in names):
            await self._install_apt_packages()
        for install in self._needs.python:
            await self._wheels(install)
        for folder, python in self._needs.uv_projects:
            if requirements := await self._project_requirements(folder):
                await self._wheels(PythonInstall("uv add", python, requirements))

    async def _project_requirements(self, folder: str) -> tuple[str, ...]:
        """Return what uv installs and builds with for the image's project in `folder`, if any."""
        text = await self._output('cat "$1/pyproject.toml" 2>/dev/null || true', folder)
        try:
            if "project" not in (settings := tomllib.loads(text)):
                return ()
            command = self._command("uv export", EXPORT_PROJECT, folder)
            lines = (await run_command(self._cache, self._image, command)).splitlines()
        except (GymError, tomllib.TOMLDecodeError):  # To repair the project may be the task.
            self.unavailable.append(f"uv sync --project {folder}")
            return ()
        builders = settings.get("build-system", {}).get("requires", [])
        builders = [*builders, "editables", "wheel"] if builders else []
        return (*(line for line in lines if line[:1].isalnum()), *builders)

    async def _wheels(self, install: PythonInstall) -> None:
        python, kind = await self._python(install)
        arguments = list(install.requirements)
        for flag, path in install.paths:
            if await self._output('ls -d "$1" 2>/dev/null || true', path.partition("[")[0]):
                arguments += [flag, path] if flag else [path]
            elif flag:  # A missing project is one that the policy writes.
                self.unavailable.append(f"{install.tool} install {flag} {path}")
        if not arguments:
            return
        inputs: list[Any] = [kind, {k: v for k, v in self._image.env.items() if "INDEX" in k}]
        if install.paths:
            inputs += [stack_key(self._image.layers), await files_version(self._files)]
        tool = install.tool if install.tool == "uv add" else ""
        what, script = f"pip wheel {shlex.join(arguments)}", script_text("download_wheels.sh")
        try:
            await self._download(what, inputs, script, tool, *arguments, python=python)
        except GymError:
            if not await self._install_apt_packages():  # A wheel may need a compiler from them.
                raise
            await self._download(what, inputs, script, tool, *arguments, python=python)

    async def _python(self, install: PythonInstall) -> tuple[str, str]:
        """Return the path and the kind of the Python that `install` would use."""
        describe = (script_text("describe_python.sh"), install.tool, install.python)
        found = await self._output(*describe)
        if not found and (install.tool != "pip" or self._needs.uv is not None):
            version = install.python if install.tool != "pip" else ""
            script = f'uv python install --install-dir /{OUTPUT}/python "$@"'
            libc = await self._output("ls /lib/ld-musl* 2>/dev/null || true")
            inputs = [self._needs.uv, libc, platform.machine()]
            await self._download(f"uv python install {version}", inputs, script, *version.split())
            self._mounts[PYTHONS] = (await self._cache.folders(self.parts[-1:]))[0] / "python"
            found = await self._output(describe[0], "uv", version)
        if not found:
            raise GymError("A script runs pip, but the image has no Python, and none is installed.")
        path, _, kind = found.partition("\n")
        return path, kind

    async def _install_apt_packages(self) -> bool:
        """Go on with an image that has the scripts' Debian packages, and say if it is a new one."""
        names, self._needs = sum(self._needs.apt, ()), replace(self._needs, apt=[])
        if names:
            script = 'apt-get update -qq && apt-get install -qq --yes --allow-downgrades "$@"'
            command = self._command(f"apt-get install {' '.join(names)}", script, *names)
            command = replace(command, mounts={}, copies={})
            self._image = await add_command(self._cache, self._image, command)
        return bool(names)

    async def _uv(self, version: str) -> Layer:
        """Return the part with uv's programs, in the build that needs no C library."""
        from uv import find_uv_bin

        target = f"{platform.machine()}-unknown-linux-musl"

        async def write(folder: Path, archive: Path) -> None:
            packages = folder.with_name("packages")
            install = [find_uv_bin(), f"--directory={folder.parent}", "--quiet", "pip", "install"]
            install += ["--python", sys.executable, "--python-platform", target]
            env = {**os.environ, **host_mirrors()}
            failure = f"Could not download uv {version} from the Python package index"
            await run_program([*install, "--target", str(packages), f"uv=={version}"], failure, env)
            programs = [path for path in (packages / "bin").iterdir() if path.name in ("uv", "uvx")]
            for path in programs:
                path.chmod(0o755)
            write_tar(archive, [(f"uv/{p.name}", p) for p in programs], owner=lambda _: 0)

        return (await self._cache.add_layer(StoredImage(), ("uv", version, target), write)).layers[
            0
        ]

    async def _download(
        self, what: str, inputs: Any, script: str, *arguments: str, python: str = ""
    ) -> None:
        """Add the part that `script` writes to `OUTPUT`. All its other changes are dropped."""

        async def write(folder: Path, archive: Path) -> None:
            log.info("Downloading for offline use: %s", what)
            command = self._command(what, f"mkdir /{OUTPUT}\n{script}", *arguments)
            command = replace(command, env={**command.env, "FORKGYM_PYTHON": python})
            await run_command(self._cache, self._image, command, changes := folder.with_name("all"))
            await run_worker(folder.parent, what, "pack", folder=changes / OUTPUT, archive=archive)

        step = ("download", inputs, script, arguments)
        self.parts += (await self._cache.add_layer(StoredImage(), step, write)).layers

    async def _output(self, script: str, *arguments: str) -> str:
        command = replace(self._command("Inspecting the image", script, *arguments), network=False)
        return (await run_command(self._cache, self._image, command)).strip()

    def _command(self, what: str, script: str, *arguments: str) -> Command:
        env = {"PATH": f"{UV}:{self._image.env['PATH']}", "DEBIAN_FRONTEND": "noninteractive"}
        env |= {"UV_NO_CACHE": "1", "UV_PYTHON_DOWNLOADS": "manual"}
        env |= {"UV_PYTHON_INSTALL_DIR": PYTHONS} if PYTHONS in self._mounts else {}
        argv = ("/bin/sh", "-c", script, "sh", *arguments)
        return Command(argv, what, env=env, mounts=self._mounts, copies=self._files)


async def files_version(files: Mapping[str, Path]) -> dict[str, Any]:
    """Return a value that changes with the content of these folders."""
    return {
        inside: (await host_sources(find_sources(folder, ["."], IgnoreRules()))).version
        for inside, folder in files.items()
    }
