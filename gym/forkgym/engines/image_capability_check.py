"""Keeps images from an engine that would drop them, and sample from their bare placeholders."""

from __future__ import annotations

from forkgym.tokens.prompt import ImageSpan, check_image_count
from forkgym.tokens.vision.image_tokens import ImagesUnsupported


def images_for(engine: object, images: tuple[ImageSpan, ...]) -> tuple[ImageSpan, ...]:
    """Return a prompt's images for `Sampling`, or raise if `engine` cannot be given them."""
    if images:
        if not getattr(engine, "accepts_images", False):
            raise ImagesUnsupported(
                f"{type(engine).__name__} cannot be given images. Use vLLM or transformers as the "
                "engine. An engine of your own must read Sampling.images, and set accepts_images."
            )
        check_image_count([image.url for image in images])
    return images
