"""Checks the logprobs of sampled tokens against the engine's own rescoring, and transformers'."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym.client.logprob_check import mask_logprob_errors
from forkgym.engines.base_server_client import ServerClient
from forkgym.engines.protocol import Sampling
from forkgym.episodes.free_memory import free_megabytes
from forkgym.errors import BadRequest
from forkgym_servers.doctor.altered_checkpoint import weight_bytes
from forkgym_servers.doctor.child_process import last_words, run_program
from forkgym_servers.doctor.protocol import Check, warning
from forkgym_servers.doctor.setup_under_test import SetupUnderTest
from forkgym_servers.model import engine_commands, hardware

NAMES = ("logprobs", "transformers")

PROGRAM = Path(__file__).with_name("transformers_program.py")
PROMPT = "Once upon a time, in a town by the sea, there lived"
TOKENS = 64
# An error is the mean ratio between a token's two probabilities, so 1 is exact.
NOTABLE_ERROR, GRAVE_ERROR = 1.05, 1.3
LARGEST_MODEL_BYTES, LARGEST_IN_FLOAT32 = 70 * 10**9, 4 * 10**9
ENGINE_FAULT = "Correct what the error names, or try another version of the engine."
NUMERICS = (
    "Turn off any quantization of the weights or the KV cache, and speculative decoding. If it "
    "remains, try another attention backend or another version of the engine."
)


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("logprobs", _against_rescoring, ENGINE_FAULT, 600)
    yield Check("transformers", _against_transformers, ENGINE_FAULT, 900)


async def _against_rescoring(setup: SetupUnderTest) -> str:
    """Have the next replica score each replica's sample as a prompt, in one pass with no cache."""
    _, replicas = await setup.serving()
    numbers, errors = [*replicas], {}
    for number, judge in zip(numbers, [*numbers[1:], numbers[0]], strict=True):
        await _check_sampling_values(replicas[number].backend, setup)
        token_ids, sampled = await sample(replicas[number].backend, 1.0)
        rescored = await rescore(replicas[judge].backend, token_ids, len(sampled))
        who = "its own rescoring" if judge == number else f"replica {judge}"
        errors[f"Replica {number} and {who}"] = _error(sampled, rescored)
    other_weights = "Give every server the same weights. " if len(numbers) > 1 else ""
    return _verdict(errors, other_weights * setup.uses_running_servers + NUMERICS)


async def _check_sampling_values(backend: ServerClient, setup: SetupUnderTest) -> None:
    """Sample as a run would. The client refuses if the logprobs would ignore these values."""
    values = setup.settings.sampling.rollout.model_dump(include={"temperature", "top_p", "top_k"})
    try:
        await backend.generate(backend.tokenizer.encode(PROMPT), Sampling(max_tokens=1, **values))
    except BadRequest as error:
        raise Broken(
            str(error), "Change the server or the sampling values, as that says."
        ) from None


async def _against_transformers(setup: SetupUnderTest) -> str:
    model, replicas = await setup.serving()
    dtype = _affordable_dtype(folder := (await model.weights()).folder)
    number, replica = next(iter(replicas.items()))
    # A running server may ignore the temperature, which the other check reports if it matters.
    temperature = 1.0 if setup.uses_running_servers else setup.settings.sampling.rollout.temperature
    token_ids, sampled = await sample(replica.backend, temperature := temperature or 1.0)
    job = json.dumps([str(folder), dtype, token_ids, len(sampled), temperature])
    variables = os.environ | engine_commands.NO_TELEMETRY
    variables |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    code, output = await run_program([sys.executable, "-P", str(PROGRAM), job], variables)
    if code or "LOGPROBS " not in output:
        raise NotApplicable(f"transformers cannot run this model: {last_words(code, output)}")
    recomputed = json.loads(output.rpartition("LOGPROBS ")[2].partition("\n")[0])
    errors = {f"Replica {number} and transformers on the CPU": _error(sampled, recomputed)}
    try:
        return _verdict(errors, f"The engine must hold the weights in {folder}. {NUMERICS}")
    except Broken as fault:
        # A trainer may have given a running server newer weights.
        fault.only_warns |= setup.uses_running_servers and not setup.options.disturb_servers
        raise


def _affordable_dtype(folder: Path) -> str:
    if not (hardware.installed("torch") and hardware.installed("transformers")):
        raise NotApplicable("It needs torch and transformers on this machine.")
    if not (size := weight_bytes(folder)):
        raise NotApplicable("The model's weights are not on this machine.")
    free = free_megabytes() << 20
    if size > min(LARGEST_MODEL_BYTES, free / 2):
        raise NotApplicable(f"{size / 1e9:.0f} GB of weights are too many to run on this CPU.")
    return "float32" if size < min(LARGEST_IN_FLOAT32, free / 5) else "auto"


async def rescore(backend: ServerClient, token_ids: list[int], count: int) -> list[float]:
    """Return the logprobs of a prompt's last tokens. An engine computes them without its cache."""
    scoring = Sampling(max_tokens=1, prompt_logprobs=True)
    rows = (await backend.generate(token_ids, scoring)).prompt_logprobs or []
    return [row[token] for row, token in zip(rows[-count:], token_ids[-count:], strict=True)]


async def sample(
    backend: ServerClient, temperature: float, prompt: list[int] | None = None
) -> tuple[list[int], list[float]]:
    """Return a prompt with its reply, and the logprobs of the reply. It is the longest of a few."""
    prompt = prompt or backend.tokenizer.framed(backend.tokenizer.encode(PROMPT))
    prompt, replies = prompt[: max(backend.max_model_len // 2, 1)], []
    count = max(min(TOKENS, backend.max_model_len - len(prompt) - 1), 1)
    for seed in range(4):
        sampling = Sampling(max_tokens=count, temperature=temperature, seed=seed)
        replies.append(await backend.generate(prompt, sampling))
        if len(replies[-1].token_ids) > count // 2:
            break
    reply = max(replies, key=lambda each: len(each.token_ids))
    return [*prompt, *reply.token_ids], reply.logprobs


def _error(sampled: Sequence[float], recomputed: Sequence[float]) -> float:
    return float(mask_logprob_errors([sampled], [recomputed], [[1] * len(sampled)])[1][0])


def _verdict(errors: dict[str, float], fix: str) -> str:
    def told(who: str) -> str:
        return f"{who} give probabilities that differ by a mean factor of {errors[who]:.4f}."

    if notable := [who for who, error in errors.items() if not error <= NOTABLE_ERROR]:
        is_mild = all(error <= GRAVE_ERROR for error in errors.values())
        raise (warning if is_mild else Broken)("\n".join(map(told, notable)), fix)
    return told(max(errors, key=errors.__getitem__))
