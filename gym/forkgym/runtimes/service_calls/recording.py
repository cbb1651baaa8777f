"""Records the replies to a command's service calls, and finds them again in a replay."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class RecordedCall:
    identity: bytes
    reply: bytes | None = None
    """This stays None if the environment cancelled the call."""


RecordedCalls = Sequence[RecordedCall]


class ReusableCalls(tuple[RecordedCall, ...]):
    """Holds the calls of a step that is played again in another state.

    Only the same request gets a recorded reply. Any other is sent, and is recorded anew.
    """


replayed_calls: ContextVar[RecordedCalls | None] = ContextVar("replayed_calls", default=None)
"""While the current asyncio task replays a step, this holds the calls that the step made."""


def take_reply(unused: list[RecordedCall], identity: bytes) -> bytes | None:
    """Remove the recorded call that a replayed one stands for, and return its reply, if any.

    That is the same request, or else the earliest one, since a request may hold text that differs
    in a replay. The replay's own checks catch a wrong match.
    """
    index = next((n for n, call in enumerate(unused) if call.identity == identity), 0)
    return unused.pop(index).reply if unused else None
