"""Records the model calls that an outside agent makes over HTTP, and builds their rollout."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from forkgym.agents.outside_call_attribution import Caller, outside_traces, without_subagents
from forkgym.agents.rollout import build_rollout
from forkgym.agents.rollout_settings import RecordingSettings
from forkgym.endings import FailureKind, StopReason
from forkgym.engines.protocol import ContextOverflow, Generation, Sampling
from forkgym.episode import Failure, PlayedTurn, State
from forkgym.errors import BadRequest, Conflict, GymError
from forkgym.images.parts import image_urls
from forkgym.records import Rollout
from forkgym.seeds import seed_to_send
from forkgym.tokens.call_tree import Context, ModelCall
from forkgym.tokens.conversation_matching import Exchange, Exchanges
from forkgym.tokens.prompt import Prompt
from forkgym.tokens.prompt_building import Messages, PromptBuilder, text_of
from forkgym.tokens.tokenizer import UNREADABLE_FORMAT, Tokenizer, vision_of

MAX_TOKENS = 1 << 23
QUICK_CHARACTERS = 8192
RECORDING_FULL = "recording_full"
NO_THREADS = "thread_unsupported_request"
"""On this error code, Anthropic's client sends the same messages again as an ordinary request."""
NEVER_ANSWERED: Failure = {
    "kind": FailureKind.ENGINE_TIMEOUT.value,
    "message": "The agent stopped waiting for a reply. Check that the engine is running, lower the "
    "concurrency, or raise the agent's timeout.",
}


class AgentRequest(NamedTuple):
    """Identifies a request. A retry is equal, and one with other options has equal `messages`."""

    body: Hashable
    messages: Hashable
    caller: Caller = Caller()


@dataclass(slots=True)
class Allowance:
    """Lets one reply be sampled with `sampling`. Whoever samples it counts its tokens in `used`."""

    sampling: Sampling
    used: int = 0


def unlimited(sampling: Sampling) -> contextlib.AbstractAsyncContextManager[Allowance]:
    return contextlib.nullcontext(Allowance(sampling))


class Recording:
    """Holds the calls of one episode's agent. `first` is the episode's unscored state."""

    def __init__(self, first: State, settings: RecordingSettings) -> None:
        self.settings, self.session = settings, first.episode_id
        self.exchanges = Exchanges()
        self.unreadable_calls = 0
        self._first = first
        self._inherited = 0  # This many exchanges came from the episode that this one forked.
        self._tips: set[ModelCall] = set()  # These calls each end a sequence.
        self._tokens = 0
        self._unanswered: dict[AgentRequest, Failure] = {}
        self._unsupported: dict[Hashable, Failure] = {}
        """The refusals that the policy did not cause, by the messages of their requests."""
        self._ending = StopReason.CLOSED
        """The stop reason that the latest request implies, if the episode does not end itself."""
        self._overflow: Failure | None = None
        self._finished = False
        self._seconds: dict[Exchange, float] = {}
        self._callers: dict[Exchange, Caller] = {}

    def fork(self, episode_id: str) -> Recording:
        """Return a recording that can continue any call so far, but does not train on those."""
        twin = Recording(replace(self._first, episode_id=episode_id), self.settings)
        twin.session = f"{self.session.partition('/')[0]}/{episode_id}"
        twin.exchanges = Exchanges(self.exchanges.in_order)
        twin._inherited = len(twin.exchanges.in_order)
        twin._unanswered = {k: v for k, v in self._unanswered.items() if v is not NEVER_ANSWERED}
        twin._unsupported = dict(self._unsupported)
        return twin

    def call(self, tokenizer: Tokenizer, request: AgentRequest) -> RecordedCall:
        """Return the conversation that makes the prompt of `request` and records its replies."""
        return RecordedCall(self, tokenizer, request)

    def without_subagents(self) -> list[Exchange]:
        """Return the exchanges so far, apart from those of sub-agents that name themselves."""
        return without_subagents(self._callers, self._first.player_rewards)

    def begin(self, request: AgentRequest) -> None:
        """Note a request. The rollout fails if it never gets an answer or a refusal."""
        self._check_open()
        self._unanswered[request] = NEVER_ANSWERED

    def add(self, request: AgentRequest, exchange: Exchange, seconds: float = 0.0) -> None:
        """Record the answer to `request`, which took `seconds`."""
        self._check_open()
        self._seconds[exchange], self._callers[exchange] = seconds, request.caller
        if not self.exchanges.in_order:  # An agent may begin by probing what the server supports.
            self._unsupported.clear()
        self._unsupported.pop(request.messages, None)
        self.exchanges.add(exchange)
        call, parent = exchange.call, exchange.call.context.parent
        if parent and parent in self._tips:  # Any other call starts a new sequence.
            self._tips.remove(parent)
            self._tokens -= parent.end
        self._tips.add(call)
        self._tokens += call.end
        self._unanswered.pop(request, None)
        self._ending = StopReason.CLOSED

    def refused(self, request: AgentRequest, error: Exception) -> None:
        """Note that `request` got an error. Only a full context or recording is scored."""
        if self._finished or (isinstance(error, GymError) and error.code == "client_left"):
            return
        if not isinstance(error, GymError):
            self._unanswered[request] = {
                "kind": FailureKind.INTERNAL_ERROR.value,
                "message": repr(error),
            }
            return
        failure = {"kind": error.code, "message": str(error)}
        if error.status >= 500 or error.status == 429 or error.code == UNREADABLE_FORMAT:
            self._unanswered[request] = failure
            return
        self._unanswered.pop(request, None)
        self._ending = StopReason.CLOSED
        if error.code == ContextOverflow.code:
            self._overflow, self._ending = failure, StopReason.CONTEXT_LENGTH
            self._unsupported.pop(request.messages, None)  # No option would have made them fit.
        elif error.code != RECORDING_FULL:
            self._unsupported[request.messages] = failure

    def finish(self, last: State, turns: Sequence[PlayedTurn] = ()) -> Rollout:
        """Stop recording, and return the rollout, given the episode's final state and its turns."""
        self._finished = True
        recorded = self.exchanges.in_order[self._inherited :]
        stop_reason = last.stop_reason or StopReason.CLOSED
        if stop_reason == StopReason.CLOSED:
            stop_reason = self._ending
        failure = next(iter([*self._unanswered.values(), *self._unsupported.values()]), None)
        if not self.exchanges.in_order:  # The model never replied, so it caused no overflow.
            failure = failure or self._overflow
        traces = outside_traces(recorded, turns, last, self._seconds, self._callers)
        rollout = build_rollout(
            self._first, last, traces, stop_reason, failure, sequences_by_time=True
        )
        if self.unreadable_calls:
            rollout["incidents"]["unreadable_call"] = self.unreadable_calls
        return rollout

    def _check_open(self) -> None:
        if self._finished:
            raise Conflict(
                f"The rollout of episode {self._first.episode_id} has been taken, so it records no "
                "more calls. Let the agent finish first, or reset a new episode.",
                code="episode_ended",
            )
        if self._tokens >= MAX_TOKENS:
            raise BadRequest(
                f"This episode has {self._tokens} tokens in its sequences, which is its limit. "
                "Take its rollout, and use a separate agent for each episode.",
                code=RECORDING_FULL,
            )


