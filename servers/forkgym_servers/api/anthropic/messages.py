"""Serves Anthropic's Messages API as a chat completion in another shape."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Request, Response

from forkgym.engines.protocol import Generation, StreamingEngine
from forkgym_servers.api.anthropic.error_shapes import anthropic_error
from forkgym_servers.api.anthropic.messages_request import CountRequest, MessagesRequest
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
from forkgym_servers.api.route_helpers import JsonReply

router = APIRouter(tags=["model"])

# Each text of a chat message maps to the type of its block, which is also the text's key there.
BLOCKS = {"reasoning_content": "thinking", "content": "text"}
SIGNATURE = "dW5zaWduZWQ="
"""Clients drop a thought that has no signature. This one is never checked."""


@router.post("/v1/messages")
async def messages(body: MessagesRequest, request: Request) -> Response:
    """Reply to a conversation in the shape of Anthropic's Messages API."""
    _, engine = await ready_model(request)
    return await complete_message(request, body, Unrecorded(engine.tokenizer, logprobs=False))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, request: Request) -> Response:
    """Count the tokens of the prompt that these messages would give."""
    _, engine = await ready_model(request)
    return await count_prompt(request, body, Unrecorded(engine.tokenizer, logprobs=False))


async def complete_message(
    request: Request, body: MessagesRequest, conversation: Conversation
) -> Response:
    name, engine = await ready_model(request)
    (turn,) = await prepare_turns(body.as_chat(), conversation, engine)
    writer = MessageWriter(name, turn, engine, body.max_tokens)
    return await sample_response(
        request, engine, [turn.job], writer, stream=bool(body.stream), on_error=conversation.fail
    )


async def count_prompt(
    request: Request, body: CountRequest, conversation: Conversation
) -> Response:
    _, engine = await ready_model(request)
    inputs = body.as_chat().for_template(engine.tokenizer)
    prompt = await conversation.prompt(*inputs)
    return JsonReply({"input_tokens": len(prompt.token_ids)})


class MessageWriter:
    """Writes a message. In a stream, each block ends before the next one starts."""

    def __init__(self, model: str, turn: Turn, engine: StreamingEngine, max_tokens: int) -> None:
        self._turn, self._engine, self._max_tokens = turn, engine, max_tokens
        self._index = -1
        self._open: str | None = None
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0, 0),
        }

    def whole(self, generations: Sequence[Generation]) -> Json:
        self._turn.read(generations[0])
        message = self._turn.message
        content = [_block(kind, message[key]) for key, kind in BLOCKS.items() if message.get(key)]
        content += map(_tool_use, message.get("tool_calls", ()))
        usage = self._usage(*self._turn.token_counts())
        filled = {"content": content or [_block("text", "")], "usage": usage}
        return self._message | filled | self._ending()

    def piece(self, index: int, piece: Generation) -> Iterator[bytes]:
        if not self._turn.pieces:
            yield _event("message_start", message=self._message)
        delta = self._turn.read(piece)
        for key, kind in BLOCKS.items():
            if text := delta.get(key):
                if self._open != kind:
                    yield from self._start(_block(kind, "", signature=""))
                yield self._delta(f"{kind}_delta", **{kind: text})

    def closing(self) -> Iterator[bytes]:
        for call in self._turn.message.get("tool_calls", ()):
            yield from self._start(_tool_use(call) | {"input": {}})
            yield self._delta("input_json_delta", partial_json=call["function"]["arguments"])
        if not self._open:
            yield from self._start(_block("text", ""))
        yield from self._stop()
        usage = self._usage(*self._turn.token_counts())
        yield _event("message_delta", delta=self._ending(), usage=usage)
        yield _event("message_stop")

    def failure(self, error: Json) -> bytes:
        return named_event(anthropic_error(error))

    def _start(self, block: Json) -> Iterator[bytes]:
        yield from self._stop()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _stop(self) -> Iterator[bytes]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=SIGNATURE)
        if self._open:
            yield _event("content_block_stop", index=self._index)

    def _ending(self) -> Json:
        """Return why the reply ended, and at which stop string."""
        turn, stop = self._turn, None
        token_ids = [token for piece in turn.pieces for token in piece.token_ids]
        if turn.pieces[-1].finish_reason == "length":
            room = self._engine.max_model_len - len(turn.job.prompt_ids)
            is_full = room <= len(token_ids) < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif "tool_calls" in turn.message:
            reason = "tool_use"
        else:
            stop = self._stop_string(token_ids)
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _stop_string(self, token_ids: list[int]) -> str | None:
        tokenizer, stops = self._engine.tokenizer, self._turn.job.sampling.stop
        if not stops or (token_ids and token_ids[-1] in tokenizer.end_of_turn_ids):
            return None
        text = tokenizer.decode(token_ids)
        return min((stop for stop in stops if stop in text), key=text.index, default=None)

    def _usage(self, sampled: int, thought: int) -> Json:
        return {
            "input_tokens": len(self._turn.job.prompt_ids),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": sampled,
            "output_tokens_details": {"thinking_tokens": thought},
        }


def _block(kind: str, text: str, signature: str = SIGNATURE) -> Json:
    return {"type": kind, kind: text} | ({"signature": signature} if kind == "thinking" else {})


def _tool_use(call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return {"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)}


def _event(kind: str, **fields: object) -> bytes:
    return named_event({"type": kind, **fields})
