"""Runs a request's choices on the engine, for as long as its client stays connected."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from forkgym.agents.outside_agent_recording import Allowance, unlimited
from forkgym.constrained.free_then_constrained_sampling import StagedEngine
from forkgym.constrained.reply_plan import ReplyPlan
from forkgym.engines.protocol import (
    EngineError,
    Generation,
    Sampling,
    StreamingEngine,
    check_generation,
    reply_room,
)
from forkgym.errors import GymError, NotFound, Unavailable
from forkgym_servers.api.client_disconnect import while_connected
from forkgym_servers.api.errors import error_body, logged_bug
from forkgym_servers.api.route_helpers import JsonReply, encoded
from forkgym_servers.model.served_model import Model

REPLY_TIMEOUT = 3600.0
DONE = b"data: [DONE]\n\n"

T = TypeVar("T")
Json = dict[str, Any]
OnError = Callable[[Exception], None]


class Job(NamedTuple):
    """One choice to sample."""

    prompt_ids: list[int]
    sampling: Sampling
    session: str
    plan: ReplyPlan | None = None
    allow: Callable[[Sampling], contextlib.AbstractAsyncContextManager[Allowance]] = unlimited
    """The choice is sampled within this, which applies a run's budgets and deadlines."""

    def sampler(self, engine: StreamingEngine) -> StreamingEngine:
        return StagedEngine(engine, self.plan) if self.plan else engine


class Writer(Protocol):
    """Writes a route's reply. A plain reply uses `whole`, and a stream uses the other methods."""

    def whole(self, generations: Sequence[Generation]) -> Json: ...

    def piece(self, index: int, piece: Generation) -> Iterable[bytes]: ...

    def closing(self) -> Iterable[bytes]: ...

    def failure(self, error: Json) -> bytes: ...


async def ready_model(request: Request) -> tuple[str, StreamingEngine]:
    """Return the model's name and engine, or raise if there is no model or it is loading."""
    model: Model | None = request.app.state.model
    if model is None:
        raise NotFound(
            "This service has no model. Start it without --no-model.", code="model_not_found"
        )
    if model.status == "loading":
        raise Unavailable(f"{model.name} is still loading. Try again when /readyz answers 200.")
    return model.name, await model.engine()


def model_list(name: str, **details: Any) -> Json:
    entry = {"id": name, "object": "model", "created": 0, "owned_by": "forkgym"}
    return {"object": "list", "data": [entry | details]}


def fit_job(
    engine: StreamingEngine,
    prompt_ids: list[int],
    sampling: Sampling,
    session: str,
    plan: ReplyPlan | None = None,
) -> Job:
    """Return a job whose reply fits the context, or raise `ContextOverflow` if none can."""
    room = reply_room(prompt_ids, sampling, engine.max_model_len)
    return Job(prompt_ids, replace(sampling, max_tokens=room), session, plan)


async def sample_response(
    request: Request,
    engine: StreamingEngine,
    jobs: Sequence[Job],
    writer: Writer,
    *,
    stream: bool,
    on_error: OnError = lambda error: None,
) -> Response:
    """Sample the jobs, and return the writer's reply as JSON or as an event stream."""
    if stream:
        return EventStream(engine, jobs, writer, on_error)

    async def generate(job: Job) -> Generation:
        sampler = job.sampler(engine)
        async with job.allow(job.sampling) as allowance:
            sampling = allowance.sampling
            generation = await sampler.generate(job.prompt_ids, sampling, session=job.session)
            allowance.used = len(generation.token_ids)
        check_generation(generation)
        return generation

    try:
        return JsonReply(writer.whole(await await_replies(request.receive, map(generate, jobs))))
    except Exception as error:
        on_error(error)
        raise


class EventStream(Response):
    """A response that samples its jobs while it sends their server-sent events.

    The status waits for the first event, so that an error before it is a plain HTTP error. Nothing
    is queued, so a client that reads slowly holds back only its own generation.
    """

    def __init__(
        self, engine: StreamingEngine, jobs: Sequence[Job], writer: Writer, on_error: OnError
    ) -> None:
        self._engine, self._jobs, self._writer, self._on_error = engine, jobs, writer, on_error
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, in_order = False, asyncio.Lock()

        async def write(events: Iterable[bytes], *, more: bool = True) -> None:
            nonlocal started
            body = b"".join(events)
            async with in_order:
                if not started:
                    started, head = True, {"status": 200, "headers": self.raw_headers}
                    await send({"type": "http.response.start", **head})
                await send({"type": "http.response.body", "body": body, "more_body": more})

        async def relay(index: int) -> None:
            job = self._jobs[index]
            async with job.allow(job.sampling) as allowance:
                await relay_pieces(index, job, allowance)

        async def relay_pieces(index: int, job: Job, allowance: Allowance) -> None:
            sampler = job.sampler(self._engine)
            pieces = sampler.stream(job.prompt_ids, allowance.sampling, session=job.session)
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    if piece.token_ids or piece.logprobs:
                        check_generation(piece)
                    allowance.used += len(piece.token_ids)
                    await write(self._writer.piece(index, piece))
                    if piece.finish_reason:
                        return
            raise EngineError("The engine's stream ended before the reply did. Try again.")

        try:
            await await_replies(receive, map(relay, range(len(self._jobs))))
            ending = list(self._writer.closing())
        except Exception as error:
            self._on_error(error)
            if not started:
                raise
            shown = error if isinstance(error, GymError) else logged_bug(scope, error)
            ending = [self._writer.failure(error_body(shown))]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REPLY_TIMEOUT):
                await write(ending, more=False)


class ChoicesWriter:
    """Holds what the writers of chat completions and of completions have in common."""

    def __init__(self, prefix: str, chunk_kind: str, model: str, *, streams_usage: bool) -> None:
        self.head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self.head["model"] = model
        self.prompt_tokens = self.completion_tokens = 0
        self._chunk_kind, self._streams_usage = chunk_kind, streams_usage

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def chunk(self, **fields: Any) -> bytes:
        return event({**self.head, "object": self._chunk_kind, **fields})

    def closing(self) -> list[bytes]:
        return [self.chunk(choices=[], usage=self.usage()), DONE] if self._streams_usage else [DONE]

    def failure(self, error: Json) -> bytes:
        return event({"error": error}) + DONE


def event(data: Json) -> bytes:
    return b"data: %s\n\n" % encoded(data)


def named_event(data: Json) -> bytes:
    return b"event: %s\n%s" % (data["type"].encode(), event(data))


async def await_replies(receive: Receive, calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Await the calls until the client disconnects or `REPLY_TIMEOUT` passes."""
    try:
        async with asyncio.timeout(REPLY_TIMEOUT) as deadline:
            return await while_connected(receive, calls)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise EngineError(
            f"The model gave no reply in {REPLY_TIMEOUT:.0f} s. Lower max_tokens.", status=504
        ) from None
