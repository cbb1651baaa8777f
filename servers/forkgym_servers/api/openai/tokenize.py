"""Serves vLLM's tokenizer routes, so a client can count and build prompts with no download."""

from __future__ import annotations

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from forkgym.errors import BadRequest
from forkgym.tokens.tokenizer import Tokenizer
from forkgym_servers.api.openai.chat_request import Message
from forkgym_servers.api.openai.sample_choices import ready_model
from forkgym_servers.api.request_limits import Bulk, Items
from forkgym_servers.api.request_schemas import Body
from forkgym_servers.api.route_helpers import JsonReply

router = APIRouter(tags=["model"])


class Tokenize(Body):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Items[Message] | None = Field(default=None, min_length=1)
    tools: Items[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    return_token_strs: bool | None = None


class Detokenize(Body):
    model: str | None = None
    tokens: Bulk[StrictInt]


@router.post("/tokenize")
async def tokenize(body: Tokenize, request: Request) -> Response:
    """Return the token ids that the model would be given for `prompt` or for `messages`."""
    _, engine = await ready_model(request)
    tokens = await asyncio.to_thread(_tokens, body, engine.tokenizer)
    reply = {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens}
    if body.return_token_strs:
        utf8 = map(engine.tokenizer.token_bytes, tokens)
        reply["token_strs"] = [token.decode(errors="replace") for token in utf8]
    return JsonReply(reply)


@router.post("/detokenize")
async def detokenize(body: Detokenize, request: Request) -> Response:
    """Return the text of the tokens, control tokens included."""
    tokenizer = (await ready_model(request))[1].tokenizer
    text = await asyncio.to_thread(tokenizer.decode, check_ids(tokenizer, body.tokens))
    return JsonReply({"prompt": text})


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """Return the special tokens and the chat template."""
    _, engine = await ready_model(request)
    return JsonReply(engine.tokenizer.info())


def encode_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool | None) -> list[int]:
    """Encode a raw prompt. Its sender has applied the template, so its control tokens count."""
    token_ids = tokenizer.encode(text, control_tokens=True)
    return token_ids if add_special_tokens is False else tokenizer.framed(token_ids)


def check_ids(tokenizer: Tokenizer, token_ids: list[int]) -> list[int]:
    """Return the ids, or raise `BadRequest` if one is outside the vocabulary."""
    for token in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token < tokenizer.vocabulary_size:
            raise BadRequest(
                f"Token id {token} is not in this model's vocabulary, which runs from 0 to "
                f"{tokenizer.vocabulary_size - 1}. Get ids from /tokenize."
            )
    return token_ids


def _tokens(body: Tokenize, tokenizer: Tokenizer) -> list[int]:
    if body.prompt is not None and body.messages is None:
        return encode_text(tokenizer, body.prompt, body.add_special_tokens)
    if body.prompt is not None or body.messages is None:
        raise BadRequest("Give either prompt or messages.")
    token_ids = tokenizer.prompt(
        [message.for_template() for message in body.messages],
        tools=body.tools or (),
        chat_template_kwargs=body.chat_template_kwargs,
        generation_prompt=body.add_generation_prompt is not False,
    ).token_ids
    return tokenizer.framed(token_ids) if body.add_special_tokens else token_ids
