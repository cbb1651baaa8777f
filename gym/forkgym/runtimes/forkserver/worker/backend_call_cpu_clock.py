"""Shares the CPU time that a backend's call has been charged, while the call is still running.

The clock is one number in memory that the worker and the service share. While it runs, the number
is the worker's CPU time minus the charge. While it stands, the number is the negative charge.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator
from time import process_time

SIZE = 8


class CallCpuClock:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, SIZE)
        self._number = memoryview(mmap.mmap(descriptor, SIZE)).cast("d")

    def seconds(self, worker_cpu: float) -> float:
        """Return the charge so far. Read `worker_cpu` first, so that a pause cannot add to it."""
        number = self._number[0]
        return max(0.0, worker_cpu - number) if number > 0 else -number

    def clear(self) -> None:
        self._number[0] = 0.0

    @contextlib.contextmanager
    def running(self, runs: bool = True) -> Iterator[None]:
        """Run or stop the clock for a block of the worker's code."""
        ran = self._number[0] > 0
        self._set(runs)
        try:
            yield
        finally:
            self._set(ran)

    def _set(self, runs: bool) -> None:
        cpu = process_time()
        charge = self.seconds(cpu)
        self._number[0] = cpu - charge if runs else -charge
