"""Defines how an API call and its reply travel between the shell and the apps.

In stock AppWorld, agent code and the apps draw on one `random` stream. The shell keeps that stream
here. It lends the state with each call, and gets it back if the apps drew from it.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from forkgym_envs.appworld import random_module_state

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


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


def pack_call(request: Request, random_state: bytes) -> bytes:
    return random_state + json.dumps(request).encode()


def unpack_call(data: bytes) -> tuple[Request, bytes]:
    """Read what the sandbox sent. Raise ValueError for whatever `pack_call` cannot have made."""
    random_state = data[: random_module_state.STATE.size]
    try:
        request = Request(*json.loads(data[len(random_state) :].decode()))
        "".join(request).encode()
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None
    if request.method not in METHODS or not random_module_state.is_valid(random_state):
        raise ValueError("The method or the random state is not valid.")
    return request, random_state


def pack_reply(reply: Reply, random_state: bytes = b"") -> bytes:
    """Return a line of JSON, any random state, and then the text, which needs no escaping there."""
    head = json.dumps([len(random_state), reply.status, *reply[2:]]).encode()
    return b"".join((head, b"\n", random_state, reply.text.encode()))


def unpack_reply(data: bytes) -> tuple[Reply, bytes]:
    head, _, rest = data.partition(b"\n")
    state_size, status, *fields = json.loads(head.decode())
    return Reply(status, rest[state_size:].decode(), *fields), rest[:state_size]
