"""Puts a conversation's images into its prompt, as the tokens that the model's processor makes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.errors import BadRequest
from forkgym.images.decoding import ModelImage, model_image
from forkgym.images.parts import url_of, with_frames
from forkgym.tokens.chat_template import IMAGE_MARK
from forkgym.tokens.generation_request_and_result import EngineError, Generation
from forkgym.tokens.injection_safe_encoding import Vocabulary
from forkgym.tokens.prompt import ImageSpan, Prompt, check_image_count, with_images
from forkgym.tokens.vision.protocol import ImageFamily

TEXT_ONLY = (
    "This model reads only text, so it cannot be shown images. Use a vision model, such as "
    "HuggingFaceTB/SmolVLM-256M-Instruct, or a hosted one with --engine openai."
)


class ImagesUnsupported(BadRequest):
    """The model or its engine cannot be shown an image."""


class ImageTokens:
    """Knows one model's image tokens. Without a `family`, it refuses every image.

    A prompt takes three steps: `take_images` before the chat template, `with_markers` on the
    template's output, and `expand` on the ids.
    """

    def __init__(
        self, vocabulary: Vocabulary, family: ImageFamily | None = None, refusal: str = TEXT_ONLY
    ) -> None:
        self.family, self._vocabulary, self._refusal = family, vocabulary, refusal
        self.reserved_ids = frozenset(map(self._control_id, family.reserved if family else ()))
        """The tokens that no reply may hold, because a trainer would take them for an image."""
        self._marker = self._control_id(family.marker) if family else -1
        self.placeholder_id = self._control_id(family.placeholder) if family else -1
        self._encoded = functools.lru_cache(64)(vocabulary.encode_markup)

    def take_images(
        self, messages: Sequence[Mapping[str, Any]]
    ) -> tuple[Sequence[Mapping[str, Any]], list[ModelImage]]:
        """Return the messages with `IMAGE_MARK` in place of each image, and then those images."""
        urls: list[str] = []
        marked = [
            {**message, "content": _marked(message["content"], urls)}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]
        if not urls:
            return messages, []
        if not self.family:
            raise ImagesUnsupported(self._refusal)
        check_image_count(urls)
        return marked, [model_image(url) for url in urls]

    def with_markers(self, markup: str) -> str:
        """Finish a template's output. A template that knows no images has left their marks."""
        assert self.family
        marker, around = self.family.marker, "\n" * self.family.newlines
        markup = markup.replace(IMAGE_MARK, self.family.markup)
        return markup.replace(marker, around + marker + around)

    def expand(self, prompt: Prompt, images: Sequence[ModelImage]) -> Prompt:
        """Replace each marker with its image's tokens."""
        assert self.family
        token_ids = prompt.token_ids
        places = [at for at, token in enumerate(token_ids) if token == self._marker]
        if len(places) != len(images):
            raise ImagesUnsupported(
                f"The model's chat template shows {len(places)} of {len(images)} images. Put "
                "each image in a message with the role 'user'."
            )
        expanded: list[int] = []
        spans, copied = [], 0
        for at, image in zip(places, images, strict=True):
            expanded += token_ids[copied:at]
            own = self._encoded(self.family.expansion(image.width, image.height))
            spans.append(ImageSpan(len(expanded), len(own), image.url))
            expanded += own
            copied = at + 1
        return with_images(Prompt(expanded + token_ids[copied:], prompt.thinking), spans)

    def collapse(self, token_ids: Sequence[int], spans: Sequence[ImageSpan]) -> list[int]:
        """Undo the expansion, for an engine such as vLLM that expands a prompt itself."""
        assert self.family
        collapsed: list[int] = []
        starts = [0, *(span.start + span.length for span in spans)]
        ends = [*(span.start for span in spans), len(token_ids)]
        for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
            between = list(token_ids[start:end])
            if number:
                collapsed.append(self._marker)
                between[:1] = self._without_newlines(between[:1])
            if number < len(spans):
                between[-1:] = self._without_newlines(between[-1:])
            collapsed += between
        return collapsed

    def check_sampled(self, generation: Generation) -> None:
        """Refuse a reply that holds a reserved token, which its engine should have banned."""
        if self.reserved_ids and not self.reserved_ids.isdisjoint(generation.token_ids):
            token = min(self.reserved_ids.intersection(generation.token_ids))
            raise EngineError(
                f"The model sampled {self._vocabulary.decode([token])}, which a trainer would take "
                "for an image. Check that the engine bans this token, or applies logit_bias."
            )

    def _without_newlines(self, token_ids: list[int]) -> list[int]:
        """Remove the line breaks that the processor added to the token beside an image."""
        assert self.family
        if not (around := "\n" * self.family.newlines):
            return token_ids
        return self._vocabulary.encode(self._vocabulary.decode(token_ids).replace(around, "", 1))

    def _control_id(self, text: str) -> int:
        """Return a control token's id. Only a template can write one, so no text can forge it."""
        if (token := self._vocabulary.token_id(text)) not in self._vocabulary.control_ids:
            raise ValueError(f"its tokenizer has no special token {text}")
        assert token is not None
        return token


def _marked(parts: list[Any], urls: list[str]) -> list[Any]:
    """Join the text and the images' marks into one text part, and add the images to `urls`."""
    text, after_text, others = "", False, []
    for part in with_frames(parts):
        if (url := url_of(part)) is not None:
            urls.append(url)
            text, after_text = text + IMAGE_MARK, False
        elif isinstance(part, Mapping) and part.get("type") == "text":
            text, after_text = text + "\n" * after_text + part["text"], True
        else:
            others.append(part)
    return [{"type": "text", "text": text}, *others]
