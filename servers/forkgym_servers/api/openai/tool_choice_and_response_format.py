"""Reads `tool_choice` and `response_format`, the options that say what a reply must be."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from forkgym.constrained.reply_plan import Demands
from forkgym.errors import BadRequest


class JsonSchema(BaseModel):
    """A schema is enforced whatever `strict` says, and is not shown to the model."""

    model_config = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        schema = self.json_schema.json_schema if self.json_schema else None
        if (schema is None) == (self.type == "json_schema"):
            raise BadRequest(
                "The format json_schema needs a schema, and no other format takes one. Change the "
                "format's type or its schema."
            )
        return {"type": "object"} if self.type == "json_object" else schema


def read_demands(
    tools: list[dict[str, Any]],
    tool_choice: str | dict[str, Any] | None,
    parallel: bool | None,
    response_format: ResponseFormat | None,
) -> Demands:
    schema = response_format.required_schema() if response_format else None
    calls: Literal["auto", "none", "required"]
    match tool_choice:
        case None | "auto":
            calls = "auto"
        case "none" | "required":
            calls = tool_choice
        case {"type": "function", "function": {"name": str(name)}}:
            calls, parallel = "required", False
            tools = [tool for tool in tools if _name(tool) == name]
            if not tools:
                raise BadRequest(f"tool_choice names {name!r:.100}, so add that to tools.")
        case _:
            raise BadRequest(
                "This tool_choice is not supported. Give auto, none, required or one function.",
                code="unsupported_parameter",
            )
    if calls == "required" and not (tools and all(map(_name, tools))):
        raise BadRequest("tool_choice requires a call, so give tools, each a function with a name.")
    return Demands(tools=tools, calls=calls, parallel=parallel is not False, schema=schema)


def _name(tool: dict[str, Any]) -> str | None:
    match tool.get("function", tool):
        case {"name": str(name)}:
            return name
    return None
