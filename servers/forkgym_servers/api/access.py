"""Who may call the service: the holder of its key, or without one, no other site's web page."""

from __future__ import annotations

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forkgym.errors import GymError
from forkgym_servers.api.errors import error_reply

OPEN_PATHS = ("/healthz", "/readyz")
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class Access:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self.app = app
        self._expected = f"Bearer {api_key}".encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] in OPEN_PATHS else self._refusal(Headers(scope=scope))
        await (error_reply(refusal) if refusal else self.app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> GymError | None:
        if self._expected:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, self._expected):
                message = "This service needs its API key. Send `Authorization: Bearer KEY`."
                return GymError(message, status=401, code="invalid_api_key")
        elif (origin := headers.get("origin")) and not _is_own(origin, headers.get("host")):
            message = "A page from elsewhere may not call this service unless it has an --api-key."
            return GymError(message, status=403, code="foreign_origin")
        return None


def _is_own(origin: str, host: str | None) -> bool:
    """A site can point its own name at loopback, so matching the Host header is not enough."""
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    return page.netloc == host and page.hostname in LOOPBACK_NAMES
