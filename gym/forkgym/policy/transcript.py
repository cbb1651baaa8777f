"""An episode as the model saw it, token by token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.errors import BadRequest
from forkgym.policy.calls import Call, Context, sequences
from forkgym.policy.engine import Generation
from forkgym.policy.history import History, Messages, Prompter
from forkgym.policy.replies import assistant_message, reply_text
from forkgym.policy.tokenizer import Tokenizer
from forkgym.records import TokenSequence


class Transcript:
    """Call `observe`, prompt the engine with `token_ids`, `record` its reply, and repeat.

    By default history is never rendered again, so thinking stays and there is one sequence. With
    `history="template"` each prompt is the template's, and one that does not begin with the last
    call's tokens starts a new sequence. Either way a sampled token keeps its context.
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
        self._prompter = Prompter(tokenizer, tools, chat_template_kwargs)
        self._history, self._routed_experts = history, routed_experts
        self._messages: list[Mapping[str, Any]] = []
        self._calls: list[Call] = []
        self._asked: Context | None = None
        self.response_length = 0
        """The tokens of the replies and of every observation but the first."""

    @property
    def token_ids(self) -> list[int]:
        """The prompt, and its reply once that is recorded, as a list of the caller's own."""
        if self._asked:
            return self._asked.token_ids()
        return self._calls[-1].token_ids() if self._calls else []

    @property
    def routes_from(self) -> int | None:
        """What to ask the engine for with this prompt."""
        return self._asked.routes_from if self._asked and self._routed_experts else None

    def observe(self, messages: Messages) -> None:
        """Close the previous reply, then add the messages and the generation prompt."""
        if self._asked:
            raise RuntimeError("Record a reply before observing again.")
        if self._calls:
            # Also when rendering anew: this refuses a message that the template would skip.
            asked = self._prompter.appended(self._calls[-1], messages)
            self.response_length += len(asked.given)
            if self._history == "template":
                asked = self._prompter.rendered(self._calls[-1], [*self._messages, *messages])
        elif messages:
            asked = self._prompter.rendered(None, messages)
        else:
            raise BadRequest("The first observation is empty. Give at least one message.")
        self._messages += messages
        self._asked = asked

    def record(self, generation: Generation, stop: Sequence[str] = ()) -> dict[str, Any]:
        """Append the sampled ids as they are, and return them read as an assistant message."""
        if not self._asked:
            raise RuntimeError("Observe something before recording a reply.")
        call = self._asked.answered(len(self._calls), generation, self._routed_experts)
        self._calls.append(call)
        self._asked = None
        self.response_length += len(call.sampled)
        message = assistant_message(
            reply_text(self._prompter.tokenizer, call.sampled, stop),
            thinking=call.context.thinking,
            call_prefix=f"call_{len(self._calls)}" if self._prompter.tools else None,
            tools=self._prompter.tools,
        )
        self._messages.append(message)
        return message

    def sequences(self) -> list[TokenSequence]:
        """The training sequences, each up to its last sampled token."""
        return sequences(self._calls)
