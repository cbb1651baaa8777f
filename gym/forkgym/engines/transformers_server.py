"""Samples from forkgym's transformers engine, which has vLLM's routes except for images."""

from __future__ import annotations

from typing import Any

from forkgym.engines.protocol import Generation, Sampling
from forkgym.engines.vllm import VllmEngine


class TransformersEngine(VllmEngine):
    """Sends images as one more field of a completion, beside ids that are already expanded."""

    def _body(self, prompt: object, sampling: Sampling, stream: bool) -> dict[str, Any]:
        body = super()._body(prompt, sampling, stream)
        body.pop("logit_bias", None)  # This engine bans the placeholders of images by itself.
        return body

    def _image_request(
        self, body: dict[str, Any], prompt: list[int], sampling: Sampling
    ) -> tuple[str, dict[str, Any]]:
        return self.generate_path, body | {"images": [tuple(span) for span in sampling.images]}

    def _read(self, body: Any, prompt: list[int], sampling: Sampling, seen: int) -> Generation:
        return self._read_completion(body, prompt, sampling, seen)

    async def _clear_image_cache(self) -> None:
        """Do nothing, since this engine keeps images only within its prefix cache."""
