"""Stands in for the HTTP client through which AppWorld's requester calls the apps.

Arguments are encoded here, so that a value which cannot be sent raises as it does in stock.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import httpx
from httpx._content import encode_request

from forkgym_envs.appworld import endpoint_errors
from forkgym_envs.appworld.api_messages import Reply, Request

PLAIN_PATH = re.compile(r"[\w-]{1,200}(/[\w-]{1,200}){1,10}", re.ASCII)
MAX_PLAIN_QUERY = 10_000
REDIRECT = 307


class Response:
    """Provides the parts of an httpx response that AppWorld reads."""

    def __init__(self, reply: Reply) -> None:
        self.status_code, self.text = reply.status, reply.text

    def json(self) -> Any:
        return json.loads(self.text)


class ApiClient:
    """Passes each request to `send`.

    httpx is slow to build, parse and merge URLs, so only a request that it would quote, normalise,
    redirect or refuse goes through it.
    """

    def __init__(self, send: Callable[[Request], Reply]) -> None:
        self.send = send
        self._httpx = httpx.Client(
            base_url="http://testserver",
            transport=httpx.MockTransport(self._answer_httpx),
            follow_redirects=True,
            trust_env=False,
        )

    def request(self, method: str, url: Any, **options: Any) -> Any:
        if request := _plain_request(method, url, options):
            reply = self._answer(request)
            if reply.status != REDIRECT:  # Only the router redirects, so no endpoint has run.
                return Response(reply)
        return self._httpx.request(method, url, **options)

    get = functools.partialmethod(request, "GET")
    post = functools.partialmethod(request, "POST")
    put = functools.partialmethod(request, "PUT")
    patch = functools.partialmethod(request, "PATCH")
    delete = functools.partialmethod(request, "DELETE")

    def __exit__(self, *_: object) -> None:
        """Do nothing when a requester is closed."""

    def _answer(self, request: Request) -> Reply:
        reply = self.send(request)
        if reply.raised:
            raise endpoint_errors.rebuild(reply.raised)
        return reply

    def _answer_httpx(self, sent: httpx.Request) -> httpx.Response:
        token, kind = (sent.headers.get(name, "") for name in ("authorization", "content-type"))
        path, query = unquote(sent.url.path), sent.url.query.decode()
        reply = self._answer(Request(sent.method, path, query, token, kind, sent.content.decode()))
        location = {"location": reply.location} if reply.location else {}
        return httpx.Response(reply.status, headers=location, text=reply.text)


def _plain_request(method: str, url: Any, options: dict[str, Any]) -> Request | None:
    """Return the request that httpx would send, or None for an unusual one."""
    given = {name: value for name, value in options.items() if name != "headers"}
    headers = options.get("headers", {})
    if not (
        type(url) is str
        and PLAIN_PATH.fullmatch(url)
        and given.keys() <= {"params", "json", "data"}
        and len(given) == 1
        and all(type(value) is dict for value in (headers, *given.values()))
        and headers.keys() <= {"Authorization"}
        and type(authorization := headers.get("Authorization", "")) is str
        and authorization.isascii()
    ):
        return None
    if "params" in given:
        query = str(httpx.QueryParams(given["params"])) if given["params"] else ""
        plain = len(query) <= MAX_PLAIN_QUERY
        return Request(method, f"/{url}", query, authorization) if plain else None
    content_headers, stream = encode_request(**given)
    body = b"".join(stream).decode()  # type: ignore[arg-type]
    return Request(
        method, f"/{url}", "", authorization, content_headers.get("Content-Type", ""), body
    )
