"""OpenAI's chat completions, over the same tokenizer and engine that rollouts use."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import orjson
from fastapi import APIRouter, Request, Response

from forkgym.errors import BadRequest, NotFound, Unavailable
from forkgym.policy.engine import Engine, EngineError, Generation, Sampling
from forkgym.policy.replies import assistant_message, reply_text
from forkgym.policy.tokenizer import Prompt, Tokenizer
from forkgym_servers.model.chat_request import ChatRequest
from forkgym_servers.model.service import Model

router = APIRouter(tags=["model"])

REPLY_TIMEOUT = 3600.0


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """The one model that this service runs."""
    name, engine = await ready_model(request)
    entry = {"id": name, "object": "model", "created": 0, "owned_by": "forkgym"}
    return {"object": "list", "data": [entry | {"max_model_len": engine.max_model_len}]}


class Conversation(Protocol):
    """What stands between a chat call and the engine: it makes the prompt and sees the reply."""

    @property
    def session(self) -> str: ...

    def prompt(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[dict[str, Any]],
        chat_template_kwargs: dict[str, Any] | None,
    ) -> Prompt:
        """The tokens to continue. This runs in a thread."""
        ...

    def sampling(self, asked: Sampling) -> Sampling:
        """What one choice is sampled with. Its `max_tokens` is then cut to the room left."""
        ...

    def record(
        self, prompt: Prompt, sampling: Sampling, generation: Generation, message: dict[str, Any]
    ) -> None:
        """Called once for each finished choice, before the client hears of its end."""
        ...


class Unrecorded:
    """A call that stands alone."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.session = uuid.uuid4().hex

    def prompt(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[dict[str, Any]],
        chat_template_kwargs: dict[str, Any] | None,
    ) -> Prompt:
        return self._tokenizer.prompt(
            messages, tools=tools, chat_template_kwargs=chat_template_kwargs
        )

    def sampling(self, asked: Sampling) -> Sampling:
        return asked

    def record(
        self, prompt: Prompt, sampling: Sampling, generation: Generation, message: dict[str, Any]
    ) -> None:
        pass


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    """Reply to a conversation."""
    _, engine = await ready_model(request)
    return await complete_chat(request, body, Unrecorded(engine.tokenizer))


async def complete_chat(
    request: Request, body: ChatRequest, conversation: Conversation
) -> Response:
    name, engine = await ready_model(request)
    messages = [message.for_template() for message in body.messages]
    prompt = await asyncio.to_thread(
        conversation.prompt, messages, body.tools or (), body.chat_template_kwargs
    )
    reply_id = f"chatcmpl-{uuid.uuid4().hex}"
    samplings = [conversation.sampling(asked) for asked in body.samplings(engine.max_model_len)]
    generations = await _generate(
        request, engine, prompt.token_ids, samplings, conversation.session
    )
    choices = [
        {"index": index, **_choice(body, engine.tokenizer, prompt, generation)}
        for index, generation in enumerate(generations)
    ]
    for sampling, generation, choice in zip(samplings, generations, choices, strict=True):
        conversation.record(prompt, sampling, generation, choice["message"])
    sampled = sum(len(generation.token_ids) for generation in generations)
    usage = {
        "prompt_tokens": len(prompt.token_ids),
        "completion_tokens": sampled,
        "total_tokens": len(prompt.token_ids) + sampled,
    }
    head = {"id": reply_id, "created": int(time.time()), "model": name}
    if not body.stream:
        reply = {**head, "object": "chat.completion", "choices": choices, "usage": usage}
        return Response(orjson.dumps(reply), media_type="application/json")
    chunks: list[dict[str, Any]] = [{"choices": [delta]} for delta in _deltas(choices)]
    if body.stream_options and body.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [orjson.dumps({**head, "object": "chat.completion.chunk", **c}) for c in chunks]
    stream = b"".join(b"data: %s\n\n" % event for event in [*events, b"[DONE]"])
    return Response(stream, media_type="text/event-stream")


async def ready_model(request: Request) -> tuple[str, Engine]:
    model: Model | None = request.app.state.model
    if model is None:
        raise NotFound(
            "This service has no model. Start it without --no-model.", code="model_not_found"
        )
    if model.status == "loading":
        raise Unavailable(f"{model.name} is still loading. Try again when /readyz answers 200.")
    return model.name, await model.engine()


async def _generate(
    request: Request,
    engine: Engine,
    prompt_ids: Sequence[int],
    samplings: Sequence[Sampling],
    session: str,
) -> list[Generation]:
    """All the choices at once. One that fails, or the client leaving, stops the others."""
    try:
        async with asyncio.timeout(REPLY_TIMEOUT), asyncio.TaskGroup() as group:
            watcher = group.create_task(_raise_on_disconnect(request))
            tasks = [
                group.create_task(engine.generate(prompt_ids, sampling, session=session))
                for sampling in samplings
            ]
            await asyncio.wait(tasks)
            watcher.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    except TimeoutError:
        raise EngineError(
            f"The model gave no reply in {REPLY_TIMEOUT:.0f} s. Lower max_tokens.", status=504
        ) from None
    return [task.result() for task in tasks]


async def _raise_on_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    raise BadRequest("The client left before the reply.", code="client_left", status=499)


def _choice(
    body: ChatRequest, tokenizer: Tokenizer, prompt: Prompt, generation: Generation
) -> dict[str, Any]:
    may_call = body.tools and body.tool_choice != "none"
    message = assistant_message(
        reply_text(tokenizer, generation.token_ids, body.stop_strings),
        thinking=prompt.thinking,
        call_prefix=f"call_{uuid.uuid4().hex[:16]}" if may_call else None,
    )
    finish_reason: str = generation.finish_reason
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
    logprobs = _logprobs(tokenizer, generation) if body.logprobs else None
    return {"message": message, "logprobs": logprobs, "finish_reason": finish_reason}


def _logprobs(tokenizer: Tokenizer, generation: Generation) -> dict[str, Any]:
    entries = []
    for token, logprob in zip(generation.token_ids, generation.logprobs, strict=True):
        text = tokenizer.decode([token])
        utf8 = None if "\ufffd" in text else list(text.encode())  # None for part of a character.
        entries.append({"token": text, "logprob": logprob, "bytes": utf8, "top_logprobs": []})
    return {"content": entries}


def _deltas(choices: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for choice in choices:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": n, **c} for n, c in enumerate(delta["tool_calls"])]
        blank = {"index": choice["index"], "logprobs": None, "finish_reason": None}
        yield blank | {"delta": {"role": delta.pop("role")}}
        yield blank | {"delta": delta, "logprobs": choice["logprobs"]}
        yield blank | {"delta": {}, "finish_reason": choice["finish_reason"]}
