"""Builds the command line and environment variables of an engine's process."""

import itertools
import json
import os
import re
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib import util
from pathlib import Path
from typing import Any

from forkgym.errors import GymError

# -P keeps a user's own torch.py or vllm/ in the working directory from being imported.
PYTHON = (sys.executable, "-P", "-u", "-m")

NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
# Without these, vLLM finds its own address by connecting a socket to a public one.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# Environments share the cores, and threads that spin while they wait would starve each other.
CPU_ENVIRONMENT = {
    "OMP_NUM_THREADS": str(min(max(len(os.sched_getaffinity(0)) // 2, 1), 16)),
    "OMP_WAIT_POLICY": "PASSIVE",
}
VLLM_CPU_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
# Without this, /sleep succeeds and frees no memory. A CPU build refuses it.
VLLM_GPU_ARGUMENTS = {"enable-sleep-mode": True}
VLLM_CPU_ARGUMENTS = {
    "dtype": "float32",
    "enforce-eager": True,
    # A seeded request whose prompt is read in chunks kills vLLM 0.32 on a CPU, with
    # "CPU Generator does not use offset".
    "enable-chunked-prefill": False,
    "max-num-seqs": 16,
    "block-size": 32,
    "kv-cache-memory-bytes": 2 << 30,
    # On a CPU, this is the share of RAM that must be free at startup.
    "gpu-memory-utilization": 0.1,
}
RESERVED = {
    "model": "Set model instead.",
    "served-model-name": "It is the value of model.",
    "max-model-len": "Set max_model_len instead.",
    "logprobs-mode": "Training needs the logprobs of the distribution that was sampled from.",
    **dict.fromkeys(("host", "port", "uds", "api-key"), "vLLM listens on a private socket."),
}


def check_vllm_args(vllm_args: Mapping[str, Any]) -> None:
    """Refuse vLLM arguments that forkgym must set itself."""
    for name in vllm_args:
        if reason := RESERVED.get(flag_name(name)):
            raise GymError(f"Remove {name} from vllm_args. {reason}")


def engine_command(
    engine: str,
    *,
    gpu: bool,
    folder: Path,
    name: str,
    socket: Path,
    max_model_len: int | None,
    vllm_args: Mapping[str, Any],
    routed_experts: bool = False,
) -> list[str]:
    arguments: dict[str, Any] = {
        "model": folder,
        "served-model-name": name,
        "uds": socket,
        "max-model-len": max_model_len,
        "enable-return-routed-experts": routed_experts or None,
    }
    if engine == "transformers":
        return [*PYTHON, "forkgym_servers.model.transformers_engine.server", *_to_argv(arguments)]
    arguments |= {"logprobs-mode": "processed_logprobs", "generation-config": "vllm"}
    arguments |= {"disable-uvicorn-access-log": True}
    arguments |= VLLM_GPU_ARGUMENTS if gpu else VLLM_CPU_ARGUMENTS
    if (folder / "preprocessor_config.json").exists() or (
        folder / "processor_config.json"
    ).exists():
        arguments["enable-scale-out"] = _has_scale_out_flag() or None  # Its route takes images.
    arguments |= {flag_name(key): value for key, value in vllm_args.items()}
    return [*PYTHON, _vllm_entry(), *_to_argv(arguments)]


def engine_environment(engine: str, command: Sequence[str], *, gpu: bool) -> dict[str, str]:
    """Return the engine's environment variables.

    The user's variables override our defaults, but cannot turn telemetry or downloads on.
    """
    defaults = dict(LOOPBACK)
    if not gpu:
        defaults |= CPU_ENVIRONMENT | (VLLM_CPU_ENVIRONMENT if engine == "vllm" else {})
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    # This enables the routes for weight updates, which only our private socket exposes.
    updates = {"VLLM_SERVER_DEV_MODE": "1"}
    if "--enable-lora" in command:
        updates["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if _receives_by_ipc(command):
        # The handles come as a pickle, which weights/ipc_pickle_check.py checks on its way in.
        defaults["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    # FlashInfer compiles kernels with the `ninja` on PATH, and vLLM's is in our own environment.
    path = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    inherited["PATH"] = os.pathsep.join(dict.fromkeys(path))
    return defaults | inherited | updates | NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"}


def _receives_by_ipc(command: Sequence[str]) -> bool:
    """Return whether the transfer backend is `ipc`, given as JSON or as `...config.backend`."""
    return any(
        flag.startswith("--weight-transfer-config") and re.search(r'^ipc$|"ipc"', value)
        for flag, value in itertools.pairwise(command)
    )


def _vllm_entry() -> str:
    """Return the module of vLLM's server.

    The module moved after 0.25, and `vllm serve` fails on some CPU builds.
    """
    if _vllm_launchers():
        return "vllm.entrypoints.launchers.api_server.entry"
    return "vllm.entrypoints.openai.api_server"


def _has_scale_out_flag() -> bool:
    """Return whether vLLM knows --enable-scale-out. An older one would refuse to start with it."""
    # The flags are in launchers/ in 0.32, and in common/ in 0.36.
    sources = folder.parent.glob("*/cli_args.py") if (folder := _vllm_launchers()) else ()
    return any(b"enable_scale_out" in source.read_bytes() for source in sources)


def _vllm_launchers() -> Path | None:
    spec = util.find_spec("vllm")
    folder = (
        Path(spec.origin).with_name("entrypoints") / "launchers" if spec and spec.origin else None
    )
    return folder if folder and folder.is_dir() else None


def flag_name(name: str) -> str:
    """Return the one spelling of an argument's name, as in `max-num-seqs`."""
    return name.lstrip("-").replace("_", "-")


def _to_argv(arguments: Mapping[str, Any]) -> list[str]:
    """Turn a mapping of flags into command-line arguments.

    >>> _to_argv({"a": True, "b": False, "c": None, "d": 2, "e": [1, 2], "f": {"g": 1}})
    ['--a', '--no-b', '--d', '2', '--e', '1', '2', '--f', '{"g": 1}']
    """
    words = []
    for flag, value in arguments.items():
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            words.append(f"--{flag}")
            words += [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
    return words
