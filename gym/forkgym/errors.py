"""Errors whose message is written for the user: what happened, and what to do about it."""


class GymError(Exception):
    """An error to show as it is, with no traceback.

    `status` is its HTTP status and `code` the stable name that programs match on.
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
    status = 404
    code = "not_found"


class Conflict(GymError):
    status = 409
    code = "conflict"


class Full(GymError):
    """There is no room now; the same request can succeed later."""

    status = 429
    code = "service_full"


class Unavailable(GymError):
    """A part of the service is starting or down."""

    status = 503
    code = "unavailable"
