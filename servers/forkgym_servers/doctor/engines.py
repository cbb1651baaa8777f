"""Loads the model, and checks each replica's start and the model's format."""

from __future__ import annotations

import asyncio
import re
import shutil
from collections.abc import Iterator
from functools import partial

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.http_connection import LISTING_TIMEOUT
from forkgym.engines.replica import Replica
from forkgym.errors import BadRequest, GymError
from forkgym.tokens.model_files import TOKENIZER_FILES
from forkgym.tokens.tokenizer import Tokenizer, format_of, require_readable
from forkgym_servers import setup_from_settings
from forkgym_servers.doctor.protocol import Check
from forkgym_servers.doctor.setup_under_test import POLL_SECONDS, SetupUnderTest
from forkgym_servers.model.download import download
from forkgym_servers.model.weights import replica_admission
from forkgym_servers.model.weights.current_weights import WeightsState
from forkgym_servers.model.weights.replica_version_checks import probe

NAMES = ("model", "replica", "format")

DOWNLOAD_SECONDS, ADMISSION_SECONDS = 3600, 600
BEFORE_A_START = ("gpus", "ray", "ray-gpus")
HELD_BY_A_TRAINER = "Its server is paused or asleep, so a trainer may be using it."
READ_THE_LOG = "Correct what the error names. To read the engine's whole log, pass --keep-logs DIR."
FIXES_BY_ERROR = {
    r"KV cache|cache blocks": "Lower max_model_len, or raise gpu_memory_utilization or "
    "tensor_parallel_size in vllm_args.",
    r"Free memory on device": "Free that memory, or lower gpu_memory_utilization in vllm_args.",
    r"out of memory|lack of memory": "Choose a smaller model, or spread it over more GPUs with "
    "tensor_parallel_size in vllm_args.",
    r"unrecognized arguments|invalid choice": "Correct vllm_args for the installed vLLM.",
    r"greater than the derived max_model_len|Lower --max-model-len": "Lower max_model_len.",
    r"--engine-start-timeout": "If the log shows progress, raise --engine-start-timeout.",
    r"did not answer": "Start the server, or correct --model-url.",
}


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    fix = "Correct the model's settings as the error says."
    yield Check("model", _model, fix, DOWNLOAD_SECONDS, needs=BEFORE_A_START)
    seconds = setup.settings.inference.engine_start_timeout + ADMISSION_SECONDS
    for number in range(len(setup.model.replica_pool.replicas) if setup.model else 0):
        yield Check("replica", partial(_replica, number), READ_THE_LOG, seconds, str(number))
    yield Check("format", _format, "Correct the model's files or settings as the error says.", 600)


async def _model(setup: SetupUnderTest) -> str:
    settings = setup.private
    if hosted := setup_from_settings.hosted_model(settings.inference):
        setup.cleanup.push_async_callback(hosted.close)
        await hosted.chat({"messages": [{"role": "user", "content": "Say hello."}]})
        return f"The hosted model {hosted.name} answered."
    setup.require_tokens()
    if settings.cluster.ray and setup.starts_engines and not setup.cluster:
        raise NotApplicable("It needs ray to pass.")
    setup.gpu_memory_before_start = await setup.gpu_memory() if setup.starts_engines else {}
    is_borrowed = setup.uses_running_servers and not setup.options.disturb_servers
    model = setup_from_settings.model(
        settings, setup.cluster, admit=_admit_untouched if is_borrowed else replica_admission.admit
    )
    setup.cleanup.callback(_keep_logs, setup)
    setup.cleanup.push_async_callback(model.stop)
    await model.start()
    while not hasattr(model, "tokenizer_folder"):
        if model.error:
            raise GymError(model.error)
        await asyncio.sleep(POLL_SECONDS)
    setup.model = model
    return f"The tokenizer and the chat template loaded from {model.tokenizer_folder}."


async def _admit_untouched(
    weights: WeightsState, replica: Replica, backend: ServerClient, root: str
) -> None:
    """Admit a running server as it is. The service's own admission would resume a paused one."""
    assert weights.remote
    async with weights.lock:
        is_held = []
        for question in ("is_paused", "is_sleeping"):
            body = (await backend.server.send("GET", f"/{question}", timeout=LISTING_TIMEOUT)).body
            is_held.append(isinstance(body, dict) and body.get(question) is True)
        replica.mark_up(backend)
        weights.remote.roots[replica] = root
        weights.remote.accept(replica, None, original=True)
        replica.set_trouble(HELD_BY_A_TRAINER if any(is_held) else None)


def _keep_logs(setup: SetupUnderTest) -> None:
    if setup.options.keep_logs and (logs := setup.private.runtime.state_dir / "logs").is_dir():
        shutil.copytree(logs, setup.options.keep_logs, dirs_exist_ok=True)


async def _replica(number: int, setup: SetupUnderTest) -> str:
    model = setup.loaded_model()
    await setup.settled(replica := model.replica_pool.replicas[number])
    if replica.trouble == HELD_BY_A_TRAINER:
        raise NotApplicable(HELD_BY_A_TRAINER)
    if not replica.serving:
        why = str(replica.trouble if replica.up or replica.unanswered_since else model.error)
        fixes = (fix for error, fix in FIXES_BY_ERROR.items() if re.search(error, why))
        raise Broken(re.sub(r"Its log is .*", "Its log ends with:", why), next(fixes, READ_THE_LOG))
    await probe(replica.backend)
    return f"It samples, with a context of {replica.backend.max_model_len:,} tokens."


async def _tokenizer(setup: SetupUnderTest) -> Tokenizer:
    """Return the model's tokenizer, which is loaded alone if the engines had nowhere to start."""
    settings = setup.settings.inference
    if not (setup.starts_engines and settings.model and setup.failed.intersection(BEFORE_A_START)):
        return setup.loaded_model().replica_pool.tokenizer
    folder = await download(
        settings.model,
        TOKENIZER_FILES,
        scratch=setup.scratch,
        log=setup.scratch / "download.log",
        cache_dir=setup_from_settings.model_cache(setup.settings),
    )
    return await asyncio.to_thread(Tokenizer.load, folder, model_format=settings.model_format)


async def _format(setup: SetupUnderTest) -> str:
    tokenizer = await _tokenizer(setup)
    has_tools = any(env.tools or env.tools_vary for env, *_ in setup.started.values())
    try:
        require_readable(tokenizer, tools=has_tools)
    except BadRequest as error:
        raise Broken(str(error), "The page on model formats lists the built-in ones.") from None
    variables = setup.settings.sampling.rollout.chat_template_kwargs
    tokenizer.prompt([{"role": "user", "content": "Hello."}], chat_template_kwargs=variables)
    what = "thoughts and tool calls" if has_tools else "thoughts"
    return f"The format {format_of(tokenizer).name} reads the {what} that the template writes."
