"""Keeps a worker's latest samples, so that the service need not send them back to be packed.

One worker usually plays all the members of a group. The service has every sample too, so any that
is missing here costs only a second call.
"""

from __future__ import annotations

import secrets
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from forkgym.sampling.sampler import Sample
from forkgym_servers.cluster.batched_calls import pickled_for_ray

MAX_BYTES = 1 << 27


class PickledSample(NamedTuple):
    """Holds a sample as bytes, under a key that no other sample has."""

    key: str
    pickled: bytes

    @classmethod
    def of(cls, sample: Sample) -> PickledSample:
        return cls(secrets.token_hex(12), pickled_for_ray(sample))


class RecentSamples:
    """Holds samples until they are taken, and forgets the oldest beyond `MAX_BYTES`."""

    def __init__(self) -> None:
        self._pickled: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def add(self, sample: PickledSample) -> None:
        self._pickled[sample.key] = sample.pickled
        self._size += len(sample.pickled)
        while self._size > MAX_BYTES:
            self._size -= len(self._pickled.popitem(last=False)[1])

    def take(self, keys: Sequence[str]) -> list[bytes] | None:
        """Remove the samples with these keys. Return them if none was missing."""
        found = [self._pickled.pop(key) for key in keys if key in self._pickled]
        self._size -= sum(map(len, found))
        return found if len(found) == len(keys) else None
