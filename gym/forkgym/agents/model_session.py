"""Gives an agent its model for one rollout, and records every call that the agent makes."""

from __future__ import annotations

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self, cast

from forkgym.agents.protocol import AgentSetup, LimitReached
from forkgym.agents.traces import AgentTrace
from forkgym.endings import FailureKind, StopReason
from forkgym.engines.image_support import images_for
from forkgym.engines.pausable_deadline import RolloutDeadline
from forkgym.engines.protocol import ContextOverflow, Engine, EngineError, Generation, Sampling
from forkgym.environment import Message
from forkgym.episode import PlayedTurn, State
from forkgym.errors import BadRequest
from forkgym.images.parts import image_urls
from forkgym.records import MAIN_AGENT
from forkgym.seeds import derive_seed
from forkgym.tokens.call_tree import Context, ModelCall
from forkgym.tokens.prompt import TooManyImages
from forkgym.tokens.tokenizer import Tokenizer, vision_of, with_text_content
from forkgym.tokens.transcript import Transcript


class PromptTooLong(BadRequest):
    """The first prompt is longer than `max_prompt_tokens`."""

    code = FailureKind.PROMPT_TOO_LONG.value


class ModelSession(ABC):
    """Holds one conversation with a model: call `observe`, then `query`, and repeat.

    The session applies the run's rate limit and the deadlines for replies. A fork is a shallow
    copy, so a subclass must replace its attributes instead of changing them in place.
    """

    def __init__(self, setup: AgentSetup) -> None:
        self._settings, self._seed = setup.settings, setup.settings.seed
        self._rate_limiter = setup.rate_limiter
        self.messages: tuple[Message, ...] = ()
        self.reply_indexes: tuple[int, ...] = ()
        """The index in `messages` of each reply of the model."""
        self.incidents: dict[str, int] = {}
        """Counts of events such as `cut_off`, which is a reply that hit a token limit."""
        self.seconds = 0.0
        """The time spent waiting for the model."""
        self.out_of_turns = False
        """If true, the episode takes no more actions, so no more replies are sampled."""
        self.turns: tuple[PlayedTurn, ...] = ()
        self._turn_seconds = self._seconds_before_turn = 0.0

    def observe(self, messages: list[Message]) -> None:
        """Add `messages` to the conversation."""
        self.messages += tuple(messages)

    async def query(self) -> Message | None:
        """Return the model's next reply, or None if it is paused and another query must finish it.

        Raises `LimitReached` if the rollout's budget has no room for another reply.
        """
        if self.out_of_turns:
            raise LimitReached(StopReason.MAX_TURNS)
        settings = self._settings
        if not self._turn_seconds and self.seconds >= settings.rollout_timeout:
            raise engine_timeout()  # Scoring here would blame the policy for a slow engine.
        if self._rate_limiter:
            await self._rate_limiter.wait()
        allowed, deadline = min(settings.step_timeout, settings.rollout_timeout), RolloutDeadline()
        try:
            async with deadline.timeout(allowed - self._turn_seconds):
                message = await self._reply()
        except TimeoutError:
            raise engine_timeout() from None
        finally:
            self._turn_seconds += (seconds := deadline.elapsed)
            self.seconds += seconds
        if message:
            self.reply_indexes += (len(self.messages),)
            self.messages += (message,)
            self._turn_seconds = 0.0
        return message

    def fork(self, seed: int) -> Self:
        """Return an independent session with the same history, which samples with `seed`."""
        twin = copy.copy(self)
        twin._seed = seed
        return twin

    def note_turn(self, state: State, began: float, seconds: float) -> None:
        """Record that the agent's step led to `state`. `began` is from `time.monotonic`."""
        waited, self._seconds_before_turn = self.seconds - self._seconds_before_turn, self.seconds
        self.turns += (PlayedTurn(began, seconds, state.turn_reward, state.info, None, waited),)

    def model_calls(self) -> Sequence[ModelCall]:
        """Return the calls to train on. There are none if the model gives no tokens."""
        return ()

    def traces(self) -> list[AgentTrace]:
        """Return what each agent of this session did. The rollout is built from this."""
        return [AgentTrace(MAIN_AGENT, self.messages, self.model_calls(), self.turns)]

    @abstractmethod
    async def _reply(self) -> Message | None:
        """Get the reply for `query`, which applies the deadline and records the message."""

    def _count_incident(self, name: str, count: int = 1) -> None:
        if count:
            self.incidents = self.incidents | {name: self.incidents.get(name, 0) + count}


