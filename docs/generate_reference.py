"""This script writes the manual's tables of settings, commands and routes from the code.

Run it with `make docs`. A test fails when a page differs from what the script would write.
"""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

import typer
from fastapi.routing import APIRoute
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from forkgym.composed_settings import SettingsPart
from forkgym.episodes.served_environment import EnvironmentOverrides
from forkgym.run_data.evaluation_settings import EvaluationSettings
from forkgym.run_data.settings import DeliverySettings, RunRequest, SourceSettings
from forkgym.second_models.settings import SecondModelSettings
from forkgym_servers.agents.settings import AgentSettings
from forkgym_servers.api.app import create_app
from forkgym_servers.cli.app import app
from forkgym_servers.cli.settings_flags import ONLY_IN_FILES, PANELS, choices_of, flag_name
from forkgym_servers.service import Service
from forkgym_servers.settings import Settings

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- `make docs` writes this page from the code. Edit the code, not the page. -->"

SETTINGS_INTRO = """\
Each setting has one name: `max_turns` in a config file, a request or the Python client,
`--max-turns` as a flag, and `GYM_MAX_TURNS` as a variable. Flags override variables, and variables
override the file that `--config` or `GYM_CONFIG` names. An unknown key is an error. In a variable,
write a list or a mapping as JSON. [Commands](commands.md) says which command takes which flags."""
COMMANDS_INTRO = """\
`gym` and `forkgym` are the same program. `gym COMMAND --help` lists a command's flags. A command
that has flags for [settings](settings.md) also takes `--config FILE`, a YAML file of them."""
ROUTES_INTRO = """\
A running service shows the bodies and parameters of these routes at `/docs`, and serves its web
page at `/`. An error has the body `{error: {message, type, code}}`."""
ROUTE_SECTIONS = {
    "episodes": ("Episodes", ""),
    "runs": (
        "Runs",
        "A consumer is a named reader of a run's [stream](stream.md), and `seq` is a group's "
        "position in it.",
    ),
    "model": ("Model", "These routes follow the APIs of OpenAI, Anthropic and vLLM."),
    "agents": (
        "Recorded agents",
        "These routes turn [your own agent's model calls](../guides/outside-agent.md) into a "
        "rollout with exact tokens.",
    ),
    "weights": ("Weights", ""),
    "health": ("Health and metrics", ""),
    "mcp": ("MCP", ""),
    "openenv": ("OpenEnv", "Episodes are played over the WebSocket at `/openenv/{env}/ws`."),
    "nemo": (
        "NeMo Gym",
        "[NeMo Gym](../guides/nemo.md) calls these routes. After `/seed_session`, its POST to "
        "`/TOOL` calls the episode's tool of that name.",
    ),
}
"""This maps each OpenAPI tag to its heading, and to what the routes themselves cannot say."""


def settings_page() -> Iterator[str]:
    yield from ("# Settings", SETTINGS_INTRO, "## Settings of a run")
    yield (
        "A client chooses these when it starts a [run](runs.md). Any that it leaves out come from "
        "the service's config."
    )
    of_runs = [part for part in PANELS if part.model_fields.keys() <= RunRequest.fields().keys()]
    for part in of_runs:
        yield from _part(PANELS[part], part)
    yield "## Settings that only a request has"
    yield "These have no flag. Give them to `POST /v1/runs` or to the client's `start_run`."
    yield from _part("Environments of a run", SourceSettings)
    yield from _part("Delivery", DeliverySettings)
    yield from _part("Evaluation during training", EvaluationSettings)
    yield "## Settings of a service"
    yield "These are fixed when the service starts. A run's request cannot set them."
    for part, title in PANELS.items():
        if part not in of_runs:
            yield from _part(title, part)
    yield "## Settings of one environment"
    yield (
        "Put these under `envs` in the config file, where NAME is the environment's name. That "
        "entry can also hold the [dataset](#dataset) settings."
    )
    yield from _part("Options and reward weights", EnvironmentOverrides, "NAME.")
    yield "## Settings of one second model"
    yield "Put these under `second_models`. [Second models](second-models.md) has an example."
    yield from _part("Address and limits", SecondModelSettings, "NAME.")
    yield "## Settings of one outside agent"
    yield "Put these under `agents` in the config file."
    yield from _part("Function or command", AgentSettings, "NAME.")


