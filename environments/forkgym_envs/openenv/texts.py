"""Between a model's text and OpenEnv's objects."""

from __future__ import annotations

import json
import re
from typing import Any

from forkgym import GymError
from forkgym_envs.openenv.server import Json

FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)


def text_field(action: Json) -> str | None:
    """The field that takes a reply as it is, if the action needs nothing but free text."""
    fields = action["properties"]
    texts = [name for name, field in fields.items() if _is_free_text(field)]
    needed = action.get("required") or (texts if texts == ["text"] else list(fields))
    return needed[0] if len(needed) == 1 and needed[0] in texts else None


def object_in(reply: str) -> Json | None:
    """The JSON object that a reply is, or else holds in its last code block, after any thinking."""
    reply = reply.rpartition("</think>")[2] if not reply.lstrip().startswith("{") else reply
    for candidate in (reply, *FENCE.findall(reply)[-1:]):
        try:
            value = json.loads(candidate)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            return value
    return None


def shown(observation: Json, field: str | None) -> str:
    """`metadata` is for the trainer, and may hold the answer."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    if field is not None:
        if field not in fields:
            raise GymError(
                f"The observation has no field {field!r}. Set the option observation_field to "
                f"one of: {', '.join(fields)}."
            )
        return _as_text(fields[field])
    values = list(fields.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return _as_text(fields) if fields else ""


def tool_result(observation: Json) -> str:
    if error := observation.get("error"):
        if error["error_type"] == "transport_error":
            raise GymError(f"The OpenEnv server could not reach its tool: {error['message']}")
        return f"Error: {error['message']}"
    if "result" not in observation:
        return shown(observation, None)
    match result := observation["result"]:
        case {"content": [*parts]} if parts and all("text" in part for part in parts):
            return "\n".join(part["text"] for part in parts)
        case {"content": _, "data": data}:
            return _as_text(data)
    return _as_text(result)


def _is_free_text(field: Json) -> bool:
    return field.get("type") == "string" and not field.keys() & {"enum", "const"}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