class TokenSession(ModelSession):
    """Samples token ids from an `Engine` within the token budgets, and keeps them exactly."""

    def __init__(self, setup: AgentSetup) -> None:
        super().__init__(setup)
        self._engine = cast(Engine, setup.engine)
        self._episode_id, self._pauses = setup.first.episode_id, setup.pauses
        self.transcript = Transcript(
            self._engine.tokenizer,
            tools=setup.tools,
            chat_template_kwargs=setup.settings.chat_template_kwargs,
            history=setup.settings.history,
            routed_experts=setup.settings.routed_experts,
        )
        self._sees_images = bool(vision_of(self._engine.tokenizer).family)
        self.calls: tuple[ModelCall, ...] = ()
        self._turn_tokens = 0  # This much of the current turn's max_tokens is used.

    def observe(self, messages: list[Message]) -> None:
        if self.calls and (limit := self._settings.max_observation_tokens):
            messages = [_clipped(message, self._engine.tokenizer, limit) for message in messages]
        self.messages += tuple(messages)

    def fork(self, seed: int) -> Self:
        twin = super().fork(seed)
        twin.transcript = self.transcript.fork()
        return twin

    def model_calls(self) -> Sequence[ModelCall]:
        return self.transcript.all_calls()

    def text_of(self, call: ModelCall) -> str:
        """Decode what `call` sampled, without any end-of-turn token."""
        ends = self._engine.tokenizer.end_of_turn_ids
        return self._engine.tokenizer.decode([t for t in call.sampled if t not in ends])

    async def _reply(self) -> Message | None:
        transcript, stop = self.transcript, self._settings.stop
        try:
            if not transcript.replying:
                unread = self.messages[self.reply_indexes[-1] + 1 if self.reply_indexes else 0 :]
                if self._sees_images and any(map(image_urls, unread)):
                    await asyncio.to_thread(self._begin_turn, unread)  # Decoding them is slow.
                else:
                    self._begin_turn(unread)
            seed = derive_seed(self._seed, len(self.calls))
            generation = await self._generate(transcript.context, (*stop, *self._pauses), seed)
        except (ContextOverflow, TooManyImages):
            if transcript.replying:
                return self._end_turn(cut_off=True)
            if self.calls:
                raise LimitReached(StopReason.CONTEXT_LENGTH) from None
            raise  # The policy did not write the first prompt, so this is a failure, not a zero.
        self.calls += (transcript.add(generation),)
        self._turn_tokens += len(generation.token_ids)
        cut_off = generation.finish_reason == "length"
        if cut_off or not self._pauses or self._ends_turn(generation) or transcript.has_said(stop):
            return self._end_turn(cut_off)
        return None if self._tokens_left(transcript.context) > 0 else self._end_turn(cut_off=True)

    def _begin_turn(self, unread: tuple[Message, ...]) -> None:
        """Tokenize the messages since the last reply, and check that a reply can follow them."""
        self.transcript.observe(list(unread))
        self._turn_tokens, context = 0, self.transcript.context
        length, limit = context.length, self._settings.max_prompt_tokens
        if not self.calls and limit and length > limit:
            raise prompt_too_long(length, limit)
        if length >= self._engine.max_model_len:
            raise ContextOverflow(length, self._engine.max_model_len)
        if self._tokens_left(context) <= 0:
            raise LimitReached(StopReason.MAX_TOKENS)

    def _end_turn(self, cut_off: bool) -> Message:
        self._count_incident("cut_off", cut_off)
        message = self.transcript.close(self._settings.stop)
        self._count_incident("unreadable_call", self.transcript.unreadable_calls)
        return message

    def _tokens_left(self, context: Context) -> int:
        """Return how many tokens may be sampled after `context`, which continues the transcript."""
        settings, transcript = self._settings, self.transcript
        left = min(
            self._engine.max_model_len - context.length, settings.max_tokens - self._turn_tokens
        )
        if settings.max_response_tokens:
            used = transcript.response_length + context.length - transcript.context.length
            left = min(left, settings.max_response_tokens - used)
        return left

    async def _generate(self, context: Context, stop: tuple[str, ...], seed: int) -> Generation:
        settings = self._settings
        sampling = Sampling(
            max_tokens=self._tokens_left(context),
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            seed=seed,
            stop=stop,
            images=images_for(self._engine, context.all_images()) if self._sees_images else (),
            routes_from=context.routes_from if settings.routed_experts else None,
        )
        return await self._engine.generate(context.token_ids(), sampling, session=self._episode_id)

    def _ends_turn(self, generation: Generation) -> bool:
        return generation.token_ids[-1] in self._engine.tokenizer.end_of_turn_ids


def _clipped(message: Message, tokenizer: Tokenizer, limit: int) -> Message:
    """Cut a message's text to `limit` tokens. Its images stay whole, and do not count."""
    if not image_urls(message):
        return message | {"content": tokenizer.clip(with_text_content(message)["content"], limit)}
    parts = [dict(part) for part in message["content"]]
    texts = sorted((part for part in parts if part["type"] == "text"), key=lambda p: len(p["text"]))
    for done, part in enumerate(texts):  # What a short text leaves of its share goes to the others.
        part["text"] = tokenizer.clip(part["text"], limit // (len(texts) - done))
        limit -= len(tokenizer.encode(part["text"]))
    return message | {"content": parts}


def engine_timeout() -> EngineError:
    return EngineError(
        "The engine did not answer in time. Check that it is running, lower the concurrency, or "
        "raise step_timeout and rollout_timeout.",
        code=FailureKind.ENGINE_TIMEOUT.value,
    )


def prompt_too_long(length: int, limit: int) -> PromptTooLong:
    return PromptTooLong(
        f"The first prompt has {length} tokens, and max_prompt_tokens is {limit}. Raise that, or "
        "shorten the task."
    )
