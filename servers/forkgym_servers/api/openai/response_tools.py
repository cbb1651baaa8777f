"""Turns the tools of a Responses request into plain functions, and their calls back again."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from forkgym.errors import BadRequest
from forkgym_servers.api.openai.fit_messages_to_template import warn_once

Json = dict[str, Any]

TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Declared(NamedTuple):
    namespace: str | None
    name: str
    is_custom: bool


class ResponseTools:
    """A request's tools. `functions` has them as a chat request does.

    A tool in a namespace gets a longer name, and a custom tool takes its text as `input`.
    """

    def __init__(self, tools: Iterable[Json]) -> None:
        self.functions: list[Json] = []
        self.strict = False
        self._declared: dict[str, _Declared] = {}
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    for member in members:
                        self._add(member, namespace, tool.get("description"))
                case {"type": "web_search", "external_web_access": False}:  # Codex's default.
                    warn_once("A request offers the tool web_search, which the model is not shown.")
                case _:
                    self._add(tool, None, None)

    def call_item(self, call: Json) -> Json:
        """Return a chat message's call as an item of a response's output."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        declared = self._declared.get(name, _Declared(None, name, False))
        item = {"id": f"fc_{call['id']}", "call_id": call["id"], "name": declared.name}
        item |= {"namespace": declared.namespace} if declared.namespace else {}
        match json.loads(arguments) if declared.is_custom else None:
            case {"input": str(text), **others} if not others:
                item |= {"type": "custom_tool_call", "input": text}
            case _:  # A custom tool with other arguments is the model's mistake, and stays one.
                item |= {"type": "function_call", "arguments": arguments}
        return item | {"status": "completed"}

    def _add(self, tool: Any, namespace: str | None, preamble: Any) -> None:
        if not isinstance(tool, dict) or tool.get("type") not in ("function", "custom"):
            raise BadRequest(
                "Only tools of the type 'function' or 'custom', and namespaces of those, are "
                "supported. Remove the others.",
                code="unsupported_parameter",
            )
        if not isinstance(tool.get("name"), str):
            raise BadRequest('A tool has no name. Write it as {"type": "function", "name": ...}.')
        declared = _Declared(namespace, tool["name"], tool["type"] == "custom")
        name = flat_name(namespace, tool["name"])
        if self._declared.setdefault(name, declared) != declared:
            raise BadRequest(f"Two tools would both be called {name!r:.100}. Rename one.")
        self.strict |= bool(tool.get("strict"))
        description, parameters = tool.get("description"), tool.get("parameters")
        if preamble or declared.is_custom:
            texts = preamble, description, _input_grammar(tool)
            description = "\n\n".join(str(text) for text in texts if text)
        function = {"name": name, "description": description}
        function["parameters"] = TEXT_INPUT if declared.is_custom else parameters
        function = {key: value for key, value in function.items() if value is not None}
        self.functions.append({"type": "function", "function": function})


def flat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool.

    >>> flat_name("mcp__shop__", "buy"), flat_name("goals", "get"), flat_name(None, "get")
    ('mcp__shop__buy', 'goals__get', 'get')
    """
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _input_grammar(tool: Json) -> str | None:
    match tool.get("format"):
        case {"type": "grammar", "syntax": syntax, "definition": definition}:
            warn_once("A custom tool has a grammar, which is shown to the model but not enforced.")
            return f"The input must follow this {syntax} grammar:\n{definition}"
    return None
