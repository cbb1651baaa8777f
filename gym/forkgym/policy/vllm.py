"""An engine behind vLLM's `/v1/completions`, prompted with token ids."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from forkgym.policy.engine import (
    ContextOverflow,
    EngineError,
    Generation,
    Sampling,
    check_generation,
    reply_room,
)

if TYPE_CHECKING:
    import aiohttp

    from forkgym.policy.tokenizer import Tokenizer

CONNECT_TIMEOUT = 10.0
LISTING_TIMEOUT = 30.0
# uvicorn drops an idle connection after 5 s, and a request that races it would be lost.
KEEPALIVE = 2.0

# vLLM's ways to say that a prompt does not fit. The last is a prompt of exactly the limit.
OVERFLOW = re.compile(
    r"maximum context length(?: is | \()(\d+)"
    r"|maximum model length of (\d+)"
    r"|greater than max_model_len=(?:max_total_tokens=)?(\d+)"
    r"|max_tokens must be at least 1, got (?:0|-\d+)"
)


class ServedModel(NamedTuple):
    name: str
    root: str
    """The name or folder that the server loaded it from."""
    max_model_len: int | None


class VllmServer:
    """HTTP to one server, at `url` with or without /v1, over `socket` if that is given."""

    def __init__(self, url: str, *, socket: Path | None = None) -> None:
        self._base = url.rstrip("/").removesuffix("/v1")
        self._socket = socket
        self._session: aiohttp.ClientSession | None = None
        self.label = f"The engine at {socket or self._base}"

    async def models(self) -> list[ServedModel]:
        status, reply = await self.request("GET", "/v1/models", timeout=LISTING_TIMEOUT)
        try:
            models = [
                ServedModel(
                    entry["id"], entry.get("root") or entry["id"], entry.get("max_model_len")
                )
                for entry in reply["data"]
            ]
        except (LookupError, TypeError, AttributeError):
            models = []
        if not models:
            raise EngineError(
                f"{self.label} lists no model at /v1/models (status {status}: "
                f"{_error_message(reply)}). Check that the URL is that of a vLLM server."
            )
        return models

    async def request(
        self, method: str, path: str, body: object = None, *, timeout: float | None = None
    ) -> tuple[int, Any]:
        """The status and the JSON reply, or its text if it is not JSON.

        Cancelling closes the connection, which tells the server to stop generating.
        """
        import aiohttp

        if self._session is None:
            connector = (
                aiohttp.UnixConnector(str(self._socket), limit=0, keepalive_timeout=KEEPALIVE)
                if self._socket
                else aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE)
            )
            self._session = aiohttp.ClientSession(connector=connector)
        try:
            async with self._session.request(
                method,
                self._base + path,
                data=None if body is None else orjson.dumps(body),
                headers={"Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(total=timeout, connect=CONNECT_TIMEOUT),
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or type(error).__name__
            raise EngineError(
                f"{self.label} did not answer ({cause}). Check that it is running."
            ) from error
        try:
            return response.status, json.loads(content)  # Unlike orjson it reads NaN, to name it.
        except ValueError:
            return response.status, content.decode(errors="replace")

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None


class VllmEngine:
    """Samples from `model` on a vLLM server. It neither retries nor bounds a generation's time."""

    def __init__(
        self, server: VllmServer | str, *, model: str, tokenizer: Tokenizer, max_model_len: int
    ) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self._server = VllmServer(server) if isinstance(server, str) else server
        self._model = model

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> Generation:
        prompt = list(prompt_ids)
        max_tokens = reply_room(prompt, sampling, self.max_model_len)
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "seed": sampling.seed,
            "stop": sampling.stop,
            "stop_token_ids": sorted(self.tokenizer.end_of_turn_ids),
            # A server takes these two from the model's generation_config if they are left out.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "logprobs": 0,
            "return_token_ids": True,
            "skip_special_tokens": False,
        }
        status, reply = await self._server.request("POST", "/v1/completions", body)
        if status == 200:
            return self._read(reply, prompt, max_tokens)
        message = _error_message(reply)
        if overflow := OVERFLOW.search(message):
            limit = int(next(filter(None, overflow.groups()), len(prompt)))
            raise ContextOverflow(len(prompt), limit)
        raise EngineError(f"{self._server.label} answered {status}: {message}")

    async def close(self) -> None:
        await self._server.close()

    def _read(self, reply: Any, prompt: list[int], max_tokens: int) -> Generation:
        label = self._server.label
        try:
            choice = reply["choices"][0]
            if (finish := choice["finish_reason"]) not in ("stop", "length"):
                raise EngineError(f"{label} gave up on a reply (finish_reason {finish!r}).")
            generation = Generation(
                token_ids=list(choice["token_ids"]),
                logprobs=list(choice["logprobs"]["token_logprobs"]),
                finish_reason=finish,
            )
        except (LookupError, TypeError) as error:
            raise EngineError(
                f"{label} replied without token ids or logprobs. It must be a vLLM that knows "
                f"return_token_ids. The reply began: {_error_message(reply)}"
            ) from error
        check_generation(generation, label)
        if choice.get("prompt_token_ids") not in (None, prompt):
            raise EngineError(f"{label} changed the prompt's tokens. Turn its truncation off.")
        if len(generation.token_ids) > max_tokens:
            raise EngineError(f"{label} gave {len(generation.token_ids)} of {max_tokens} tokens.")
        return generation


def _error_message(reply: Any) -> str:
    for key in ("error", "message"):
        if isinstance(reply, dict):
            reply = reply.get(key, reply)
    return str(reply)[:500]
