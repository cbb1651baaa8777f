"""Samples from vLLM's `/v1/completions` with token ids, and calls its routes for weight updates."""

from __future__ import annotations

import functools
from typing import Any

from forkgym.engines import vllm_images, vllm_reply_parsing
from forkgym.engines.base_server_client import CONTROL_TIMEOUT, ServerClient
from forkgym.engines.http_connection import HttpReply, Parser
from forkgym.engines.placeholder_ban import placeholder_ban
from forkgym.engines.protocol import EngineError, ExpertRoutes, Generation, Sampling
from forkgym.engines.vllm_routed_experts import read_routed_experts
from forkgym.errors import GymError
from forkgym.tokens.routed_experts import RoutesError
from forkgym.tokens.tokenizer import vision_of
from forkgym.tokens.vision.image_tokens import ImagesUnsupported

LORA_HINT = (
    "For adapters, vLLM needs enable_lora in vllm_args, or if you start it yourself, --enable-lora "
    "and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
)


class VllmEngine(ServerClient):
    """The client of one vLLM server."""

    accepts_images = True
    generate_path = "/v1/completions"
    health_path = "/health"
    label_path = "/weight_info"
    control_hint = "To update its weights, start vLLM with VLLM_SERVER_DEV_MODE=1."

    async def pause(self) -> None:
        await self._control("/pause?mode=abort")

    async def resume(self) -> None:
        await self._control("/resume")

    async def clear_cache(self) -> None:
        await self._control("/reset_prefix_cache?reset_running_requests=true")
        if vision_of(self.tokenizer).family:
            await self._clear_image_cache()

    async def _clear_image_cache(self) -> None:
        """Drop the images' features, which the old weights of the vision encoder computed."""
        await self._control("/reset_encoder_cache")

    async def load_weights(self, path: str) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        await self._control("/collective_rpc", call)

    async def _load_adapter(self, name: str, path: str) -> None:
        adapter = {"lora_name": name, "lora_path": path}
        await self._control("/v1/load_lora_adapter", adapter, hint=LORA_HINT)

    async def _unload_adapter(self, name: str) -> None:
        path = "/v1/unload_lora_adapter"
        await self.server.send("POST", path, {"lora_name": name}, timeout=CONTROL_TIMEOUT)

    async def _require_exact_logprobs(self, sampling: Sampling) -> None:
        if self._exact is None:  # With top_k=1, the only candidate has a processed logprob of 0.
            self._exact = (await self.probe(top_k=1)).logprobs[0] > -1e-5
        if not self._exact:
            raise self._inexact_logprobs_error(
                "temperature, top_p and top_k",
                "Start it with --logprobs-mode processed_logprobs, or leave those three at 1, 1 "
                "and -1.",
            )

    def _body(self, prompt: object, sampling: Sampling, stream: bool) -> dict[str, Any]:
        optional = {
            "stream": stream or None,
            "return_tokens_as_token_ids": sampling.top_logprobs > 0 or None,
            "prompt_logprobs": sampling.top_logprobs if sampling.prompt_logprobs else None,
            "routed_experts_prompt_start": sampling.routes_from or None,
            "structured_outputs": sampling.grammar and {"structural_tag": sampling.grammar},
        }
        return {
            "model": self.adapter or self.model,
            "prompt": prompt,
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "seed": sampling.seed,
            "stop": sampling.stop,
            "stop_token_ids": sorted(self.tokenizer.end_of_turn_ids),
            # A server takes these two from the model's generation_config if they are left out.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "logprobs": sampling.top_logprobs,
            "return_token_ids": True,
            "skip_special_tokens": False,
            **placeholder_ban(self.tokenizer, sampling),
        } | {name: value for name, value in optional.items() if value is not None}

    def _parser(self, prompt_json: bytes, sampling: Sampling) -> Parser:
        return functools.partial(vllm_reply_parsing.parse, prompt_json, bool(sampling.top_logprobs))

    def _image_request(
        self, body: dict[str, Any], prompt: list[int], sampling: Sampling
    ) -> tuple[str, dict[str, Any]]:
        vision = vision_of(self.tokenizer)
        return vllm_images.PATH, vllm_images.request_body(body, prompt, sampling.images, vision)

    def _refusal(self, reply: HttpReply, prompt_length: int, sampling: Sampling) -> GymError:
        if sampling.images and reply.status in (403, 404, 405):
            return ImagesUnsupported(
                f"{self.server.label} {vllm_images.NO_ROUTE} It answered: {reply.message}"
            )
        return super()._refusal(reply, prompt_length, sampling)

    def _read(self, body: Any, prompt: list[int], sampling: Sampling, seen: int) -> Generation:
        if sampling.images:
            body = vllm_images.as_completion(body, prompt, self.server.label, first=not seen)
        return self._read_completion(body, prompt, sampling, seen)

    def _read_completion(
        self, body: Any, prompt: list[int], sampling: Sampling, seen: int
    ) -> Generation:
        label, choice = self.server.label, body["choices"][0]
        finish = choice["finish_reason"]
        if finish not in ("stop", "length", "abort", None):
            raise EngineError(f"{label} gave up on a reply (finish_reason {finish!r}).")
        if choice.get("prompt_token_ids") not in (None, prompt):
            raise self.changed_prompt_error()
        aborted = finish == "abort"
        lacks_experts = sampling.routes_from is not None and not choice.get("routed_experts")
        lacks_prompt_logprobs = sampling.prompt_logprobs and not choice.get("prompt_logprobs")
        if (aborted and (lacks_experts or lacks_prompt_logprobs)) or (
            (aborted or seen) and not choice["token_ids"]
        ):
            return Generation(token_ids=[], logprobs=[], finish_reason=None if aborted else finish)
        token_ids, logprobs = list(choice["token_ids"]), choice["logprobs"]
        top = given = None
        if sampling.top_logprobs:
            top = [
                {int(token.removeprefix("token_id:")): value for token, value in row.items()}
                for row in logprobs["top_logprobs"]
            ]
        if sampling.prompt_logprobs:
            given = [
                {int(token): entry["logprob"] for token, entry in row.items()}
                for row in choice["prompt_logprobs"][1:]
            ]
        return Generation(
            token_ids=token_ids,
            logprobs=list(logprobs["token_logprobs"]),
            finish_reason=None if aborted else finish,
            top_logprobs=top,
            prompt_logprobs=given,
            routes=self._routed_experts(
                choice, sampling.routes_from, len(prompt) + len(token_ids) - 1
            ),
        )

    def _routed_experts(
        self, choice: dict[str, Any], start: int | None, end: int
    ) -> ExpertRoutes | None:
        if start is None:
            return None
        if not choice.get("routed_experts"):
            raise RoutesError(
                f"{self.server.label} gave no routed experts. Serve a mixture of experts with "
                "--routed-experts, or start a vLLM of your own with --enable-return-routed-experts."
            )
        return read_routed_experts(choice["routed_experts"], start, end, self.server.label)
