"""Checks that each kind of GPU kernel that the engine uses can be built and run."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym_servers.doctor import gpus
from forkgym_servers.doctor.child_process import last_words, run_program
from forkgym_servers.doctor.protocol import Check, warning
from forkgym_servers.doctor.setup_under_test import SetupUnderTest
from forkgym_servers.model import engine_commands, hardware

NAMES = ("kernels",)

PROGRAM = Path(__file__).with_name("kernels_program.py")
REINSTALL = "In a checkout of forkgym and a new virtual environment, run pip install '.[vllm]'."
FIXES = {
    "torch": "Install a torch that was built for this GPU. Blackwell needs CUDA 12.8 or newer.",
    "vllm": f"vLLM's kernels must be built for the installed torch and this GPU. {REINSTALL}",
    "triton": "Triton compiles a launcher in C. Install gcc and Python's headers, which Debian "
    "has in gcc and python3-dev, and let it write to ~/.triton.",
    "flashinfer": "FlashInfer needs compiled kernels. Run `vllm download-kernels` (on vLLM 0.25, "
    "install flashinfer-jit-cache), or put the CUDA toolkit's nvcc on PATH so that it can compile "
    "them. On Blackwell GPUs, vLLM's attention uses FlashInfer by default.",
}


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("kernels", _kernels, "Check that `nvidia-smi` answers.", 900, needs=("driver",))


async def _kernels(setup: SetupUnderTest) -> str:
    gpus.require_gpus(setup)
    if not gpus.torch_cuda():
        raise NotApplicable("It needs a torch with CUDA.")
    settings = setup.settings.inference
    is_vllm = settings.engine != "transformers" and hardware.installed("vllm")
    parts = [*FIXES] if is_vllm else ["torch"]
    variables = engine_commands.engine_environment(
        "vllm" if is_vllm else "transformers", [], gpu=True
    )
    code, output = await run_program([sys.executable, "-P", "-u", str(PROGRAM), *parts], variables)
    said = dict(re.findall(r"^KERNELS (\w+): (.*)$", output, re.MULTILINE))
    if said.get("torch") == "busy":
        raise NotApplicable("Another program needs the memory of every GPU.")
    if unfinished := [part for part in parts if part not in said]:
        said[unfinished[0]] = last_words(code, output)
    if not (faults := {part: what for part, what in said.items() if what != "ok"}):
        return f"Kernels of {', '.join(parts)} ran, and gave the right results."
    spellings = ("attention_backend", "attention_config", "attention_config.backend")
    backend = str([gpus.vllm_argument(settings, name) for name in spellings]).upper()
    is_optional = [*faults] == ["flashinfer"] and not re.search(r"\bFLASHINFER", backend)
    raise (warning if is_optional else Broken)(
        "\n".join(f"{part}: {what}" for part, what in faults.items()),
        FIXES["torch"] if "torch" in faults else " ".join(FIXES[part] for part in faults),
    )
