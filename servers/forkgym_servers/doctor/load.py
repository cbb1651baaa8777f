"""Finds how many calls at once the engines need to reach their throughput."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping

from forkgym.checking.environment_under_test import Broken
from forkgym.concurrency import gather_or_cancel
from forkgym.engines.protocol import Sampling
from forkgym.engines.replica_pool import ReplicaPool
from forkgym.errors import GymError
from forkgym_servers.bench.prompts import random_prompts
from forkgym_servers.doctor.protocol import Check
from forkgym_servers.doctor.setup_under_test import SetupUnderTest

NAMES = ("load",)

STEP_SECONDS, TOTAL_SECONDS = 2.0, 60.0
PROMPT_TOKENS, REPLY_TOKENS = 512, 128
ON_A_CPU = 4  # Prompts and replies are this many times shorter there.
ENOUGH = 0.85  # This share of the best throughput counts as reaching it.
FEWER = "Lower max_num_seqs or gpu_memory_utilization in vllm_args, or keep concurrency below that."


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("load", _load, "Check that nothing else keeps the engines busy.", 900)


def recommended(rates: Mapping[int, float]) -> int:
    """Return the fewest calls at once that nearly reach the best throughput.

    >>> recommended({1: 10, 2: 19, 4: 35, 8: 38, 16: 36})
    4
    """
    return min(calls for calls, rate in rates.items() if rate >= ENOUGH * max(rates.values()))


async def _load(setup: SetupUnderTest) -> str:
    model, replicas = await setup.serving()
    setup.require_own_engines()
    pool, shorter = model.replica_pool, ON_A_CPU if setup.starts_engines and not model.on_gpu else 1
    prompt_tokens = max(PROMPT_TOKENS, setup.rollout_tokens) // shorter
    load = _Load(pool, min(prompt_tokens, pool.max_model_len // 2), REPLY_TOKENS // shorter)
    starts, most = [each.start_count for each in pool.replicas], setup.settings.runtime.max_episodes
    calls, began = min(len(replicas), most), time.monotonic()
    rates: dict[int, float] = {}
    await load.rate(calls, 0)  # The first calls may compile kernels.
    while True:
        step_began = time.monotonic()
        try:
            rates[calls] = await load.rate(calls, STEP_SECONDS)
            if starts != [each.start_count for each in pool.replicas]:
                raise GymError("An engine died, and was started again.")
        except GymError as error:
            raise Broken(f"With {calls} calls at once: {error}", FEWER) from None
        setup.concurrency, now = recommended(rates), time.monotonic()
        is_flat = calls >= 4 * setup.concurrency
        if is_flat or calls == most or now + 2 * (now - step_began) > began + TOTAL_SECONDS:
            break
        calls = min(2 * calls, most)
    curve = ", ".join(f"{calls}: {rate:,.0f}" for calls, rate in rates.items())
    more = " or more, since the throughput was still rising" if setup.concurrency == calls else ""
    if setup.concurrency == most:
        more = ", which is all that max_episodes allows"
    given = setup.settings.plan.concurrency
    return (
        f"Set concurrency to {setup.concurrency}{more}. It is {given} now.\n"
        f"Tokens a second by calls at once, for prompts of {load.prompt_tokens:,} tokens: {curve}."
    )


class _Load:
    """Each caller repeats a prompt of its own, which the engine caches as it does an episode's."""

    def __init__(self, pool: ReplicaPool, prompt_tokens: int, reply_tokens: int) -> None:
        self._pool, self.prompt_tokens, self._reply_tokens = pool, prompt_tokens, reply_tokens
        self._messages = random_prompts(prompt_tokens, random.Random())
        self._prompts: list[list[int]] = []

    async def rate(self, calls: int, seconds: float) -> float:
        """Return the tokens a second that this many callers get, each with one call in flight."""
        known = len(self._prompts)
        for _ in range(known, calls):
            token_ids = self._pool.tokenizer.prompt(next(self._messages)).token_ids
            self._prompts.append(token_ids[-max(self.prompt_tokens, 1) :])
        await gather_or_cancel(self._call(caller, 1) for caller in range(known, calls))
        began = time.monotonic()

        async def keep_calling(caller: int) -> int:
            tokens = await self._call(caller, self._reply_tokens)
            while time.monotonic() < began + seconds:
                tokens += await self._call(caller, self._reply_tokens)
            return tokens

        tokens = sum(await gather_or_cancel(map(keep_calling, range(calls))))
        return tokens / (time.monotonic() - began)

    async def _call(self, caller: int, max_tokens: int) -> int:
        sampling, session = Sampling(max_tokens=max_tokens), f"load-{caller}"
        reply = await self._pool.generate(self._prompts[caller], sampling, session=session)
        return len(reply.token_ids)
