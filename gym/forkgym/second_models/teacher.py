"""Asks a teacher for its logprobs of given tokens, and accepts only a complete and sound reply."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.http_connection import TransientError
from forkgym.engines.protocol import ContextOverflow, EngineError, Sampling
from forkgym.engines.rate_limiter import RateLimiter
from forkgym.errors import BadRequest
from forkgym.records import TokenSequence
from forkgym.second_models.settings import SecondModelSettings
from forkgym.tokens.prompt import ImageSpan
from forkgym.tokens.tokenizer import Tokenizer

TEMPERATURE = 1.0
MINUS_INFINITY = -9999.0  # This is how vLLM writes it.


class TeacherConnection(NamedTuple):
    """Describes a teacher's server at a moment when it answered."""

    client: ServerClient
    model: str
    """This is the name or folder that the server loaded its weights from."""
    longest: int
    """It scores at most this many tokens. That is less than its context, as it must sample one."""


class TeacherServer(Protocol):
    """Finds or starts the engine of one teacher. `TransientError` means that it may yet answer."""

    is_external: bool

    async def identify(self) -> tuple[str, Sequence[bytes]]:
        """Return the model and the bytes of each of its tokens, without waiting for it to load."""
        ...

    async def connect(self, tokenizer: Tokenizer) -> TeacherConnection:
        """Return the server as it is now. `tokenizer` is the policy's."""
        ...


class Teacher:
    """Scores sequences with one of the service's second models. All runs share its limits."""

    def __init__(self, name: str, settings: SecondModelSettings, server: TeacherServer) -> None:
        self.name, self.settings, self.server = name, settings, server
        self.label = f"The teacher {name!r}"
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._rate = RateLimiter(settings.request_rate) if settings.request_rate else None

    async def checked_model(self, tokenizer: Tokenizer | None) -> str:
        """Return the teacher's model. Refuse it if any id is another token than in `tokenizer`."""
        model, theirs = await self.server.identify()
        ours = await asyncio.to_thread(tokenizer.spellings) if tokenizer else theirs
        for token, (own, other) in enumerate(itertools.zip_longest(ours, theirs)):
            if own != other:
                raise BadRequest(
                    f"{self.label} ({model}) has another vocabulary than the policy: token {token} "
                    f"is {_shown(other)} for the teacher, and {_shown(own)} for the policy. Choose "
                    "a teacher with the policy's tokenizer.",
                    code="teacher_vocabulary",
                )
        return model

    async def score(self, connection: TeacherConnection, sequence: TokenSequence) -> list[float]:
        """Return the logprob of each trained token after those before it, and 0 for the others."""
        token_ids, mask = sequence["token_ids"], sequence["loss_mask"]
        if len(token_ids) > connection.longest:
            raise self._too_long(token_ids)
        images = [
            ImageSpan(i["start"], i["end"] - i["start"], i["url"])
            for i in sequence.get("images", ())
        ]
        # With neutral sampling values, it does not matter whether a server applies them.
        asked = Sampling(
            max_tokens=1, temperature=TEMPERATURE, prompt_logprobs=True, images=tuple(images)
        )
        async with self._slots:
            if self._rate:
                await self._rate.wait()
            try:
                async with asyncio.timeout(self.settings.timeout):
                    rows = (await connection.client.generate(token_ids, asked)).prompt_logprobs
            except TimeoutError:
                raise TransientError(
                    f"{self.label} did not answer within {self.settings.timeout:g} s. If it is "
                    "only slow, raise its timeout or lower its concurrency in second_models."
                ) from None
            except ContextOverflow:
                raise self._too_long(token_ids) from None
        rows = rows or []
        if len(rows) != len(token_ids) - 1:
            raise EngineError(f"{self.label} scored {len(rows)} of {len(token_ids) - 1} tokens.")
        logprobs = [0.0] * len(token_ids)
        for at in itertools.compress(itertools.count(), mask):
            logprob = rows[at - 1].get(token_ids[at]) if at else None
            if logprob is None or logprob <= MINUS_INFINITY:
                raise EngineError(f"{self.label} gave {logprob} as the logprob at position {at}.")
            logprobs[at] = float(logprob)
        return logprobs

    def _too_long(self, token_ids: Sequence[int]) -> EngineError:
        return EngineError(
            f"{self.label} has no room for a sequence of {len(token_ids)} tokens. Serve it with a "
            "longer context."
        )


def _shown(spelling: bytes | None) -> str:
    return "missing" if spelling is None else repr(spelling.decode(errors="backslashreplace"))
