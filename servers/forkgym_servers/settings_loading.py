"""Reads the settings from flags, GYM_* variables and a config file."""

from __future__ import annotations

import json
import os
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from forkgym.data.settings import PROMPT_SETTINGS, DataSettings
from forkgym.episodes.served_environment import EnvironmentSettings
from forkgym.errors import BadRequest
from forkgym.runtimes.option_flag_parsing import split_assignment
from forkgym_servers.settings import Settings


def is_structured(field: FieldInfo) -> bool:
    """Say whether a variable gives this setting as JSON."""
    return is_object(field) or typing.get_origin(field.annotation) is list


def is_object(field: FieldInfo) -> bool:
    """Say whether this setting's value is a JSON object."""
    return isinstance(field.get_default(call_default_factory=True), dict | BaseModel)


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """Return the settings. Flags override variables, which override the config file.

    Each source is first checked alone, so that an error can say where the wrong value is.
    """
    config = config or (Path(path) if (path := os.environ.get("GYM_CONFIG")) else None)
    values: dict[str, Any] = {}
    for where, layer in (
        (str(config), _read_config_file(config) if config else {}),
        ("The GYM_ variables", _read_variables()),
        ("The flags", flags),
    ):
        Settings.checked(layer, where=where)
        values = _overlay(values, layer)
    settings = Settings(**values)
    for env, _, _ in map(split_assignment, settings.runtime.option):
        if env:  # The entry gets a warning later if no such environment is served.
            settings.service.envs.setdefault(env, EnvironmentSettings())
    sources: list[DataSettings] = [
        settings.dataset,
        *(own.dataset for own in settings.service.envs.values()),
    ]
    for name in ("prompt_column", "answer_column", "prompt_template", "answer_kind"):
        if any(getattr(each, name) for each in sources) and not any(each.data for each in sources):
            raise BadRequest(f"{name} is set, but there is no data to find it in. Give --data.")
    return settings


def _overlay(below: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `below`, overridden by those of `layer`.

    Options add up. A dataset setting also overrides the one that `below` gives to a single
    environment.
    """
    overridden = layer.keys() & DataSettings.model_fields.keys()
    if overridden & PROMPT_SETTINGS:
        overridden |= PROMPT_SETTINGS
    values = {key: value for key, value in below.items() if key not in overridden}
    if "envs" in below:
        values["envs"] = {
            env: {key: value for key, value in own.items() if key not in overridden}
            for env, own in below["envs"].items()
        }
    values |= layer
    if "option" in below and "option" in layer:
        values["option"] = [*below["option"], *layer["option"]]
    return values


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadRequest(f"{where} must be JSON, and is not: {error}.") from None


def _read_variables() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in Settings.fields().items():
        variable = f"GYM_{name.upper()}"
        text = os.environ.get(variable)
        if text and name in ("data", "option", "tracker") and not text.startswith(("[", "{")):
            values[name] = [text]
        elif text:
            values[name] = parse_json(text, variable) if is_structured(field) else text
    return values


def _read_config_file(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            """Refuse a repeated key, since YAML would silently let the second one win."""
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    line = key.start_mark.line + 1
                    raise BadRequest(f"{path}, line {line}, sets {key.value} again. Keep one.")
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    try:
        with path.open("rb") as file:
            values = yaml.load(file, Loader) or {}
    except OSError as error:
        raise BadRequest(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        # An unquoted key that starts with * or ! is taken for a name, which the error quotes.
        problem = re.sub(r"(alias|anchor|tag|handle) (['\"]).*\2", r"\1", str(error))
        raise BadRequest(f"{path} is not valid YAML: {' '.join(problem.split())}") from None
    if not isinstance(values, dict):
        raise BadRequest(f"{path} must hold `key: value` lines, such as `max_turns: 20`.")
    return values
