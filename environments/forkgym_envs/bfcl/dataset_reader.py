"""Reads BFCL's tasks from its installed package, and turns its schemas and gold calls into ours."""

from __future__ import annotations

import ast
import functools
import inspect
import json
from importlib.resources import files
from typing import Any

from forkgym import Task
from forkgym_envs.bfcl.simulated_apis import Call, api_class

JSON_SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def tasks(split: str) -> list[Task]:
    name = f"BFCL_v4_multi_turn_{split}.json"
    gold = {row["id"]: row["ground_truth"] for row in _rows("possible_answer", name)}
    return [_task(row, gold[row["id"]], split == "long_context") for row in _rows(name)]


def _task(row: dict[str, Any], gold: list[list[str]], long_context: bool) -> Task:
    from bfcl_eval.constants.default_prompts import DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC

    apis, added = row["involved_classes"], row.get("missed_function", {})
    tools = {tool["function"]["name"]: tool for api in apis for tool in _tools_of(api)}
    turns = []
    for number, messages in enumerate(row["question"]):
        new_tools = [tools.pop(name) for name in added.get(str(number), ()) if name in tools]
        notice = {"role": "user", "content": DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC}
        turns.append({"messages": [notice] if str(number) in added else messages})
        turns[-1]["new_tools"] = new_tools
    data = {
        "apis": {api: row["initial_config"].get(api, {}) for api in apis},
        "long_context": long_context,
        "tools": list(tools.values()),
        "turns": turns,
    }
    return Task(row["id"], data, {"gold": [[_call(c, apis) for c in turn] for turn in gold]})


def _call(source: str, apis: list[str]) -> Call:
    """Read a gold call, which is Python text, without running it."""
    node = ast.parse(source.strip(), mode="eval").body
    assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    name = node.func.id
    method = next(getattr(cls, name) for cls in map(api_class, apis[::-1]) if hasattr(cls, name))
    parameters = list(inspect.signature(method).parameters)[1:]
    arguments = dict(zip(parameters, map(ast.literal_eval, node.args), strict=False))
    return name, arguments | {str(each.arg): ast.literal_eval(each.value) for each in node.keywords}


@functools.cache
def _tools_of(api: str) -> list[dict[str, Any]]:
    from bfcl_eval.constants.executable_backend_config import MULTI_TURN_FUNC_DOC_FILE_MAPPING

    return [
        {
            "type": "function",
            "function": {
                "name": doc["name"],
                "description": doc["description"],
                "parameters": _json_schema(doc["parameters"]),
            },
        }
        for doc in _rows("multi_turn_func_doc", MULTI_TURN_FUNC_DOC_FILE_MAPPING[api])
    ]


def _json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    converted = dict(schema)
    if "type" in schema:
        converted["type"] = JSON_SCHEMA_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = _json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {n: _json_schema(s) for n, s in schema["properties"].items()}
    return converted


def _rows(*path: str) -> list[dict[str, Any]]:
    lines = files("bfcl_eval").joinpath("data", *path).read_bytes().splitlines()
    return [json.loads(line) for line in lines]
