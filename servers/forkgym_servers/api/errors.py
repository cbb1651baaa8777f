"""Turns every error into a reply of the form `{error: {message, type, code}}`."""

from __future__ import annotations

import asyncio
import contextlib
import logging

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forkgym.errors import BadRequest, GymError, Unavailable
from forkgym.user_input_validation import describe
from forkgym_servers.api.anthropic.error_shapes import ANTHROPIC_PATHS, anthropic_error
from forkgym_servers.api.page_address_errors import PAGE_ROUTES, describe_bad_address
from forkgym_servers.api.route_helpers import JsonReply

log = logging.getLogger("forkgym")

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: GymError) -> dict[str, str]:
    kind = TYPES.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    message = str(error).encode(errors="replace").decode()
    return {"message": message, "type": kind, "code": error.code}


def logged_bug(scope: Scope, bug: Exception) -> GymError:
    """Log an unexpected exception, and return the error that the client should see."""
    log.error("%s failed.", scope.get("path"), exc_info=bug)
    return GymError(f"An internal error: {bug!r}. The service's log has the details.")


def error_reply(error: GymError, path: str = "") -> Response:
    """Reply to a request for `path`. The routes of Anthropic's API have that API's form."""
    body = error_body(error)
    return JsonReply(
        anthropic_error(body, error.status) if path.endswith(ANTHROPIC_PATHS) else {"error": body},
        status_code=error.status,
        headers={"Retry-After": "1"} if error.status in (429, 503) else None,
    )


def install(app: FastAPI) -> None:
    """Make `app` answer every error in this form."""
    for kind in (GymError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(UnhandledErrors)


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = BadRequest(describe_invalid_request(request, error))
    elif isinstance(error, HTTPException):
        error = GymError(
            f"{request.method} {request.url.path}: {error.detail}. /docs lists the routes.",
            status=error.status_code,
            code="invalid_request" if error.status_code == 400 else "unknown_route",
        )
    assert isinstance(error, GymError)
    return error_reply(error, request.scope["path"])


def describe_invalid_request(request: Request, error: RequestValidationError) -> str:
    """Say in plain words why FastAPI could not parse or validate the request."""
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return (
            f"The body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}."
        )
    if first["loc"][0] == "query" and request.scope["path"].startswith(PAGE_ROUTES):
        return describe_bad_address(first, request.query_params)
    if first["loc"] == ("body",) and not isinstance(error.body, dict):
        return "Send a JSON object as the body, with `Content-Type: application/json`."
    body = getattr(request.scope.get("route"), "body_field", None)
    known = getattr(body and body.field_info.annotation, "model_fields", ())
    return describe([{**problem, "loc": problem["loc"][1:]} for problem in error.errors()], known)


class UnhandledErrors:
    """This middleware answers a request that met a bug in forkgym or the service's shutdown."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":  # A WebSocket's protocol has its own errors.
            with contextlib.suppress(asyncio.CancelledError):
                await self.app(scope, receive, send)
            return
        started = False

        async def send_and_note(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
            return
        except asyncio.CancelledError:
            error: GymError = Unavailable("The service is stopping.")
        except Exception as bug:
            error = logged_bug(scope, bug)
        if not started:
            await error_reply(error, scope["path"])(scope, receive, send)