def _part(title: str, part: type[SettingsPart], prefix: str = "") -> Iterator[str]:
    yield from (f"### {title}", inspect.getdoc(part) or "")
    rows = [_setting(prefix + name, field) for name, field in part.model_fields.items()]
    yield _table(("Setting", "Flag", "Default", "Description"), rows)


def _setting(name: str, field: FieldInfo) -> tuple[str, ...]:
    has_flag = name in Settings.fields() and name not in ONLY_IN_FILES
    flag = f"`{flag_name(name)}`" if has_flag else ""
    default = _value(field.get_default(call_default_factory=True))
    return f"`{name}`", flag, default, _with_choices(field.description or "", choices_of(field))


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield COMMANDS_INTRO
    commands = typer.main.get_command(app).commands
    rows = [(f"[`gym {n}`](#gym-{n})", _first_sentence(c.help)) for n, c in commands.items()]
    yield _table(("Command", "Description"), rows)
    for name, command in commands.items():
        # Before `with_settings` wrapped it, the function had only its own parameters.
        own = {*inspect.signature(inspect.unwrap(command.callback)).parameters} - {"config"}
        yield f"## gym {name}"
        yield inspect.cleandoc(command.help)
        if rows := [_parameter(each) for each in command.params if each.name in own]:
            rows.sort(key=lambda row: row[0].startswith("`--"))
            yield _table(("Argument or flag", "Default", "Description"), rows)
        if settings := {each.name for each in command.params} - own - {"config"}:
            yield f"`gym {name}` also has flags for these groups of settings:"
            yield "\n".join(_settings_by_part(settings))


def _settings_by_part(names: set[str]) -> Iterator[str]:
    for part, title in PANELS.items():
        flags = [name for name in part.model_fields if name not in ONLY_IN_FILES]
        if taken := [f"`{flag_name(name)}`" for name in flags if name in names]:
            which = "every flag" if len(taken) == len(flags) else ", ".join(taken)
            yield f"- [{title}](settings.md#{title.lower().replace(' ', '-')}): {which}"


def _parameter(parameter: Any) -> tuple[str, ...]:
    words = [parameter.opts[0]] if parameter.param_type_name == "option" else []
    choices = list(type(parameter.default)) if isinstance(parameter.default, Enum) else []
    if not getattr(parameter, "is_flag", False):
        words.append(parameter.metavar or ("NAME" if choices else "N"))
    default = "required" if parameter.required else _value(parameter.default)
    if isinstance(parameter.show_default, str):
        default = f"`{parameter.show_default}`"
    elif parameter.envvar:
        default = f"`${parameter.envvar}`"
    return f"`{' '.join(words)}`", default, _with_choices(parameter.help, choices)


def routes_page() -> Iterator[str]:
    yield from ("# Routes", ROUTES_INTRO)
    # Routes with the same method and description share a row.
    by_tag = defaultdict(lambda: defaultdict(list))
    for route in create_app(Service([], Settings(no_model=True))).routes:
        if isinstance(route, APIRoute) and route.include_in_schema:
            (method,), description = route.methods, _first_sentence(route.description)
            by_tag[route.tags[0]][method, description].append(f"`{route.path_format}`")
    for tag in sorted(by_tag, key=list(ROUTE_SECTIONS).index):
        title, note = ROUTE_SECTIONS[tag]
        rows = [(method, ", ".join(paths), text) for (method, text), paths in by_tag[tag].items()]
        yield from (f"## {title}", note, _table(("Method", "Path", "Description"), rows))


def _value(value: Any) -> str:
    value = to_jsonable_python(value)
    if value in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _with_choices(text: str, choices: Iterable[str]) -> str:
    listed = ", ".join(f"`{choice}`" for choice in choices)
    return f"{text} The choices are {listed}." if listed else text


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) (?=[A-Z`])", " ".join(text.split()))[0]


def _table(heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    if undescribed := [" ".join(row) for row in rows if not row[-1]]:
        raise ValueError(f"Give these a description or a docstring: {undescribed}")
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (heads, *rows)]
    lines.insert(1, " | ".join(["---"] * len(heads)))
    return "\n".join(f"| {line} |" for line in lines)


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    blocks = {"settings": settings_page(), "commands": commands_page(), "routes": routes_page()}
    return {
        FOLDER / f"{name}.md": "\n\n".join(filter(None, [*page, NOTICE])) + "\n"
        for name, page in blocks.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
