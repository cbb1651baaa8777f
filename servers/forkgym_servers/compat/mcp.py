"""Serves an episode's tools over MCP's Streamable HTTP transport.

The URL names the episode, so MCP sessions are not needed.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic import BaseModel, StrictInt

from forkgym.environment import Action, Message, ToolCall
from forkgym.episode import State
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.errors import BadRequest, Conflict, GymError
from forkgym.images.parts import DATA_URL
from forkgym.user_input_validation import validated
from forkgym_servers.api.authentication import AGENTS, agent_key
from forkgym_servers.api.errors import error_body
from forkgym_servers.api.request_schemas import Text
from forkgym_servers.api.route_helpers import JsonReply, service_of

Json = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]
TakeStep = Callable[[Action], Awaitable[State]]

VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")
PARSE_ERROR, INVALID_REQUEST, UNKNOWN_METHOD = -32700, -32600, -32601
INVALID_PARAMS, INTERNAL_ERROR, UNSUPPORTED_VERSION = -32602, -32603, -32022
REPLY_TOOL = {
    "name": "reply",
    "description": "Send your reply to the environment, and read its answer.",
    "inputSchema": {
        "type": "object",
        "properties": {"text": {"type": "string"}},
        "required": ["text"],
    },
}

router = APIRouter(tags=["mcp"])


class Rpc(BaseModel):
    """This is a JSON-RPC request, or a notification if it has no id."""

    id: StrictInt | Text | None = None
    method: Text
    params: Json | None = None


class Call(BaseModel):
    name: Text
    arguments: Json | None = None


class RpcReply(BaseModel):
    """These are the arguments of the `reply` tool."""

    text: Text


def install(app: FastAPI) -> None:
    app.include_router(router)


@router.get("/v1/episodes/{episode_id}/mcp")
async def address(request: Request, episode_id: str) -> Response:
    """Return the `url` of this episode's MCP server, and an `api_key` for this episode only."""
    service = service_of(request)
    service.pool.get(episode_id)
    key = service.settings.http.api_key
    return JsonReply(
        {
            "url": f"{str(request.base_url).rstrip('/')}{AGENTS}{episode_id}/mcp",
            "api_key": agent_key(key.get_secret_value(), episode_id) if key else "none",
        }
    )


@router.post(AGENTS + "{episode_id}/mcp")
async def serve(request: Request, episode_id: str) -> Response:
    """Answer one MCP message. Each tool call is one step of the episode."""
    try:
        rpc = await read_rpc(request)
        episode = service_of(request).pool.get(episode_id)
    except GymError as error:
        return error_response(error)
    return await respond(request, rpc, episode, partial(step_or_raise, episode))


async def respond(
    request: Request, rpc: Rpc, episode: LiveEpisode, take_step: TakeStep, reply_tool: bool = False
) -> Response:
    """Return the HTTP response to the message `rpc`, which `request` carried.

    With `reply_tool`, the tool `reply` is offered even beside the episode's own tools.
    """
    if (asked := request.headers.get("mcp-protocol-version", VERSIONS[0])) not in VERSIONS:
        message = f"This server speaks MCP {', '.join(VERSIONS)}. Use one of those."
        versions = {"supported": VERSIONS, "requested": asked}
        return JsonReply(_error(rpc.id, UNSUPPORTED_VERSION, message, versions), 400)
    if rpc.id is None:
        return Response(status_code=202)
    return JsonReply(await answer(rpc, episode.env.name, episode.tools, take_step, reply_tool))


async def read_rpc(request: Request) -> Rpc:
    try:
        return rpc_from(json.loads(await request.body()))
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def rpc_from(message: Any) -> Rpc:
    if not isinstance(message, dict):
        raise BadRequest("Send one JSON-RPC request, as an object with an id and a method.")
    rpc = validated(Rpc, message)
    if isinstance(rpc.id, int) and abs(rpc.id) >= 2**63:
        raise BadRequest("The id does not fit in 64 bits. Send it as text.")
    return rpc


def error_response(error: GymError) -> Response:
    """Build the HTTP error response for a request that could not be read or routed."""
    code = PARSE_ERROR if error.code == "invalid_json" else INVALID_REQUEST
    return JsonReply(_rpc_error_from(None, code, error), error.status)


