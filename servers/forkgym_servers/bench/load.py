"""Sends an open-loop load: each request leaves when it is due, however many are unanswered.

A latency counts from when its request was due, so a late sender cannot hide a slow server.
"""

import asyncio
import random
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from forkgym_servers.bench.endpoint import Endpoint, Timing

TICK_SECONDS = 0.02


def gaps(rate: float, even: bool, rng: random.Random) -> Iterator[float]:
    """Yield the seconds between requests, either even or as a Poisson process."""
    while True:
        yield 1 / rate if even else rng.expovariate(rate)


class Load:
    """A load's figures can be read at any time, even after `run` is cancelled."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.timings: list[Timing] = []
        self.sent = self.most_in_flight = 0
        self.began = self.last_sent = 0.0
        self.lag = 0.0
        """This is the longest that the sender was late, in sending a request or reading replies."""

    async def run(self, bodies: Iterable[Mapping[str, Any]], pauses: Iterator[float]) -> None:
        watching = asyncio.create_task(self._measure_lag())
        try:
            async with asyncio.TaskGroup() as requests:
                due = self.began = time.perf_counter()
                for body in bodies:
                    await asyncio.sleep(due - time.perf_counter())
                    requests.create_task(self._send(body, due))
                    # Counting from now instead would let lateness lower the rate.
                    due += next(pauses)
        finally:
            watching.cancel()

    async def _send(self, body: Mapping[str, Any], due: float) -> None:
        self.sent += 1
        self.last_sent = time.perf_counter()
        self.lag = max(self.lag, self.last_sent - due)
        self.most_in_flight = max(self.most_in_flight, self.sent - len(self.timings))
        self.timings.append(await self._endpoint.time_request(body, min(due, self.last_sent)))

    async def _measure_lag(self) -> None:
        """Keep measuring how late the event loop runs."""
        while True:
            due = time.perf_counter() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.lag = max(self.lag, time.perf_counter() - due)
