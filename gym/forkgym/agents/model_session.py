"""Gives an agent its model for one rollout, and records every call that the agent makes."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from forkgym.agents import prefix_limits
from forkgym.agents.compaction import Compactor, Shortened, Turn, new_compactor
from forkgym.agents.message_clipping import clipped
from forkgym.agents.protocol import AgentSetup, GivenTurn, LimitReached
from forkgym.agents.subagent_records import NO_SUBAGENTS
from forkgym.agents.traces import AgentTrace
from forkgym.endings import FailureKind, StopReason
from forkgym.engines.image_capability_check import images_for
from forkgym.engines.pausable_deadline import RolloutDeadline, off_the_clock
from forkgym.engines.protocol import ContextOverflow, Engine, EngineError, Generation, Sampling
from forkgym.environment import Action, Message
from forkgym.episode import PlayedTurn, State
from forkgym.errors import BadRequest
from forkgym.images.parts import image_urls
from forkgym.records import MAIN_AGENT
from forkgym.seeds import derive_seed
from forkgym.tokens.call_tree import Context, ModelCall
from forkgym.tokens.prompt import TooManyImages, check_image_count
from forkgym.tokens.prompt_building import text_of
from forkgym.tokens.tokenizer import vision_of
from forkgym.tokens.transcript import Transcript

T = TypeVar("T")


class PromptTooLong(BadRequest):
    """The first prompt is longer than `max_prompt_tokens`."""

    code = FailureKind.PROMPT_TOO_LONG.value


class ModelSession(ABC):
    """Holds one conversation with a model: call `observe`, then `query`, and repeat.

    The session applies the run's rate limit and the deadlines for replies. A fork is a shallow
    copy, so a subclass must replace its attributes instead of changing them in place.
    """

    def __init__(self, setup: AgentSetup) -> None:
        self._settings, self.seed = setup.settings, setup.settings.seed
        self.setup, self._rate_limiter = setup, setup.rate_limiter
        self.messages: tuple[Message, ...] = ()
        self.reply_indexes: tuple[int, ...] = ()
        """The index in `messages` of each reply of the model."""
        self.given_turns = 0
        """This many turns of a prefix come before the model's first reply."""
        self.incidents: dict[str, int] = {}
        """Counts of events such as `cut_off`, which is a reply that hit a token limit."""
        self.seconds = 0.0
        """The time spent waiting for the model."""
        self.out_of_turns = False
        """If true, the episode takes no more actions, so no more replies are sampled."""
        self.turns: tuple[PlayedTurn, ...] = ()
        self.subagents = NO_SUBAGENTS
        self.tokens_allowed: int | None = None
        """A sub-agent's session may sample this many more tokens."""
        self.last_reply_was_cut = False
        self.earlier_conversations: tuple[Sequence[Message], ...] = ()
        """This holds what the context held before each compaction."""
        self._turn_seconds = self._seconds_before_turn = 0.0

    def observe(self, messages: list[Message]) -> None:
        """Add `messages` to the conversation."""
        self.messages += tuple(messages)

    def give(self, turns: Sequence[GivenTurn]) -> None:
        """Continue the first observation with a prefix. It becomes part of the first prompt."""
        self.given_turns = len(turns)
        for reply, observation in turns:
            self.observe([reply, *observation])

    async def has_room_after_prefix(self) -> bool:
        """Return whether the given turns leave room for a reply, as far as that can be known."""
        return True

    def offer(self, tools: Sequence[Mapping[str, Any]]) -> None:
        """Show the model `tools` from its next reply on, in place of those that it has."""
        self.setup = self.setup._replace(tools=tools)

    async def query(self) -> Message | None:
        """Return the model's next reply, or None if it is paused and another query must finish it.

        Raises `LimitReached` if the rollout's budget has no room for another reply.
        """
        if self.out_of_turns:
            raise LimitReached(StopReason.MAX_TURNS)
        if self.tokens_allowed is not None and self.tokens_allowed <= 0:
            raise LimitReached(StopReason.MAX_TOKENS)
        settings = self._settings
        if not self._turn_seconds and self.seconds >= settings.rollout_timeout:
            raise engine_timeout()  # Scoring here would blame the policy for a slow engine.
        if self._rate_limiter:
            await self._rate_limiter.wait()
        allowed = min(settings.step_timeout, settings.rollout_timeout)
        deadline = RolloutDeadline(allowed - self._turn_seconds)
        try:
            async with deadline:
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
        twin.seed = seed
        return twin

    def note_turn(self, action: Action, state: State, began: float, seconds: float) -> None:
        """Record that the agent's `action` led to `state`. `began` is from `time.monotonic`."""
        waited, self._seconds_before_turn = self.seconds - self._seconds_before_turn, self.seconds
        played = PlayedTurn(began, seconds, state.turn_reward, state.info, None, waited, action)
        self.turns += (played,)

    def model_calls(self) -> Sequence[ModelCall]:
        """Return the calls to train on. There are none if the model gives no tokens."""
        return ()

    def traces(self) -> list[AgentTrace]:
        """Return what each agent of this session did. The rollout is built from this."""
        calls, earlier = self.model_calls(), self.earlier_conversations
        own = AgentTrace(
            MAIN_AGENT, self.messages, calls, self.turns, earlier_conversations=earlier
        )
        return [own, *self.subagents.traces]

    @abstractmethod
    async def _reply(self) -> Message | None:
        """Get the reply for `query`, which applies the deadline and records the message."""

    def count_incident(self, name: str, count: int = 1) -> None:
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
        self.turn_ends: tuple[int, ...] = ()
        """The length of `calls` after each reply. A turn may have a summary or several parts."""
        self._turn_tokens = 0  # This much of the current turn's max_tokens is used.
        self._compactor: Compactor | None = None
        self._summary = ""
        self._before_prefix: tuple[Message, ...] = ()

    def observe(self, messages: list[Message]) -> None:
        self.messages += tuple(self._clipped(messages) if self.calls else messages)

    def give(self, turns: Sequence[GivenTurn]) -> None:
        self._before_prefix = self.messages
        super().give([GivenTurn(reply, self._clipped(seen)) for reply, seen in turns])
        self.transcript.turns = len(turns)  # The ids of tool calls are made from this.

    async def has_room_after_prefix(self) -> bool:
        return await self._tokenize(
            prefix_limits.leaves_room_for_reply,
            self.transcript.builder,
            self._settings,
            self._before_prefix,
            self.messages,
            self._window(),
        )

    def _clipped(self, messages: list[Message]) -> list[Message]:
        if not (limit := self._settings.max_observation_tokens):
            return messages
        return [clipped([each], self._engine.tokenizer, limit)[0] for each in messages]

    def offer(self, tools: Sequence[Mapping[str, Any]]) -> None:
        super().offer(tools)
        self.transcript.offer(tools)
        self._compactor = self._compactor and self._compactor.using(self.transcript.builder)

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
        stop = self._settings.stop
        try:
            if not self.transcript.replying:
                unread = self.messages[self.reply_indexes[-1] + 1 if self.reply_indexes else 0 :]
                if self._compactor:
                    await self._observe_or_compact(self._compactor, unread)
                elif self._sees_images and any(map(image_urls, unread)):
                    await asyncio.to_thread(self.transcript.observe, unread)  # Decoding is slow.
                else:
                    self.transcript.observe(unread)
                if not self.calls:
                    await self._begin_episode()
                self._begin_turn()
            transcript, seed = self.transcript, derive_seed(self.seed, len(self.calls))
            generation = await self._generate(transcript.context, (*stop, *self._pauses), seed)
        except (ContextOverflow, TooManyImages):
            if self.transcript.replying:
                return self._end_turn(cut_off=True)
            if self.calls:
                raise LimitReached(StopReason.CONTEXT_LENGTH) from None
            raise  # The policy did not write the first prompt, so this is a failure, not a zero.
        self._add_call(generation)
        self._turn_tokens += len(generation.token_ids)
        cut_off = generation.finish_reason == "length"
        if cut_off or not self._pauses or self._ends_turn(generation) or transcript.has_said(stop):
            return self._end_turn(cut_off)
        return None if self._tokens_left(transcript.context) > 0 else self._end_turn(cut_off=True)

    def _add_call(self, generation: Generation) -> None:
        self.calls += (self.transcript.add(generation),)
        if self.tokens_allowed is not None:
            self.tokens_allowed -= len(generation.token_ids)

    async def _begin_episode(self) -> None:
        """Apply the limits that depend on the first prompt. A prefix counts as if it was played."""
        settings, opening, length = self._settings, self.messages, self.transcript.context.length
        limit, builder = settings.max_prompt_tokens, self.transcript.builder
        if self.given_turns and prefix_limits.needs_opening_length(settings):
            opening, whole = self._before_prefix, length
            length = await self._tokenize(prefix_limits.prompt_length, builder, opening)
            self.transcript.response_length = whole - length
        if limit and length > limit:
            raise prompt_too_long(length, limit)
        if settings.compaction:
            self._compactor = new_compactor(builder, settings, opening, length, self._window())

    def _begin_turn(self) -> None:
        """Check that a reply can follow the messages that the transcript has just been given."""
        self._turn_tokens, context = 0, self.transcript.context
        if context.length >= (window := self._window()):
            raise ContextOverflow(context.length, window)
        if self._tokens_left(context) <= 0:
            raise LimitReached(StopReason.MAX_TOKENS)

    def _end_turn(self, cut_off: bool) -> Message:
        self.count_incident("cut_off", cut_off)
        self.last_reply_was_cut = cut_off
        self.turn_ends += (len(self.calls),)
        message = self.transcript.close(self._settings.stop)
        self.count_incident("unreadable_call", self.transcript.unreadable_calls)
        return message

    def _tokens_left(self, context: Context) -> int:
        """Return how many tokens may be sampled after `context`, which continues the transcript."""
        end = self._window() - (self._compactor.reserve if self._compactor else 0)
        left = min(end - context.length, self._settings.max_tokens - self._turn_tokens)
        return self._within_budgets(
            self.transcript, left, context.length - self.transcript.context.length
        )

    def _window(self) -> int:
        limit, most = self._settings.max_context_tokens, self._engine.max_model_len
        return min(limit, most) if limit else most

    def _within_budgets(self, transcript: Transcript, left: int, extra: int = 0) -> int:
        """Lower `left` to what the budgets allow after `transcript` and `extra` tokens."""
        if self.tokens_allowed is not None:
            left = min(left, self.tokens_allowed)
        if limit := self._settings.max_response_tokens:
            left = min(left, limit - transcript.response_length - extra)
        return left

    async def _observe_or_compact(self, compactor: Compactor, unread: Sequence[Message]) -> None:
        """Add `unread` to the context, after shortening that if a reply would have no room."""
        trial = self.transcript.fork()
        with contextlib.suppress(TooManyImages):
            await self._tokenize(trial.observe, unread)
            check_image_count([image.url for image in trial.context.all_images()])
            if trial.context.length <= compactor.limit:
                self.transcript = trial
                return
        if self._within_budgets(self.transcript, 1) <= 0:
            raise LimitReached(StopReason.MAX_TOKENS)
        turns = compactor.turns([*self.transcript.messages, *unread])
        shortened = await self._shortened(compactor, turns)
        if not shortened:
            raise LimitReached(StopReason.CONTEXT_LENGTH)
        self.earlier_conversations += ([dict(message) for message in self.transcript.messages],)
        await self._tokenize(self.transcript.restart, *shortened)
        self.count_incident("compaction")

    async def _shortened(self, compactor: Compactor, turns: list[Turn]) -> Shortened | None:
        """Summarize if the run asks for that and there are old turns. Otherwise, drop some."""
        if compactor.summary_tokens and len(turns) > 1:
            if summary := await self._write_summary(compactor, turns[-1].observation):
                self._summary = summary
                return await self._tokenize(compactor.after_summary, summary, turns[-1])
            self.count_incident("no_summary")
        return await self._tokenize(compactor.after_dropping, self._summary, turns)

    async def _write_summary(self, compactor: Compactor, observation: Sequence[Message]) -> str:
        """Sample a summary in the current sequence. Return it without its thinking, if any."""
        requests = compactor.summary_requests(observation)
        for request in requests:
            try:
                await self._tokenize((transcript := self.transcript.fork()).observe, request)
                break
            except BadRequest:
                if request is requests[-1]:
                    raise
        context = transcript.context
        room = min(compactor.summary_tokens, self._window() - context.length)
        if (room := self._within_budgets(transcript, room)) <= 0:
            return ""
        try:
            generation = await self._generate(
                context, (), derive_seed(self.seed, len(self.calls)), room
            )
        except ContextOverflow:  # An engine may reserve more of the context than it reports.
            return ""
        self.transcript = transcript
        self._add_call(generation)
        self.count_incident("summary_cut_off", generation.finish_reason == "length")
        if self._rate_limiter:  # The reply that follows is a second call.
            with off_the_clock():
                await self._rate_limiter.wait()
        return text_of(transcript.close()).strip()

    async def _tokenize(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function`, on a thread if it may have to decode images."""
        if self._sees_images:
            return await asyncio.to_thread(function, *arguments)
        return function(*arguments)

    async def _generate(
        self, context: Context, stop: tuple[str, ...], seed: int, max_tokens: int | None = None
    ) -> Generation:
        settings = self._settings
        sampling = Sampling(
            max_tokens=max_tokens or self._tokens_left(context),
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
