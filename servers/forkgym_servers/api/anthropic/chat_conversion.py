"""Converts the messages of a Messages request to chat messages.

Clients send the same text now as a string and now as blocks. Both give one chat message, so that a
recorded call is still seen to continue the call before it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from forkgym.errors import BadRequest
from forkgym.images.parts import url_part
from forkgym_servers.api.anthropic import content_blocks as blocks

Json = dict[str, Any]
Shown = blocks.Text | blocks.Image | blocks.Document | blocks.ToolReference | blocks.ToolChange

BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code's first system block starts so. It is meant for the provider, and can vary."""


class ChatConversion:
    """Holds the `messages` of one request, and the names of the tools that are `callable` after.

    A deferred tool is defined in the message that reveals it. The list of tools at the top of the
    prompt therefore never changes, and the conversation stays one sequence.
    """

    def __init__(
        self,
        system: Sequence[blocks.Text],
        messages: Sequence[blocks.AnyMessage],
        tools: Sequence[blocks.Tool],
    ) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self.callable = {tool.name for tool in tools if not tool.defer_loading}
        text = self._content([b for b in system if not b.text.startswith(BILLING_LINE)])
        self.messages: list[Json] = [{"role": "system", "content": text}] if text else []
        for role, neighbours in groupby(_uncleared(messages), lambda message: message.role):
            content: list[Any] = [block for message in neighbours for block in message.content]
            self.messages += (
                [_reply(content)] if role == "assistant" else self._given(role, content)
            )

    def _given(self, role: str, content: list[Any]) -> Iterator[Json]:
        """Yield a message for each tool result, and one for each run of other blocks."""
        if not content:
            raise BadRequest(f"A {role} message has no content. Remove it.")
        for are_results, run in groupby(content, lambda b: isinstance(b, blocks.ToolResult)):
            if are_results:
                yield from map(self._result, run)
            else:
                yield {"role": role, "content": self._content([*run])}

    def _result(self, result: blocks.ToolResult) -> Json:
        # A chat message has no flag for a failed call, so the model is told in words.
        flag = [blocks.Text(type="text", text="Error:")] * result.is_error
        content = self._content([*flag, *result.content])
        return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}

    def _content(self, content: Sequence[Shown]) -> str | list[Json]:
        """Return text, or parts if some are images."""
        parts = [
            url_part(block.source.url)
            if isinstance(block, blocks.Image)
            else {"type": "text", "text": self._text(block)}
            for block in content
        ]
        if all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        return parts

    def _text(self, block: Shown) -> str:
        match block:
            case blocks.Document():
                return "\n".join(filter(None, [block.title, block.context, block.source.data]))
            case blocks.ToolReference():
                return self._reveal(block.tool_name)
            case blocks.ToolChange(type="tool_addition"):
                return self._reveal(block.tool.name)
            case blocks.ToolChange():
                self.callable.discard(block.tool.name)
                return f"You can no longer call the tool {block.tool.name}."
        assert isinstance(block, blocks.Text)
        return block.text

    def _reveal(self, name: str) -> str:
        if name not in self._tools:
            raise BadRequest(f"A message refers to the tool {name!r:.100}, so add that to tools.")
        self.callable.add(name)
        definition = json.dumps(self._tools[name].function(), ensure_ascii=False)
        return f"You can now call this tool: {definition}"


def _uncleared(messages: Sequence[blocks.AnyMessage]) -> list[blocks.AnyMessage]:
    """Leave out each system message that was to be shown only until the user's next message."""
    last_user = max((at for at, m in enumerate(messages) if m.role == "user"), default=0)
    return [
        message
        for at, message in enumerate(messages)
        if not (message.role == "system" and message.clear_at != "never" and at < last_user)
    ]


def _reply(content: list[blocks.Text | blocks.Thinking | blocks.ToolUse]) -> Json:
    """Join a reply's blocks with nothing between them, as a stream divided it."""
    return {
        "role": "assistant",
        "content": "".join(block.text for block in content if block.type == "text"),
        "reasoning_content": "".join(b.thinking for b in content if b.type == "thinking"),
        "tool_calls": [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in content
            if block.type == "tool_use"
        ],
    }
