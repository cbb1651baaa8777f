"""Defines the errors that users see. Each message says what happened and what to do about it."""

import difflib
from collections.abc import Iterable
from typing import Literal


class GymError(Exception):
    """This error's message is shown to the user as it is, with no traceback.

    `status` is its HTTP status, and `code` is the stable name that programs match on.
    """

    status = 500
    code = "internal_error"

    def __init__(self, message: str, *, code: str | None = None, status: int | None = None):
        super().__init__(message)
        self.code = code or self.code
        self.status = status or self.status


class BadRequest(GymError):
    """The request cannot succeed, so nobody should retry it."""

    status = 400
    code = "invalid_request"


class NotFound(GymError):
    """The request names something that does not exist."""

    status = 404
    code = "not_found"


class Conflict(GymError):
    """The request does not fit the current state of what it names."""

    status = 409
    code = "conflict"


class Full(GymError):
    """The service has no room now, but the same request can succeed later."""

    status = 429
    code = "service_full"


class Unavailable(GymError):
    """A part of the service is starting or down."""

    status = 503
    code = "unavailable"


class Ungradable(GymError):
    """Raise this from `grade` for evidence that makes no sense. It earns the default rewards.

    Raised from `wrong_solutions`, it tells `gym check` not to trust the grading of that task.
    """

    code = "ungradable"


ModelFault = Literal["rejected", "server_error", "timeout", "unreachable"]


class ModelError(GymError):
    """A second model gave no reply. `timeout` is the seconds that it has for one request.

    `fault` is "rejected" if the server refused this request or its filter withheld the reply, and
    "server_error" or "timeout" if the request may or may not be the cause. It is "unreachable" if
    no request can be the cause, which always fails the episode.
    """

    code = "second_model_error"

    def __init__(self, message: str, fault: ModelFault, timeout: float):
        super().__init__(message)
        self.fault, self.timeout = fault, timeout


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known`, or else lists the first few.

    >>> suggest("max_turn", ["max_turns", "seed"])
    "Did you mean 'max_turns'?"
    """
    names = list(known)
    if nearest := difflib.get_close_matches(name[:200], names[:10_000], n=1):
        return f"Did you mean {nearest[0]!r}?"
    more = ", ..." if len(names) > 8 else "."
    return f"Choose from: {', '.join(names[:8])}{more}" if names else "There are none."
