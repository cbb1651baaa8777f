"""Defines the body of a call to the Responses API, and converts it to a chat request."""

from __future__ import annotations

import functools
import json
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator

from forkgym.errors import BadRequest
from forkgym_servers.api.openai.chat_request import Part, TranslatedChat
from forkgym_servers.api.openai.fit_messages_to_template import Hints
from forkgym_servers.api.openai.response_tools import ResponseTools, flat_name
from forkgym_servers.api.openai.shared_request_fields import Options
from forkgym_servers.api.openai.tool_choice_and_response_format import JsonSchema, ResponseFormat
from forkgym_servers.api.request_limits import Items

TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
# Codex sends the first, and neither can change the reply.
IGNORED = ("client_metadata", "prompt_cache_retention")


class MessageItem(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part]


class ReasoningItem(BaseModel):
    content: Items[Part] | None = None
    summary: Items[Part] | None = None
    encrypted_content: str | None = None


class CallItem(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({"input": self.input})


class OutputItem(BaseModel):
    call_id: str
    output: str | Items[Part]


def _item_type(item: Any) -> Any:
    if not isinstance(item, dict) or not isinstance(item.get("type"), str | None):
        return None
    return item.get("type") or "message"


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[OutputItem, Tag("function_call_output")]
    | Annotated[OutputItem, Tag("custom_tool_call_output")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="Must be a message, reasoning, function_call, custom_tool_call or the "
        "output of such a call",
    ),
]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: str | None = None
    summary: str | None = Field(default=None, description="The reasoning is returned in full.")


class _EquivalentChat(TranslatedChat):
    format_option = "text"


class ResponseRequest(Options):
    turned_off = Options.turned_off | {
        "background": False,
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    input: Items[Item] = Field(
        min_length=1, description="A list of items, or a text as one user message."
    )
    instructions: str | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = Field(
        default=None, description="The reasoning is returned as text, which serves the same end."
    )
    chat_template_kwargs: dict[str, Any] | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)

    @field_validator("input", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("instructions", "tools", "tool_choice")
    @classmethod
    def _require_json(cls, value: Any) -> Any:
        """Refuse a value that the reply, which echoes it, could not hold."""
        try:
            orjson.dumps(value)
        except orjson.JSONEncodeError as error:
            raise ValueError(f"The reply could not repeat this as JSON ({error})") from None
        return value

    @functools.cached_property
    def declared_tools(self) -> ResponseTools:
        return ResponseTools(self.tools or ())

    def unknown_options(self) -> dict[str, Any]:
        return {k: v for k, v in super().unknown_options().items() if k not in IGNORED}

    def as_chat(self) -> TranslatedChat:
        if self.unknown_options().get("previous_response_id"):
            raise BadRequest(
                "Responses are not stored, so previous_response_id cannot work. Send the earlier "
                "items in input.",
                code="unsupported_parameter",
            )
        self.refuse_unsupported()
        reasoning = self.reasoning or ReasoningOptions()
        if any(value is not None for value in (reasoning.model_extra or {}).values()):
            raise BadRequest(
                "reasoning may have only effort and summary. Remove its other fields.",
                code="unsupported_parameter",
            )
        shared = {*Options.model_fields, "parallel_tool_calls"}
        choice, wanted = self.tool_choice, self.text.format if self.text else None
        if isinstance(choice, dict) and "name" in choice:
            kind = "function" if choice.get("type") == "custom" else choice.get("type")
            choice = {"type": kind, "function": {"name": choice["name"]}}
        return _EquivalentChat(
            tool_choice=choice,
            response_format=ResponseFormat(type=wanted.type, json_schema=wanted)
            if wanted
            else None,
            messages=self._messages(),
            tools=self.declared_tools.functions,
            strict=self.declared_tools.strict,
            hints=Hints(effort=reasoning.effort, verbosity=(self.text or TextOptions()).verbosity),
            chat_template_kwargs=self.chat_template_kwargs,
            max_tokens=self.max_output_tokens,
            **self.model_dump(include=shared),
        )

    def _messages(self) -> list[Any]:
        """Convert the items. A turn's reasoning, text and calls become one chat message."""
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        def turn(*without: str) -> dict[str, Any]:
            """Return the last assistant message if it lacks these keys, or else start one."""
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or not last.keys().isdisjoint(without):
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, ReasoningItem):
                thought = _text(item.content or item.summary or "")
                if item.encrypted_content and not thought:
                    raise BadRequest(
                        "Encrypted reasoning cannot be read. Send its text, or no item."
                    )
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            elif isinstance(item, CallItem | CustomCallItem):
                name = flat_name(item.namespace, item.name)
                call = {"id": item.call_id, "function": {"name": name, "arguments": item.arguments}}
                turn().setdefault("tool_calls", []).append(call)
            elif isinstance(item, OutputItem):
                output = _content(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            elif item.role == "assistant":
                turn("content")["content"] = _text(item.content)
            else:
                messages.append({"role": item.role, "content": _content(item.content)})
        return messages


def _content(content: str | list[Part]) -> str | list[Part]:
    """Return text, or parts if some are images."""
    if isinstance(content, str) or not any(part.image_url or part.video for part in content):
        return _text(content)
    return [Part(type="text", text=p.text) if p.type in TEXT_PARTS else p for p in content]


def _text(content: str | list[Part]) -> str:
    if isinstance(content, str):
        return content
    if any(part.type not in TEXT_PARTS for part in content):
        raise BadRequest(
            "An item's content must be text or text parts. A user or a tool may also give an "
            "input_image whose image_url is a data URL. Remove the others."
        )
    return "\n".join(part.text for part in content)