async def answer(
    rpc: Rpc, env_name: str, tools: Tools, take_step: TakeStep, reply_tool: bool = False
) -> Json:
    """Return the JSON-RPC response to a request. A tool call is run through `take_step`."""
    params = rpc.params or {}
    result: Json
    try:
        match rpc.method:
            case "initialize":
                asked = params.get("protocolVersion")
                result = {
                    "protocolVersion": asked if asked in VERSIONS else VERSIONS[0],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": f"forkgym/{env_name}", "version": version("forkgym")},
                }
            case "ping":
                result = {}
            case "tools/list":
                result = {"tools": tools_of(tools, reply_tool)}
            case "tools/call":
                result = await _call_tool(tools, validated(Call, params), take_step, reply_tool)
            case _:
                message = f"There is no method {rpc.method!r:.60}. Use tools/list and tools/call."
                return _error(rpc.id, UNKNOWN_METHOD, message)
    except GymError as error:
        return _rpc_error_from(
            rpc.id, INVALID_PARAMS if error.status < 500 else INTERNAL_ERROR, error
        )
    return {"jsonrpc": "2.0", "id": rpc.id, "result": result}


def tools_of(tools: Tools, reply_tool: bool = False) -> list[Json]:
    """List the tools in MCP's format. A text-only environment gets the one tool `reply`."""
    functions = [tool["function"] for tool in tools]
    return [
        {
            "name": function["name"],
            "description": function.get("description") or "",
            "inputSchema": {"type": "object", **(function.get("parameters") or {})},
        }
        for function in functions
    ] + ([REPLY_TOOL] if _offers_reply(tools, reply_tool) else [])


def _offers_reply(tools: Tools, reply_tool: bool) -> bool:
    """Return whether `reply` is our tool for plain text. An environment may have its own."""
    names = {tool["function"]["name"] for tool in tools}
    return not names or (reply_tool and REPLY_TOOL["name"] not in names)


def action_of(tools: Tools, call: Call, reply_tool: bool = False) -> Action:
    if call.name == REPLY_TOOL["name"] and _offers_reply(tools, reply_tool):
        return Action(validated(RpcReply, call.arguments or {}).text)
    if not tools:
        raise BadRequest(f"There is no tool {call.name!r:.60}. Call reply.")
    # A wrong name or argument is still the model's action, so the environment answers it.
    return Action(tool_calls=(ToolCall(call.name, json.dumps(call.arguments or {}), "call_0"),))


def raise_if_failed(state: State) -> State:
    """Return the state, or raise its failure, so that no client takes it for a zero reward."""
    if state.failure:
        message = f"Episode {state.episode_id} failed, and has no reward: "
        raise GymError(message + state.failure["message"], code=state.failure["kind"])
    return state


async def step_or_raise(episode: LiveEpisode, action: Action) -> State:
    """Take one step, and raise if the episode has failed."""
    try:
        return raise_if_failed(await episode.step(action))
    except Conflict:
        raise_if_failed(
            episode.state
        )  # If the episode ended by failing, report that failure instead.
        raise


async def _call_tool(tools: Tools, call: Call, take_step: TakeStep, reply_tool: bool) -> Json:
    """Run a tool call. The model's mistakes become results with `isError`, not RPC errors."""
    try:
        action = action_of(tools, call, reply_tool)
        state = await take_step(action)
    except GymError as error:
        ended = error.code == "episode_ended"
        if not ended and not isinstance(error, BadRequest):
            raise
        text = "The episode has ended, so this call was not run." if ended else str(error)
        content, is_error = [_content_part(f"Error: {text}")], True
    else:
        content = content_of(state.observation)
        # This prefix is how `call_tools` reports an error.
        is_error = bool(action.tool_calls) and state.text.startswith("Error: ")
        ended = state.done
    return {"content": content, "isError": is_error, "_meta": {"forkgym/done": ended}}


def content_of(messages: Sequence[Message]) -> list[Json]:
    """Convert chat messages to MCP content."""
    contents = [message["content"] for message in messages]
    return [_content_part(p) for c in contents for p in ([c] if isinstance(c, str) else c)]


def _content_part(part: str | Mapping[str, Any]) -> Json:
    """Convert one part of a chat message to MCP content."""
    if isinstance(part, str) or part["type"] == "text":
        return {"type": "text", "text": part if isinstance(part, str) else part["text"]}
    url = part["image_url"]["url"]
    if head := DATA_URL.match(url):
        return {"type": "image", "mimeType": head[1], "data": url[head.end() :]}
    return {"type": "resource_link", "name": "image", "uri": url}


def _rpc_error_from(rpc_id: int | str | None, code: int, error: GymError) -> Json:
    return _error(rpc_id, code, error_body(error)["message"], {"code": error.code})


def _error(rpc_id: int | str | None, code: int, message: str, data: Json | None = None) -> Json:
    error = {"code": code, "message": message} | ({"data": data} if data else {})
    return {"jsonrpc": "2.0", "id": rpc_id, "error": error}
