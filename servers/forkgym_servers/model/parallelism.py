"""Decides how vLLM splits one replica over its GPUs."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym.errors import GymError
from forkgym_servers.model.engine_commands import flag_name

TENSOR = "tensor-parallel-size"
SIZES = (
    *(TENSOR, "pipeline-parallel-size"),
    *("data-parallel-size", "prefill-context-parallel-size"),
)
# With any of these, an engine's sizes or some of its GPUs are elsewhere than we can see.
ELSEWHERE = ("config", "nnodes", "data-parallel-size-local")
# vLLM cuts each of these dimensions of a model into equal parts.
SPLIT_DIMENSIONS = (
    *("num_attention_heads", "linear_num_key_heads"),
    *("intermediate_size", "moe_intermediate_size"),
)


def gpus_used(vllm_args: Mapping[str, Any]) -> int:
    """Return how many GPUs an engine with these arguments takes.

    >>> gpus_used({"tensor_parallel_size": 2, "--data-parallel-size": "3", "dtype": "half"})
    6
    """
    sizes = {name: size for name, size in vllm_args.items() if flag_name(name) in SIZES}
    for name, size in sizes.items():
        if size is not None and not (str(size).isdecimal() and int(size)):
            raise GymError(f"{name} in vllm_args must be a whole number above 0, and is {size!r}.")
    return math.prod(int(size or 1) for size in sizes.values())


def has_own_layout(vllm_args: Mapping[str, Any]) -> bool:
    """Return whether the arguments leave it to vLLM which GPUs an engine takes, and how many.

    >>> [has_own_layout(args) for args in ({"nnodes": 2}, {"data_parallel_backend": "ray"}, {})]
    [True, True, False]
    """
    return any(
        flag_name(name) in ELSEWHERE or (name.endswith("backend") and value == "ray")
        for name, value in vllm_args.items()
    )


def spread_over(gpus: int, vllm_args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Add the largest tensor parallelism that fits in `gpus` and that the model in `folder` allows.

    The user's own `tensor_parallel_size` is kept, and other kinds of parallelism are served first.
    """
    room = gpus // gpus_used(vllm_args)
    # vLLM accepts an abbreviated flag, such as --tensor-parallel.
    is_given = any(TENSOR.startswith(flag_name(name)) for name in vllm_args)
    if room < 2 or is_given or has_own_layout(vllm_args):
        return dict(vllm_args)
    config = _text_config(folder)
    return {**vllm_args, TENSOR: max(n for n in range(1, room + 1) if _can_split(config, n))}


def _can_split(config: Mapping[str, Any], parts: int) -> bool:
    sizes = [size for name in SPLIT_DIMENSIONS if isinstance(size := config.get(name), int)]
    # With fewer key-value heads than GPUs, vLLM gives each head to the same number of GPUs.
    shared = config.get("num_key_value_heads") or parts
    return not any(size % parts for size in sizes) and not (shared % parts and parts % shared)


def _text_config(folder: Path) -> dict[str, Any]:
    """Return the language model's config, or nothing if it is unreadable, which vLLM reports."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return dict(config.get("text_config") or config)
    except (OSError, ValueError, AttributeError):
        return {}
