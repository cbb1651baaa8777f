"""Assembles a service's routes and middleware into one FastAPI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI

from forkgym_servers.api import (
    agent_recording,
    episodes,
    errors,
    evaluations,
    health,
    runs,
    weights,
)
from forkgym_servers.api.anthropic import messages
from forkgym_servers.api.authentication import AccessControl
from forkgym_servers.api.body_limit_middleware import BodyReader
from forkgym_servers.api.fast_path import FastPath
from forkgym_servers.api.idempotency import ReplyCache
from forkgym_servers.api.openai import chat, completions, hosted_model_proxy, responses, tokenize
from forkgym_servers.compat import mcp, nemo, openenv
from forkgym_servers.service import Service
from forkgym_servers.web import live_service_routes, site
from forkgym_servers.web.run_catalog import ServiceCatalog


def create_app(service: Service) -> FastAPI:
    """Build the application. The middleware that is added last sees a request first."""
    app = FastAPI(title="forkgym", version=version("forkgym"), redoc_url=None)
    app.state.service, app.state.model, app.state.replies = service, service.model, ReplyCache()
    for routes in (episodes, runs, evaluations, health):
        app.include_router(routes.router)
    if service.hosted:
        app.include_router(hosted_model_proxy.router)
    # The routes below need tokens or weights, so a hosted model refuses any not defined above.
    guards = [Depends(hosted_model_proxy.refuse)] if service.hosted else []
    for routes in (chat, completions, responses, messages, tokenize, agent_recording, weights):
        app.include_router(routes.router, dependencies=guards, include_in_schema=not guards)
    app.state.recording_of = agent_recording.recording_of_client
    recorded = agent_recording.model_router
    app.include_router(recorded, dependencies=guards, include_in_schema=not guards)
    for protocol in (openenv, mcp, nemo):
        protocol.install(app)
    site.install(app, [ServiceCatalog(service)])
    app.include_router(live_service_routes.router)
    app.add_middleware(FastPath, service=service)
    app.add_middleware(BodyReader, max_body_size=service.settings.http.max_body_size)
    errors.install(app)
    app.add_middleware(AccessControl, settings=service.settings.http)
    return app
