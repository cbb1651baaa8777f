"""Translates a completion with images to vLLM's `/inference/v1/generate`, and its reply back.

That is the only route of vLLM that takes both token ids and images. It wants one marker for each
image, expands the markers itself, and echoes the result, which must be our own expansion.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from forkgym.engines.protocol import EngineError
from forkgym.tokens.prompt import ImageSpan
from forkgym.tokens.vision.image_tokens import ImagesUnsupported, ImageTokens

PATH = "/inference/v1/generate"
NOT_SAMPLING = ("model", "stream", "return_token_ids")
NO_ROUTE = (
    "cannot be given images with token ids. Use vLLM 0.32 or newer, and if you start it yourself, "
    "pass --enable-scale-out."
)


def request_body(
    completion: dict[str, Any], prompt: list[int], images: Sequence[ImageSpan], vision: ImageTokens
) -> dict[str, Any]:
    dropped = (*NOT_SAMPLING, "prompt", "return_tokens_as_token_ids")
    sampling = {name: value for name, value in completion.items() if name not in dropped}
    return {name: completion[name] for name in NOT_SAMPLING if name in completion} | {
        "token_ids": vision.collapse(prompt, images),
        "content_parts": [{"type": "image_url", "url": image.url} for image in images],
        "sampling_params": sampling,
    }


def as_completion(body: Any, prompt: list[int], label: str, *, first: bool) -> dict[str, Any]:
    """Return a reply in the form of `/v1/completions`. The `first` piece must echo the prompt."""
    choice = body["choices"][0]
    if first and choice["token_ids"]:
        if (echo := body.get("prompt_token_ids")) is None:  # An older vLLM ignores the images.
            raise ImagesUnsupported(f"{label} {NO_ROUTE}")
        if echo != prompt:
            raise EngineError(
                f"{label} turned the prompt and its images into other tokens ({len(echo)}) than "
                f"forkgym did ({len(prompt)}). Remove any mm_processor_kwargs, and give --model "
                "the folder that the engine serves."
            )
    entries = (choice["logprobs"] or {}).get("content") or []
    logprobs = {
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {str(top["token_id"]): top["logprob"] for top in entry["top_logprobs"]}
            for entry in entries
        ],
    }
    reports = {"logprobs": logprobs, "prompt_logprobs": body.get("prompt_logprobs")}
    return {"choices": [choice | reports]}
