"""Adds the web page to an application, and serves its static files."""

from collections.abc import Sequence
from pathlib import Path

from fastapi import APIRouter, FastAPI, Response

from forkgym.errors import NotFound
from forkgym_servers.api import errors
from forkgym_servers.api.authentication import WEB, AccessControl
from forkgym_servers.settings import Settings
from forkgym_servers.web import curriculum_route, diagnosis_route, run_routes, turn_advantages
from forkgym_servers.web.run_catalog import Catalog

router = APIRouter(include_in_schema=False)

STATIC = Path(__file__).with_name("static")
TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
HEADERS = {
    # The page shows what models wrote. If that text ever became markup, this policy would still
    # stop it from running or loading anything.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def install(
    app: FastAPI, catalogs: Sequence[Catalog], spellings: list[bytes] | None = None
) -> None:
    """Add the page's routes. `spellings` has the bytes of each token, for runs that store none."""
    app.state.catalogs, app.state.spellings = catalogs, spellings
    app.include_router(router)
    app.include_router(run_routes.router)
    app.include_router(curriculum_route.router)
    app.include_router(diagnosis_route.router)
    app.include_router(turn_advantages.router)


def viewer(
    settings: Settings, catalogs: Sequence[Catalog], spellings: list[bytes] | None
) -> FastAPI:
    """Build the application of `gym view`, which is the page without a service."""
    app = FastAPI(openapi_url=None)
    install(app, catalogs, spellings)
    app.add_api_route("/page/service", lambda: None)
    errors.install(app)
    app.add_middleware(AccessControl, settings=settings.http)
    return app


@router.api_route("/", methods=["GET", "HEAD"])
async def index() -> Response:
    return await static("index.html")


@router.api_route(WEB + "{name}", methods=["GET", "HEAD"])
async def static(name: str) -> Response:
    for file in STATIC.iterdir():
        if file.name == name and file.suffix in TYPES:
            return Response(file.read_bytes(), headers=HEADERS, media_type=TYPES[file.suffix])
    raise NotFound(f"The page has no file {name!r:.60}. Reload it.", code="unknown_route")
