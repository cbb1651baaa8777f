"""Finding an environment by what the user typed: a name, or a Python file."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import pickle
import re
import traceback
import typing
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, create_model

from forkgym.environment import Environment
from forkgym.errors import BadRequest, GymError, NotFound, suggest
from forkgym.hosting.child.blueprint import Blueprint, import_file
from forkgym.validation import validated

ENTRY_POINT_GROUP = "forkgym.environments"


@dataclasses.dataclass(frozen=True)
class Found:
    name: str
    cls: type[Environment]
    file: Path | None = None

    def blueprint(self, options: Mapping[str, Any], cache_dir: Path) -> Blueprint:
        return Blueprint(
            name=self.name,
            module=self.cls.__module__,
            class_name=self.cls.__name__,
            file=self.file,
            options=pickle.dumps(self._options(options)),
            cache_dir=cache_dir / self.name,
        )

    def _options(self, values: Mapping[str, Any]) -> Any:
        schema: Any = getattr(self.cls, "Options", None)
        if schema is None:
            if values:
                raise BadRequest(f"{self.name} takes no options, but got {', '.join(values)}.")
            return None
        if not dataclasses.is_dataclass(schema) or not isinstance(schema, type):
            raise BadRequest(f"{self.cls.__name__}.Options must be a dataclass.")
        types = typing.get_type_hints(schema)
        fields: dict[str, Any] = {f.name: (types[f.name], f) for f in dataclasses.fields(schema)}
        model = create_model("Options", __config__=ConfigDict(extra="forbid"), **fields)
        return schema(**dict(validated(model, values, where=f"The options of {self.name}")))


def installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def find(spec: str) -> Found:
    """`spec` is an installed name, `FILE.py`, or `FILE.py:Class`."""
    if match := re.fullmatch(r"(.+\.py)(?::(\w+))?", spec):
        return _in_file(Path(match[1]).expanduser().resolve(), match[2])
    points = installed()
    if spec not in points:
        raise NotFound(
            f"Unknown environment {spec!r}. {suggest(spec, points)} "
            "For your own, give the path of its .py file.",
            code="unknown_environment",
        )
    try:
        return Found(spec, points[spec].load())
    except ImportError as error:
        raise GymError(f"{spec} cannot be loaded: {error}. Install what it lacks.") from None


def _in_file(path: Path, class_name: str | None) -> Found:
    if not path.is_file():
        raise NotFound(f"There is no file {path}. Check the path.", code="unknown_environment")
    module_name = f"forkgym_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    try:
        module = import_file(path, module_name)
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}," if lines else str(path)
        raise GymError(f"{place} cannot be loaded: {type(error).__name__}: {error}") from None
    classes = {
        name: cls
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, Environment) and cls.__module__ == module_name
    }
    if class_name:
        if class_name not in classes:
            raise NotFound(
                f"{path} has no environment {class_name}. {suggest(class_name, classes)}"
            )
        return Found(class_name.lower(), classes[class_name], path)
    leaves = [
        cls for cls in classes.values() if not set(cls.__subclasses__()) & {*classes.values()}
    ]
    if not leaves:
        raise BadRequest(f"{path} defines no subclass of forkgym.Environment. Add one.")
    if len(leaves) > 1:
        raise BadRequest(
            f"{path} defines {', '.join(classes)}. Name one: {path.name}:{leaves[0].__name__}."
        )
    return Found(path.stem, leaves[0], path)
