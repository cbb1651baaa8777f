"""A teacher's logprobs beside a recomputation with stock transformers.

See docs/reference/benchmarks.md.

SmolLM2-135M-Instruct plays `game` for up to three turns at temperature 0.7, in the transformers
engine. SmolLM2-360M-Instruct teaches, in turn from the transformers engine and from the CPU build
of vLLM that the tests install. Stock transformers then reads each sequence in one pass, with no
cache. Everything runs in float32.
"""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx
from tests import venvs
from tests.servers.model.reference import SMOL, forced_logprobs
from tests.support import eventually, free_port, served

from forkgym.client import Client
from forkgym.tokens.model_files import model_folder
from forkgym_servers.model import engine_commands
from forkgym_servers.model.download import MODEL_FILES

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONTEXT = 1024
RUN = {"temperature": 0.7, "max_turns": 3, "max_tokens": 16}


@contextlib.contextmanager
def running_vllm() -> Iterator[str]:
    """Run the teacher in vLLM as a user would, with its own defaults for logprobs and the cache."""
    port, arguments = free_port(), engine_commands.VLLM_CPU_ARGUMENTS
    command = [
        str(venvs.vllm() / "bin/python"),
        "-m",
        "vllm.entrypoints.launchers.api_server.entry",
    ]
    command += ["--model", str(model_folder(TEACHER, MODEL_FILES)), "--host", "127.0.0.1"]
    command += ["--port", str(port), "--max-model-len", str(CONTEXT)]
    command += engine_commands._to_argv(arguments)
    variables = engine_commands.engine_environment("vllm", command, gpu=False)
    del variables["VLLM_SERVER_DEV_MODE"]
    url = f"http://127.0.0.1:{port}"

    def is_ready() -> bool:
        assert process.poll() is None, Path(log.name).read_text()[-4000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success
        return False

    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, process_group=0)
        try:
            eventually(is_ready, seconds=900)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.wait()


def sample(engine: str, **settings: Any) -> list[Any]:
    """Return the rollouts of a run whose teacher runs in `engine`."""
    with contextlib.ExitStack() as stack:
        teacher = {"model": TEACHER, "engine": engine, "max_model_len": CONTEXT}
        if engine == "vllm":
            teacher = {"url": stack.enter_context(running_vllm())}
        flags = ["--engine", "transformers", "--model", SMOL, "--max-model-len", str(CONTEXT)]
        flags += ["--second-models", json.dumps({"large": teacher})]
        service = stack.enter_context(served("game", *flags))
        gym = stack.enter_context(Client(service.url))
        run = gym.start_run("game", teacher="large", **RUN | settings)
        groups = list(run.groups())
        assert not run.status()["dropped"], service.output()
        return [rollout for group in groups for rollout in group["rollouts"]]


def differences(rollouts: list[Any], field: str = "teacher_logprobs") -> list[float]:
    """Return how far `field` is from the teacher's recomputed logprob, for each sampled token."""
    found = []
    for sequence in (each for rollout in rollouts for each in rollout["sequences"]):
        places = [at for at, trained in enumerate(sequence["loss_mask"]) if trained]
        expected = forced_logprobs(TEACHER, sequence["token_ids"], places)
        found += [abs(sequence[field][at] - e) for at, e in zip(places, expected, strict=True)]
    return found


def main() -> None:
    for engine in ("transformers", "vllm"):
        rollouts = sample(engine, limit=3, group_size=4)
        gaps, of_student = differences(rollouts), differences(rollouts, "logprobs")
        print(
            f"{engine}: {len(gaps)} tokens in {sum(len(r['turns']) for r in rollouts)} turns, mean "
            f"difference {fmean(gaps):.1e}, largest {max(gaps):.1e}. The student's own logprobs "
            f"differ by {fmean(of_student):.2f} on average.",
            flush=True,
        )


if __name__ == "__main__":
    main()
