"""The FastAPI application of a service."""

from importlib.metadata import version

from fastapi import FastAPI

from forkgym_servers.api import (
    chat,
    completions,
    episodes,
    errors,
    health,
    recording,
    responses,
    runs,
    tokens,
    weights,
)
from forkgym_servers.api.access import Access
from forkgym_servers.api.idempotency import Replies
from forkgym_servers.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="forkgym", version=version("forkgym"), redoc_url=None)
    app.state.service, app.state.model, app.state.replies = service, service.model, Replies()
    for routes in (
        episodes,
        runs,
        chat,
        completions,
        responses,
        tokens,
        recording,
        weights,
        health,
    ):
        app.include_router(routes.router)
    errors.install(app)
    key = service.settings.api_key
    app.add_middleware(Access, api_key=key.get_secret_value() if key else None)
    return app
