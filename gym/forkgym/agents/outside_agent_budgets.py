"""Holds the model calls of a run's outside agent to the run's budgets, seeds and deadlines."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from forkgym.agents.model_session import engine_timeout, prompt_too_long
from forkgym.agents.outside_agent_clock import AgentClock
from forkgym.agents.outside_agent_recording import (
    NO_THREADS,
    RECORDING_FULL,
    AgentRequest,
    Allowance,
    RecordedCall,
    Recording,
)
from forkgym.agents.protocol import AgentSetup
from forkgym.agents.rollout_settings import RecordingSettings
from forkgym.endings import StopReason
from forkgym.engines.pausable_deadline import RolloutDeadline
from forkgym.engines.protocol import ContextOverflow, Generation, Sampling, reply_room
from forkgym.errors import BadRequest, GymError
from forkgym.seeds import derive_seed
from forkgym.tokens.conversation_matching import Exchange
from forkgym.tokens.prompt import Prompt
from forkgym.tokens.prompt_building import Messages
from forkgym.tokens.tokenizer import Tokenizer


class BudgetExhausted(BadRequest):
    """Tells the agent that it gets no more replies. Its rollout is scored, and is not a failure.

    The message avoids the words by which harnesses recognise a full context and try to compact.
    """

    code = "budget_exhausted"

    def __init__(self, reason: StopReason) -> None:
        what = "turns" if reason == StopReason.MAX_TURNS else "output"
        super().__init__(f"This episode has used up its budget of {what}. Stop, or give an answer.")
        self.reason = reason


class Referee(Protocol):
    """Hears of each call that is refused, and decides what that means for the rollout."""

    clock: AgentClock

    @property
    def is_stopping(self) -> bool:
        """Whether the agent has been given a reason to drop its calls in flight."""
        ...

    def check_open(self) -> None:
        """Raise if the episode takes no more calls."""
        ...

    def turned_away(self, request: Hashable, reason: StopReason | None) -> None:
        """Note a refusal that the policy earned. Without a `reason`, the episode had ended."""
        ...

    def answered(self) -> None: ...

    def fail(self, error: Exception) -> None: ...


class BudgetedRecording(Recording):
    """Shares one rollout's budgets among all its calls, however many are in flight at once."""

    def __init__(self, setup: AgentSetup, referee: Referee) -> None:
        self.run_settings = settings = setup.settings
        shared = {name: getattr(settings, name) for name in RecordingSettings.model_fields}
        super().__init__(setup.first, RecordingSettings.model_construct(**shared))
        self.seconds = 0.0
        """The time in which at least one call was waiting for the model."""
        self.cut_off = 0
        self.extra_tool_calls = 0
        """Counts the tool calls after the first of each reply. They belong to the same turn."""
        self._referee, self._rate_limiter = referee, setup.rate_limiter
        self._seeds = self._replies = self._spent = self._reserved = 0
        self._abandoned: set[AgentRequest] = set()
        self._released = asyncio.Event()
        self._timed_until = 0.0

    def call(self, tokenizer: Tokenizer, request: AgentRequest) -> RecordedCall:
        return BudgetedCall(self, tokenizer, request)

    def begin(self, request: AgentRequest) -> None:
        self._referee.check_open()
        if self._replies >= self.run_settings.max_turns:
            raise BudgetExhausted(StopReason.MAX_TURNS)
        super().begin(request)

    def add(self, request: AgentRequest, exchange: Exchange, seconds: float = 0.0) -> None:
        super().add(request, exchange, seconds)
        self._abandoned.discard(request)
        self.extra_tool_calls += max(len(exchange.messages[-1].get("tool_calls") or ()) - 1, 0)
        self._referee.answered()

    def refused(self, request: AgentRequest, error: Exception) -> None:
        """Fail the rollout, unless the policy earned the refusal.

        Unlike a client's recording, this one forgives no probe and no later fallback. The agent
        would be trained along a path that it does not take with a full API.
        """
        code = error.code if isinstance(error, GymError) else None
        if code == "client_left":
            if not self._referee.is_stopping:
                self._abandoned.add(request)
            return
        self._unanswered.pop(request, None)
        if isinstance(error, BudgetExhausted):
            self._referee.turned_away(request.body, error.reason)
        elif code == RECORDING_FULL:
            self._referee.turned_away(request.body, StopReason.MAX_TOKENS)
        elif code == NO_THREADS:  # This fails the rollout only if the messages are never answered.
            super().refused(request, error)
        elif code == "episode_ended":
            self._referee.turned_away(request.body, None)
        elif code == ContextOverflow.code and self.exchanges.in_order:
            self._referee.turned_away(request.body, StopReason.CONTEXT_LENGTH)
        else:
            self._referee.fail(error)

    def excuse_calls_in_flight(self) -> None:
        """Count only those calls as unanswered that the agent gave up on for no reason of ours."""
        self._unanswered = {k: v for k, v in self._unanswered.items() if k in self._abandoned}

    @contextlib.asynccontextmanager
    async def allow(self, sampling: Sampling, observed: int) -> AsyncIterator[Allowance]:
        """Admit one reply after `observed` new tokens of input, and time it."""
        settings = self.run_settings
        with self._referee.clock.stopped():
            tokens = await self._reserve(sampling.max_tokens, observed)
            seed, self._seeds = derive_seed(settings.seed, self._seeds), self._seeds + 1
            allowance = Allowance(replace(sampling, max_tokens=tokens, seed=seed))
            try:
                async with self._deadline():
                    yield allowance
            except BaseException:  # A reply that nobody got uses no budget.
                self._replies -= 1
                raise
            else:
                self._spent += observed + allowance.used
            finally:
                self._reserved -= observed + tokens
                self._released.set()

    async def _reserve(self, wanted: int, observed: int) -> int:
        """Take one reply and up to `wanted` tokens from the budgets, and return those tokens.

        If the calls in flight might use what this one needs, it waits for them. So the budget is
        never exceeded, and no reply is cut short for tokens that then go unused.
        """
        settings = self.run_settings
        if budget := settings.max_response_tokens:
            while self._reserved and self._spent + self._reserved + observed + wanted > budget:
                self._released.clear()
                await self._released.wait()
            wanted = min(wanted, budget - self._spent - observed)
        if self._replies >= settings.max_turns:
            raise BudgetExhausted(StopReason.MAX_TURNS)
        if wanted <= 0:
            raise BudgetExhausted(StopReason.MAX_TOKENS)
        self._replies += 1
        self._reserved += observed + wanted
        return wanted

    @contextlib.asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        """Apply the rate limit and the deadlines for replies, as the built-in loop does."""
        settings = self.run_settings
        if self.seconds >= settings.rollout_timeout:
            raise engine_timeout()
        if self._rate_limiter:
            await self._rate_limiter.wait()
        deadline = RolloutDeadline(min(settings.step_timeout, settings.rollout_timeout))
        try:
            async with deadline:
                yield
        except TimeoutError:
            raise engine_timeout() from None
        finally:
            now = time.monotonic()
            self.seconds += min(deadline.elapsed, now - self._timed_until)
            self._timed_until = now


