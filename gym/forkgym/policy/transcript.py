"""An episode as the model saw it: a list of tokens that only grows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.errors import BadRequest
from forkgym.policy.engine import Generation, check_generation
from forkgym.policy.replies import assistant_message, reply_text
from forkgym.policy.tokenizer import Tokenizer


class Transcript:
    """Call `observe`, prompt the engine with `token_ids`, `record` its reply, and repeat.

    History is never rendered again, so thinking stays and a sampled token keeps its context.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._tools = tools
        self._chat_template_kwargs = chat_template_kwargs
        self._token_ids: list[int] = []
        self._replies: list[tuple[int, Generation]] = []
        self._awaiting_reply = False
        self._thinking = False

    @property
    def token_ids(self) -> list[int]:
        """All the tokens so far, as a list of the caller's own."""
        return self._token_ids.copy()

    def observe(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """Close the previous reply, then add the messages and the generation prompt."""
        if self._awaiting_reply:
            raise RuntimeError("Record a reply before observing again.")
        if not messages and not self._replies:
            raise BadRequest("The first observation is empty. Give at least one message.")
        prompt = self._tokenizer.prompt(
            messages,
            tools=self._tools,
            chat_template_kwargs=self._chat_template_kwargs,
            after=self._token_ids[-1] if self._replies else None,
        )
        self._token_ids += prompt.token_ids
        self._thinking = prompt.thinking
        self._awaiting_reply = True

    def record(self, generation: Generation, stop: Sequence[str] = ()) -> dict[str, Any]:
        """Append the sampled ids as they are, and return them read as an assistant message."""
        if not self._awaiting_reply:
            raise RuntimeError("Observe something before recording a reply.")
        check_generation(generation)
        start = len(self._token_ids)
        self._replies.append((start, generation))
        self._token_ids += generation.token_ids
        self._awaiting_reply = False
        return assistant_message(
            reply_text(self._tokenizer, generation.token_ids, stop),
            thinking=self._thinking,
            call_prefix=f"call_{len(self._replies)}" if self._tools else None,
        )

    def sequences(self) -> list[dict[str, Any]]:
        """The training sequences, up to the last sampled token."""
        loss_mask: list[int] = []
        logprobs: list[float] = []
        versions = []
        for start, generation in self._replies:
            given = start - len(loss_mask)
            loss_mask += [0] * given + [1] * len(generation.token_ids)
            logprobs += [0.0] * given + generation.logprobs
            versions.append({"version": generation.version, "start": start, "end": len(loss_mask)})
        sequence = {
            "token_ids": self._token_ids[: len(loss_mask)],
            "loss_mask": loss_mask,
            "logprobs": logprobs,
            "policy_versions": versions,
            "routed_experts": None,
        }
        return [sequence] if self._replies else []
