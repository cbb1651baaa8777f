"""A vLLM, GPUs and a torch for the checks of `gym doctor`. Each can be broken in chosen ways."""

import os
from pathlib import Path

import numpy as np
from aiohttp import web
from safetensors.numpy import load_file, save_file
from tests.servers.model.fake_vllm import FakeVllm, save_model

CONTEXT = 4096


def save_sharded_model(folder):
    """The last norm is in the second of three files."""
    save_model(folder)
    (folder / "model.safetensors").unlink()
    ones = np.ones(4, np.float16)
    save_file({"model.layers.0.norm.weight": ones, "embed": ones}, folder / "1.safetensors")
    save_file({"model.norm.weight": ones, "visual.norm.weight": ones}, folder / "2.safetensors")
    save_file({"model.layers.10.norm.weight": ones}, folder / "3.safetensors")
    return folder


class Engine(FakeVllm):
    """Its logprobs depend on the last norm of the weights that it has really read."""

    def __init__(self, root, gpu=None):
        super().__init__(root)
        self.faults, self.gpu, self.loaded = set(), gpu, []
        self.logprob, self.in_flight, self.is_paused = -1.0, 0, False
        self.early_norm, self.prefixes = 1.0, {}

    def _get(self, request):
        if request.path == "/is_paused" and self.is_paused:
            return web.json_response({"is_paused": True})
        return super()._get(request)

    async def _handle(self, request):
        if request.path == "/collective_rpc":
            self._load(Path((await request.json())["kwargs"]["weights_path"]))
            self.controls.append(request.path)
            return web.json_response({})
        reply = await super()._handle(request)
        if request.path == "/reset_prefix_cache" and "keeps its cache" not in self.faults:
            self.prefixes.clear()
        if self.gpu and request.path == "/sleep" and "keeps memory" not in self.faults:
            self.gpu.set(used=1000)
        if request.path == "/wake_up" and "wakes changed" in self.faults:
            self.logprob -= 0.5
        return reply

    def _load(self, folder):
        self.loaded.append({file.name: file.is_symlink() for file in folder.glob("*.safetensors")})
        is_original = str(folder) == self.root
        if ("stays changed" if is_original else "ignores weights") not in self.faults:
            norm = load_file(folder / "2.safetensors")["model.norm.weight"]
            self.logprob = -float(abs(norm).mean())
            self.early_norm = load_file(folder / "1.safetensors")["model.layers.0.norm.weight"][0]

    async def _complete(self, request, body):
        prompt = body["prompt"]
        limit = CONTEXT // 2 if "short context" in self.faults else CONTEXT
        if len(prompt) >= limit and "truncates" not in self.faults:
            message = f"This model's maximum context length is {limit} tokens."
            if "hides errors" in self.faults:
                message = "Internal Server Error"
            return web.json_response({"error": {"message": message}}, status=400)
        if "overloads" in self.faults and self.in_flight >= 4:
            return web.json_response({"error": {"message": "CUDA out of memory"}}, status=500)
        self.in_flight += 1
        try:
            await self._resumed.wait()
            await self.work()
        finally:
            self.in_flight -= 1
        count = body["max_tokens"]
        logprob = 0.0 if body["top_k"] == 1 and not self.raw_logprobs else self.logprob
        if len(prompt) > 16:  # Like vLLM, it caches only whole blocks.
            cached = self.prefixes.setdefault(tuple(prompt[:16]), self.early_norm)
            logprob -= float(cached != self.early_norm)
        choice = {"token_ids": [100] * count, "logprobs": {"token_logprobs": [logprob] * count}}
        if body.get("prompt_logprobs") is not None:
            error = 0.7 * ("rescores badly" in self.faults) + 0.1 * ("is noisy" in self.faults)
            rows = [{str(token): {"logprob": self.logprob - error}} for token in prompt[1:]]
            choice["prompt_logprobs"] = [None, *rows]
        return web.json_response({"choices": [choice | {"finish_reason": "length"}]})

    async def work(self):
        """A test replaces this to make a request take time."""


class NvidiaSmi:
    """An `nvidia-smi` on PATH, whose GPUs are all alike."""

    def __init__(self, folder, monkeypatch):
        folder.mkdir()
        self._program = folder / "nvidia-smi"
        self._values = {"count": 1, "used": 0, "errors": 0, "cuda": "13.0", "first": ""}
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        self.set()

    def set(self, **values):
        """`first` is a shell command that runs before anything is printed."""
        count, used, errors, cuda, first = (self._values | values).values()
        self._values |= values
        rows = [f"{n}, GPU-{n}abc, NVIDIA B200, 183359, {used}, {errors}" for n in range(count)]
        table = "\n".join(rows)
        self._program.write_text(
            f'#!/bin/sh\n{first}\ncase "$1" in\n'
            "--query-gpu=driver_version) echo 580.65.06;;\n"
            f"--query-gpu=*) echo '{table}';;\n"
            f"*) echo '| Driver Version: 580.65.06  CUDA Version: {cuda} |';;\n"
            "esac\n"
        )
        self._program.chmod(0o755)


# This stands for torch, vLLM and FlashInfer. FAULT names the call that fails, and how.
LIBRARIES = """
import os, sys
NAME, _, EFFECT = os.environ.get("FAULT", "").partition(": ")
ANSWERS = {"device_count": 1, "device_memory_used": 0, "item": 0.0, "has_flashinfer": True}

class Anything:
    total_memory = 80 << 30
    def __getattr__(self, name):
        if name == NAME:
            return lambda *_, **__: eval(EFFECT)
        return (lambda *_: ANSWERS[name]) if name in ANSWERS else self
    def __call__(self, *_, **__): return self
    def __iter__(self): return iter([self, self])
    def __format__(self, _): return "cuda:0"
    __matmul__ = __sub__ = __add__ = __truediv__ = __getitem__ = __call__

def fail(message):
    raise RuntimeError(message)

for module in "torch", "vllm._custom_ops", "vllm.utils.flashinfer", "flashinfer.sampling":
    sys.modules[module] = Anything()
"""
