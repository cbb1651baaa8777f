"""Defines the body of a chat completion, and converts it for the template and the engine."""

from __future__ import annotations

import json
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Field, model_validator

from forkgym.constrained.reply_plan import Demands
from forkgym.engines.protocol import Sampling
from forkgym.images.parts import url_part
from forkgym.tokens.tokenizer import Tokenizer, traits_of
from forkgym_servers.api.openai.fit_messages_to_template import (
    Hints,
    template_variables,
    with_shown_roles,
)
from forkgym_servers.api.openai.message_fields import with_known_fields
from forkgym_servers.api.openai.shared_request_fields import MAX_TOP_LOGPROBS, ChoiceOptions
from forkgym_servers.api.openai.tool_choice_and_response_format import ResponseFormat, read_demands
from forkgym_servers.api.request_limits import Items


class Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class ImageUrl(BaseModel):
    url: str


class Part(BaseModel):
    type: str
    text: str = ""
    image_url: ImageUrl | str | None = None
    video: Items[str] | None = Field(default=None, description="The data URLs of its frames.")

    def plain(self) -> list[dict[str, Any]]:
        """Return this as text and image parts. A part of another kind keeps its type."""
        if self.type in ("image_url", "input_image") and (image := self.image_url):
            return [url_part(image if isinstance(image, str) else image.url)]
        if self.type == "video" and self.video:
            return [url_part(frame) for frame in self.video]
        return [{"type": self.type, "text": self.text}]


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _use_or_refuse(cls, message: Any) -> Any:
        return (
            with_known_fields(message, cls.model_fields) if isinstance(message, dict) else message
        )

    def for_template(self) -> dict[str, Any]:
        """Return the message as a template expects it.

        Templates know no developer role, test whether keys are present, and want arguments as
        objects.
        """
        message = {key: value for key, value in self.model_dump().items() if value}
        if self.content and not isinstance(self.content, str):
            message["content"] = [each for part in self.content for each in part.plain()]
        if self.role == "developer":
            message["role"] = "system"
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _parse_arguments(call["function"]["arguments"])
        return message


class TemplateInputs(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    variables: dict[str, Any] | None


class ChatRequest(ChoiceOptions):
    turned_off = ChoiceOptions.turned_off | {"modalities": ["text"]}
    format_option: ClassVar[str] = "response_format"
    """The name by which the client knows `response_format`."""

    messages: Items[Message] = Field(min_length=1)
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    def for_template(self, tokenizer: Tokenizer) -> TemplateInputs:
        """Return what the chat template is given. `chat_template_kwargs` override the hints."""
        variables = self.chat_template_kwargs
        if hinted := template_variables(self._hints(), traits_of(tokenizer)):
            variables = hinted | (variables or {})
        return TemplateInputs(self.template_messages(), self.tools or [], variables)

    def template_messages(self) -> list[dict[str, Any]]:
        return [message.for_template() for message in self.messages]

    def has_strict_tool(self) -> bool:
        functions = (tool.get("function") for tool in self.tools or ())
        return any(isinstance(each, dict) and each.get("strict") for each in functions)

    def _hints(self) -> Hints:
        return Hints(effort=self.reasoning_effort)

    def samplings(self, max_model_len: int) -> list[Sampling]:
        """Return the sampling values of each choice."""
        max_tokens = self.max_completion_tokens or self.max_tokens or max_model_len
        return [
            self.sampling(choice, max_tokens, top_logprobs=self.top_logprobs or 0)
            for choice in range(self.n or 1)
        ]

    def demands(self) -> Demands:
        return read_demands(
            self.tools or [], self.tool_choice, self.parallel_tool_calls, self.response_format
        )


class TranslatedChat(ChatRequest):
    """A request of another API, whose order of roles was not written with a template in mind."""

    hints: Hints = Hints()
    listed_tools: list[dict[str, Any]] | None = None
    """The tools at the top of the prompt, if those differ from the `tools` that can be called."""
    strict: bool = False
    """Whether a tool was marked as strict, which the converted `tools` do not show."""

    def for_template(self, tokenizer: Tokenizer) -> TemplateInputs:
        messages, tools, variables = super().for_template(tokenizer)
        listed = tools if self.listed_tools is None else self.listed_tools
        return TemplateInputs(with_shown_roles(messages, traits_of(tokenizer)), listed, variables)

    def has_strict_tool(self) -> bool:
        return self.strict

    def _hints(self) -> Hints:
        return self.hints


def _parse_arguments(arguments: str | dict[str, Any]) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
