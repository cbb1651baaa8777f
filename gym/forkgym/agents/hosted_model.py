"""Implements the agent whose replies come from a hosted chat API, which gives no token ids."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

from forkgym.agents.default import DefaultAgent
from forkgym.agents.model_session import ModelSession
from forkgym.agents.protocol import AgentSetup, GivenTurn, LimitReached
from forkgym.endings import StopReason
from forkgym.engines.hosted_api import HostedModel, HostedOverflow
from forkgym.engines.protocol import EngineError
from forkgym.engines.provider_fields import provider_fields
from forkgym.environment import Action, Message, assistant_message
from forkgym.episode import action_from, message_from
from forkgym.errors import BadRequest
from forkgym.seeds import derive_seed
from forkgym.tokens.prompt_building import arguments_of

SETTINGS_THAT_NEED_TOKENS = (
    "max_prompt_tokens",
    "max_response_tokens",
    "max_observation_tokens",
    "max_context_tokens",
    "compaction",
    "routed_experts",
    "max_search_tokens",
    "step_stop",
    "length_penalty",
)
CHOICES_THAT_NEED_TOKENS = (
    ("sampler", "threads"),
    ("fork_at", "logprob"),
    ("advantage", "gigpo"),
    ("advantage", "turn_returns"),
)


def check_needs_no_tokens(settings: Mapping[str, Any]) -> None:
    """Refuse any of these flat settings that only a model with token ids can honor."""
    for name in SETTINGS_THAT_NEED_TOKENS:
        if settings.get(name):
            raise BadRequest(f"A hosted model gives no tokens, which {name} needs. Leave it out.")
    for name, value in CHOICES_THAT_NEED_TOKENS:
        if settings.get(name) == value:
            raise BadRequest(
                f"A hosted model gives no tokens, which {value} needs. Choose another {name}."
            )


class HostedSession(ModelSession):
    """Sends messages to a hosted chat API and gets a message back, with no tokens to train on."""

    def __init__(self, setup: AgentSetup) -> None:
        super().__init__(setup)
        self._model = cast(HostedModel, setup.engine)
        self._history: tuple[Message, ...] = ()  # These are the messages as the provider gets them.
        self._limit_name = "max_tokens"

    def observe(self, messages: list[Message]) -> None:
        super().observe(messages)
        self._history += tuple(messages)

    def give(self, turns: Sequence[GivenTurn]) -> None:
        history = self._history
        super().give(turns)
        for reply, observation in turns:  # A provider may refuse thoughts that are not its own.
            history += (_with_valid_arguments(message_from(action_from(reply))), *observation)
        self._history = history

    async def _reply(self) -> Message:
        try:
            try:
                reply = await self._ask_within_limit()
            except HostedOverflow:
                # Providers count max_tokens against the context. If the prompt alone fits, the
                # rest of the context is the tighter limit, so the request needs no other.
                reply = await self._ask({})
        except HostedOverflow:
            if not self.reply_indexes:  # A first prompt that does not fit is not a zero.
                raise
            raise LimitReached(StopReason.CONTEXT_LENGTH) from None
        action, answer = self._parse(reply["choices"][0]), reply["choices"][0]["message"]
        own = provider_fields(answer, self._history)
        if action.tool_calls and not action.text:  # Some providers refuse an empty text.
            own["content"] = answer.get("content")
        as_it_came = assistant_message(action.text, action.tool_calls, own)
        self._history += (_with_valid_arguments(as_it_came),)
        cut_off = reply["choices"][0].get("finish_reason") == "length"
        self.count_incident("cut_off", cut_off)
        self.last_reply_was_cut = cut_off
        if self.tokens_allowed is not None:
            self.tokens_allowed -= _tokens_in(reply)
        thinking = answer.get("reasoning_content") or answer.get("reasoning")
        return message_from(action) | ({"reasoning_content": thinking} if thinking else {})

    async def _ask_within_limit(self) -> dict[str, Any]:
        """Ask with `max_tokens`, and switch to `max_completion_tokens` if the model demands it.

        The older name comes first because some providers silently ignore the newer one.
        """
        most = self._settings.max_tokens
        try:
            return await self._ask({self._limit_name: min(most, self.tokens_allowed or most)})
        except BadRequest as error:
            renamed = "max_completion_tokens" in str(error) and self._limit_name == "max_tokens"
            if isinstance(error, HostedOverflow) or not renamed:
                raise
        self._limit_name = "max_completion_tokens"
        return await self._ask_within_limit()

    async def _ask(self, limit: dict[str, int]) -> dict[str, Any]:
        settings = self._settings
        # Defaults stay out: Claude refuses temperature with top_p, and Gemini has refused a seed.
        body = settings.model_dump(include={"temperature", "top_p"}, exclude_unset=True)
        body["messages"] = list(self._history)
        if self.setup.seed_was_given:
            body["seed"] = derive_seed(self.seed, len(self._history))
        optional = {  # Providers refuse unknown fields and empty lists.
            "tools": [dict(tool) for tool in self.setup.tools],
            "top_k": max(settings.top_k, 0),
            "stop": settings.stop,
            "chat_template_kwargs": settings.chat_template_kwargs,
        }
        return await self._model.chat(body | limit | {k: v for k, v in optional.items() if v})

    def _parse(self, choice: dict[str, Any]) -> Action:
        """Return the action in the provider's `choice`."""
        try:
            if choice.get("finish_reason") in ("error", "abort"):
                raise ValueError("it was cut off")
            answer = choice["message"]
            action = action_from(
                answer | {"content": answer.get("content") or answer.get("refusal")}
            )
            if not isinstance(action.text, str):
                raise TypeError("its content is not text")
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise EngineError(
                f"{self._model.name}'s reply cannot be played ({error!r}): {choice!r:.200}"
            ) from error
        return action


class HostedAgent(DefaultAgent):
    """Runs the built-in loop with a hosted model, so its rollouts have no tokens."""

    session_type = HostedSession


def _tokens_in(reply: dict[str, Any]) -> int:
    """Return the length of a reply as its provider counts it, or else a guess from its size."""
    match reply.get("usage"):
        case {"completion_tokens": int(count)} if count > 0:
            return count
    return len(json.dumps(reply["choices"][0]["message"])) // 4


def _with_valid_arguments(message: Message) -> Message:
    """Wrap tool arguments that are not a JSON object, since a provider may refuse them later."""
    calls = []
    for call in message.get("tool_calls", ()):
        if not isinstance(arguments := arguments_of(call), dict):
            wrapped = json.dumps({"malformed_arguments": arguments})
            call = call | {"function": call["function"] | {"arguments": wrapped}}
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message
