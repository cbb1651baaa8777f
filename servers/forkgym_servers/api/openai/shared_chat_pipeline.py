"""Carries a chat call from its request to its reply, whichever API it was made in."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, Protocol

from forkgym.agents.outside_agent_recording import Allowance, unlimited
from forkgym.constrained.reply_plan import Demands, plan_reply
from forkgym.engines.image_capability_check import images_for
from forkgym.engines.join_partial_generations import join_pieces
from forkgym.engines.protocol import Generation, Sampling, StreamingEngine
from forkgym.errors import BadRequest
from forkgym.formats.protocol import ReplyOptions
from forkgym.tokens.prompt import Prompt, images_of
from forkgym.tokens.tokenizer import Tokenizer, format_of, require_readable
from forkgym_servers.api.openai.chat_request import ChatRequest
from forkgym_servers.api.openai.fit_messages_to_template import warn_once
from forkgym_servers.api.openai.sample_choices import Job, Json, fit_job


class Conversation(Protocol):
    """Makes the prompt of a chat call and sees its reply. A recorded agent's call is one."""

    @property
    def session(self) -> str: ...

    async def prompt(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[dict[str, Any]],
        chat_template_kwargs: dict[str, Any] | None,
    ) -> Prompt:
        """Return the prompt to continue, without holding up the event loop."""
        ...

    def sampling(self, asked: Sampling) -> Sampling:
        """Return the values for one choice. Its `max_tokens` is later cut to fit the context."""
        ...

    def allow(self, sampling: Sampling) -> AbstractAsyncContextManager[Allowance]:
        """Admit one choice for the length of the block, or raise if a budget has run out."""
        ...

    def record(
        self, prompt: Prompt, sampling: Sampling, generation: Generation, message: dict[str, Any]
    ) -> None:
        """Take note of a finished choice, before the client is told that it has ended."""
        ...

    def count_unreadable_calls(self, count: int) -> None:
        """Take note that the choice just recorded began calls that could not be read."""
        ...

    def fail(self, error: Exception) -> None:
        """Take note that sampling failed. A stream cannot raise the error to its caller."""
        ...


class Unrecorded:
    """A `Conversation` outside any episode. `logprobs` says whether its client reads them."""

    def __init__(self, tokenizer: Tokenizer, *, logprobs: bool) -> None:
        self._tokenizer, self._logprobs = tokenizer, logprobs
        self.session = uuid.uuid4().hex

    async def prompt(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[dict[str, Any]],
        chat_template_kwargs: dict[str, Any] | None,
    ) -> Prompt:
        return await asyncio.to_thread(
            self._tokenizer.prompt, messages, tools=tools, chat_template_kwargs=chat_template_kwargs
        )

    def sampling(self, asked: Sampling) -> Sampling:
        return replace(asked, logprobs=self._logprobs)

    def allow(self, sampling: Sampling) -> AbstractAsyncContextManager[Allowance]:
        return unlimited(sampling)

    def record(
        self, prompt: Prompt, sampling: Sampling, generation: Generation, message: dict[str, Any]
    ) -> None:
        pass

    def count_unreadable_calls(self, count: int) -> None:
        pass

    def fail(self, error: Exception) -> None:
        pass


class Turn:
    """One choice of a chat call. A reply that is not streamed is a single piece."""

    def __init__(
        self,
        body: ChatRequest,
        conversation: Conversation,
        tokenizer: Tokenizer,
        prompt: Prompt,
        job: Job,
    ) -> None:
        self.job = job
        self.pieces: list[Generation] = []
        self.message: Json = {}
        self._conversation, self._format, self._prompt = conversation, format_of(tokenizer), prompt
        self._max_calls = 1 if body.parallel_tool_calls is False else None
        may_call = body.tools and body.tool_choice != "none"
        options = ReplyOptions(
            thinking=prompt.thinking,
            call_prefix=f"call_{uuid.uuid4().hex[:16]}" if may_call else None,
            tools=body.tools or (),
            stop=job.sampling.stop,
            is_json=bool(job.plan and job.plan.demands.schema is not None),
        )
        self._reader = self._format.reader(options)

    def read(self, piece: Generation) -> Json:
        """Return what the piece adds to the message. The last piece also records the turn."""
        self.pieces.append(piece)
        last = piece.finish_reason is not None
        delta = self._reader.read(piece.token_ids, last=last)
        if last:
            self.message = self._reader.message()
            if calls := self.message.get("tool_calls"):
                self.message["tool_calls"] = delta["tool_calls"] = calls[: self._max_calls]
                self.message["content"] = self.message["content"] or None
            generation = join_pieces(self.pieces)
            self._conversation.record(self._prompt, self.job.sampling, generation, self.message)
            self._conversation.count_unreadable_calls(self._reader.unreadable_calls)
        return delta

    def token_counts(self) -> tuple[int, int]:
        """Count the sampled tokens, and those of them up to the end of the thought."""
        token_ids = join_pieces(self.pieces).token_ids
        if "reasoning_content" not in self.message:
            return len(token_ids), 0
        return len(token_ids), self._format.thought_length(token_ids)


async def prepare_turns(
    body: ChatRequest, conversation: Conversation, engine: StreamingEngine
) -> list[Turn]:
    """Build the request's prompt, and return one turn for each choice."""
    require_readable(engine.tokenizer, tools=bool(body.tools))
    asked = body.samplings(engine.max_model_len)
    demands = _enforced_demands(body, engine)
    prompt = await conversation.prompt(*body.for_template(engine.tokenizer))
    if images := images_for(engine, images_of(prompt)):
        asked = [replace(sampling, images=images) for sampling in asked]
    plan = None
    if demands:
        plan = await asyncio.to_thread(plan_reply, demands, engine.tokenizer, prompt)
    jobs = [
        fit_job(
            engine, prompt.token_ids, conversation.sampling(sampling), conversation.session, plan
        )._replace(allow=conversation.allow)
        for sampling in asked
    ]
    return [Turn(body, conversation, engine.tokenizer, prompt, job) for job in jobs]


def _enforced_demands(body: ChatRequest, engine: StreamingEngine) -> Demands | None:
    """Return the demands that the engine must enforce, or refuse those that it cannot."""
    if body.tools and body.tool_choice in (None, "auto") and body.has_strict_tool():
        warn_once("A tool is strict, but its schema is enforced only when a call is required.")
    if not (body.tool_choice or body.response_format or body.parallel_tool_calls is False):
        return None
    demands = body.demands()
    if getattr(engine, "applies_grammars", False):
        return demands if demands.need_grammar or demands.limit_calls else None
    if demands.need_grammar:
        option = "tool_choice" if demands.calls == "required" else body.format_option
        raise BadRequest(
            f"This {option} is not supported, because the engine cannot apply a grammar. Leave "
            f"{option} out, or use vLLM, SGLang or the transformers engine.",
            code="unsupported_parameter",
        )
    return None
