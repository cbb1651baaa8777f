"""Holds what the vLLM and SGLang clients share: a checked call, and a weight update's steps."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Any

import orjson

from forkgym.engines.http_connection import (
    LISTING_TIMEOUT,
    Connection,
    HttpReply,
    Parser,
    TransientError,
    parse_body,
)
from forkgym.engines.join_partial_generations import join_pieces
from forkgym.engines.protocol import EngineError, Generation, Sampling, check_generation, reply_room
from forkgym.errors import BadRequest, GymError
from forkgym.seeds import seed_to_send
from forkgym.tokens.vision.image_tokens import ImagesUnsupported

if TYPE_CHECKING:
    from forkgym.tokens.tokenizer import Tokenizer

CONTROL_TIMEOUT = 1800.0


class ServerClient(abc.ABC):
    """Samples from `model` on one server. It neither retries nor limits a generation's time.

    `exact_logprobs` says that the server is known to report the distribution that it samples from.
    """

    applies_grammars = True
    accepts_images = False
    generate_path: str
    health_path: str
    label_path: str
    control_hint: str

    def __init__(
        self,
        server: Connection | str,
        *,
        model: str,
        tokenizer: Tokenizer,
        max_model_len: int,
        exact_logprobs: bool = False,
    ) -> None:
        self.server = Connection(server) if isinstance(server, str) else server
        self.model = model
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self.adapter: str | None = None
        self.is_exact = exact_logprobs
        self._exact: bool | None = exact_logprobs or None

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str = ""
    ) -> Generation:
        turn = join_pieces(
            [piece async for piece in self.pieces(prompt_ids, sampling, stream=False)]
        )
        if turn.finish_reason is None:
            raise self.aborted_error()
        return turn

    async def pieces(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, stream: bool
    ) -> AsyncGenerator[Generation, None]:
        """Yield the pieces of one call. If the server aborts it, none has a `finish_reason`."""
        prompt = prompt_ids if isinstance(prompt_ids, list) else list(prompt_ids)
        label = self.server.label
        room = reply_room(prompt, sampling, self.max_model_len)
        seed = seed_to_send(sampling.seed)
        if seed != sampling.seed or room != sampling.max_tokens:
            sampling = dataclasses.replace(sampling, max_tokens=room, seed=seed)
        if sampling.logprobs and _changes_distribution(sampling):
            await self._require_exact_logprobs(sampling)
        # Servers leave prompt logprobs and routed experts out of a stream.
        stream = stream and not sampling.prompt_logprobs and sampling.routes_from is None
        count, piece = 0, None
        prompt_json = orjson.dumps(prompt)
        body = self._body(orjson.Fragment(prompt_json), sampling, stream)
        if sampling.images:
            replies = self.server.events(*self._image_request(body, prompt, sampling))
        else:
            parse = self._parser(prompt_json, sampling)
            replies = self.server.events(self.generate_path, body, parse=parse, early=stream)
        async with contextlib.aclosing(replies):
            async for reply in replies:
                if reply.status != 200:
                    raise self._refusal(reply, len(prompt), sampling)
                try:
                    piece = self._read(reply.body, prompt, sampling, count)
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    raise EngineError(
                        f"{label} replied without token ids or logprobs. Check that --engine names "
                        f"its kind, and that it is recent. The reply began: {reply.message}"
                    ) from error
                if piece.token_ids or piece.logprobs or (piece.finish_reason and not count):
                    check_generation(piece, label)
                if (count := count + len(piece.token_ids)) > room:
                    raise EngineError(f"{label} gave {count} of {room} tokens.")
                yield piece
        if piece is None:
            raise self.aborted_error()

    def aborted_error(self) -> TransientError:
        return TransientError(f"{self.server.label} aborted a reply before its end.")

    def changed_prompt_error(self) -> EngineError:
        label = self.server.label
        return EngineError(f"{label} changed the prompt's tokens. Turn its truncation off.")

    async def check_health(self, over: Connection | None = None) -> None:
        """Raise `TransientError` if the server is unhealthy. `over` is another connection to it."""
        reply = await (over or self.server).send("GET", self.health_path, timeout=LISTING_TIMEOUT)
        if reply.status >= 500:
            raise TransientError(
                f"{self.server.label} is unhealthy ({reply.status}: {reply.message})."
            )

    async def weight_label(self) -> str | None:
        """Return the server's `weight_version`, which a restart resets, or None if it has none."""
        reply = await self.server.send("GET", self.label_path, timeout=LISTING_TIMEOUT)
        if reply.is_transient or reply.status >= 500:
            raise TransientError(
                f"{self.server.label} is unhealthy ({reply.status}: {reply.message})."
            )
        label = reply.body.get("weight_version") if isinstance(reply.body, dict) else None
        return None if label is None else str(label)

    async def set_weight_label(self, label: str) -> None:
        await self._control("/update_weight_version", {"new_version": label})

    async def loaded_checkpoint(self) -> str | None:
        """Return the name or folder that the server last loaded weights from, if it tells."""
        return None

    async def resume_if_paused(self) -> None:
        reply = await self.server.send("GET", "/is_paused", timeout=LISTING_TIMEOUT)
        if isinstance(reply.body, dict) and reply.body.get("is_paused") is True:
            await self.resume()

    async def close(self) -> None:
        await self.server.close()

    @abc.abstractmethod
    async def pause(self) -> None:
        """Abort what is running, and start nothing new."""

    @abc.abstractmethod
    async def resume(self) -> None: ...

    @abc.abstractmethod
    async def clear_cache(self) -> None: ...

    @abc.abstractmethod
    async def load_weights(self, path: str) -> None: ...

    async def use_adapter(self, name: str | None, path: str | None) -> None:
        """Sample through the LoRA adapter at `path` from now on, or through none."""
        for loaded in {self.adapter, name} - {None}:  # `name` can be left from an earlier service.
            await self._unload_adapter(str(loaded))
        self.adapter = None
        if name and path:
            await self._load_adapter(name, path)
            self.adapter = name

    @abc.abstractmethod
    async def _load_adapter(self, name: str, path: str) -> None: ...

    @abc.abstractmethod
    async def _unload_adapter(self, name: str) -> None: ...

    @abc.abstractmethod
    def _body(self, prompt: object, sampling: Sampling, stream: bool) -> dict[str, Any]:
        """Return the JSON body of a request to `generate_path`."""
        ...

    def _parser(self, prompt_json: bytes, sampling: Sampling) -> Parser:
        """Return what parses the replies to one request to `generate_path`."""
        return parse_body

    def _image_request(
        self, body: dict[str, Any], prompt: list[int], sampling: Sampling
    ) -> tuple[str, dict[str, Any]]:
        """Return the path and the body of a request with images. `body` is that without them."""
        raise ImagesUnsupported(
            f"forkgym cannot give images to {self.server.label}. Use vLLM or transformers as the "
            "engine."
        )

    def _refusal(self, reply: HttpReply, prompt_length: int, sampling: Sampling) -> GymError:
        return self.server.error(reply, prompt_length)

    @abc.abstractmethod
    def _read(self, body: Any, prompt: list[int], sampling: Sampling, seen: int) -> Generation:
        """Return the new tokens of a reply or an event. Earlier events held `seen` tokens."""

    @abc.abstractmethod
    async def _require_exact_logprobs(self, sampling: Sampling) -> None:
        """Raise `BadRequest` unless the logprobs would describe the sampled distribution."""

    async def probe(self, max_tokens: int = 1, **values: Any) -> Generation:
        """Sample a short reply to a prompt that could continue in many ways."""
        sampling = Sampling(max_tokens=max_tokens, seed=0, logprobs=False, **values)
        return await self.generate(self.tokenizer.encode("A"), sampling)

    def _inexact_logprobs_error(self, ignored: str, fix: str) -> BadRequest:
        return BadRequest(
            f"{self.server.label} reports logprobs from before {ignored}, so they would not be "
            f"those of the distribution sampled from. {fix}"
        )

    async def _control(self, path: str, body: object = None, *, hint: str = "") -> HttpReply:
        """POST one step of a weight update. `hint` is the advice if the server lacks the route."""
        reply = await self.server.send("POST", path, body, timeout=CONTROL_TIMEOUT)
        if reply.status in (403, 404, 405):
            raise EngineError(
                f"{self.server.label} answered {reply.status} to {path}: {reply.message}. "
                f"{hint or self.control_hint}",
                code="updates_unsupported",
                status=400,
            )
        if reply.status != 200 or (
            isinstance(reply.body, dict) and reply.body.get("success") is False
        ):
            kind = TransientError if reply.is_transient else EngineError
            raise kind(f"{self.server.label} failed {path} ({reply.status}: {reply.message}).")
        return reply


def _changes_distribution(sampling: Sampling) -> bool:
    """Return whether sampling changes the model's distribution. Greedy decoding does not count."""
    changed = sampling.temperature != 1 or sampling.top_p < 1 or sampling.top_k > 0
    return changed and sampling.temperature > 0
