"""Serves OpenAI's Responses API as a chat completion in another shape, and stores nothing."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from forkgym.engines.protocol import Generation
from forkgym_servers.api.openai.response_request import ResponseRequest
from forkgym_servers.api.openai.sample_choices import (
    Json,
    named_event,
    ready_model,
    sample_response,
)
from forkgym_servers.api.openai.shared_chat_pipeline import (
    Conversation,
    Turn,
    Unrecorded,
    prepare_turns,
)

router = APIRouter(tags=["model"])

# Each text of a chat message maps to the item that holds it and the part within that item.
TEXTS: dict[str, tuple[Json, Json]] = {
    "reasoning_content": ({"type": "reasoning", "summary": []}, {"type": "reasoning_text"}),
    "content": (
        {"type": "message", "role": "assistant"},
        {"type": "output_text", "annotations": [], "logprobs": []},
    ),
}


@router.post("/v1/responses")
async def responses(body: ResponseRequest, request: Request) -> Response:
    """Reply to a conversation in the shape of OpenAI's Responses API.

    Nothing is stored, so each call sends all of the conversation's items.
    """
    _, engine = await ready_model(request)
    return await complete_response(request, body, Unrecorded(engine.tokenizer, logprobs=False))


async def complete_response(
    request: Request, body: ResponseRequest, conversation: Conversation
) -> Response:
    name, engine = await ready_model(request)
    (turn,) = await prepare_turns(body.as_chat(), conversation, engine)
    writer = ResponseWriter(name, body, turn)
    return await sample_response(
        request, engine, [turn.job], writer, stream=bool(body.stream), on_error=conversation.fail
    )


class ResponseWriter:
    """Writes a response. Its one reasoning item and one message stay open until the turn ends."""

    def __init__(self, model: str, body: ResponseRequest, turn: Turn) -> None:
        self._turn, self._tools = turn, body.declared_tools
        self._id = uuid.uuid4().hex
        self._sequence_numbers = itertools.count()
        self._open: list[str] = []
        self._response: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": turn.job.sampling.temperature,
            "top_p": turn.job.sampling.top_p,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "output": [],
            "usage": None,
        }

    def whole(self, generations: Sequence[Generation]) -> Json:
        self._turn.read(generations[0])
        return self._final_response([key for key in TEXTS if self._turn.message.get(key)])

    def piece(self, index: int, piece: Generation) -> Iterator[bytes]:
        if not self._turn.pieces:
            yield self._event("response.created", response=self._response)
            yield self._event("response.in_progress", response=self._response)
        delta = self._turn.read(piece)
        for key in filter(delta.get, TEXTS):
            if key not in self._open:
                yield from self._open_text(key)
            yield self._text_event(key, "delta", delta=delta[key])

    def closing(self) -> Iterator[bytes]:
        if not self._open and "tool_calls" not in self._turn.message:
            yield from self._open_text("content")
        response = self._final_response(self._open)
        for index, item in enumerate(response["output"]):
            if index < len(self._open):
                key, (part,) = self._open[index], item["content"]
                yield self._text_event(key, "done", text=part["text"])
                yield self._event("response.content_part.done", part=part, **self._location(key))
            else:
                yield from self._call_events(index, item)
            yield self._event("response.output_item.done", output_index=index, item=item)
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: Json) -> bytes:
        """Write an error event. OpenAI's client raises only for one that has an `error` field."""
        fields = {"code": error["code"], "message": error["message"], "param": None}
        return self._event("error", **fields, error=error)

    def _final_response(self, texts: list[str]) -> Json:
        message, pieces = self._turn.message, self._turn.pieces
        cut = pieces[-1].finish_reason == "length"
        status = "incomplete" if cut else "completed"
        calls = [*map(self._tools.call_item, message.get("tool_calls", ()))]
        output = [
            self._item(key, status, [TEXTS[key][1] | {"text": message.get(key) or ""}])
            for key in texts or ([] if calls else ["content"])
        ]
        given, (sampled, thought) = len(self._turn.job.prompt_ids), self._turn.token_counts()
        return self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output + calls,
            "usage": {
                "input_tokens": given,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": sampled,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": given + sampled,
            },
        }

    def _open_text(self, key: str) -> Iterator[bytes]:
        item = self._item(key, "in_progress", [])
        yield self._event("response.output_item.added", output_index=len(self._open), item=item)
        self._open.append(key)
        part = TEXTS[key][1] | {"text": ""}
        yield self._event("response.content_part.added", part=part, **self._location(key))

    def _call_events(self, index: int, item: Json) -> Iterator[bytes]:
        key = "arguments" if item["type"] == "function_call" else "input"
        begun = item | {key: "", "status": "in_progress"}
        yield self._event("response.output_item.added", output_index=index, item=begun)
        kind = f"response.{item['type']}_{key}"
        place = {"output_index": index, "item_id": item["id"]}
        yield self._event(f"{kind}.delta", delta=item[key], **place)
        yield self._event(f"{kind}.done", **{key: item[key]}, name=item["name"], **place)

    def _text_event(self, key: str, stage: str, **fields: Any) -> bytes:
        if key == "content":
            fields["logprobs"] = []
        kind = f"response.{TEXTS[key][1]['type']}.{stage}"
        return self._event(kind, **fields, **self._location(key))

    def _item(self, key: str, status: str, parts: list[Json]) -> Json:
        return TEXTS[key][0] | {"id": self._item_id(key), "status": status, "content": parts}

    def _item_id(self, key: str) -> str:
        return f"{'msg' if key == 'content' else 'rs'}_{self._id}"

    def _location(self, key: str) -> Json:
        """Return the fields by which an event says which text it is about."""
        index = self._open.index(key)
        return {"item_id": self._item_id(key), "output_index": index, "content_index": 0}

    def _event(self, kind: str, **fields: Any) -> bytes:
        data = {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}
        return named_event(data)
