"""Adds a teacher's logprobs to a run's groups before they are stored.

The teacher scores a group once it is finished, so a dropped group costs it nothing, and a cluster's
workers need neither its address nor its key. A group is stored with all its logprobs or not at all.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from forkgym import group_packing
from forkgym.concurrency import gather_or_cancel
from forkgym.engines.hosted_api import HostedModel
from forkgym.engines.http_connection import TransientError
from forkgym.engines.protocol import Engine, EngineError
from forkgym.episode import Failure
from forkgym.errors import BadRequest, Conflict, GymError, suggest
from forkgym.records import TokenSequence
from forkgym.run_data.settings import RunRequest
from forkgym.runs.finished_group import Drop, FinishedGroup
from forkgym.runs.resume_errors import run_changed
from forkgym.runs.run_clock import RunClock
from forkgym.runs.run_state import RunState
from forkgym.second_models.teacher import TEMPERATURE, Teacher, TeacherConnection
from forkgym.tokens.model_files import without_cache

log = logging.getLogger("forkgym")

T = TypeVar("T")

TEACHER_ERROR = "teacher_error"
FIRST_DELAY, LONGEST_DELAY, LONGEST_OUTAGE = 0.5, 10.0, 3600.0


async def check_teacher(
    teachers: Mapping[str, Teacher], request: RunRequest, engine: Engine | HostedModel | None
) -> str | None:
    """Return the model of a new run's teacher, or refuse the run. `engine` is None while it loads.

    What cannot be checked until a model has loaded is checked before the run samples anything.
    """
    if (name := request.plan.teacher) is None:
        return None
    if name not in teachers:
        raise BadRequest(
            f"This service has no teacher {name!r:.100}. A request can only choose among the "
            f"service's second_models. {suggest(name, teachers)}",
            code="unknown_teacher",
        )
    assert not isinstance(engine, HostedModel), "Such a request is refused earlier."
    teacher = teachers[name]
    try:
        model = await teacher.checked_model(engine.tokenizer if engine else None)
        if engine and teacher.server.is_external:
            await _check_fit(
                teacher, await teacher.server.connect(engine.tokenizer), request, engine
            )
    except EngineError as error:
        raise Conflict(f"The run needs its teacher. {error}", code=TEACHER_ERROR) from None
    return model


async def _check_fit(
    teacher: Teacher, connection: TeacherConnection, request: RunRequest, engine: Engine
) -> int:
    """Check that the teacher can score the run's sequences, and return their greatest length."""
    window = min(engine.max_model_len, request.sampling.rollout.max_context_tokens or 2**53)
    if window > (context := connection.client.max_model_len):
        fix = "the service's --max-model-len" if request.plan.agent else "max_context_tokens"
        raise BadRequest(
            f"{teacher.label} has a context of {context} tokens, and this run's sequences can have "
            f"{window}. Set {fix} to {context}, or give the teacher a longer context.",
            code="teacher_context",
        )
    token_ids = engine.tokenizer.encode("1 + 1")[: connection.longest]
    trial: TokenSequence = {
        "token_ids": token_ids,
        "loss_mask": [0] + [1] * (len(token_ids) - 1),
        "logprobs": [],
        "policy_versions": [],
        "routed_experts": None,
    }
    await teacher.score(connection, trial)
    return min(window, connection.longest)


