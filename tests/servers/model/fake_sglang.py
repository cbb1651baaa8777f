"""An SGLang on loopback, after the source of 1.0.1, whose every token names its weights."""

from pathlib import Path

from aiohttp import web
from tests.servers.model.fake_vllm import FakeVllm

CONTEXT = 4096


class FakeSglang(FakeVllm):
    """Weights in a folder called "7" only ever say token 7; the first ones say 100.

    As SGLang does, it takes the path of each checkpoint as its name, and reports what it was
    started with only at /server_info. After a pause, its scheduler is busy until someone waits.
    """

    def __init__(self, root, alias=None, kv_tokens=CONTEXT):
        super().__init__(root)
        self.alias, self.longest = alias, min(CONTEXT, kv_tokens)

    def forget(self):
        super().forget()
        self.name, self.path, self.busy = self.alias or self.root, self.root, False

    def pause(self):
        self._resumed.clear()
        self.busy = True

    def load(self, path):
        self.token = 100 if path == self.root else int(Path(path).name)
        self.name = self.path = path

    async def _handle(self, request):
        if first := self.before.pop(request.path, None):
            await first()
        if status := self.refused.pop(request.path, 503 * self.away):
            return web.json_response({"success": False, "message": "No."}, status=status)
        if request.method == "GET":
            reply = self._read(request.path)
            return web.json_response(reply or {"detail": "Not Found"}, status=200 if reply else 404)
        body = await request.json() if request.can_read_body else None
        if request.path == "/generate":
            return await self._generate(body)
        succeeded = self._control(request, body)
        return web.json_response({"success": succeeded}, status=200 if succeeded else 400)

    def _read(self, path):
        started = {"model_path": self.root, "served_model_name": self.alias or self.root}
        now = {"model_path": self.path, "served_model_name": self.name}
        card = {"id": self.name, "root": self.name, "max_model_len": CONTEXT}
        return {
            "/v1/models": {"data": [card, *({"id": name} for name in self.adapters)]},
            "/model_info": now | {"weight_version": self.label},
            "/server_info": started | {"max_req_input_len": self.longest - 6},
        }.get(path)

    def _control(self, request, body):
        match request.path:
            case "/pause_generation":
                self.pause()
            case "/continue_generation":
                self._resumed.set()
            case "/flush_cache":
                return self._flush(waits=float(request.query.get("timeout", 0)) > 0)
            case "/update_weights_from_disk":
                if body.get("flush_cache", True) and not self._flush(waits=False):
                    return False
                self.load(body["model_path"])
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/load_lora_adapter":
                self.adapters[body["lora_name"]] = int(Path(body["lora_path"]).name)
            case "/unload_lora_adapter":
                return self.adapters.pop(body["lora_name"], None) is not None
            case _:
                raise web.HTTPNotFound
        return True

    def _flush(self, waits):
        self.busy &= not waits
        if not self.busy:
            self.cache.clear()
        return not self.busy

    async def _generate(self, body):
        await self._resumed.wait()
        prompt, count = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        if len(prompt) + count > self.longest:
            message = f"This model's maximum context length is {self.longest} tokens."
            return web.json_response({"error": {"message": message}}, status=400)
        token = self.adapters.get(body["lora_path"]) or self.cache.setdefault(prompt[0], self.token)
        meta = {
            "finish_reason": {"type": "length"},
            "prompt_tokens": len(prompt),
            "completion_tokens": count,
            "output_token_logprobs": [[-1.0, token, None]] * count,
        }
        return web.json_response({"meta_info": meta})
