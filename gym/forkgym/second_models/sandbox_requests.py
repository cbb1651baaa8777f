"""Limits what the policy's code in a sandbox can make a second model's server do."""

from __future__ import annotations

from typing import Any

from forkgym.tools.json_schema import ToolError

FIELDS = (
    *("messages", "tools", "tool_choice", "response_format"),
    *("temperature", "top_p", "max_tokens", "stop", "seed"),
)


def check_sandbox_request(body: dict[str, Any]) -> None:
    """Refuse whatever could make the server reach the network, such as an image's URL."""
    if others := body.keys() - FIELDS:
        raise ToolError(f"A sandbox may not set {min(others)!r:.60}, only {', '.join(FIELDS)}.")
    tools = body.get("tools") or []
    if not isinstance(tools, list) or not all(map(_is_function, tools)):
        raise ToolError("A sandbox may offer a second model only tools of the type function.")
    for message in body["messages"]:
        content = message.get("content") or ""
        is_parts = isinstance(content, list) and all(map(_is_inline, content))
        if not (is_parts or isinstance(content, str)):
            raise ToolError("A sandbox may send a second model only text, and images as data URLs.")


def _is_function(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "function"


def _is_inline(part: Any) -> bool:
    match part:
        case {"type": "text", "text": str(), **rest}:
            return not rest
        case {"type": "image_url", "image_url": {"url": str(url)}, **rest}:
            return url.startswith("data:image/") and not rest
    return False
