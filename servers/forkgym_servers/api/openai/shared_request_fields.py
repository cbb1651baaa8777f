"""Defines the options that all the sampling routes share."""

from __future__ import annotations

import hashlib
import json
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from forkgym.agents.rollout_settings import MAX_STOPS
from forkgym.engines.protocol import Sampling
from forkgym.errors import BadRequest

MAX_TOP_LOGPROBS = 20
MAX_N = 128
# These say who asks or how the request is billed, and cannot change the reply.
IGNORED = frozenset(
    ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
)

StopString = Annotated[str, Field(max_length=1000)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Options(BaseModel):
    """The options of every sampling route. Null means the default, as at OpenAI."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    turned_off: ClassVar[dict[str, Any]] = {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "repetition_penalty": 1,
        "min_p": 0,
        "logit_bias": {},
    }
    """These are not implemented, so each is accepted only with the value that turns it off."""

    model: str | None = Field(default=None, description="Any name selects the service's one model.")
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def refuse_unsupported(self) -> None:
        """Raise for any option that would otherwise have to be ignored."""
        for name, value in self.unknown_options().items():
            if value is not None and name not in IGNORED and value != self.turned_off.get(name):
                raise unsupported(name, value)

    def sampling(self, choice: int, max_tokens: int, **reports: Any) -> Sampling:
        self.refuse_unsupported()
        return Sampling(
            max_tokens=max_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=self.top_p or 1.0,
            top_k=self.top_k or -1,
            seed=None if self.seed == -1 else _choice_seed(self.seed, choice),  # As in vLLM.
            stop=self.stop_strings,
            **reports,
        )

    def unknown_options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ChoiceOptions(Options):
    """The options that chat completions and completions add. The `return_` ones are vLLM's."""

    n: int | None = Field(default=None, ge=1, le=MAX_N)
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


def unsupported(name: str, value: Any) -> BadRequest:
    """Return the error for an unsupported option.

    Objects are not quoted, because NeMo Gym takes any 400 that says "max_tokens" for an overflow.
    """
    shown = name if isinstance(value, dict | list) else f"{name}={json.dumps(value)[:100]}"
    return BadRequest(f"{shown} is not supported. Leave {name} out.", code="unsupported_parameter")


def _choice_seed(seed: int | None, index: int) -> int | None:
    """Derive a choice's seed. With seed + index, choice 1 of seed 7 would be choice 0 of seed 8."""
    if seed is None or index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d/%d" % (seed, index), digest_size=7).digest())
