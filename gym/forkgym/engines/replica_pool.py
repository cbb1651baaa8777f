"""Presents several replicas as one engine.

The pool places each call, waits out weight updates and restarts, and resumes interrupted turns.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import random
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TYPE_CHECKING

from forkgym import metrics
from forkgym.engines.busy_time import BusyTime
from forkgym.engines.http_connection import TransientError
from forkgym.engines.join_partial_generations import concatenate_experts, cut, join_pieces
from forkgym.engines.pausable_deadline import off_the_clock
from forkgym.engines.protocol import ExpertRoutes, Generation, Sampling, reply_room
from forkgym.engines.replica import Replica
from forkgym.engines.retries import Retries
from forkgym.errors import Full, Unavailable
from forkgym.formats.incremental_detokenizer import stop_length

if TYPE_CHECKING:
    from forkgym.tokens.tokenizer import Tokenizer

LONGEST_PAUSE = 3600.0
MAX_WAITING = 65536
MAX_SESSIONS = 65536


class ReplicaPool:
    """A `StreamingEngine` over `size` replicas, once `tokenizer` and `max_model_len` are set.

    `patience` is how many seconds calls wait when no replica answers and none is being restarted.
    """

    applies_grammars = True
    accepts_images = True  # A replica that cannot refuses each call itself.
    tokenizer: Tokenizer
    max_model_len: int

    def __init__(self, size: int, patience: float) -> None:
        self.replicas = [Replica(self._wake) for _ in range(size)]
        self.version = 0
        self.patience = patience
        self.holds: frozenset[str] = frozenset()
        self.held = BusyTime()
        """The time in which the pool had a hold, because of the trainer or its weights."""
        self.on_change: Callable[[], None] = lambda: None
        self._holds_made = 0
        self.failure: str | None = None
        self._changed = asyncio.Event()
        self.waiting = 0
        self._session_replicas: OrderedDict[str, Replica] = OrderedDict()
        self._placements = itertools.count()

    @property
    def open(self) -> bool:
        """Whether a call can start now."""
        return not self.holds and any(replica.serving for replica in self.replicas)

    def hold(self, reason: str) -> None:
        """Admit no call until `release` is given the same `reason`, a sentence shown in errors."""
        self.holds |= {reason}
        self._holds_made += 1
        self.held.begin()
        self.on_change()

    def release(self, reason: str) -> None:
        self.holds -= {reason}
        if not self.holds:
            self.held.end()
        self._wake()

    def fail(self, message: str) -> None:
        """Make every waiting and future call raise `Unavailable` with this message."""
        self.failure = message
        self._wake()

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> Generation:
        return join_pieces(
            [piece async for piece in self._sample_turn(prompt_ids, sampling, session, False)]
        )

    def stream(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> AsyncGenerator[Generation, None]:
        return self._sample_turn(prompt_ids, sampling, session, True)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for `condition` with the rollout's deadline paused, or raise `Unavailable`."""
        began = time.monotonic()
        if self.waiting >= MAX_WAITING and not condition():
            raise Full(f"{self.waiting} calls are waiting for the model already. Try again later.")
        self.waiting += 1
        try:
            while not self.failure and not condition():
                deadline = began + LONGEST_PAUSE
                down_since = [replica.unanswered_since for replica in self.replicas]
                if all(down_since):
                    deadline = min(deadline, max(filter(None, down_since)) + self.patience)
                if (left := deadline - time.monotonic()) <= 0:
                    troubles = [replica.trouble for replica in self.replicas if replica.trouble]
                    raise Unavailable(" ".join(dict.fromkeys([*self.holds, *troubles])))
                with off_the_clock(), contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await self._changed.wait()
        finally:
            self.waiting -= 1
        if self.failure:
            raise Unavailable(self.failure)

    async def _sample_turn(
        self, prompt_ids: Sequence[int], sampling: Sampling, session: str, stream: bool
    ) -> AsyncGenerator[Generation, None]:
        """Yield one turn. An interrupted call resumes after its last token, on current weights.

        A server cannot enter a grammar in the middle, so a call with one comes in a single piece,
        and an interrupted one starts again.
        """
        stream = stream and not sampling.grammar
        turn = _TurnProgress(
            self.tokenizer, sampling, reply_room(prompt_ids, sampling, self.max_model_len)
        )
        retries = Retries()
        failed, began = None, time.monotonic()
        while True:
            if self.failure or not self.open:
                await self.wait_until(lambda: self.open)
            replica, version, holds_made = (
                self._choose_replica(session, failed),
                self.version,
                self._holds_made,
            )
            before = len(turn.token_ids)
            try:
                prompt = [*prompt_ids, *turn.token_ids] if before else prompt_ids
                call = replica.call(prompt, turn.remaining_sampling(), stream=stream)
                async with contextlib.aclosing(call):
                    async for piece in call:
                        if sampling.grammar and not piece.finish_reason:
                            break
                        piece = turn.add(piece, version, resumed_at=before)
                        if piece.finish_reason:
                            seconds = time.monotonic() - began
                            metrics.note_reply(seconds, len(prompt_ids), len(turn.token_ids))
                        if piece.token_ids or piece.finish_reason:
                            yield piece
                        if piece.finish_reason:
                            return
                if holds_made == self._holds_made and len(turn.token_ids) == before:
                    raise replica.backend.aborted_error()
            except TransientError as error:
                failed = replica
                await retries.wait(error)

    def _choose_replica(self, session: str, failed: Replica | None) -> Replica:
        """Choose the replica that last served this session, or else the one with the fewest calls.

        Sessions with the same text before the first "/" share a prefix, and so share a replica.
        """
        if len(self.replicas) == 1:  # There is no placement to remember.
            return self.replicas[0]
        serving = [replica for replica in self.replicas if replica.serving]
        choices = [replica for replica in serving if replica is not failed] or serving
        session_root = session.partition("/")[0]
        if (home := self._session_replicas.pop(session_root, None)) not in choices or home is None:
            first = next(self._placements) % len(choices)  # Ties are broken in rotation.
            home = min(choices[first:] + choices[:first], key=lambda replica: replica.calls)
        if session_root:
            self._session_replicas[session_root] = home
            if len(self._session_replicas) > MAX_SESSIONS:
                self._session_replicas.popitem(last=False)
        return home

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        self.on_change()


