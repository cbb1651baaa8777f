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
AGENTS = "/agents/"
MAX_MESSAGE_BYTES = 16 * 2**20  # Of one message over WebSocket or MCP.


def agent_key(api_key: str, episode_id: str) -> str:
    """A key that opens one episode's base URL and nothing else."""
    return hmac.new(api_key.encode(), episode_id.encode(errors="replace"), "sha256").hexdigest()


class Access:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self.app = app
        self._key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        is_open = path in OPEN_PATHS and scope.get("method") in ("GET", "HEAD")
        refusal = None if is_open else self._refusal(path, Headers(scope=scope))
        await (error_reply(refusal) if refusal else self.app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> GymError | None:
        if self._key:
            keys = [self._key]
            if path.startswith(AGENTS):
                keys.append(agent_key(self._key, path.split("/")[2]))
            given = headers.get("authorization", "").encode("latin-1")
            if not any(hmac.compare_digest(given, f"Bearer {key}".encode()) for key in keys):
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
