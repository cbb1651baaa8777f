"""Samples from SGLang's `/generate` with token ids, and calls its routes for updating weights."""

from __future__ import annotations

from typing import Any

from forkgym.engines.base_server_client import CONTROL_TIMEOUT, ServerClient
from forkgym.engines.http_connection import (
    LISTING_TIMEOUT,
    Connection,
    HttpReply,
    ServedModel,
    TransientError,
)
from forkgym.engines.placeholder_ban import placeholder_ban
from forkgym.engines.protocol import Generation, Sampling
from forkgym.errors import BadRequest, GymError

# SGLang's longest prompt is this many tokens shorter than its longest request.
PROMPT_MARGIN = 6
# A pause returns just before the aborted requests leave the scheduler, which a flush must wait for.
FLUSH_SECONDS = 60
# A call that is aborted while its grammar compiles gets a 400 with this message.
ABORTED = "Aborted by AbortReq"


class SglangConnection(Connection):
    """This connection lists the model that the server was started with.

    SGLang's `/v1/models` gives only a name, and replaces that with the path of each checkpoint
    that it loads. Its context length also ignores a KV cache that holds less.
    """

    async def models(self) -> list[ServedModel]:
        listed, *adapters = await super().models()
        info = await _get(self, "/server_info")
        name = info.get("served_model_name") or listed.name
        length = listed.max_model_len
        if longest_prompt := info.get("max_req_input_len"):
            length = longest_prompt + PROMPT_MARGIN
        return [ServedModel(name, info.get("model_path") or listed.root, length), *adapters]


class SglangEngine(ServerClient):
    """The client of one SGLang server."""

    generate_path = "/generate"
    health_path = "/model_info"  # /health generates, and so fails while the server is paused.
    label_path = "/model_info"
    control_hint = "Check that it is SGLang 1.0 or newer, and that --model-api-key is its key."

    async def pause(self) -> None:
        await self._control("/pause_generation", {"mode": "abort"})

    async def resume(self) -> None:
        await self._control("/continue_generation", {})

    async def resume_if_paused(self) -> None:
        """Resume in any case, since SGLang does not tell. A server may refuse us its controls."""
        await self.server.send("POST", "/continue_generation", {}, timeout=CONTROL_TIMEOUT)

    async def clear_cache(self) -> None:
        await self._control(f"/flush_cache?timeout={FLUSH_SECONDS}")

    async def loaded_checkpoint(self) -> str | None:
        return (await _get(self.server, "/model_info")).get("model_path")

    async def load_weights(self, path: str) -> None:
        # The route's own flush does not wait, and fails the load. `clear_cache` follows instead.
        await self._control("/update_weights_from_disk", {"model_path": path, "flush_cache": False})

    async def _load_adapter(self, name: str, path: str) -> None:
        await self._control("/load_lora_adapter", {"lora_name": name, "lora_path": path})

    async def _unload_adapter(self, name: str) -> None:
        path = "/unload_lora_adapter"
        await self.server.send("POST", path, {"lora_name": name}, timeout=CONTROL_TIMEOUT)

    async def _require_exact_logprobs(self, sampling: Sampling) -> None:
        if sampling.top_p < 1 or sampling.top_k > 0:
            raise self._inexact_logprobs_error("top_p and top_k", "Leave those two at 1 and -1.")
        if self._exact is None:
            best = []
            for temperature in (1.0, 100.0):
                probe = await self.probe(temperature=temperature, top_logprobs=1)
                best.append(max((probe.top_logprobs or [{0: 0.0}])[0].values()))
            self._exact = best[0] - best[1] > 0.5
        if not self._exact:
            raise self._inexact_logprobs_error(
                "temperature", "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB, or sample at 1."
            )

    def _body(self, prompt: object, sampling: Sampling, stream: bool) -> dict[str, Any]:
        if sampling.routes_from is not None:
            raise BadRequest("Routed experts need vLLM or transformers as the engine, not SGLang.")
        return {
            "input_ids": prompt,
            "sampling_params": {
                "max_new_tokens": sampling.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "sampling_seed": sampling.seed,
                "stop": sampling.stop or None,
                "stop_token_ids": sorted(self.tokenizer.end_of_turn_ids),
                "skip_special_tokens": False,
                "no_stop_trim": True,
                **placeholder_ban(self.tokenizer, sampling),
                **({"structural_tag": sampling.grammar} if sampling.grammar else {}),
            },
            "return_logprob": True,
            "logprob_start_len": 0 if sampling.prompt_logprobs else -1,
            "top_logprobs_num": sampling.top_logprobs,
            "lora_path": self.adapter,
            "stream": stream,
        }

    def _refusal(self, reply: HttpReply, prompt_length: int, sampling: Sampling) -> GymError:
        if ABORTED in reply.message:
            return self.aborted_error()
        return super()._refusal(reply, prompt_length, sampling)

    def _read(self, body: Any, prompt: list[int], sampling: Sampling, seen: int) -> Generation:
        meta = body["meta_info"]
        reason = meta["finish_reason"] or {"type": None}
        if reason["type"] == "abort":
            if status := reason.get("status_code"):
                raise self._refusal(HttpReply(status, reason), len(prompt), sampling)
            if "output_token_logprobs" not in meta or sampling.prompt_logprobs:
                return Generation(token_ids=[], logprobs=[], finish_reason=None)
        if meta.get("prompt_tokens", len(prompt)) != len(prompt):
            raise self.changed_prompt_error()

        def unseen(key: str) -> list[Any]:
            """Return the unseen entries. A server flag decides if an event repeats earlier ones."""
            entries: list[Any] = meta[key]
            count = max(meta["completion_tokens"] - seen, 0)
            if count > len(entries):
                raise ValueError(key)
            return entries[len(entries) - count :]

        sampled, given = unseen("output_token_logprobs"), None
        if sampling.prompt_logprobs:
            own = meta["input_token_logprobs"][1:]
            tops = meta["input_top_logprobs"][1:] if sampling.top_logprobs else [[]] * len(own)
            given = [_by_id([entry, *top]) for entry, top in zip(own, tops, strict=True)]
        return Generation(
            token_ids=[entry[1] for entry in sampled],
            logprobs=[entry[0] for entry in sampled],
            finish_reason=reason["type"] if reason["type"] in ("stop", "length") else None,
            top_logprobs=[*map(_by_id, unseen("output_top_logprobs"))]
            if sampling.top_logprobs
            else None,
            prompt_logprobs=given,
        )


async def _get(server: Connection, path: str) -> dict[str, Any]:
    """Return a route's object, which is empty if the server lacks the route."""
    reply = await server.send("GET", path, timeout=LISTING_TIMEOUT)
    if reply.is_transient or reply.status >= 500:
        raise TransientError(f"{server.label} failed {path} ({reply.status}: {reply.message}).")
    return reply.body if reply.status == 200 and isinstance(reply.body, dict) else {}


def _by_id(entries: list[list[Any]]) -> dict[int, float]:
    return {token: logprob for logprob, token, *_ in entries}
