"""Who plays an episode: a model, or a task's reference solution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from forkgym.environment import Action, Message
from forkgym.episode import message_from
from forkgym.errors import BadRequest
from forkgym.policy.engine import ContextOverflow, Engine, Sampling
from forkgym.policy.tokenizer import with_text_content
from forkgym.policy.transcript import Transcript
from forkgym.records import TokenSequence
from forkgym.sampling.seeds import derive
from forkgym.sampling.settings import RolloutSettings


class OutOfMoves(Exception):
    """The player cannot take another turn. The argument is the episode's stop reason."""


class PromptTooLong(BadRequest):
    code = "prompt_too_long"


class Player(Protocol):
    cut_off: int
    """How many of its replies ran into a limit of tokens."""

    def see(self, observation: list[Message]) -> list[Message]:
        """Take in an observation, and return it as the player saw it."""
        ...

    async def act(self) -> Message: ...

    def sequences(self) -> list[TokenSequence]: ...


class ModelPlayer:
    def __init__(
        self,
        engine: Engine,
        settings: RolloutSettings,
        tools: Sequence[Mapping[str, Any]],
        session: str,
    ) -> None:
        self._engine, self._settings, self._session = engine, settings, session
        self._transcript = Transcript(
            engine.tokenizer,
            tools=tools,
            chat_template_kwargs=settings.chat_template_kwargs,
            history=settings.history,
            routed_experts=settings.routed_experts,
        )
        self._unread: list[Message] = []
        self._turn = self.cut_off = 0

    def see(self, observation: list[Message]) -> list[Message]:
        if self._turn and (limit := self._settings.max_observation_tokens):
            clip = self._engine.tokenizer.clip
            texts = map(with_text_content, observation)
            observation = [m | {"content": clip(m["content"], limit)} for m in texts]
        self._unread = observation  # Tokenized only if another turn follows.
        return observation

    async def act(self) -> Message:
        settings = self._settings
        self._transcript.observe(self._unread)
        prompt = self._transcript.token_ids
        if not self._turn and len(prompt) > (settings.max_prompt_tokens or len(prompt)):
            raise PromptTooLong(
                f"The first prompt has {len(prompt)} tokens, and max_prompt_tokens is "
                f"{settings.max_prompt_tokens}. Raise that, or shorten the task."
            )
        room = self._engine.max_model_len - len(prompt)
        if room <= 0:
            raise self._overflow(ContextOverflow(len(prompt), self._engine.max_model_len))
        if settings.max_response_tokens:
            room = min(room, settings.max_response_tokens - self._transcript.response_length)
            if room <= 0:
                raise OutOfMoves("max_tokens")
        sampling = Sampling(
            max_tokens=min(room, settings.max_tokens),
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            seed=derive(settings.seed, self._turn),
            stop=tuple(settings.stop),
            routes_from=self._transcript.routes_from,
        )
        try:
            generation = await self._engine.generate(prompt, sampling, session=self._session)
        except ContextOverflow as error:
            raise self._overflow(error) from None
        self._turn += 1
        self.cut_off += generation.finish_reason == "length"
        return self._transcript.record(generation, settings.stop)

    def sequences(self) -> list[TokenSequence]:
        return self._transcript.sequences()

    def _overflow(self, error: ContextOverflow) -> Exception:
        """A first prompt that does not fit is not the policy's doing, so it must not be a zero."""
        return OutOfMoves("context_length") if self._turn else error


class ReferencePlayer:
    """It samples nothing, so its rollouts have messages and rewards but no tokens."""

    def __init__(self, solution: Sequence[Action]) -> None:
        self._actions, self.cut_off = iter(solution), 0

    def see(self, observation: list[Message]) -> list[Message]:
        return observation

    async def act(self) -> Message:
        if (action := next(self._actions, None)) is None:
            raise OutOfMoves("max_turns")
        return message_from(action)

    def sequences(self) -> list[TokenSequence]:
        return []
