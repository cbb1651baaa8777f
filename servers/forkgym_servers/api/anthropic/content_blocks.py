"""Defines the blocks that the messages of a Messages request hold, and its tools."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from forkgym_servers.api.request_limits import Items

# These concern caching, delivery or a reply's origin, and say nothing to the model.
BOOKKEEPING = frozenset({"cache_control", "eager_input_streaming", "caller", "parsed_output"})


class Strict(BaseModel):
    """Refuses a field that it does not know, unless that is null or only bookkeeping."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_bookkeeping(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None and k not in BOOKKEEPING}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


TEXT_AS_BLOCK = BeforeValidator(_as_blocks)
BY_TYPE = Field(discriminator="type")


class Tool(Strict):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[Any] = []
    type: Literal["custom"] = "custom"
    allowed_callers: Items[Literal["direct"]] = []
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_built_in(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
            raise ValueError(
                f"The built-in tool {tool['type']!r:.60} is not supported. Remove it, or define "
                "it with a name and an input_schema"
            )
        return tool

    def function(self) -> dict[str, Any]:
        """Return the tool as a chat request has it."""
        examples = [f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples]
        text = "\n".join(filter(None, [self.description, *examples]))
        function = {"name": self.name, **({"description": text} if text else {})}
        return {"type": "function", "function": {**function, "parameters": self.input_schema}}


class Text(Strict):
    type: Literal["text"]
    text: str
    citations: Items[Any] = []


class InlineImage(Strict):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class LinkedImage(Strict):
    type: Literal["url"]
    url: str


class Image(Strict):
    type: Literal["image"]
    source: Annotated[InlineImage | LinkedImage, BY_TYPE]


class PlainSource(Strict):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class Document(Strict):
    type: Literal["document"]
    source: PlainSource
    title: str = ""
    context: str = ""


class ToolReference(Strict):
    """Reveals a tool that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str


class ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[Text | Image | Document | ToolReference, BY_TYPE]], TEXT_AS_BLOCK
    ] = []
    is_error: bool = False


class Thinking(Strict):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class NamedTool(Strict):
    type: Literal["tool_reference"]
    name: str


class ToolChange(Strict):
    type: Literal["tool_addition", "tool_removal"]
    tool: NamedTool


class UserMessage(Strict):
    role: Literal["user"]
    content: Annotated[
        Items[Annotated[Text | Image | Document | ToolResult, BY_TYPE]], TEXT_AS_BLOCK
    ]


class AssistantMessage(Strict):
    role: Literal["assistant"]
    content: Annotated[Items[Annotated[Text | Thinking | ToolUse, BY_TYPE]], TEXT_AS_BLOCK]


class SystemMessage(Strict):
    role: Literal["system"]
    content: Annotated[Items[Annotated[Text | ToolChange, BY_TYPE]], TEXT_AS_BLOCK]
    clear_at: Literal["never", "next_user_message"] = "never"


AnyMessage = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]
