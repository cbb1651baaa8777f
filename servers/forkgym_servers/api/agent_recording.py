"""Serves the routes that record an outside agent's model calls as a rollout.

Each recorded episode gets an OpenAI base URL of its own, which the agent calls as it would call any
model.
"""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from forkgym.agents.outside_agent_recording import AgentRequest, RecordedCall, Recording
from forkgym.agents.outside_call_attribution import Caller
from forkgym.agents.rollout_settings import RecordingSettings
from forkgym.episodes.live_episode import LiveEpisode
from forkgym.errors import BadRequest, Conflict, GymError, NotFound
from forkgym.user_input_validation import validated
from forkgym_servers.api.anthropic.messages import complete_message, count_prompt
from forkgym_servers.api.anthropic.messages_request import CountRequest, MessagesRequest
from forkgym_servers.api.authentication import AGENTS, agent_key
from forkgym_servers.api.body_limit_middleware import BODY
from forkgym_servers.api.errors import describe_invalid_request
from forkgym_servers.api.openai import chat
from forkgym_servers.api.openai.chat_request import ChatRequest
from forkgym_servers.api.openai.response_request import ResponseRequest
from forkgym_servers.api.openai.responses import complete_response
from forkgym_servers.api.openai.sample_choices import ready_model
from forkgym_servers.api.route_helpers import JsonReply, encoded, service_of

BASE = AGENTS + "{episode_id}/v1"
CALLER_HEADERS = (b"forkgym-agent", b"forkgym-parent", b"forkgym-role")

Handler = Callable[[RecordedCall], Awaitable[Response]]


class _RecordingRoute(APIRoute):
    """Tells the recording of a model call whose body is invalid, which no handler sees."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except RequestValidationError as error:
                await _note_refusal(request, BadRequest(describe_invalid_request(request, error)))
                raise

        return handle


router = APIRouter(tags=["agents"])
model_router = APIRouter(tags=["agents"], route_class=_RecordingRoute)
"""These routes serve a run's agents too. An app that has them sets `state.recording_of`."""


@router.post("/v1/episodes/{episode_id}/record")
async def record(
    request: Request,
    episode_id: str,
    body: Annotated[RecordingSettings, Body(default_factory=RecordingSettings)],
) -> Response:
    """Start recording an episode, and return the `base_url` and `api_key` for its agent.

    Repeating the request returns the same URL. Different settings get a 409.
    """
    service = service_of(request)
    episode = service.pool.get(episode_id)
    if service.model is None:
        raise BadRequest(
            "Recording needs a model that gives tokens. Start the service without --no-model and "
            "without --engine openai.",
            code="no_model",
        )
    asked = body.model_dump(exclude_unset=True)
    if episode not in service.recordings:
        defaults = service.settings.sampling.rollout.model_dump(
            include=set(RecordingSettings.model_fields)
        )
        settings = validated(RecordingSettings, defaults | asked)
        rewards = dict(episode.env.reward_defaults)
        first = replace(episode.state, rewards=rewards, reward=episode.env.total(rewards))
        service.recordings[episode] = Recording(first, settings)
    in_use = service.recordings[episode].settings.model_dump()
    if in_use | asked != in_use:
        raise Conflict(
            f"Episode {episode_id} is already recorded with {in_use}. Leave the settings out, or "
            "reset a new episode.",
            code="already_recording",
        )
    key = service.settings.http.api_key
    return JsonReply(
        {
            "base_url": str(request.base_url).rstrip("/") + BASE.format(episode_id=episode_id),
            "api_key": agent_key(key.get_secret_value(), episode_id) if key else "none",
            "settings": in_use,
        }
    )


@router.post("/v1/episodes/{episode_id}/rollout")
async def rollout(request: Request, episode_id: str) -> Response:
    """End a recorded episode and return its scored rollout.

    The request can be repeated until the episode is deleted.
    """
    episode, recording = _episode_and_recording(request, episode_id)
    return JsonReply(recording.finish(await episode.close(), episode.turns))


@model_router.post(BASE + "/chat/completions")
async def chat_completions(request: Request, episode_id: str, body: ChatRequest) -> Response:
    """Answer a chat completion, and record it in the episode's rollout."""
    return await _answer_and_record(
        request, episode_id, lambda call: chat.complete_chat(request, body, call)
    )


