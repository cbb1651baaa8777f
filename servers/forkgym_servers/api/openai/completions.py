"""Serves OpenAI's completions, which continue a text or token ids with no chat template."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field, WithJsonSchema

from forkgym.engines.protocol import Generation
from forkgym.errors import BadRequest
from forkgym.formats.incremental_detokenizer import TextReader
from forkgym.tokens.tokenizer import Tokenizer
from forkgym_servers.api.openai.logprobs import Logprobs
from forkgym_servers.api.openai.sample_choices import (
    ChoicesWriter,
    Job,
    Json,
    fit_job,
    ready_model,
    sample_response,
)
from forkgym_servers.api.openai.shared_request_fields import MAX_TOP_LOGPROBS, ChoiceOptions
from forkgym_servers.api.openai.tokenize import check_ids, encode_text

router = APIRouter(tags=["model"])

MAX_CHOICES = 1024


def _as_batch(prompt: Any) -> list[Any]:
    def is_prompt(value: Any) -> bool:
        is_ids = isinstance(value, list) and all(type(token) is int for token in value)
        return is_ids or isinstance(value, str)

    if is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_prompt, prompt)):
        return prompt
    raise ValueError("Must be a text, a list of token ids, or a list of either")


class CompletionRequest(ChoiceOptions):
    turned_off = ChoiceOptions.turned_off | {"best_of": 1, "suffix": ""}

    prompt: Annotated[
        list[Any], BeforeValidator(_as_batch), WithJsonSchema({"type": ["string", "array"]})
    ] = Field(description="A text, a list of token ids, or a list of either.")
    max_tokens: int | None = Field(
        default=16, ge=0, description="Null allows all that is left of the context."
    )
    echo: bool | None = None
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool | None = None


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    """Continue each prompt `n` times, or with `echo` and `logprobs`, return its own logprobs."""
    name, engine = await ready_model(request)
    if body.max_tokens == 0 and not body.echo:
        raise BadRequest("max_tokens must be at least 1, unless echo is set.")
    if (count := len(body.prompt) * (body.n or 1)) > MAX_CHOICES:
        raise BadRequest(
            f"{count} choices are over the limit of {MAX_CHOICES}. Send fewer prompts at a time."
        )
    samplings = [
        body.sampling(
            choice,
            engine.max_model_len if body.max_tokens is None else body.max_tokens or 1,
            logprobs=body.logprobs is not None,
            top_logprobs=body.logprobs or 0,
            prompt_logprobs=bool(body.echo) and body.logprobs is not None,
        )
        for choice in range(body.n or 1)
    ]
    prompts = await asyncio.to_thread(_prompts, body, engine.tokenizer)
    call = uuid.uuid4().hex
    jobs = [
        fit_job(engine, prompt_ids, sampling, f"{call}-{number}")
        for number, prompt_ids in enumerate(prompts)
        for sampling in samplings
    ]
    writer = CompletionWriter(name, body, engine.tokenizer, jobs)
    return await sample_response(request, engine, jobs, writer, stream=bool(body.stream))


def _prompts(body: CompletionRequest, tokenizer: Tokenizer) -> list[list[int]]:
    prompts = [
        encode_text(tokenizer, prompt, body.add_special_tokens)
        if isinstance(prompt, str)
        else check_ids(tokenizer, prompt)
        for prompt in body.prompt
    ]
    if not all(prompts):
        raise BadRequest(
            "A prompt is empty. Give at least one token. lm_eval cuts prompts to nothing when a "
            "task asks for more tokens than its max_length: add max_length=40960 to --model_args."
        )
    return prompts


class CompletionWriter(ChoicesWriter):
    """Writes a completion, either whole or as a stream of chunks."""

    def __init__(
        self, model: str, body: CompletionRequest, tokenizer: Tokenizer, jobs: Sequence[Job]
    ) -> None:
        super().__init__("cmpl", "text_completion", model, streams_usage=body.streams_usage)
        self._body, self._tokenizer, self._jobs = body, tokenizer, jobs
        self.prompt_tokens = sum(len(job.prompt_ids) for job in jobs[:: body.n or 1])
        self._readers: dict[int, tuple[TextReader, Logprobs]] = {}

    def whole(self, generations: Sequence[Generation]) -> Json:
        choices = [self._choice(index, generation) for index, generation in enumerate(generations)]
        return self.head | {"object": "text_completion", "choices": choices, "usage": self.usage()}

    def piece(self, index: int, piece: Generation) -> Iterator[bytes]:
        yield self.chunk(choices=[self._choice(index, piece)])

    def _choice(self, index: int, piece: Generation) -> Json:
        body, prompt_ids = self._body, self._jobs[index].prompt_ids
        last = piece.finish_reason is not None
        if body.max_tokens == 0:  # Engines sample at least one token, which nobody asked for.
            piece = replace(piece, token_ids=[], logprobs=[], top_logprobs=None)
            piece = replace(piece, finish_reason="length" if last else None)
        if first := index not in self._readers:
            as_ids = bool(body.return_tokens_as_token_ids)
            self._readers[index] = (
                TextReader(self._tokenizer, body.stop_strings, after=prompt_ids),
                Logprobs(self._tokenizer, body.logprobs or 0, as_ids=as_ids),
            )
        reader, logprobs = self._readers[index]
        echoed = prompt_ids if first and body.echo else []
        choice: Json = {
            "index": index,
            "text": self._tokenizer.decode(echoed) + reader.read(piece.token_ids, last=last),
            "logprobs": None if body.logprobs is None else logprobs.for_completion(piece, echoed),
            "finish_reason": piece.finish_reason,
        }
        if body.return_token_ids:
            choice["token_ids"] = piece.token_ids
            choice["prompt_token_ids"] = prompt_ids if first else None
        self.completion_tokens += len(piece.token_ids)
        return choice