class Distillation:
    """Scores the groups of one run. While the teacher is away, they wait and the run is paused."""

    _connection: TeacherConnection

    def __init__(
        self, run_state: RunState, teacher: Teacher, engine: Engine, clock: RunClock
    ) -> None:
        self._run_state, self._teacher, self._engine = run_state, teacher, engine
        self._clock = clock
        self._model = str(run_state.metadata.teacher_model)
        request = run_state.request
        self._most_waiting = max(request.plan.concurrency // request.sampling.group.group_size, 2)
        self._groups_waiting = self._requests_held_up = 0
        self._group_done = asyncio.Event()

    async def prepare(self) -> RunRequest:
        """Wait for the teacher, and return the run's request with a context that it can score."""
        request = self._run_state.request

        async def attempt() -> int:
            self._check_unchanged(await self._teacher.checked_model(self._engine.tokenizer))
            await self._reconnect()
            return await _check_fit(self._teacher, self._connection, request, self._engine)

        return request.replace(max_context_tokens=await self._through_outages(attempt))

    async def wait_for_room(self) -> None:
        """Wait while too many groups await the teacher, so that sampling cannot outrun it."""
        while self._groups_waiting >= self._most_waiting:
            self._group_done.clear()
            await self._group_done.wait()

    async def add_logprobs(self, finished: FinishedGroup) -> FinishedGroup:
        """Return the group with the teacher's logprobs, or as dropped if it gave bad replies."""
        if isinstance(finished.packed, Drop):
            return finished
        self._count_waiting(1)
        try:
            return finished._replace(packed=await self._scored(finished.packed))
        except _Unscorable as error:
            log.warning("Run %s dropped a group. %s", self._run_state.id, error)
            failure: Failure = {"kind": TEACHER_ERROR, "message": str(error)}
            return finished._replace(
                packed=Drop(TEACHER_ERROR, str(error)),
                summaries=[row._replace(kept=False) for row in finished.summaries],
                figures=finished.figures._replace(dropped=TEACHER_ERROR),
                failures=[failure] * len(finished.summaries),
            )
        finally:
            self._count_waiting(-1)
            self._group_done.set()

    def _count_waiting(self, change: int) -> None:
        waiting = self._groups_waiting = self._groups_waiting + change
        self._clock.note_teacher_queue(waiting, is_full=waiting >= self._most_waiting)

    async def _scored(self, packed: bytes) -> bytes:
        group = await asyncio.to_thread(group_packing.unpack, packed, 0)
        del group["type"], group["seq"]
        sequences = [each for rollout in group["rollouts"] for each in rollout["sequences"]]
        scores = await gather_or_cancel(map(self._logprobs, sequences))
        for sequence, logprobs in zip(sequences, scores, strict=True):
            sequence["teacher_logprobs"] = logprobs
        # A server can come back with another model between two requests, and none of them fails.
        await self._through_outages(self._reconnect)
        group["teacher"] = {
            "name": self._teacher.name,
            "model": self._model,
            "temperature": TEMPERATURE,
        }
        return await asyncio.to_thread(group_packing.pack, group)

    async def _logprobs(self, sequence: TokenSequence) -> list[float]:
        """Score one sequence. A bad reply is asked for again, as often as `retries` allows."""
        if not any(sequence["loss_mask"]):
            return [0.0] * len(sequence["token_ids"])
        retries, delay, is_first = self._teacher.settings.retries, FIRST_DELAY, True

        async def attempt() -> list[float]:
            nonlocal is_first
            if not is_first:
                await self._reconnect()
            is_first = False
            try:
                return await self._teacher.score(self._connection, sequence)
            except TransientError:
                raise
            except GymError as error:
                raise _Unscorable(str(error)) from None

        for _ in range(retries):
            try:
                return await self._through_outages(attempt)
            except _Unscorable:
                await asyncio.sleep(delay)
                delay = min(2 * delay, LONGEST_DELAY)
        return await self._through_outages(attempt)

    async def _through_outages(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while the teacher is down, overloaded or slow, and pause the run."""
        delay, deadline = FIRST_DELAY, None
        try:
            while True:
                try:
                    return await attempt()
                except TransientError as error:
                    if deadline is None:
                        deadline = time.monotonic() + LONGEST_OUTAGE
                        self._requests_held_up += 1
                    self._note_outage(f"It is waiting for its teacher. {error}")
                    if time.monotonic() > deadline:
                        raise GymError(
                            f"The teacher was away for an hour. {error} Then resume the run."
                        ) from None
                    await asyncio.sleep(min(max(delay, error.retry_after), LONGEST_DELAY))
                    delay *= 2
        finally:
            self._requests_held_up -= deadline is not None
            if not self._requests_held_up:
                self._run_state.teacher_outage = None

    def _note_outage(self, reason: str) -> None:
        if not self._run_state.teacher_outage:
            log.warning("Run %s is paused. %s", self._run_state.id, reason)
        self._run_state.teacher_outage = reason

    async def _reconnect(self) -> None:
        connection = await self._teacher.server.connect(self._engine.tokenizer)
        self._check_unchanged(connection.model)
        self._connection = connection

    def _check_unchanged(self, model: str) -> None:
        if without_cache(model) != without_cache(self._model):
            raise run_changed(self._run_state.id, f"its teacher was {self._model}, and is {model}.")


class _Unscorable(GymError):
    """The teacher answered, but without a sound logprob for each token of a sequence."""
