"""Continuous batching: each pass gives every running request a token, and reads some prompt."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from forkgym.errors import Full, GymError
from forkgym.policy.engine import Generation, Sampling
from forkgym.policy.tokenizer import Tokenizer
from forkgym_servers.model.batched.network import Cache, Network
from forkgym_servers.model.batched.sampler import Sampler

MAX_RUNNING = 64
MAX_WAITING = 4096
MAX_KEPT = 256
PROMPT_TOKENS_PER_PASS = 512


@dataclass(eq=False)
class Request:
    token_ids: list[int]
    """The prompt, then what has been sampled."""
    sampling: Sampling
    stop_ids: Collection[int]
    sampler: Sampler
    reply: asyncio.Future[Generation]
    cache: Cache
    logprobs: list[float] = field(default_factory=list)

    @property
    def sampled(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - len(self.logprobs) :]


class Batcher:
    """Running requests and the caches of finished ones hold at most `cache_tokens` together.

    A request reserves all that it can need when it is admitted, so it is never set aside later.
    """

    def __init__(self, network: Network, tokenizer: Tokenizer, cache_tokens: int) -> None:
        self.counts = {"passes": 0, "tokens_read": 0, "tokens_sampled": 0}
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._network = network
        self._tokenizer = tokenizer
        self._cache_tokens = cache_tokens
        self._kept: deque[Cache] = deque(maxlen=MAX_KEPT)
        self._arrived = asyncio.Event()

    @property
    def tokens_held(self) -> int:
        return sum(cache.capacity for cache in self._caches())

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: Collection[int]
    ) -> Generation:
        """Cancelling this ends the request before the next pass."""
        if len(self.waiting) >= MAX_WAITING:
            raise Full(f"{MAX_WAITING} requests are waiting for the model. Send fewer at once.")
        reply: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()
        cache = Cache(len(prompt_ids) + sampling.max_tokens)
        request = Request(list(prompt_ids), sampling, stop_ids, Sampler(sampling), reply, cache)
        self.waiting.append(request)
        self._arrived.set()
        return await reply

    async def run(self) -> None:
        """Serve until cancelled. A pass that raises ends this, as the caches are then in doubt."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1) as thread:
            while True:
                self._retire()
                self._admit()
                if not self.running:
                    self._arrived.clear()
                    await self._arrived.wait()
                    continue
                for request, outcome in await loop.run_in_executor(thread, self._pass):
                    if request.reply.done():
                        continue
                    if isinstance(outcome, GymError):
                        request.reply.set_exception(outcome)
                    else:
                        request.reply.set_result(outcome)

    def _retire(self) -> None:
        """Keep the caches of ended requests, since the next turn will start with them."""
        self.waiting = deque(request for request in self.waiting if not request.reply.done())
        for request in [request for request in self.running if request.reply.done()]:
            self.running.remove(request)
            length = len(request.cache.token_ids)
            self._kept.append(request.cache.copy(length, length))

    def _admit(self) -> None:
        """One prompt is read at a time, so a group's other members find it in the cache."""
        reading = any(not request.logprobs for request in self.running)
        if reading or not self.waiting or len(self.running) >= MAX_RUNNING:
            return
        request = self.waiting[0]
        needed = request.cache.capacity
        if needed + sum(other.cache.capacity for other in self.running) > self._cache_tokens:
            return
        # The last token is always read again, because a cache holds no logits.
        prefix = request.token_ids[:-1]
        shared = {cache: _shared_length(cache.token_ids, prefix) for cache in self._caches()}
        if any(shared.values()):
            source = max(shared, key=shared.__getitem__)
            request.cache = source.copy(shared[source], needed)
            if source in self._kept and shared[source] == len(source.token_ids):
                self._kept.remove(source)
        self.running.append(self.waiting.popleft())
        while self.tokens_held > self._cache_tokens:
            self._kept.popleft()

    def _pass(self) -> list[tuple[Request, Generation | GymError]]:
        feeds = []
        for request in self.running:
            read = len(request.cache.token_ids)
            feeds.append((request.cache, request.token_ids[read : read + PROMPT_TOKENS_PER_PASS]))
        rows = self._network.advance(feeds)
        self.counts["passes"] += 1
        self.counts["tokens_read"] += sum(len(new) for _, new in feeds)

        ended: list[tuple[Request, Generation | GymError]] = []
        for request, logits in zip(self.running, rows, strict=True):
            if len(request.cache.token_ids) < len(request.token_ids):
                continue
            try:
                token, logprob = request.sampler.draw(logits)
            except GymError as error:
                ended.append((request, error))
                continue
            request.token_ids.append(token)
            request.logprobs.append(logprob)
            self.counts["tokens_sampled"] += 1
            if generation := self._finished(request):
                ended.append((request, generation))
        return ended

    def _finished(self, request: Request) -> Generation | None:
        sampled, stops = request.sampled, request.sampling.stop
        stopped = sampled[-1] in request.stop_ids
        if stops and not stopped:
            reach = max(len(stop.encode()) for stop in stops) + 1  # A token has a byte or more.
            recent = self._tokenizer.decode(sampled[-reach:])
            stopped = any(stop in recent for stop in stops)
        if not stopped and len(sampled) < request.sampling.max_tokens:
            return None
        return Generation(
            token_ids=sampled,
            logprobs=request.logprobs,
            finish_reason="stop" if stopped else "length",
        )

    def _caches(self) -> list[Cache]:
        return [*self._kept, *(request.cache for request in self.running)]


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
