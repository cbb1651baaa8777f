"""The body of a chat completion, and what it means for the template and the engine."""

from __future__ import annotations

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from forkgym.errors import BadRequest
from forkgym.policy.engine import Sampling

# These say who asks or how the request is billed, and cannot change the reply.
IGNORED = frozenset(
    ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
)
# These are not implemented, so each is accepted only with the value that turns it off.
TURNED_OFF = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "parallel_tool_calls": True,
}


class Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Part(BaseModel):
    type: str
    text: str = ""


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates know no developer role, test for keys, and want arguments as objects."""
        message = {key: value for key, value in self.model_dump().items() if value}
        if self.role == "developer":
            message["role"] = "system"
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _parsed(call["function"]["arguments"])
        return message


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Null stands for the default everywhere, as it does at OpenAI."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[Message] = Field(min_length=1)
    model: str | None = Field(default=None, description="Any name: the service has one model.")
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: str | list[str] | None = None
    n: int | None = Field(default=None, ge=1, le=128)
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def samplings(self, max_model_len: int) -> list[Sampling]:
        """One for each choice. An option that would have to be ignored is refused here."""
        self._refuse_unsupported()
        return [
            Sampling(
                max_tokens=self.max_completion_tokens or self.max_tokens or max_model_len,
                temperature=1.0 if self.temperature is None else self.temperature,
                top_p=self.top_p or 1.0,
                top_k=self.top_k or -1,
                seed=_choice_seed(self.seed, index),
                stop=self.stop_strings,
            )
            for index in range(self.n or 1)
        ]

    def _refuse_unsupported(self) -> None:
        options = dict(self.model_extra or {})
        if self.tool_choice not in ("auto", "none"):
            options["tool_choice"] = self.tool_choice
        for name, value in options.items():
            if value is not None and name not in IGNORED and value != TURNED_OFF.get(name):
                raise BadRequest(
                    f"{name}={json.dumps(value)[:100]} is not supported. Leave {name} out.",
                    code="unsupported_parameter",
                )


def _choice_seed(seed: int | None, index: int) -> int | None:
    """With seed + index, the second choice of seed 7 would repeat the first of seed 8."""
    if seed is None or index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d/%d" % (seed, index), digest_size=7).digest())


def _parsed(arguments: str | dict[str, Any]) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