class _TurnProgress:
    """The tokens of one turn so far, which may come from several calls."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, room: int) -> None:
        self.token_ids: list[int] = []
        self._tokenizer, self._sampling, self._room = tokenizer, sampling, room
        self._routes: ExpertRoutes | None = None

    def remaining_sampling(self) -> Sampling:
        """Return the sampling values for a call that continues the turn."""
        sampling, count, routes = self._sampling, len(self.token_ids), self._routes
        if not count:
            return sampling
        seed = sampling.seed
        return dataclasses.replace(
            sampling,
            max_tokens=self._room - count,
            # The same seed would repeat the random draws that chose the first tokens.
            seed=None if seed is None else random.Random(f"{seed}/{count}").getrandbits(53),
            prompt_logprobs=False,
            routes_from=routes.start + routes.shape[0] if routes else None,
        )

    def add(self, piece: Generation, version: int, *, resumed_at: int) -> Generation:
        """Record a piece, and return it as a piece of the whole turn, with its weight version."""
        stop, count = self._sampling.stop, len(self.token_ids)
        reach = max((len(text.encode()) + 4 for text in stop), default=0)
        if resumed_at and count < resumed_at + reach:
            # The server cannot see a stop string that began in its prompt.
            start = max(resumed_at - reach, 0)
            recent = self.token_ids[start:] + piece.token_ids[:reach]
            if length := stop_length(self._tokenizer, recent, stop):
                piece = cut(piece, max(start + length - count, 0))
        self.token_ids += piece.token_ids
        if piece.routes:
            self._routes = (
                concatenate_experts(self._routes, piece.routes) if self._routes else piece.routes
            )
        finish = piece.finish_reason
        if not finish and len(self.token_ids) == self._room:
            finish = "length"
        routes = self._routes if finish else None
        return dataclasses.replace(piece, version=version, finish_reason=finish, routes=routes)