class RecordedCall:
    """Records one request of the agent and all its choices."""

    _prompter: PromptBuilder
    _parent: Exchange | None
    _new: Messages
    _context: Context

    def __init__(self, recording: Recording, tokenizer: Tokenizer, request: AgentRequest) -> None:
        self._recording, self._tokenizer, self._request = recording, tokenizer, request
        self._settings, self.session = recording.settings, recording.session
        self._began = time.monotonic()

    async def prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]],
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> Prompt:
        """Build the prompt, reusing the exact tokens of any call that `messages` continues."""
        prompter = PromptBuilder(self._tokenizer, list(tools), chat_template_kwargs or {})
        parent, known = self._recording.exchanges.continued_by(prompter, messages)
        self._prompter = parent.prompter if parent else prompter  # This shares the tools.
        self._parent, self._new = parent, messages[known:]
        if parent and self._settings.history == "append":
            build = partial(prompter.append, parent.call, parent.messages[-1], self._new)
            is_quick = _is_quick_to_tokenize(self._new)
        else:
            build = partial(prompter.render, parent.call if parent else None, messages)
            is_quick = not tools and _is_quick_to_tokenize(messages)
        self._context = build() if is_quick else await asyncio.to_thread(build)
        return self._context.prompt()

    def sampling(self, asked: Sampling) -> Sampling:
        """Override the agent's sampling values with the trainer's.

        The agent's seed is replaced, because it would make all rollouts of a group identical.
        """
        settings = self._settings
        return replace(
            asked,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            seed=seed_to_send(None),
            logprobs=True,
            routes_from=self._context.routes_from if settings.routed_experts else None,
        )

    def allow(self, sampling: Sampling) -> contextlib.AbstractAsyncContextManager[Allowance]:
        return unlimited(sampling)

    def record(
        self, prompt: Prompt, sampling: Sampling, generation: Generation, message: dict[str, Any]
    ) -> None:
        vision_of(self._tokenizer).check_sampled(generation)
        number = len(self._recording.exchanges.in_order)
        call = self._context.complete(number, generation, self._settings.routed_experts)
        reply = message | {"content": message.get("content") or ""}
        exchange = Exchange(self._parent, self._prompter, [*self._new, reply], call)
        self._recording.add(self._request, exchange, call.finished - self._began)

    def count_unreadable_calls(self, count: int) -> None:
        self._recording.unreadable_calls += count

    def fail(self, error: Exception) -> None:
        self._recording.refused(self._request, error)


def _is_quick_to_tokenize(messages: Messages) -> bool:
    """Say whether tokenizing these costs little more than handing them to a thread would."""
    if len(messages) > 16 or any(m.get("tool_calls") or image_urls(m) for m in messages):
        return False
    texts = (text_of(m) + (m.get("reasoning_content") or "") for m in messages)
    return sum(map(len, texts)) <= QUICK_CHARACTERS
