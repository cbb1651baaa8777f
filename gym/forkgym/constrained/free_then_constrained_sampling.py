"""Samples a constrained turn in stages: freely for as long as it may, and then under a grammar.

So a thought, and any text before a call, keep the model's own logprobs, are streamed, and resume
after a weight update. Only the last stage has a grammar, and it is one call to the engine.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from forkgym.constrained.reply_plan import ReplyPlan
from forkgym.engines.join_partial_generations import concatenate_experts, join_pieces, slice_experts
from forkgym.engines.protocol import (
    EngineError,
    ExpertRoutes,
    Generation,
    Sampling,
    StreamingEngine,
    check_generation,
    reply_room,
)
from forkgym.formats.incremental_detokenizer import stop_length
from forkgym.seeds import derive_seed
from forkgym.tokens.tokenizer import control_ids_of

Pieces = AsyncGenerator[Generation, None]


class StagedEngine:
    """A `StreamingEngine` whose every turn follows `plan`."""

    def __init__(self, engine: StreamingEngine, plan: ReplyPlan) -> None:
        self.tokenizer, self.max_model_len = engine.tokenizer, engine.max_model_len
        self._engine, self._plan = engine, plan

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> Generation:
        turn = _Turn(self._engine, self._plan, prompt_ids, sampling, session, stream=False)
        return join_pieces([piece async for piece in turn.pieces()])

    def stream(self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str) -> Pieces:
        return _Turn(self._engine, self._plan, prompt_ids, sampling, session, stream=True).pieces()


class _Sampled(NamedTuple):
    token: int
    logprob: float
    version: int
    top_logprobs: dict[int, float] | None


class _Turn:
    """One turn. Tokens can be dropped from its end until they have been released to the caller."""

    def __init__(
        self,
        engine: StreamingEngine,
        plan: ReplyPlan,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        session: str,
        *,
        stream: bool,
    ) -> None:
        self._engine, self._tokenizer, self._plan = engine, engine.tokenizer, plan
        self._prompt_ids, self._sampling, self._session = prompt_ids, sampling, session
        self._stream = stream
        self._room = reply_room(prompt_ids, sampling, engine.max_model_len)
        self._sampled: list[_Sampled] = []
        self._routes: ExpertRoutes | None = None
        self._released = self._calls = 0
        self._finish: Any = None
        """The `finish_reason` of the latest call, or None if the turn must go on."""
        self._has_marker = False
        """Whether the marker at which the free stage stopped is among the tokens."""

    async def pieces(self) -> Pieces:
        plan = self._plan
        thinks = not plan.trigger and (plan.thinking or await self._opens_thought())
        if marker := plan.trigger or (plan.thought[1] if thinks else None):
            async with contextlib.aclosing(self._sample_until(marker)) as pieces:
                async for piece in pieces:
                    yield piece
        if thinks and self._has_ended():  # The answer is still owed, so close the thought instead.
            self._drop_from(len(self._sampled) - 1)
        free = len(self._sampled)
        if not self._finish and free < self._room:
            grammar = plan.grammar(after_thought=thinks, has_marker=self._has_marker)
            await self._generate(grammar=grammar)
            if self._has_ended():
                plan.check(self._token_ids())
        yield replace(
            self._release(len(self._sampled)),
            finish_reason=self._finish or "length",
            routes=self._routes,
            constrained=len(self._sampled) - free,
        )

    async def _opens_thought(self) -> bool:
        """Let the model begin freely, and keep that beginning only if it opens a thought."""
        opening = self._plan.thought[0]
        marker_ids = self._tokenizer.encode(opening, control_tokens=True)
        # Some models write a newline first.
        await self._generate(max_tokens=min(len(marker_ids) + 1, self._room), stop=(opening,))
        token_ids = self._token_ids()
        opens = self._tokenizer.decode(token_ids).lstrip().startswith(opening)
        opens = opens and self._has_control_tokens(token_ids, marker_ids)
        self._drop_from((stop_length(self._tokenizer, token_ids, [opening]) or 0) if opens else 0)
        return opens

    async def _sample_until(self, marker: str) -> Pieces:
        """Sample freely until the turn ends, or until the model writes `marker` as a marker."""
        marker_ids = self._tokenizer.encode(marker, control_tokens=True)
        # Tokens that may turn out to be part of the marker are held back.
        held = 1 if len(marker_ids) == 1 else len(marker.encode())
        stop = (*self._sampling.stop, marker)
        while (first := len(self._sampled)) < self._room:
            if self._stream:
                pieces = self._engine.stream(*self._next_call(stop=stop), session=self._session)
                async with contextlib.aclosing(pieces):
                    async for piece in pieces:
                        self._add(piece)
                        if not self._finish and len(self._sampled) - held > self._released:
                            yield self._release(len(self._sampled) - held)
                if not self._finish:
                    raise EngineError("The engine's stream ended before the reply did. Try again.")
            else:
                await self._generate(stop=stop)
            token_ids = self._token_ids()
            if not (found := self._find(marker, token_ids, first)):
                return
            start, end = found
            is_marker = self._has_control_tokens(token_ids[start:end], marker_ids)
            if is_marker and self._plan.ends_free_stage(token_ids[:end]):
                # A marker in unusual tokens is left for the grammar to write again.
                self._has_marker = self._plan.keeps_marker and token_ids[start:end] == marker_ids
                self._drop_from(end if self._has_marker else start)
                return
            self._drop_from(end)

    def _find(self, marker: str, token_ids: list[int], first: int) -> tuple[int, int] | None:
        """Return the range of tokens that first spells `marker`, from index `first` on."""
        if not (length := stop_length(self._tokenizer, token_ids[first:], [marker])):
            return None
        start = end = first + length
        while start > first and marker not in self._tokenizer.decode(token_ids[start:end]):
            start -= 1
        return start, end

    def _has_control_tokens(self, token_ids: list[int], marker_ids: list[int]) -> bool:
        """Return False if the tokens merely spell a control token of the marker."""
        return control_ids_of(self._tokenizer).intersection(marker_ids).issubset(token_ids)

    def _has_ended(self) -> bool:
        return bool(self._sampled) and self._sampled[-1].token in self._tokenizer.end_of_turn_ids

    def _token_ids(self) -> list[int]:
        return [each.token for each in self._sampled]

    def _next_call(self, **changes: Any) -> tuple[list[int], Sampling]:
        sampling, routes = self._sampling, self._routes
        values: dict[str, Any] = {"max_tokens": self._room - len(self._sampled)}
        if self._calls and sampling.seed is not None:  # The same seed would repeat earlier draws.
            values["seed"] = derive_seed(sampling.seed, self._calls)
        if routes:
            values["routes_from"] = routes.start + routes.shape[0]
        self._calls += 1
        return [*self._prompt_ids, *self._token_ids()], replace(sampling, **values | changes)

    async def _generate(self, **changes: Any) -> None:
        generation = await self._engine.generate(*self._next_call(**changes), session=self._session)
        check_generation(generation)
        self._add(generation)

    def _add(self, piece: Generation) -> None:
        if self._stream and (piece.token_ids or piece.logprobs):
            check_generation(piece)
        version, changes, top = piece.version, dict(piece.version_changes), piece.top_logprobs
        for at, (token, logprob) in enumerate(zip(piece.token_ids, piece.logprobs, strict=True)):
            version = changes.get(at, version)
            self._sampled.append(_Sampled(token, logprob, version, top[at] if top else None))
        if routes := piece.routes:
            self._routes = concatenate_experts(self._routes, routes) if self._routes else routes
        self._finish = piece.finish_reason

    def _drop_from(self, length: int) -> None:
        """Keep the first `length` tokens, and let the turn go on from there."""
        length = max(length, self._released)
        del self._sampled[length:]
        self._finish = None
        if routes := self._routes:
            end = len(self._prompt_ids) + length - 1
            self._routes = slice_experts(routes, routes.start, end) if length else None

    def _release(self, end: int) -> Generation:
        new, self._released = self._sampled[self._released : end], end
        return Generation(
            token_ids=[each.token for each in new],
            logprobs=[each.logprob for each in new],
            version=(new or self._sampled[-1:])[0].version,
            version_changes=tuple(
                (at, later.version)
                for at, (earlier, later) in enumerate(pairwise(new), 1)
                if later.version != earlier.version
            ),
            top_logprobs=[each.top_logprobs for each in new if each.top_logprobs] or None,
            finish_reason=None,
        )
