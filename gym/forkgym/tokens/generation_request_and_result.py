"""Defines what an engine is asked for and what it returns, and checks that a result is sound."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from forkgym.endings import FailureKind
from forkgym.errors import GymError
from forkgym.tokens.prompt import ImageSpan

NUMBER = (float, int)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to sample one turn. An engine applies exactly these values, never a model's defaults."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    seed: int | None = None
    stop: tuple[str, ...] = ()
    grammar: str | None = None
    """An XGrammar structural tag, as JSON, that the reply must follow before it ends the turn.

    Only an engine whose `applies_grammars` attribute is true is ever given one.
    """
    images: tuple[ImageSpan, ...] = ()
    """The prompt's images. Only an engine whose `accepts_images` is true is given any."""

    # The remaining fields ask for reports. An engine leaves out a report that it cannot give.
    logprobs: bool = True
    """Whether the logprobs will be used. If not, they need not reflect the temperature."""
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    routes_from: int | None = None
    """Ask for the routed experts of every position from this one on."""


@dataclass(frozen=True, kw_only=True)
class ExpertRoutes:
    """The experts that consecutive positions were routed to, as `[rows, layers, top_k]`."""

    start: int
    shape: tuple[int, int, int]
    dtype: Literal["uint8", "uint16"]
    data: bytes
    """The expert ids, little-endian and in C order."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The result of one turn: each sampled token with its logprob, the end-of-turn token too."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] | None
    """This is None only for a piece of a stream that is not the last."""
    version: int = 0
    """The weight version that sampled the first token."""
    version_changes: tuple[tuple[int, int], ...] = ()
    """Each weight update during the turn, as the index of its first token and its version."""
    top_logprobs: list[dict[int, float]] | None = None
    """The logprobs of the likeliest ids at each sampled token."""
    prompt_logprobs: list[dict[int, float]] | None = None
    """The logprobs of the actual id and the likeliest ids, at each prompt token but the first."""
    routes: ExpertRoutes | None = None
    """The routed experts from `routes_from` on. The last token has not been through the model."""
    constrained: int = 0
    """How many tokens at the end were sampled under a grammar, which their logprobs reflect."""


class EngineError(GymError):
    """The engine is down, stalled or gave a reply that cannot be trusted."""

    status = 502
    code = FailureKind.ENGINE_ERROR.value


class BrokenLogprobs(EngineError):
    """The engine gave a logprob that is positive, infinite or not a number."""

    code = FailureKind.INVALID_LOGPROBS.value

    def __init__(self, source: str, logprob: object):
        super().__init__(
            f"{source} gave {logprob} as the logprob of a token. Its logits are probably broken: "
            "check the weights and their dtype."
        )


def check_generation(generation: Generation, source: str = "The engine") -> None:
    """Refuse a generation that would put a wrong number in front of a trainer."""
    token_ids, logprobs = generation.token_ids, generation.logprobs
    if not token_ids or len(token_ids) != len(logprobs):
        raise EngineError(f"{source} gave {len(token_ids)} token ids and {len(logprobs)} logprobs.")
    for token, logprob in (
        () if _is_plainly_valid(generation) else zip(token_ids, logprobs, strict=True)
    ):
        if type(token) is not int or token < 0:
            raise EngineError(f"{source} gave {token!r} as a token id.")
        # vLLM writes -9999 for minus infinity, and rounding can pass zero by a hair.
        if not (isinstance(logprob, NUMBER) and -9999.0 < logprob < 1e-3):
            raise BrokenLogprobs(source, logprob)
    for row in (*(generation.top_logprobs or ()), *(generation.prompt_logprobs or ())):
        for logprob in row.values():
            if not (isinstance(logprob, NUMBER) and logprob < 1e-3):
                raise BrokenLogprobs(source, logprob)


class _PlainlyValid(msgspec.Struct):
    token_ids: list[Annotated[int, msgspec.Meta(ge=0)]]
    logprobs: list[Annotated[float, msgspec.Meta(gt=-9999.0, le=0.0)]]


def _is_plainly_valid(generation: Generation) -> bool:
    """Check the common case quickly, without a loop in Python."""
    try:
        msgspec.convert(generation, _PlainlyValid, from_attributes=True)
    except msgspec.ValidationError:
        return False
    return True
