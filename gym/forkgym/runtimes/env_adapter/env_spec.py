"""Describes how to build an instance of an environment, in any process."""

from __future__ import annotations

import importlib
import importlib.util
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from forkgym.environment import Environment
from forkgym.errors import GymError
from forkgym.tools.toolbox import tools_of


def import_file(path: Path, module_name: str) -> ModuleType:
    """Import a user's file, which may import its neighbours."""
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]


@dataclass(frozen=True, kw_only=True)
class EnvSpec:
    """Names an environment's class and holds its options, in a form that can be pickled."""

    name: str
    module: str
    class_name: str
    file: Path | None
    options: bytes  # They stay pickled, since their class exists only once the module is loaded.
    cache_dir: Path
    python: Path | None = None
    """This is the environment's `python_executable`."""

    def load_class(self) -> type[Environment]:
        if self.file:
            module = import_file(self.file, self.module)
        else:
            module = importlib.import_module(self.module)
        cls: type[Environment] = getattr(module, self.class_name)
        return cls

    def build(self) -> Environment:
        """Return a new instance. `options` and `cache_dir` are set before its `__init__` runs."""
        cls = self.load_class()
        environment = cls.__new__(cls)
        environment.options = pickle.loads(self.options)
        environment.cache_dir = self.cache_dir
        environment.__init__()  # type: ignore[misc]
        if callable(environment.tools) or any(map(callable, environment.tools)):
            if isinstance(cls.tools, property):
                raise GymError("Tools that are functions are set in __init__: self.tools = [...].")
            environment.tools = list(tools_of(environment).values())  # Each also acts as a schema.
        return environment
