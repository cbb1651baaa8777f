"""Tells whether a replica still reads prompts from a cache that earlier weights computed."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import fmean

from forkgym.concurrency import gather_or_cancel
from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.protocol import Sampling
from forkgym.engines.replica import Replica
from forkgym_servers.doctor.logprobs import PROMPT, rescore, sample

# An engine caches only whole blocks, which have up to 544 tokens for some hybrid models.
TOKENS, TOKENS_ON_A_CPU = 600, 100
TOLERANCE = 0.1  # This is a mean difference of logprobs. Rounding makes it about 0.02.


class PrefixCaches:
    """This compares sampling, which reads the cache, with scoring a prompt, which does not."""

    def __init__(self, replicas: Mapping[int, Replica], *, on_a_cpu: bool) -> None:
        self._backends = {number: replica.backend for number, replica in replicas.items()}
        self._tokens = TOKENS_ON_A_CPU if on_a_cpu else TOKENS

    async def measure_noise(self) -> None:
        """This prompt begins differently, so that it leaves nothing in the cache for `fill`."""
        self._noise = await self._differences("First")

    async def fill(self) -> None:
        await gather_or_cancel(
            backend.generate(self._prompt(backend, "Second"), Sampling(max_tokens=1))
            for backend in self._backends.values()
        )

    async def stale(self) -> list[int]:
        """Return the replicas that kept what `fill` cached, although their weights have changed."""
        found = await self._differences("Second")
        return [n for n in found if found[n] > max(TOLERANCE, 5 * self._noise[n])]

    async def _differences(self, first_word: str) -> dict[int, float]:
        async def difference(backend: ServerClient) -> float:
            token_ids, sampled = await sample(backend, 1.0, self._prompt(backend, first_word))
            rescored = await rescore(backend, token_ids, len(sampled))
            return fmean(abs(one - other) for one, other in zip(sampled, rescored, strict=True))

        found = await gather_or_cancel(map(difference, self._backends.values()))
        return dict(zip(self._backends, found, strict=True))

    def _prompt(self, backend: ServerClient, first_word: str) -> list[int]:
        text = first_word + f" {PROMPT} a cat." * (self._tokens // 10)
        token_ids = backend.tokenizer.framed(backend.tokenizer.encode(text))
        return token_ids[: max(min(self._tokens, backend.max_model_len // 2), 1)]
