"""A vLLM on loopback whose every token names the weights that sampled it."""

import asyncio
import base64
import io
import json
from pathlib import Path

import numpy as np
import tokenizers
from aiohttp import web
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

from forkgym.engines.scripted import CHATML

NAN_WEIGHTS = 66
"""The weights that say this token give it NaN as a logprob."""


class FakeVllm:
    """Weights in a folder called "7" only ever say token 7; the first ones say 100.

    Position `i` is routed to the experts `i` and that token. Requests stall at `stall_at` tokens,
    until they are aborted. `errors` are given first, one for each request. With `labels` it keeps a
    `weight_version`, as vLLM 0.32 does and 0.25 does not. A request for a path in `before` waits
    for that coroutine function first, once.

    Sleep follows vLLM 0.25 on a GPU. What would crash that, or let it crash, is listed in `misuse`.
    """

    def __init__(self, root, labels=False):
        self.root, self.port = str(root), 0
        self.labels, self.health, self.keeps_connections, self.before = labels, 200, True, {}
        self.key = self.stall_at = None
        self.keepalive, self.away = 5, False
        self.raw_logprobs, self.aborts = False, True
        self.errors, self.refused = [], {}
        self.requests, self.controls = [], []
        self.workers, self.bodies, self.answers, self.misuse = 1, {}, {}, []
        self.stalled = asyncio.Event()

    async def start(self):
        self.forget()
        app = web.Application()
        app.on_response_prepare.append(self._prepare)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, keepalive_timeout=self.keepalive
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def stop(self):
        await self._runner.cleanup()

    def forget(self):
        """A restart as it looks from behind a proxy, which keeps its connections open."""
        self.token, self.adapters, self.cache = 100, {}, {}
        self.label, self.asleep = "default", set()
        self._paused, self._resumed = asyncio.Event(), asyncio.Event()
        self._resumed.set()

    async def restart(self):
        await self.stop()
        await self.start()

    async def _prepare(self, request, response):
        if not self.keeps_connections:
            response.force_close()
            response.headers["Connection"] = "close"

    def _get(self, request):
        if (path := request.path) == "/health":
            self.health_connection = request.transport
            return web.json_response({}, status=self.health)
        if path == "/weight_info" and self.labels:
            return web.json_response({"weight_version": self.label})
        if path == "/is_sleeping":
            is_paused = not self._resumed.is_set()
            return web.json_response({"is_sleeping": bool(self.asleep) or is_paused})
        if path == "/is_paused":
            return web.json_response({"is_paused": not self._resumed.is_set()})
        if path == "/get_world_size":
            return web.json_response({"world_size": self.workers})
        entry = {"id": "policy", "root": self.root, "max_model_len": 4096}
        return web.json_response({"data": [entry]})

    async def _handle(self, request):
        if first := self.before.pop(request.path, None):
            await first()
        if self.away:
            return web.json_response({}, status=503)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.json() if request.can_read_body else None
        if request.method == "GET":
            return self._get(request)
        if request.path == "/v1/completions":
            return await self._complete(request, body)
        self.controls.append(request.path)
        if status := self.refused.pop(request.path, None):
            return web.json_response({"error": {"message": "No."}}, status=status)
        self.bodies[request.path] = body
        needs = {"/resume": {"weights", "kv_cache"}}
        needs |= dict.fromkeys(("/collective_rpc", "/update_weights"), frozenset({"weights"}))
        if self.asleep & needs.get(request.path, set()):
            self.misuse.append(request.path)
        match request.path:
            case "/pause":
                self._resumed.clear()
                self._paused.set()
                self.stall_at = None
            case "/resume":
                self._resume()
            case "/reset_prefix_cache":
                self.cache.clear()
            case "/collective_rpc":
                path = body["kwargs"]["weights_path"]
                self.token = 100 if path == self.root else int(Path(path).name)
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/sleep":
                self._sleep(int(request.query.get("level", 1)))
            case "/wake_up":
                self._wake(request.query.getall("tags", None))
            case "/update_weights":
                self.token = body["update_info"]
            case "/v1/load_lora_adapter":
                self.adapters[body["lora_name"]] = int(Path(body["lora_path"]).name)
            case "/v1/unload_lora_adapter":
                self.adapters.pop(body["lora_name"], None)
        return web.json_response(self.answers.get(request.path, {"query": request.query_string}))

    def _resume(self):
        self._paused = asyncio.Event()
        self._resumed.set()

    def _sleep(self, level):
        self._resumed.clear()
        if level and not self.asleep:
            self.asleep = {"weights", "kv_cache"}
            self.token = self.token if level == 1 else 0

    def _wake(self, tags):
        if tags is None and len(self.asleep) == 1:
            self.misuse.append("/wake_up")  # It maps the part that is awake a second time.
        if (parts := {*(tags or self.asleep)} - {"scheduling"}) <= self.asleep:
            self.asleep -= parts
        if not self.asleep:
            self._resume()

    async def _complete(self, request, body):
        self.requests.append(body)
        if self.errors:
            status, headers = self.errors.pop(0)
            return web.json_response(
                {"error": {"message": "Not now."}}, status=status, headers=headers
            )
        await self._resumed.wait()
        prompt, count, finish = body["prompt"], body["max_tokens"], "length"
        token = self.adapters.get(body["model"]) or self.cache.setdefault(prompt[0], self.token)
        stall_at, paused = self.stall_at, self._paused
        if stalls := stall_at is not None and stall_at < count:
            count, finish = stall_at, "abort"
        logprob = 0.0 if body["top_k"] == 1 and not self.raw_logprobs else -1.0
        if token == NAN_WEIGHTS:
            logprob = float("nan")

        def reply(count, finish, **more):
            logprobs = {"token_logprobs": [logprob] * count}
            choice = {"token_ids": [token] * count, "logprobs": logprobs, "finish_reason": finish}
            return {"choices": [choice | more]}

        if body.get("stream"):
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for _ in range(count):
                await response.write(f"data: {json.dumps(reply(1, None))}\n\n".encode())
        if stalls:
            self.stalled.set()
            await (paused if self.aborts else asyncio.Event()).wait()
        if body.get("stream"):
            await response.write(f"data: {json.dumps(reply(0, finish))}\n\n".encode())
            return response
        file = io.BytesIO()
        np.save(file, np.array([[[at, token]] for at in range(len(prompt) + count - 1)], np.uint8))
        routes = base64.b64encode(file.getvalue()).decode()
        return web.json_response(reply(count, finish, routed_experts=routes))


def save_weights(folder, shape=(2, 2), **config):
    folder.mkdir(exist_ok=True)
    save_file({"w": np.zeros(shape)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"hidden_size": 2} | config))
    return str(folder)


def save_adapter(folder):
    folder.mkdir()
    save_file({"w.lora_A.weight": np.zeros(2)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    return str(folder)


def save_model(folder):
    """Weights, with a token for each byte."""
    save_weights(folder)
    alphabet = {symbol: n for n, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder
