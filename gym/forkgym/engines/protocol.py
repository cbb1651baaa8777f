"""Defines `Engine`, through which a rollout reaches a model: token ids in, token ids out."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from forkgym.endings import FailureKind
from forkgym.errors import BadRequest

# Code above the engines takes the protocol's types from here, together with the protocol.
from forkgym.tokens.generation_request_and_result import BrokenLogprobs as BrokenLogprobs
from forkgym.tokens.generation_request_and_result import EngineError as EngineError
from forkgym.tokens.generation_request_and_result import ExpertRoutes as ExpertRoutes
from forkgym.tokens.generation_request_and_result import Generation as Generation
from forkgym.tokens.generation_request_and_result import Sampling as Sampling
from forkgym.tokens.generation_request_and_result import check_generation as check_generation

if TYPE_CHECKING:
    from forkgym.tokens.tokenizer import Tokenizer


class Engine(Protocol):
    """A model that continues a list of token ids.

    Implement this to sample with your own engine in `forkgym.rollout`. That function never sets
    `Sampling.grammar`, so the engine can ignore it. An engine that reads `Sampling.images` says so
    with the attribute `accepts_images = True`.
    """

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def max_model_len(self) -> int: ...

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> Generation:
        """Sample one turn. Calls of one `session` share a prefix, and so a replica's cache."""
        ...


class StreamingEngine(Engine, Protocol):
    """An engine that can also stream a turn, as all of the service's engines can.

    The service's chat routes give a `Sampling.grammar` only to an engine that has the attribute
    `applies_grammars = True`.
    """

    def stream(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> AsyncGenerator[Generation, None]:
        """Yield the turn in pieces, each with only its new tokens. Closing this stops sampling.

        The first piece has any `prompt_logprobs`. The last, which may hold no token, has the
        `finish_reason` and any `routes`.
        """
        ...


class ContextOverflow(BadRequest):
    """The prompt leaves no room for a reply. Clients recognise this error by its wording."""

    code = FailureKind.CONTEXT_LENGTH_EXCEEDED.value

    def __init__(self, prompt_tokens: int, max_model_len: int):
        super().__init__(
            f"This model's maximum context length is {max_model_len} tokens. However, your prompt "
            f"has {prompt_tokens} tokens, which leaves no room for a reply. Shorten the prompt, "
            "or raise --max-model-len."
        )


@dataclass(frozen=True)
class TrainerWanted:
    """Nothing can be sampled until the trainer has done what `message` asks for."""

    message: str
    code: str | None = None
    """The error code to give readers, or None while the trainer may already be doing it."""


def reply_room(prompt_ids: Sequence[int], sampling: Sampling, max_model_len: int) -> int:
    """Return how many tokens a reply may have: `max_tokens`, or what is left of the context."""
    if not prompt_ids:
        raise BadRequest("The prompt is empty. Give at least one token.")
    if sampling.max_tokens < 1:
        raise BadRequest(f"max_tokens must be at least 1, not {sampling.max_tokens}.")
    if len(prompt_ids) >= max_model_len:
        raise ContextOverflow(len(prompt_ids), max_model_len)
    return min(sampling.max_tokens, max_model_len - len(prompt_ids))
