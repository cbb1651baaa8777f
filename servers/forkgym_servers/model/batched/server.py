"""Serves a transformers model on a unix socket, through the part of vLLM's API that we use."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import sys
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forkgym.errors import BadRequest, GymError
from forkgym.policy.engine import Sampling, reply_room
from forkgym.policy.replies import reply_text
from forkgym.policy.tokenizer import Tokenizer
from forkgym_servers.model.batched.batcher import Batcher
from forkgym_servers.model.batched.network import Network

CACHE_BYTES = 2 << 30


class Completion(BaseModel):
    """An option that is not implemented is refused, or must have its neutral value."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str
    prompt: list[Annotated[int, Field(ge=0)]]
    max_tokens: int
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=-1, ge=-1)
    seed: int | None = None
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    min_p: float = Field(default=0.0, ge=0, le=0)
    repetition_penalty: float = Field(default=1.0, ge=1, le=1)
    logprobs: Literal[0] = 0
    return_token_ids: Literal[True] = True
    skip_special_tokens: Literal[False] = False


class Server:
    def __init__(self, folder: str, name: str, max_model_len: int | None) -> None:
        self._name = name
        self._tokenizer = Tokenizer.load(folder)
        self._network = Network(folder)
        self._max_model_len = _context_length(max_model_len, self._network.max_positions)
        cache_tokens = max(CACHE_BYTES // self._network.bytes_per_token, self._max_model_len)
        self.batcher = Batcher(self._network, self._tokenizer, cache_tokens)

    async def serve(self, socket: str) -> None:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._completions)
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            await web.UnixSite(runner, socket, backlog=4096).start()
            print(f"Serving {self._name}, with a context of {self._max_model_len} tokens.")
            await self.batcher.run()
        finally:
            await runner.cleanup()

    async def _models(self, request: web.Request) -> web.Response:
        entry = {"id": self._name, "object": "model", "max_model_len": self._max_model_len}
        return web.json_response({"object": "list", "data": [entry]})

    async def _completions(self, request: web.Request) -> web.Response:
        try:
            choice = await self._complete(Completion.model_validate_json(await request.read()))
        except (GymError, ValidationError) as error:
            status = error.status if isinstance(error, GymError) else 400
            return web.json_response({"error": {"message": str(error)}}, status=status)
        return web.json_response({"object": "text_completion", "choices": [choice]})

    async def _complete(self, body: Completion) -> dict[str, object]:
        options = {option.name for option in dataclasses.fields(Sampling)}
        sampling = Sampling(**body.model_dump(include=options))
        room = reply_room(body.prompt, sampling, self._max_model_len)
        if max(body.prompt) >= self._network.vocab_size:
            raise BadRequest(f"Token id {max(body.prompt)} is out of vocabulary.")
        generation = await self.batcher.generate(
            body.prompt,
            dataclasses.replace(sampling, max_tokens=room),
            body.stop_token_ids | self._tokenizer.end_of_turn_ids,
        )
        return {
            "index": 0,
            "text": reply_text(self._tokenizer, generation.token_ids, body.stop),
            "token_ids": generation.token_ids,
            "logprobs": {"token_logprobs": generation.logprobs},
            "finish_reason": generation.finish_reason,
        }


def _context_length(wanted: int | None, trained: int | None) -> int:
    if wanted and trained and wanted > trained:
        raise GymError(f"The model has {trained} positions. Lower --max-model-len from {wanted}.")
    if length := wanted or trained:
        return length
    raise GymError("The model's config does not state its context. Give --max-model-len.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--served-model-name", "--uds"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--max-model-len", type=int)
    arguments = parser.parse_args()
    try:
        server = Server(arguments.model, arguments.served_model_name, arguments.max_model_len)
    except GymError as error:
        sys.exit(f"Error: {error}")
    asyncio.run(server.serve(arguments.uds))


if __name__ == "__main__":
    main()
