"""Lets environment code call the service in the middle of `reset`, `step`, `reward` or `grade`.

This is the environment's end, so it uses only the standard library, and in a sandbox none of it is
trusted. `runtimes/service_calls/` holds the service's end.

A request is a JSON value. A reply is a JSON object with a `value`, or else with an `error` and its
`code`.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any, Protocol

from forkgym.errors import GymError
from forkgym.tools.json_schema import ToolError

# These are bound now, because the policy's code may patch `json`.
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


class Connection(Protocol):
    """Carries the requests of one command to the service. Any thread may use it."""

    def exchange(self, request: bytes) -> bytes: ...

    async def exchange_async(self, request: bytes) -> bytes: ...


# A connection is not kept on its environment, where a fork would copy it.
_connections: dict[int, Connection] = {}


@contextlib.contextmanager
def connected(environment: object, connection: Connection) -> Iterator[None]:
    """Let `environment` call the service for the length of the block."""
    _connections[id(environment)] = connection
    try:
        yield
    finally:
        if _connections.get(id(environment)) is connection:
            del _connections[id(environment)]


def call_service(environment: object, request: Any) -> Any:
    """Send a JSON value to the episode's handler in the service, and wait for its reply."""
    return _result(_connection(environment).exchange(_encode(request).encode()))


async def call_service_async(environment: object, request: Any) -> Any:
    """Do `call_service` without blocking. Cancelling this cancels the handler."""
    return _result(await _connection(environment).exchange_async(_encode(request).encode()))


def encode_value(value: Any) -> bytes:
    return _encode({"value": value}).encode()


def encode_error(error: GymError) -> bytes:
    return _encode({"error": str(error), "code": error.code}).encode()


ENDED = encode_error(GymError("The method that made this call has ended."))


def _connection(environment: object) -> Connection:
    if connection := _connections.get(id(environment)):
        return connection
    raise GymError(
        f"ask_model needs the model's name in {type(environment).__name__}.second_models, and "
        "works only while a service runs reset(), step(), reward(), grade() or score_group()."
    )


def _result(encoded: bytes) -> Any:
    reply = _decode(encoded.decode())
    if "value" in reply:
        return reply["value"]
    kind = ToolError if reply["code"] == ToolError.code else GymError
    raise kind(reply["error"], code=reply["code"])
