"""Starts an environment's worker process with the right Python, packages and variables."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from forkgym.environment import Environment
from forkgym.errors import BadRequest
from forkgym.runtimes.env_adapter.env_spec import EnvSpec
from forkgym.runtimes.forkserver.venvs import venv_python
from forkgym.runtimes.forkserver.worker_process import ProcessTree, WorkerProcess
from forkgym.runtimes.settings import RuntimeSettings

# A sandbox inherits only these variables, because any other may be a secret.
HARMLESS_VARIABLES = ("PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")


class WorkerLauncher:
    def __init__(self, env_spec: EnvSpec, settings: RuntimeSettings) -> None:
        self._env_spec, self._settings = env_spec, settings
        cls = env_spec.load_class()
        self._requirements = cls.requirements
        self._is_foreign = bool(self._requirements or env_spec.python)
        self._python = env_spec.python if self._is_foreign else Path(sys.executable)
        if self._python and not os.access(self._python, os.X_OK):
            raise BadRequest(
                f"{env_spec.name}: python_executable names {self._python}, no program."
            )
        packages = {"forkgym"} if env_spec.file else {"forkgym", env_spec.module.split(".")[0]}
        if self._is_foreign:  # Its virtual environment also lacks an environment that it extends.
            bases = (base.__module__ for base in cls.__mro__ if issubclass(base, Environment))
            packages |= {name.split(".")[0] for name in bases if name != env_spec.module}
        self.sources = {name: _location(name) for name in packages}

    async def start(self, *, sandboxed: bool) -> WorkerProcess:
        """Start a worker with an instance of the environment. Stop its process tree when done."""
        if self._python is None:
            self._python = await venv_python(
                self._env_spec.name,
                self._requirements,
                self._settings.cache_dir,
                self._settings.side_python,
            )
        mounts = [f"{name}={location}" for name, location in self.sources.items()]
        process = await ProcessTree.start(self._python, mounts, self._variables(sandboxed))
        try:
            await process.call("open", self._env_spec, timeout=self._settings.env_timeout)
        except BaseException:
            await process.process_tree.stop()
            raise
        return process

    async def run_once(self, name: str, *arguments: Any, timeout: float | None) -> Any:
        """Run a command in a process of its own, so that no episode inherits what it reads."""
        process = await self.start(sandboxed=False)
        try:
            return await process.call(name, *arguments, timeout=timeout)
        finally:
            await process.process_tree.stop()

    def _variables(self, sandboxed: bool) -> dict[str, str]:
        if sandboxed:
            env = {name: os.environ[name] for name in HARMLESS_VARIABLES if name in os.environ}
            env |= {"TZ": "UTC", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
        else:
            env = dict(os.environ)
            env.pop("GYM_API_KEY", None)
            env.pop("PYTHONDONTWRITEBYTECODE", None)
        if self._is_foreign:
            env.pop("PYTHONPATH", None)
            env.pop("PYTHONHOME", None)
        return env | {
            "PYTHONHASHSEED": "0",  # The order of a set must not differ between two zygotes.
            "PYTHONUNBUFFERED": "1",
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Huge pages leave a fork less to copy.
        }


def _location(package: str) -> Path:
    module = importlib.import_module(package)
    return Path(next(iter(getattr(module, "__path__", [module.__file__]))))