class BudgetedCall(RecordedCall):
    """Adds the run's settings to one request of the agent."""

    _recording: BudgetedRecording
    _observed = 0

    async def prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]],
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> Prompt:
        variables = {
            **(chat_template_kwargs or {}),
            **self._recording.run_settings.chat_template_kwargs,
        }
        prompt = await super().prompt(messages, tools, variables)
        length, limit = self._context.length, self._recording.run_settings.max_prompt_tokens
        if self._parent:
            self._observed = max(length - self._parent.call.end, 0)
        elif limit and length > limit and not self._recording.exchanges.in_order:
            raise prompt_too_long(length, limit)
        return prompt

    def sampling(self, asked: Sampling) -> Sampling:
        settings = self._recording.run_settings
        stop = tuple(dict.fromkeys([*settings.stop, *asked.stop]))
        max_tokens = min(asked.max_tokens, settings.max_tokens)
        if window := settings.max_context_tokens:  # A run sets this to what its teacher can score.
            max_tokens = min(max_tokens, reply_room(range(self._context.length), asked, window))
        return super().sampling(replace(asked, max_tokens=max_tokens, stop=stop))

    def allow(self, sampling: Sampling) -> contextlib.AbstractAsyncContextManager[Allowance]:
        observed, self._observed = self._observed, 0  # The choices of a request share their input.
        return self._recording.allow(sampling, observed)

    def record(
        self, prompt: Prompt, sampling: Sampling, generation: Generation, message: dict[str, Any]
    ) -> None:
        super().record(prompt, sampling, generation, message)
        self._recording.cut_off += generation.finish_reason == "length"
