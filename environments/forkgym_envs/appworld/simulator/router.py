"""Answers a request with AppWorld's apps, on the calling thread and without a server."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import starlette.requests
from starlette.datastructures import QueryParams
from starlette.routing import Mount

from forkgym_envs.appworld import endpoint_errors
from forkgym_envs.appworld.api_messages import Reply, Request
from forkgym_envs.appworld.simulator import fast_routes_without_body

MAX_REMEMBERED_PATH = 200
NO_QUERY = QueryParams()


@dataclass(frozen=True)
class Target:
    """The route that serves a request, and the app that has it."""

    mount_path: str
    app: Any
    route: Any
    path_params: dict[str, str]


class IncomingRequest(starlette.requests.Request):
    """Skips the parsing of parts that are absent, which FastAPI asks for all the same."""

    @property
    def cookies(self) -> dict[str, str]:
        return {}

    @property
    def query_params(self) -> QueryParams:
        return super().query_params if self.scope["query_string"] else NO_QUERY


class Router:
    """Finds the route as Starlette would, and calls it without the layers of middleware."""

    def __init__(self, main_app: Any) -> None:
        self._main_app = main_app
        mounts: list[Any] = [route for route in main_app.routes if isinstance(route, Mount)]
        self._apps = {mount.path: mount.app for mount in mounts}
        self._search_once = functools.lru_cache(maxsize=4096)(self._search)

    def find(self, request: Request) -> Target | None:
        """Return the route of a mounted app that has this method and path, if there is one."""
        search = self._search if len(request.path) > MAX_REMEMBERED_PATH else self._search_once
        return search(request.method, request.path)

    def answer(self, request: Request, target: Target | None) -> Reply:
        """Run `target`. Without one, the main app words the error or the redirect."""
        try:
            if target:
                return _run(_call_route(target, request))
            return _run(_call_app(self._main_app, request))
        except MemoryError:
            raise
        except Exception as error:
            return Reply(500, raised=endpoint_errors.describe(error))

    def _search(self, method: str, path: str) -> Target | None:
        name, slash, rest = path[1:].partition("/")
        if slash and (app := self._apps.get(mount_path := path[0] + name)):
            for route in app.routes:
                if method in route.methods and (found := route.path_regex.match(f"/{rest}")):
                    return Target(mount_path, app, route, found.groupdict())
        return None


def _run(coroutine: Coroutine[Any, Any, Reply]) -> Reply:
    """Run a coroutine that never waits. No app waits once its threads are patched out."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        reply: Reply = stop.value
        return reply
    raise RuntimeError("An AppWorld endpoint waited for an event loop, and there is none.")


def _asgi_request(request: Request) -> tuple[dict[str, Any], Callable[[], Any]]:
    headers = {
        b"host": "testserver",
        b"authorization": request.authorization,
        b"content-type": request.content_type,
    }
    scope = {
        "type": "http",
        "http_version": "1.1",
        "scheme": "http",
        "method": request.method,
        "path": request.path,
        "root_path": "",
        "query_string": request.query.encode(),
        "headers": [(name, value.encode()) for name, value in headers.items() if value],
    }

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": request.body.encode()}

    return scope, receive


async def _call_route(target: Target, request: Request) -> Reply:
    scope, receive = _asgi_request(request)
    scope |= {"root_path": target.mount_path, "path_params": dict(target.path_params)}
    incoming = IncomingRequest(scope, receive)
    try:
        return await _handler(target.route.get_route_handler)(incoming)
    except Exception as error:
        handlers = target.app.exception_handlers
        if not (handle := next(filter(None, map(handlers.get, type(error).__mro__)), None)):
            raise
        response = handle(incoming, error)
        # A failed login raises one shared object, whose traceback would grow with every episode.
        error.__traceback__ = error.__context__ = None
    return Reply(response.status_code, response.body.decode())


@functools.cache
def _handler(build: Any) -> Callable[[IncomingRequest], Awaitable[Reply]]:
    """Return what serves a route, given its `get_route_handler`. A route itself has no hash."""
    if fast_routes_without_body.fits(route := build.__self__):
        return fast_routes_without_body.BodilessRoute(route).answer
    general = build()

    async def answer(incoming: IncomingRequest) -> Reply:
        response = await general(incoming)
        return Reply(response.status_code, response.body.decode())

    return answer


async def _call_app(app: Any, request: Request) -> Reply:
    sent: list[dict[str, Any]] = []

    async def send(message: dict[str, Any]) -> None:
        sent.append(message)

    await app(*_asgi_request(request), send)
    start, *parts = sent
    text = b"".join(part["body"] for part in parts).decode()
    return Reply(start["status"], text, dict(start["headers"]).get(b"location", b"").decode())
