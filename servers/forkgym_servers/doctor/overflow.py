"""Checks that a prompt which fills the context is served, and that a longer one gets a 400."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from forkgym.checking.environment_under_test import Broken
from forkgym.concurrency import gather_or_cancel
from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.http_connection import OVERFLOW, Connection
from forkgym.engines.protocol import ContextOverflow, Sampling
from forkgym.errors import GymError
from forkgym_servers.doctor.protocol import Check
from forkgym_servers.doctor.setup_under_test import SetupUnderTest

NAMES = ("overflow",)

ONE_TOKEN = Sampling(max_tokens=1, logprobs=False)
MARGIN = 8  # SGLang keeps six tokens of the context for itself.
LONGEST_ON_A_CPU = 1024
NO_TRUNCATION = (
    "Turn off the server's truncation, and let any proxy before it pass on its errors unchanged. "
    "If its context is shorter than it says, give the true one as --max-model-len."
)


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("overflow", _overflow, NO_TRUNCATION, 600)


async def _overflow(setup: SetupUnderTest) -> str:
    model, replicas = await setup.serving()
    length = model.replica_pool.max_model_len
    fitting = max(length - MARGIN, 1)
    if setup.starts_engines and not model.on_gpu:
        fitting = min(fitting, LONGEST_ON_A_CPU)
    await gather_or_cancel(
        _check_replica(number, replica.backend, fitting) for number, replica in replicas.items()
    )
    if setup.url:
        await _check_service(setup.url, setup.api_key, model.name, length)
    return f"A prompt of {fitting:,} tokens was served, and one beyond the context got a 400."


async def _check_service(url: str, key: str, name: str, length: int) -> None:
    body = {"model": name, "prompt": [0] * length}
    service = Connection(url, api_key=key)
    try:
        reply = await service.send("POST", "/v1/completions", body)
    finally:
        await service.close()
    if reply.status != 400 or not OVERFLOW.search(reply.message):
        raise Broken(
            f"The service answered {reply.status} to {length:,} tokens: {reply.message}",
            "If that is a 413, raise --max-body-size.",
        )


async def _check_replica(number: int, backend: ServerClient, fitting: int) -> None:
    word = backend.tokenizer.encode(" a")[-1:]
    try:
        await backend.generate(word * fitting, ONE_TOKEN)
    except GymError as error:
        raise Broken(
            f"Replica {number} failed on a prompt of {fitting:,} tokens, which fits. {error}",
            "Lower --max-model-len to what the engine can really serve.",
        ) from None
    stated = {model.name: model.max_model_len for model in await backend.server.models()}
    too_long = (stated.get(backend.model) or backend.max_model_len) + 1
    unguarded = copy.copy(backend)  # The client would refuse the prompt before it is sent.
    unguarded.max_model_len = 2 * too_long
    try:
        await unguarded.generate(word * too_long, ONE_TOKEN)
    except ContextOverflow:
        return
    except GymError as error:
        outcome = f"did not report an overflow for a prompt of {too_long:,} tokens. {error}"
    else:
        outcome = f"answered a prompt of {too_long:,} tokens, which is beyond its context."
    raise Broken(f"Replica {number} {outcome}", NO_TRUNCATION)
