"""Decides who may call the service.

A service with a key admits whoever sends that key. A service without one admits everyone but the
web pages of other sites.
"""

from __future__ import annotations

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from forkgym.errors import GymError
from forkgym_servers.api import cross_site_guard
from forkgym_servers.api.errors import error_reply
from forkgym_servers.settings import HttpSettings

OPEN_PATHS = ("/healthz", "/readyz", "/")
WEB = "/web/"  # The web page's files are open. The page asks for the key once it has loaded.
AGENTS = "/agents/"


def agent_key(api_key: str, episode_id: str) -> str:
    """Derive a key that opens one episode's base URL and nothing else."""
    return hmac.new(api_key.encode(), episode_id.encode(errors="replace"), "sha256").hexdigest()


class AccessControl:
    """This middleware refuses a request that may not call the service."""

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self.app = app
        self._key = settings.api_key.get_secret_value() if settings.api_key else None
        self._host = None if settings.allow_no_key else settings.host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if _is_open(scope) else self._refusal(scope)
        app = error_reply(refusal, scope["path"]) if refusal else self.app
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> GymError | None:
        path, headers = scope["path"], dict(scope["headers"])
        if not self._key:
            return cross_site_guard.refusal(scope, headers, self._host)
        keys = [self._key]
        if _is_under(path, AGENTS):
            keys.append(agent_key(self._key, path.split("/")[2]))
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token] if scheme.lower() == b"bearer" else []
        offered += [headers[b"x-api-key"]] if b"x-api-key" in headers else []  # Anthropic's way.
        if any(hmac.compare_digest(given, key.encode()) for given in offered for key in keys):
            return None
        message = "This service needs its API key. Send `Authorization: Bearer KEY`."
        return GymError(message, status=401, code="invalid_api_key")


def _is_open(scope: Scope) -> bool:
    """Say whether anyone may make this request without a key."""
    path = scope["path"]
    return scope.get("method") in ("GET", "HEAD") and (path in OPEN_PATHS or _is_under(path, WEB))


def _is_under(path: str, folder: str) -> bool:
    return path.startswith(folder) and ".." not in path.split("/")
