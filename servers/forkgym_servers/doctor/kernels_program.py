"""Runs small kernels on the GPUs, and compares each result with plain torch on the CPU.

This is a program of its own, since a bad kernel can kill its process. It prints one line for each
part that its arguments name.
"""

import importlib
import sys
from typing import Any

# Creating a context on a GPU that is nearly full could make another program run out of memory.
LEAST_FREE_MIB = 2048


def assert_close(found: Any, expected: Any) -> None:
    if not (error := (found.float().cpu() - expected).abs().max().item()) < 0.1:
        raise ValueError(f"A result on {found.device} is wrong by {error:.3g}.")


def torch_kernels(torch: Any, devices: list[str]) -> None:
    left, right = torch.randn(2, 128, 128) / 4
    for device in devices:
        assert_close(left.to(device).half() @ right.to(device).half(), left @ right)


def vllm_kernels(torch: Any, devices: list[str]) -> None:
    operations = importlib.import_module("vllm._custom_ops")
    rows = torch.randn(4, 128)
    given = rows.to(devices[0]).half()
    found = torch.empty_like(given)
    operations.rms_norm(found, given, torch.ones_like(given[0]), 1e-6)
    assert_close(found, rows / rows.square().mean(-1, keepdim=True).sqrt())


def triton_kernels(torch: Any, devices: list[str]) -> None:
    """Compile a kernel as vLLM does, through torch.compile, which writes Triton."""
    rows = torch.randn(4, 128)
    compiled = torch.compile(lambda given: given.sin() + given, fullgraph=True)
    assert_close(compiled(rows.to(devices[0])), rows.sin() + rows)


def flashinfer_kernels(torch: Any, devices: list[str]) -> None:
    """Run the sampling kernel, which compiles in less time than one for attention."""
    if not importlib.import_module("vllm.utils.flashinfer").has_flashinfer():
        raise ImportError("vLLM has turned it off, since it is not installed or has no kernels.")
    sampling = importlib.import_module("flashinfer.sampling")
    found = sampling.sampling_from_probs(torch.eye(128).to(devices[0]))
    assert_close(found, torch.arange(128))


def roomy_devices(torch: Any) -> list[str]:
    """Return the GPUs that have free memory. NVML tells that without creating a context."""
    numbers = range(torch.cuda.device_count())
    if not numbers:
        torch.cuda.init()  # This raises the reason.

    def is_roomy(number: int) -> bool:
        try:
            used = torch.cuda.device_memory_used(number)
        except Exception:  # NVML's Python package is optional.
            return True
        total = torch.cuda.get_device_properties(number).total_memory
        return bool(total - used > LEAST_FREE_MIB << 20)

    return [f"cuda:{number}" for number in numbers if is_roomy(number)]


def main(*parts: str) -> None:
    for part in parts:
        try:
            torch = importlib.import_module("torch")
            if devices := roomy_devices(torch):
                torch.cuda.set_device(devices[0])
                KERNELS[part](torch, devices)
            outcome = "ok" if devices else "busy"
        except Exception as error:
            outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        print(f"\nKERNELS {part}: {outcome}")


KERNELS = {
    "torch": torch_kernels,
    "vllm": vllm_kernels,
    "triton": triton_kernels,
    "flashinfer": flashinfer_kernels,
}

if __name__ == "__main__":
    main(*sys.argv[1:])
