"""Decides whether a client repeats a failed call, and how long it waits first."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from forkgym.client.rest_calls import RestCall, error_from
from forkgym.errors import GymError, Unavailable

log = logging.getLogger("forkgym")

LONGEST_PAUSE = 5
HELD_PAUSE = 0.2
HELD_WARNING_SECONDS = 300
# With these codes, a proxy has answered in place of the service, or the service has no engine.
OUTAGE_CODES = (GymError.code, "engine_unavailable")


@dataclass
class RetryPolicy:
    """Holds a client's retry settings, and whether its service has ever answered."""

    url: str
    retries: int
    restart_timeout: float
    has_answered: bool = False

    def for_call(self, call: RestCall) -> CallRetries:
        """Start counting the retries of a call.

        The call waits for a restart only if the service has answered before. A service that has
        never answered more likely means a wrong URL.
        """
        waits = call.outlives_restart and self.has_answered
        return CallRetries(self.url, self.retries, self.restart_timeout if waits else 0)


class CallRetries:
    """Allows one call `retries` repeats. Repeats in an outage's first `outage_seconds` are free.

    Each method returns the seconds to wait before the next try, or raises if there is none.
    """

    def __init__(self, url: str, retries: int, outage_seconds: float) -> None:
        self._url, self._retries, self._outage_seconds = url, retries, outage_seconds
        self._tries, self._deadline = 0, 0.0
        self._next_warning = 0.0

    def after_no_answer(self, cause: object) -> float:
        message = f"No answer from {self._url} ({cause!r}). Is `gym serve` running there?"
        return self._pause(Unavailable(message, code="unreachable"), is_outage=True)

    def after_error(self, status: int, headers: Mapping[str, str], body: bytes) -> float:
        error = error_from(status, body)
        if status not in (429, 502, 503, 504):
            raise error
        if error.code == "weights_held":  # The service ends this wait, after its hold_timeout.
            if time.monotonic() >= self._next_warning:
                log.warning("The client keeps trying. The service says: %s", error)
                self._next_warning = time.monotonic() + HELD_WARNING_SECONDS
            self._deadline = 0.0
            return HELD_PAUSE
        pause = self._pause(error, is_outage=error.code in OUTAGE_CODES)
        retry_after = headers.get("Retry-After", "")
        return max(pause, min(int(retry_after), 60) if retry_after.isdecimal() else 0)

    def _pause(self, error: GymError, is_outage: bool) -> float:
        self._deadline = self._deadline or time.monotonic() + self._outage_seconds
        if is_outage and (left := self._deadline - time.monotonic()) > 0:
            return min(0.1 + (self._outage_seconds - left) / 4, LONGEST_PAUSE)
        self._tries += 1
        if self._tries > self._retries:
            raise error from None
        return min(0.1 * 2.0**self._tries, LONGEST_PAUSE)
