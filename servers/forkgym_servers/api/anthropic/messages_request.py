"""Defines the body of a call to the Messages API, and converts it to a chat request."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from forkgym.agents.outside_agent_recording import NO_THREADS
from forkgym.agents.rollout_settings import MAX_STOPS
from forkgym.errors import BadRequest
from forkgym_servers.api.anthropic.chat_conversion import ChatConversion
from forkgym_servers.api.anthropic.content_blocks import (
    TEXT_AS_BLOCK,
    AnyMessage,
    Strict,
    Text,
    Tool,
)
from forkgym_servers.api.openai.chat_request import TranslatedChat
from forkgym_servers.api.openai.fit_messages_to_template import Hints
from forkgym_servers.api.openai.shared_request_fields import Options, StopString
from forkgym_servers.api.openai.tool_choice_and_response_format import JsonSchema, ResponseFormat
from forkgym_servers.api.request_limits import Items

# These say where, how fast and on whose bill a request is served, and cannot change the reply.
IGNORED = ("cache_control", "inference_geo", "speed", "billing_policy", "diagnostics")
THINKS = {"enabled": True, "disabled": False, "adaptive": None}


class ThinkingOptions(Strict):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = Field(default=None, description="The thinking is always returned.")


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | dict[str, Any]:
        if (self.type == "tool") != (self.name is not None):
            raise BadRequest("A tool_choice of the type 'tool' needs a name, and no other has one.")
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class OutputFormat(Strict):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextManagement(Strict):
    edits: Items[dict[str, Any]] = []

    def refuse_edits(self) -> None:
        """Refuse all but the edit that Claude Code asks for, which keeps everything."""
        for edit in self.edits:
            keeps_all = edit.get("keep") in ("all", {"type": "all"})
            if not (keeps_all and str(edit.get("type")).startswith("clear_thinking")):
                raise BadRequest(
                    "The service does not edit a conversation. Leave context_management out, and "
                    "shorten the messages in the client.",
                    code="unsupported_parameter",
                )


class _EquivalentChat(TranslatedChat):
    format_option = "output_config.format"


class CountRequest(Options):
    """Holds all that decides a prompt."""

    turned_off = Options.turned_off | {"mcp_servers": []}

    messages: Items[AnyMessage] = Field(min_length=1)
    system: Annotated[Items[Text] | None, TEXT_AS_BLOCK] = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stop_sequences: Annotated[list[StopString], Field(max_length=MAX_STOPS)] | None = None
    max_tokens: int | None = Field(default=None, ge=1)

    def unknown_options(self) -> dict[str, Any]:
        return {k: v for k, v in super().unknown_options().items() if k not in IGNORED}

    def as_chat(self) -> TranslatedChat:
        self.refuse_unsupported()
        if self.context_management:
            self.context_management.refuse_edits()
        tools, choice = self.tools or [], self.tool_choice
        converted = ChatConversion(self.system or (), self.messages, tools)
        output = self.output_config or OutputConfig()
        schema = JsonSchema(schema=output.format.json_schema) if output.format else None
        return _EquivalentChat(
            messages=converted.messages,  # type: ignore[arg-type]
            tools=[tool.function() for tool in tools if tool.name in converted.callable],
            listed_tools=[tool.function() for tool in tools if not tool.defer_loading],
            strict=any(tool.strict for tool in tools),
            tool_choice=choice.for_chat() if choice else None,
            parallel_tool_calls=False if choice and choice.disable_parallel_tool_use else None,
            response_format=ResponseFormat(type="json_schema", json_schema=schema)
            if schema
            else None,
            hints=Hints(
                thinking=THINKS[self.thinking.type] if self.thinking else None,
                effort=output.effort,
                budget=self.thinking.budget_tokens if self.thinking else None,
            ),
            stop=[*(self.stop_sequences or ())] or self.stop,
            **self.model_dump(
                include={*Options.model_fields, "chat_template_kwargs", "max_tokens"} - {"stop"}
            ),
        )


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)

    def as_chat(self) -> TranslatedChat:
        if self.unknown_options().get("thread"):
            raise BadRequest(
                "The service keeps no threads. Leave thread out, and send all the messages.",
                code=NO_THREADS,
            )
        if self.messages[-1].role == "assistant":
            raise BadRequest(
                "The model cannot continue a reply that is already begun. End the messages with "
                "one from the user.",
                code="unsupported_parameter",
            )
        if self.stop and self.stop_sequences:
            raise BadRequest("Give the stop strings in stop_sequences, and leave stop out.")
        return super().as_chat()
