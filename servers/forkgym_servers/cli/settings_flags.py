"""Makes flags from the settings' fields, so that each setting is declared once."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import SecretStr
from pydantic.fields import FieldInfo

from forkgym.agents.rollout_settings import RolloutSettings
from forkgym.composed_settings import SettingsPart
from forkgym.data.settings import DataSettings
from forkgym.run_data.curriculum_settings import CurriculumSettings
from forkgym.run_data.evaluation_settings import HoldSettings
from forkgym.run_data.settings import PlanSettings, RunRequest
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.sampling.sampler_settings import GroupSettings, SearchSettings
from forkgym.sampling.shaping import ShapingSettings
from forkgym_servers.agents.settings import OutsideAgentSettings
from forkgym_servers.model.settings import ModelSettings
from forkgym_servers.settings import (
    ClusterSettings,
    HttpSettings,
    ProcessRewardSettings,
    SecondModelsByName,
    ServiceSettings,
    Settings,
    SuccessFileSettings,
)
from forkgym_servers.settings_loading import is_object, load_settings, parse_json
from forkgym_servers.trackers.settings import TrackerSettings

KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
SERVICE_SETTINGS = [name for name in Settings.fields() if name not in RunRequest.fields()]
"""A run's request cannot set these."""
ONLY_IN_FILES = ("agents", "envs", "vllm_args")
METAVARS = {
    **dict.fromkeys(("model", "split", "prompt_column", "answer_column"), "NAME"),
    **dict.fromkeys(("host", "ray"), "ADDRESS"),
    **dict.fromkeys(("min_free_memory", "code_memory"), "MB"),
    "agent": "AGENT",
    "data": "SOURCE",
    "max_body_size": "MIB",
    "model_url": "URL",
    "option": "NAME=VALUE",
    "port": "PORT",
    "process_reward": "SCORER",
    "shard": "I/N",
    "side_python": "FILE",
    "success_files": "FILE",
    "success_runs": "RUN",
    "task_ids": "ID",
    "tracker": "NAME=TARGET",
}
"""The help shows these placeholders for the settings whose type says too little."""

FIRST_PANEL = "Start here"
PANELS: dict[type[SettingsPart], str] = {
    PlanSettings: "Tasks and order",
    CurriculumSettings: "Curriculum and starting from the middle",
    SuccessFileSettings: "Files of successes",
    DataSettings: "Dataset",
    RolloutSettings: "Rollouts",
    GroupSettings: "Groups and advantages",
    ShapingSettings: "Shaping",
    SearchSettings: "Search and threads",
    HoldSettings: "One weight version",
    ProcessRewardSettings: "Process reward",
    OutsideAgentSettings: "Outside agents",
    ModelSettings: "Model",
    SecondModelsByName: "Second models",
    RuntimeSettings: "Episodes and sandbox",
    TrackerSettings: "Trackers",
    HttpSettings: "HTTP server",
    ClusterSettings: "Cluster",
    ServiceSettings: "Service",
}
"""Each part of the settings has a panel in `--help` and a section in the manual, in this order."""

ENV_HELP = "Name an environment that `gym list` shows, or give a .py file that defines one."
Env = Annotated[str, typer.Argument(metavar="ENV", help=ENV_HELP)]
Envs = Annotated[list[str], typer.Argument(metavar="ENV", help=f"{ENV_HELP} Give one or more.")]
CONFIG_HELP = (
    "Read settings from this YAML file, which has lines such as `state_dir: runs`. Flags and "
    "variables such as GYM_STATE_DIR override it."
)

Command = Callable[..., None]


def with_settings(*names: str, first: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command `--config` and a flag for each named setting, in place of its `settings`.

    The help groups the flags by part. The parameters named in `first` come before all others, in
    `FIRST_PANEL`. If the command declares one of them itself, it must name that panel there.
    """
    panel_of = {name: panel for part, panel in PANELS.items() for name in part.model_fields}
    declared = Settings.fields()
    fields = {
        name: (declared[name], FIRST_PANEL if name in first else panel_of[name])
        for name in sorted(names, key=list(panel_of).index)
        if name not in ONLY_IN_FILES
    }
    config_panel = FIRST_PANEL if "config" in first else None
    config_option = typer.Option(help=CONFIG_HELP, metavar="FILE", rich_help_panel=config_panel)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(config: Path | None, **arguments: Any) -> None:
            flags = {}
            for name, (field, _) in fields.items():
                if is_given(value := arguments.pop(name)):
                    flags[name] = parse_json(value, flag_name(name)) if is_object(field) else value
            command(**arguments, settings=load_settings(flags, config))

        own = inspect.signature(command, eval_str=True).parameters
        annotations = {name: _option(name, *fields[name]) for name in fields}
        annotations["config"] = Annotated[Path | None, config_option]
        by_name = {
            name: inspect.Parameter(name, KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in annotations.items()
        }
        own_by_name = {name: each.replace(kind=KEYWORD_ONLY) for name, each in own.items()}
        del own_by_name["settings"]
        by_name = by_name | own_by_name if first else own_by_name | by_name
        parameters = [by_name[name] for name in dict.fromkeys([*first, *by_name])]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def is_given(value: object) -> bool:
    """Say whether a flag was on the command line. Zero and the empty text count as given."""
    return value not in (None, [], ())


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _option(name: str, field: FieldInfo, panel: str) -> Any:
    """Declare a flag. Its value stays text, so that the same rules check flags and files."""
    origin = typing.get_origin(field.annotation)
    kind: Any = bool if field.annotation is bool else list[str] if origin is list else str
    option = typer.Option(
        flag_name(name),
        help=_help(field),
        metavar=None if kind is bool else _metavar(name, field),
        show_default=False,
        rich_help_panel=panel,
    )
    return Annotated[kind | None, option]


def _help(field: FieldInfo) -> str:
    """Return a flag's help. It lists the choices, as a long metavar would squeeze the table."""
    sentences = [field.description]
    if choices := choices_of(field):
        sentences.append(f"One of {', '.join(choices)}.")
    if isinstance(default := field.default, str | Path) or type(default) in (int, float):
        sentences.append(f"Default: {default}.")
    return " ".join(filter(None, sentences))


def _metavar(name: str, field: FieldInfo) -> str:
    if name in METAVARS:
        return METAVARS[name]
    if is_object(field):
        return "JSON"
    if choices_of(field):
        return "NAME"
    kinds = set(_leaf_types(field.annotation))
    if kinds & {int, float}:
        return "SECONDS" if name.endswith("_timeout") else "N"
    return "KEY" if SecretStr in kinds else "DIR" if Path in kinds else "TEXT"


def choices_of(field: FieldInfo) -> list[str]:
    """Return the values that a setting may have, or nothing if it is not a choice."""
    return [kind for kind in _leaf_types(field.annotation) if isinstance(kind, str)]


def _leaf_types(annotation: Any) -> Iterator[Any]:
    """Yield the plain types and the literal values that an annotation is made of."""
    for part in typing.get_args(annotation):
        yield from _leaf_types(part)
    if not typing.get_args(annotation):
        yield annotation