@model_router.post(BASE + "/responses")
async def responses(request: Request, episode_id: str, body: ResponseRequest) -> Response:
    """Answer a request of the Responses API, and record it in the episode's rollout."""
    return await _answer_and_record(
        request, episode_id, lambda call: complete_response(request, body, call)
    )


# Anthropic's clients add /v1 themselves, so a base URL works for them with or without its own.
@model_router.post(BASE + "/messages")
@model_router.post(BASE + "/v1/messages", include_in_schema=False)
async def messages(request: Request, episode_id: str, body: MessagesRequest) -> Response:
    """Answer a request of Anthropic's Messages API, and record it in the episode's rollout."""
    return await _answer_and_record(
        request, episode_id, lambda call: complete_message(request, body, call)
    )


@model_router.post(BASE + "/messages/count_tokens")
@model_router.post(BASE + "/v1/messages/count_tokens", include_in_schema=False)
async def count_tokens(request: Request, episode_id: str, body: CountRequest) -> Response:
    """Count the prompt that these messages would give in this episode, and record nothing."""
    recording = _recording(request, episode_id)
    _, engine = await ready_model(request)
    call = recording.call(engine.tokenizer, await _identify(request))
    try:
        return await count_prompt(request, body, call)
    except BadRequest as error:
        await _note_refusal(request, error)
        raise


@model_router.get(BASE + "/models")
async def models(request: Request, episode_id: str) -> Any:
    """List the model that answers the episode's agent."""
    _recording(request, episode_id)
    return await chat.list_models(request)


@model_router.post(BASE + "/completions", include_in_schema=False)
@model_router.post(BASE + "/embeddings", include_in_schema=False)
async def unsupported_model_call(request: Request) -> Response:
    """Refuse a call for a model in an API that is not recorded."""
    error = NotFound(
        f"POST {request.url.path} is not supported. A recorded agent can call /chat/completions, "
        "/responses and /messages.",
        code="unknown_route",
    )
    await _note_refusal(request, error)
    raise error


async def _note_refusal(request: Request, error: GymError) -> None:
    with contextlib.suppress(GymError):  # The episode may be gone, or not be recorded.
        recording = _recording(request, request.path_params["episode_id"])
        recording.refused(await _identify(request), error)


async def _identify(request: Request) -> AgentRequest:
    fields = None
    with contextlib.suppress(ValueError):
        fields = await request.json()
    return identify(request, fields if isinstance(fields, dict) else {})


def identify(request: Request, fields: Mapping[str, Any]) -> AgentRequest:
    """Identify a request whose body is the JSON object `fields`."""
    headers = dict(request.scope["headers"])
    agent, parent, role = (headers.get(name, b"").decode("latin-1") for name in CALLER_HEADERS)
    caller = Caller(agent, parent, role, str(fields.get("model")))
    messages = encoded(fields.get("messages", fields.get("input")), sort_keys=True)
    return AgentRequest(hash(request.scope[BODY]), hash(messages), caller)


async def _answer_and_record(request: Request, episode_id: str, handler: Handler) -> Response:
    return await answer(request, _recording(request, episode_id), await _identify(request), handler)


async def answer(
    request: Request, recording: Recording, asked: AgentRequest, handler: Handler
) -> Response:
    """Answer one model call with `handler`, and note in the recording if it is refused."""
    try:
        recording.begin(asked)
        _, engine = await ready_model(request)
        return await handler(recording.call(engine.tokenizer, asked))
    except Exception as error:
        recording.refused(asked, error)
        raise


def _recording(request: Request, episode_id: str) -> Recording:
    recording: Recording = request.app.state.recording_of(request, episode_id)
    return recording


def recording_of_client(request: Request, episode_id: str) -> Recording:
    """Return the recording of an episode that a client has reset."""
    return _episode_and_recording(request, episode_id)[1]


def _episode_and_recording(request: Request, episode_id: str) -> tuple[LiveEpisode, Recording]:
    """Return the episode and its recording, or raise a 409 if it is not being recorded."""
    service = service_of(request)
    episode = service.pool.get(episode_id)
    if episode not in service.recordings:
        raise Conflict(
            f"Episode {episode_id} is not being recorded. POST /v1/episodes/{episode_id}/record "
            "first, and give the agent the base_url in the reply.",
            code="not_recording",
        )
    return episode, service.recordings[episode]
