"""Declares the outside agents of a service, which a run chooses among by name."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from forkgym.composed_settings import SettingsPart
from forkgym.errors import BadRequest, suggest

BUILT_IN = "builtin"
ONLY_FOR_COMMANDS = ("files", "stdin", "answer", "exit_codes")

# With the length in the pattern, its compiled form would take 10 MB.
Name = Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=100)]
Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
VariableName = Annotated[str, Field(pattern=r"^[^\x00=]+$")]


class AgentSettings(SettingsPart):
    """These settings describe one outside agent, which is a function or a command."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    function: str | None = Field(
        default=None, description="Call this function, given as FILE.py:function."
    )
    command: list[Word] = Field(
        default=[], description="Run this program with these arguments, without a shell."
    )
    env: dict[VariableName, Word] = Field(
        default={},
        description="Give the agent these environment variables, in addition to those of the "
        "service.",
    )
    files: dict[Word, str] = Field(
        default={},
        description="Create these files in the command's working folder, given as a mapping from "
        "file names to their text.",
    )
    stdin: Literal["nothing", "prompt"] = Field(
        default="nothing", description="Choose what the command reads on its standard input."
    )
    answer: Literal["last_reply", "stdout", "none"] = Field(
        default="last_reply",
        description="If the command exits before the episode has ended, send this to the "
        "environment as its final answer: the model's last reply, the command's standard output, "
        "or nothing.",
    )
    reply_tool: bool = Field(
        default=False,
        description="Add the MCP tool reply(text) to the environment's own, so that the agent can "
        "talk to a user in the middle of an episode.",
    )
    exit_codes: list[int] = Field(
        default=[0],
        min_length=1,
        description="List the command's exit codes that mean a normal end. Any other code counts "
        "as a crash.",
    )

    @field_validator("command", mode="before")
    @classmethod
    def _split(cls, command: Any) -> Any:
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("function")
    @classmethod
    def _check_function(cls, function: str | None) -> str | None:
        if function is not None and not function_name(function):
            raise ValueError("Must be FILE.py:function or module:function")
        return function

    @field_validator("files")
    @classmethod
    def _check_files(cls, files: dict[str, str]) -> dict[str, str]:
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts or not path.name:
                raise ValueError(f"{path} is not a file inside the command's folder")
        return files

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if bool(self.function) == bool(self.command):
            raise ValueError("Give either function or command")
        for name in ONLY_FOR_COMMANDS if self.function else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} is only for a command. Leave it out")
        return self


class OutsideAgentSettings(SettingsPart):
    """An outside agent is your own program, which plays episodes in place of the built-in loop."""

    agents: dict[Name, AgentSettings] = Field(
        default={},
        description="Map each outside agent's name to its settings. A run chooses one by giving "
        "that name as its setting agent.",
    )

    def with_default(self, default: str | None) -> Mapping[str, AgentSettings]:
        """Return all agents by name. `default` is the service's `agent`, which may add one."""
        agents = dict(self.agents)
        if default and (name := function_name(default)):
            if agents.setdefault(name, AgentSettings(function=default)).function != default:
                raise BadRequest(f"Two agents are called {name}. Drop or rename one.")
        elif default is not None and default not in (*agents, BUILT_IN):
            raise BadRequest(
                f"agent must be FILE.py:function or the name of an agent, not {default!r}. "
                + suggest(default, [*agents, BUILT_IN])
            )
        if BUILT_IN in agents:
            raise BadRequest(f"The name {BUILT_IN} stands for the built-in loop. Choose another.")
        return agents


def function_name(spec: str) -> str | None:
    """Return the function that `spec` names, or None if it does not name code.

    >>> function_name("agents/mine.py:play"), function_name("codex")
    ('play', None)
    """
    source, _, name = spec.rpartition(":")
    return name if source and name.isidentifier() else None


def name_in_runs(agent: str | None) -> str | None:
    """Return the name that a run stores for the service's `agent`. None is the built-in loop."""
    return None if agent in (None, BUILT_IN) else function_name(agent or "") or agent
