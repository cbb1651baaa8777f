"""Serves OpenEnv's HTTP routes. The episodes themselves run over the WebSocket."""

import secrets
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from forkgym.errors import GymError, Unavailable
from forkgym_servers.api.route_helpers import JsonReply, service_of
from forkgym_servers.compat import mcp
from forkgym_servers.compat.openenv import messages
from forkgym_servers.compat.openenv.session import Session

router = APIRouter(prefix="/openenv/{env}", tags=["openenv"])


@router.get("/health")
async def health(request: Request, env: str) -> Response:
    """Answer 200 once the environment is ready."""
    if not service_of(request).env(env).ready:
        raise Unavailable(f"{env} is still starting. Ask again in a moment.")
    return JsonReply({"status": "healthy"})


@router.get("/metadata")
async def metadata(request: Request, env: str) -> Response:
    """Return the environment's name and description, and forkgym's version."""
    name = service_of(request).env(env).name
    description = f"The forkgym environment {name}."
    return JsonReply({"name": name, "description": description, "version": version("forkgym")})


@router.get("/schema")
async def schema(request: Request, env: str) -> Response:
    """Return the JSON schemas of actions, observations and states."""
    service_of(request).env(env)
    return JsonReply(
        {
            "action": messages.Act.model_json_schema(),
            "observation": messages.Observation.model_json_schema(),
            "state": messages.Progress.model_json_schema(),
        }
    )


@router.post("/mcp")
async def tools(request: Request, env: str) -> Response:
    """Answer an MCP message from OpenEnv's client class MCPToolClient.

    A new session is only an id until a WebSocket connects with that id.
    """
    service = service_of(request)
    try:
        served, rpc = service.env(env), await mcp.read_rpc(request)
    except GymError as error:
        return mcp.error_response(error)
    if rpc.method in ("openenv/session/create", "openenv/session/close"):
        result = {"session_id": secrets.token_hex(12)} if rpc.method.endswith("create") else {}
        return JsonReply({"jsonrpc": "2.0", "id": rpc.id, "result": result})
    session = request.app.state.openenv_sessions.get(str((rpc.params or {}).get("session_id")))
    if session is None or session.env is not served:
        # A session without an episode lists the tools, but refuses to call them.
        session = Session(service.pool, served)
    return JsonReply(await session.rpc(rpc))
