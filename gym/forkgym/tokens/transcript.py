"""Records an episode as the model saw it, token by token."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from forkgym.errors import BadRequest
from forkgym.formats.incremental_detokenizer import TextReader
from forkgym.formats.protocol import ReplyOptions
from forkgym.records import TokenSequence
from forkgym.tokens.call_tree import Context, ModelCall, sequences
from forkgym.tokens.generation_request_and_result import Generation
from forkgym.tokens.prompt_building import History, Messages, PromptBuilder
from forkgym.tokens.tokenizer import Tokenizer, format_of, require_readable, vision_of


class Transcript:
    """The exact tokens of one rollout.

    Call `observe`, prompt the engine with `token_ids`, `record` its reply, and repeat.

    By default the history is never rendered again, so thinking stays in it and there is one
    sequence. With `history="template"` the template renders each prompt, and a prompt that does not
    begin with the last call's tokens starts a new sequence. Either way, a sampled token keeps the
    context that it was sampled in.

    A reply may also come in parts: `add` each part, `insert` any tokens that the model did not
    sample there, and then `close` the reply.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        history: History = "append",
        routed_experts: bool = False,
    ) -> None:
        require_readable(tokenizer, tools=bool(tools))
        self.builder = PromptBuilder(tokenizer, tools, chat_template_kwargs)
        self._history, self._routed_experts = history, routed_experts
        # These are tuples, so that a fork can share them.
        self._messages: tuple[Mapping[str, Any], ...] = ()
        self._calls: tuple[ModelCall, ...] = ()
        self._branch_calls: tuple[ModelCall, ...] = ()
        self._parts: tuple[list[int], ...] = ()
        self._stop_from = 0  # No stop string cuts the reply before the end of its last insertion.
        self._next_context: Context | None = None
        self._trailing_insertion: list[int] = []
        self._thinking = self._tools_changed = False
        self.turns = 0
        self.unreadable_calls = 0
        """The number of calls that the last reply began and that could not be read."""
        self.response_length = 0
        """The number of tokens in the replies and in every observation but the first."""

    def fork(self) -> Transcript:
        return copy.copy(self)

    @property
    def context(self) -> Context:
        """The prompt of the next call."""
        if not self._next_context:
            raise RuntimeError("Observe something before recording a reply.")
        return self._next_context

    @property
    def token_ids(self) -> list[int]:
        """A new list of the prompt's tokens, and of its reply once that is recorded."""
        if self._next_context:
            return self._next_context.token_ids()
        return self._calls[-1].token_ids() if self._calls else []

    @property
    def routes_from(self) -> int | None:
        """The value of `Sampling.routes_from` for the next call."""
        return (
            self._next_context.routes_from if self._next_context and self._routed_experts else None
        )

    @property
    def messages(self) -> Messages:
        """The messages that the context holds."""
        return self._messages

    @property
    def replying(self) -> bool:
        """Whether a reply has begun and has not been closed."""
        return bool(self._parts)

    def observe(self, messages: Messages) -> None:
        """Close the previous reply, then add the messages and the generation prompt."""
        if self._next_context:
            raise RuntimeError("Record a reply before observing again.")
        if self._calls:
            # This runs for either history, since it refuses a message that the template skips.
            context = self.builder.append(self._calls[-1], self._messages[-1], messages)
            self.response_length += len(context.given)
            if self._history == "template" or self._tools_changed:
                context = self.builder.render(self._calls[-1], [*self._messages, *messages])
            elif self._trailing_insertion:
                context = context.preceded_by(self._trailing_insertion)
        elif messages:
            context = self.builder.render(None, messages)
        else:
            raise BadRequest("The first observation is empty. Give at least one message.")
        self._messages += tuple(messages)
        self._next_context, self._thinking = context, context.thinking
        self._tools_changed = False

    def offer(self, tools: Sequence[Mapping[str, Any]]) -> None:
        """Replace the tools. The template then renders the next prompt, which starts a sequence."""
        require_readable(self.builder.tokenizer, tools=bool(tools))
        self.builder, self._tools_changed = self.builder._replace(tools=tools), True

    def restart(self, messages: Messages, observed_tokens: int) -> None:
        """Replace the context with `messages`, in place of an `observe`. This starts a sequence.

        Only `observed_tokens` of them are new, and count toward `response_length`.
        """
        context = self.builder.render(None, messages)
        self._messages, self._trailing_insertion, self._tools_changed = tuple(messages), [], False
        self._next_context, self._thinking = context, context.thinking
        added = context.length - self._calls[0].context.length
        self.response_length = max(self.response_length + observed_tokens, added)

    def record(self, generation: Generation, stop: Sequence[str] = ()) -> dict[str, Any]:
        """Append the sampled ids as they are, and return them read as an assistant message."""
        self.add(generation)
        return self.close(stop)

    def add(self, generation: Generation) -> ModelCall:
        """Append one part of a reply, and leave the reply open."""
        call = self._numbered_call(self.context, generation)
        self._calls += (call,)
        self._parts += (call.sampled,)
        self._next_context = Context(call, [], False)
        self.response_length += len(call.sampled)
        return call

    def add_aside(self, context: Context, generation: Generation) -> ModelCall:
        """Record a call that branches off into a separate sequence, leaving the reply as it is."""
        call = self._numbered_call(context, generation)
        self._branch_calls += (call,)
        return call

    def insert(self, token_ids: list[int]) -> None:
        """Append tokens to the open reply as context, which is not trained on."""
        self._next_context = replace(self.context, given=self.context.given + token_ids)
        self._parts += (token_ids,)
        self._stop_from = sum(map(len, self._parts))
        self.response_length += len(token_ids)

    def has_said(self, stop: Sequence[str]) -> bool:
        """Return whether the reply holds a stop string. The engine misses one that spans parts."""
        return bool(stop) and self.reply(stop)["content"] != self.reply()["content"]

    def reply(self, stop: Sequence[str] = ()) -> dict[str, Any]:
        """Return the reply so far, with any thinking and tool calls left in its content."""
        reader = TextReader(self.builder.tokenizer, stop, stop_from=self._stop_from)
        return {"role": "assistant", "content": reader.read(_concatenate(self._parts), last=True)}

    def close(self, stop: Sequence[str] = ()) -> dict[str, Any]:
        """End the reply, and return it as the model's format reads it."""
        self.turns += 1
        tools = self.builder.tools
        options = ReplyOptions(
            thinking=self._thinking,
            call_prefix=f"call_{self.turns}" if tools else None,
            tools=tools,
            stop=stop,
            stop_from=self._stop_from,
        )
        reader = format_of(self.builder.tokenizer).reader(options)
        reader.read(_concatenate(self._parts), last=True)
        message, self.unreadable_calls = reader.message(), reader.unreadable_calls
        self._messages += (message,)
        self._trailing_insertion = self.context.given
        self._next_context, self._parts, self._stop_from = None, (), 0
        return message

    def sequences(self) -> list[TokenSequence]:
        """Return the training sequences, each up to its last sampled token."""
        return sequences(self.all_calls())

    def all_calls(self) -> list[ModelCall]:
        """Return the calls of the main line, and then those that branch off it."""
        return [*self._calls, *self._branch_calls]

    def _numbered_call(self, context: Context, generation: Generation) -> ModelCall:
        vision_of(self.builder.tokenizer).check_sampled(generation)
        number = len(self._calls) + len(self._branch_calls)
        return context.complete(number, generation, self._routed_experts)


def _concatenate(parts: Sequence[list[int]]) -> list[int]:
    return parts[0] if len(parts) == 1 else [token for part in parts for token in part]
