"""Defines how an API call and its reply travel between the shell and the apps.

In stock AppWorld, agent code and the apps draw on one `random` stream. The shell keeps that stream
here. It lends the state with each call, and gets it back if the apps drew from it.
"""

from __future__ import annotations

import functools
import json
import struct
from typing import Any, NamedTuple

RANDOM_STATE = struct.Struct("625I")
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")

# Few calls draw a number, so an episode lends the same state many times.
_unpack_lent_state = functools.lru_cache(maxsize=32)(RANDOM_STATE.unpack)


class Request(NamedTuple):
    """An HTTP request, with only the headers that the apps read. `path` is already decoded."""

    method: str
    path: str
    query: str = ""
    authorization: str = ""
    content_type: str = ""
    body: str = ""


class Reply(NamedTuple):
    """An HTTP response, or the chain of exceptions that the endpoint `raised` in its place."""

    status: int
    text: str = ""
    location: str = ""
    raised: Any = None
    task_completed: bool = False


def pack_call(request: Request, random_state: tuple[int, ...]) -> bytes:
    return RANDOM_STATE.pack(*random_state) + json.dumps(request).encode()


def unpack_call(data: bytes) -> tuple[Request, tuple[int, ...]]:
    """Read what the sandbox sent. Raise ValueError for whatever `pack_call` cannot have made."""
    try:
        random_state = _unpack_lent_state(data[: RANDOM_STATE.size])
        request = Request(*json.loads(data[RANDOM_STATE.size :]))
        "".join(request).encode()
    except (struct.error, TypeError, RecursionError) as error:
        raise ValueError(error) from None
    if request.method not in METHODS or random_state[-1] >= len(random_state):
        raise ValueError("The method or the random state is not valid.")
    return request, random_state


def pack_reply(reply: Reply, random_state: tuple[int, ...] | None = None) -> bytes:
    """Return a line of JSON, any random state, and then the text, which needs no escaping there."""
    state = RANDOM_STATE.pack(*random_state) if random_state else b""
    head = json.dumps([len(state), reply.status, *reply[2:]]).encode()
    return b"".join((head, b"\n", state, reply.text.encode()))


def unpack_reply(data: bytes) -> tuple[Reply, tuple[int, ...] | None]:
    head, _, rest = data.partition(b"\n")
    state_size, status, *fields = json.loads(head)
    random_state = RANDOM_STATE.unpack_from(rest) if state_size else None
    return Reply(status, rest[state_size:].decode(), *fields), random_state
