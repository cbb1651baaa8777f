"""Gives TRL's `GRPOTrainer` the images of a rollout, which a `rollout_func` has no way to return.

The trainer's batch carries each row's images as files, and they become pixels only for one forward
pass at a time.

If the vision encoder's weights are sharded, all ranks must run it together, or they hang. So among
several ranks, a forward pass without images gets one more row, with a blank image, whose result is
thrown away.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from forkgym.engines.protocol import EngineError
from forkgym.errors import BadRequest
from forkgym.images.decoding import open_image
from forkgym.images.parts import image_part
from forkgym.records import SequenceImage
from forkgym.tokens.prompt import images_of
from forkgym.tokens.tokenizer import Tokenizer, vision_of
from forkgym.tokens.vision.gemma3 import Gemma3
from forkgym.tokens.vision.image_tokens import ImageTokens
from forkgym.tokens.vision.qwen_vl import QwenVl
from forkgym.tokens.vision.registry import FAMILIES
from forkgym.trainers.batching_engine import Request
from forkgym.trainers.shared_rollout_runner import import_from_trainer

__all__: list[str] = []

ATTRIBUTE = "_forkgym_images"
PIXEL_INPUTS = ("pixel_values", "image_grid_thw", "pixel_attention_mask")
# These families need an input that tells image tokens from text.
TOKEN_TYPES: dict[type, str] = {QwenVl: "mm_token_type_ids", Gemma3: "token_type_ids"}
PATCHED = ("_generate_and_score_completions", "_compute_loss", "_get_per_token_logps_and_entropies")


class TrlImages:
    """Samples with images for one trainer, and adds them to each of its forward passes."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, config = trainer, trainer.model.config
        if config.model_type not in FAMILIES:
            raise BadRequest(
                f"forkgym cannot show images to a {config.model_type} model. Use one of these "
                f"types: {', '.join(FAMILIES)}."
            )
        if not hasattr(trainer.processing_class, "image_processor"):
            raise BadRequest("Give GRPOTrainer the model's AutoProcessor as its processing_class.")
        self._token_types = TOKEN_TYPES.get(FAMILIES[config.model_type])
        self._placeholder: int = config.image_token_id
        self.rows: Sequence[Sequence[SequenceImage]] = ()
        """The images of each row of the batch that the trainer is working on."""
        self._blank: Request | None = None

    def patch_trainer(self) -> None:
        """Wrap three private methods of TRL 1.20, which otherwise trains on bare placeholders.

        The first puts the images in the batch, so that they are shuffled and split with its rows.
        The second takes them out again, and the third gives their pixels to the model.
        """
        if missing := [name for name in PATCHED if not hasattr(self._trainer, name)]:
            raise BadRequest(f"This trainer has no {missing[0]}. Use GRPOTrainer of TRL 1.20.")
        wrappers: tuple[Callable[..., Any], ...] = (self._batch, self._loss, self._logprobs)
        for name, wrapper in zip(PATCHED, wrappers, strict=True):
            setattr(self._trainer, name, functools.partial(wrapper, getattr(self._trainer, name)))
        setattr(self._trainer, ATTRIBUTE, self)

    def prepare(self, tokenizer: Tokenizer) -> None:
        """Keep the trainer from sampling placeholders, and make the row with a blank image."""
        if self._trainer.accelerator.num_processes > 1 and not self._blank:
            blank = image_part(import_from_trainer("PIL.Image").new("RGB", (64, 64), "white"))
            prompt = tokenizer.prompt([{"role": "user", "content": [blank]}])
            self._blank = Request(prompt.token_ids, 1, Future(), images_of(prompt))
        token_ids = vision_of(tokenizer).reserved_ids
        if self._trainer.use_vllm:
            options = self._trainer.vllm_generation.generation_kwargs
            bias = dict.fromkeys(token_ids, -100.0)
            options["logit_bias"] = (options.get("logit_bias") or {}) | bias
        else:
            config = self._trainer.generation_config
            config.suppress_tokens = sorted({*(config.suppress_tokens or ()), *token_ids})

    def sample(self, requests: Sequence[Request], vision: ImageTokens) -> tuple[Any, Any]:
        """Return the replies to one round of requests, and their logprobs if vLLM sampled them."""
        if self._blank and not self._trainer.use_vllm and not any(r.images for r in requests):
            return self.sample([*requests, self._blank], vision)[0][:-1], None
        prompts = [request.prompt_ids for request in requests]
        images = [[open_image(image.url) for image in request.images] for request in requests]
        if not self._trainer.use_vllm:
            inputs = self._pixels([image for row in images for image in row])
            if self._token_types:
                types = [[int(token == self._placeholder) for token in ids] for ids in prompts]
                inputs[self._token_types] = types
            replies, logprobs, *_ = self._trainer._generate_single_turn(prompts, None, inputs, 1)
            return replies, logprobs
        vllm, sent = self._trainer.vllm_generation, prompts
        if vllm.mode == "colocate":  # TRL's server takes expanded prompts, and vLLM itself expands.
            sent = [vision.collapse(request.prompt_ids, request.images) for request in requests]
        echoed, replies, logprobs, *_ = vllm.generate(
            prompts=sent, images=[row or None for row in images], num_generations=1
        )
        if [list(token_ids) for token_ids in echoed] != prompts:
            raise EngineError(
                "vLLM turned a prompt and its images into other tokens than the trainer's "
                "processor did. Save the model with that processor, and load both from there."
            )
        return replies, [[top[0] for top in reply] for reply in logprobs]

    def _batch(self, original: Callable[..., Any], inputs: Any) -> dict[str, Any]:
        batch: dict[str, Any] = original(inputs)  # This calls the rollout_func, which sets `rows`.
        return batch | {ATTRIBUTE: list(self.rows)}

    def _loss(self, original: Callable[..., Any], model: Any, inputs: dict[str, Any]) -> Any:
        self.rows = inputs[ATTRIBUTE]
        return original(model, inputs)

    def _logprobs(
        self,
        original: Callable[..., Any],
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[Any, Any, Any]:
        """Call `original` for each chunk, since TRL cannot split every family's pixels by row."""
        torch, size = import_from_trainer("torch"), batch_size or len(input_ids)
        # With mask_truncated_completions, TRL hides whole completions, and so their images.
        hidden = (attention_mask == 0) & (input_ids == self._placeholder)
        input_ids = input_ids.masked_fill(hidden, self._trainer.eos_token_ids[0])
        results = []
        for start in range(0, len(input_ids), size):
            chunk = slice(start, start + size)
            ids, mask = input_ids[chunk], attention_mask[chunk]
            images = [
                [open_image(image["url"]) for image in row if image["end"] <= length]
                for row, length in zip(self.rows[chunk], mask.sum(1).tolist(), strict=True)
            ]
            own_rows = len(ids)
            if self._blank and not any(images):
                ids, mask = self._with_row(ids, mask, self._blank.prompt_ids)
                images.append([open_image(image.url) for image in self._blank.images])
            pixels = self._pixels([image for row in images for image in row])
            inputs = {name: tensor.to(ids.device) for name, tensor in pixels.items()}
            inputs["num_images"] = [len(row) for row in images]
            if self._token_types:
                inputs[self._token_types] = (ids == self._placeholder).long()
            found, entropy, aux = original(model, ids, mask, logits_to_keep, **options | inputs)
            results.append((found[:own_rows], None if entropy is None else entropy[:own_rows], aux))
        logprobs, entropies, aux_losses = zip(*results, strict=True)
        return (
            torch.cat(logprobs),
            None if entropies[0] is None else torch.cat(entropies),
            None if aux_losses[0] is None else torch.stack(aux_losses).mean(),
        )

    def _with_row(self, ids: Any, mask: Any, token_ids: list[int]) -> tuple[Any, Any]:
        """Add a row to a chunk, and pad the shorter of the two on the left."""
        torch, width = import_from_trainer("torch"), max(ids.size(1), len(token_ids))

        def joined(chunk: Any, row: list[int], filler: int) -> Any:
            parts = (chunk, chunk.new_tensor([row]))
            pad = functools.partial(torch.nn.functional.pad, value=filler)
            return torch.cat([pad(part, (width - part.size(1), 0)) for part in parts])

        filler = self._trainer.eos_token_ids[0]
        return joined(ids, token_ids, filler), joined(mask, [1] * len(token_ids), 0)

    def _pixels(self, images: list[Any]) -> dict[str, Any]:
        """Process a whole batch's images as one list. A model matches them to tokens in order."""
        if not images:
            return {}
        made = self._trainer.processing_class.image_processor(images=[images], return_tensors="pt")
        return {name: made[name] for name in PIXEL_INPUTS if name in made}
