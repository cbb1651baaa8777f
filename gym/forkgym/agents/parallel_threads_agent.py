"""Implements the agent whose reply can split into threads, which are sampled in parallel."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from forkgym.agents.default import DefaultAgent
from forkgym.agents.model_session import TokenSession
from forkgym.agents.protocol import AgentSetup
from forkgym.concurrency import gather_or_cancel
from forkgym.engines.protocol import ContextOverflow, Generation
from forkgym.environment import Message
from forkgym.seeds import derive_seed
from forkgym.tokens.call_tree import Context


@dataclass(frozen=True)
class ReplyPart:
    """Describes one model call: a `step` before a split, a `thread`, or the end of a `turn`."""

    kind: str
    text: str
    tokens: int


class ThreadedSession(TokenSession):
    """Pauses a reply after a list of outlines, samples a thread for each, and joins the threads.

    A turn's `max_tokens` limits its critical path, which is the main line plus the longest thread
    of each block. The setting `stop` ends only the main line, never a thread. Each thread counts
    toward `request_rate`, but not toward `concurrency`, which counts rollouts.
    """

    def __init__(self, setup: AgentSetup) -> None:
        assert setup.threads
        self._tags, self._max_threads = setup.threads.thread_tags, setup.threads.max_threads
        super().__init__(setup._replace(pauses=[f"</{self._tags.goal}>"]))
        self.parts: tuple[ReplyPart, ...] = ()
        self.critical_path = 0

    async def _reply(self) -> Message | None:
        calls_before, was_paused = len(self.calls), self.transcript.replying
        message = await super()._reply()
        text, tokens = "", 0
        if len(self.calls) > calls_before:
            text, tokens = self.text_of(self.calls[-1]), len(self.calls[-1].sampled)
        self.critical_path += tokens
        if message:
            self.parts += (ReplyPart("turn", text if was_paused else "", tokens),)
            return message
        self.parts += (ReplyPart("step", text, tokens),)
        labels = self._tags.labels(text)
        self.count_incident("skipped_outline", len(labels[self._max_threads :]))
        joined = await self._run_threads(labels[: self._max_threads])
        if joined and self._tokens_left(self.transcript.context) > 0:
            return None
        self.parts += (ReplyPart("turn", "", 0),)
        return self._end_turn(cut_off=True)

    async def _run_threads(self, labels: list[str]) -> bool:
        """Sample and insert a thread for each label, in order. Return False if one cannot fit."""
        shared, closing = self.transcript.context, f"</{self._tags.thread}>"
        headers = [f"\n<{self._tags.thread}>\n{label}:" for label in labels]
        contexts = [replace(shared, given=self._encode(header)) for header in headers]
        if any(self._tokens_left(context) <= 0 for context in contexts):
            return False
        threads = await gather_or_cancel(
            self._sample_thread(context, closing, number) for number, context in enumerate(contexts)
        )
        longest = 0
        for header, context, generation in zip(headers, contexts, threads, strict=True):
            token_ids, text = [], ""
            if generation:
                call = self.transcript.add_aside(context, generation)
                text = self.text_of(call)
                token_ids = call.sampled[: -1 if self._ends_turn(generation) else None]
                self.parts += (ReplyPart("thread", header + text, len(call.sampled)),)
                longest = max(longest, len(call.sampled))
            if closing not in text:
                token_ids += self._encode(closing)
                self.count_incident("unclosed_thread")
            self.transcript.insert(context.given + token_ids)
        self._turn_tokens += longest
        self.critical_path += longest
        return True

    async def _sample_thread(
        self, context: Context, closing: str, number: int
    ) -> Generation | None:
        if self._rate_limiter:
            await self._rate_limiter.wait()
        seed = derive_seed(self.seed, len(self.calls), number)
        try:
            return await self._generate(context, (closing,), seed)
        except ContextOverflow:  # An engine may reserve more of the context than it reports.
            return None

    def _encode(self, markup: str) -> list[int]:
        """Encode with control tokens, since a model trained on the tags may have one for each."""
        return self._engine.tokenizer.encode(markup, control_tokens=True)


class ThreadedAgent(DefaultAgent):
    """Runs the built-in loop with replies that can split into parallel threads."""

    session_type = ThreadedSession
