"""Loads a model's tokenizer and chat template, without transformers or torch."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from forkgym.errors import BadRequest, GymError
from forkgym.formats.base import Format
from forkgym.formats.registry import FormatChoice
from forkgym.tokens.chat_template import ChatTemplate
from forkgym.tokens.format_check import FormatCheck
from forkgym.tokens.injection_safe_encoding import Vocabulary
from forkgym.tokens.model_files import TOKENIZER_FILES, model_folder
from forkgym.tokens.prompt import Prompt
from forkgym.tokens.template_traits import TemplateTraits
from forkgym.tokens.text_to_tokens_cache import TokenCache
from forkgym.tokens.vision.image_tokens import ImageTokens
from forkgym.tokens.vision.registry import load_image_tokens

log = logging.getLogger("forkgym")

UNREADABLE_FORMAT = "unreadable_format"
CUT_MARKER = "\n[... {} characters cut ...]\n"
PROMPT_CACHE, LONGEST_CACHED_PROMPT = 1_000_000, 100_000  # These count characters.


class Tokenizer:
    """Turns messages into token ids. Get one from `Tokenizer.load`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        eos_ids: Iterable[int] = (),
        model_format: FormatChoice | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._template = template
        self._vision = ImageTokens(vocabulary)
        self._token_bytes: dict[int, bytes] = {}
        self._prompts = TokenCache(vocabulary.encode_markup, PROMPT_CACHE, LONGEST_CACHED_PROMPT)
        self._fit = FormatCheck(vocabulary, template, frozenset(eos_ids)).best_fit(model_format)
        self._adapter, self._format = self._fit.adapter, self._fit.adapter.format
        self._closers = self._format.codec.ids_of(self._format.closers)
        if model_format and self._fit.thought_problem:
            log.warning("%s Thinking may be taken for an answer.", self._fit.thought_problem)
            self._fit = replace(self._fit, thought_problem=None)

    @property
    def end_of_turn_ids(self) -> frozenset[int]:
        """The tokens with which the model ends a reply."""
        return self._format.codec.end_of_turn_ids

    @end_of_turn_ids.setter
    def end_of_turn_ids(self, token_ids: frozenset[int]) -> None:
        self._format.codec.end_of_turn_ids = token_ids

    @classmethod
    def load(
        cls, name_or_folder: str | os.PathLike[str], *, model_format: FormatChoice | None = None
    ) -> Tokenizer:
        """Load from a model's folder, or by its name on the Hugging Face hub. This blocks.

        `model_format` says how replies are read, as --model-format does, and may also be a subclass
        of `ModelFormat`. By default, the format is found from the chat template.
        """
        folder = model_folder(name_or_folder, TOKENIZER_FILES)
        vocabulary, config = load_vocabulary(folder, name_or_folder), _read_config(folder)
        if "default" not in (sources := _template_sources(folder, config)):
            raise GymError(
                f"{name_or_folder} has no chat template. Use an instruction-tuned model, or put "
                "a chat_template.jinja in its folder."
            )
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        listed = _read_json(folder / "generation_config.json").get("eos_token_id")
        eos_ids = [vocabulary.token_id(special["eos_token"])] if "eos_token" in special else []
        eos_ids += listed if isinstance(listed, list) else [listed]
        template = ChatTemplate(sources, special)
        known = [token for token in eos_ids if token is not None]
        tokenizer = cls(vocabulary, template, known, model_format)
        vision = load_image_tokens(lambda name: _read_json(folder / name), vocabulary)
        return with_vision(tokenizer, vision)

    def encode(self, text: str, *, control_tokens: bool = False) -> list[int]:
        """Encode text. Text that spells a control token stays text, unless `control_tokens`."""
        if control_tokens:
            return self._vocabulary.encode_markup(text)
        return self._vocabulary.encode(text)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of the tokens, control tokens included."""
        return self._vocabulary.decode(token_ids)

    def framed(self, token_ids: Sequence[int]) -> list[int]:
        """Add the tokens that the tokenizer puts around a plain text, such as a BOS."""
        return self._vocabulary.framed(token_ids)

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token stands for, which can be part of a character."""
        if token not in self._token_bytes:
            self._token_bytes[token] = self._vocabulary.token_bytes(token)
        return self._token_bytes[token]

    def spellings(self) -> list[bytes]:
        """Return the `token_bytes` of every token, indexed by id."""
        return self._vocabulary.spellings()

    @property
    def vocabulary_size(self) -> int:
        return self._vocabulary.size

    def info(self) -> dict[str, str | None]:
        """Return the special tokens and the template, by their keys in tokenizer_config.json."""
        usual = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
        return usual | self._template.special_tokens | {"chat_template": self._template.source}

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        after: int | None = None,
        generation_prompt: bool = True,
    ) -> Prompt:
        """Encode the messages and the generation prompt, as the chat template writes them.

        `after` is the last token of a sampled reply. With it, the result holds only what follows
        that token: whatever is needed to close the reply, and then the messages.
        """
        shield = self._vocabulary.shield
        messages, images = self._vision.take_images(messages)
        shielded = shield([with_text_content(message) for message in messages])
        tools, variables = shield(tools), shield(chat_template_kwargs or {})
        if after is None:
            markup = self._adapter.render(shielded, tools, variables, prompt=generation_prompt)
        else:
            markup = self._adapter.continuation(shielded, tools, variables)
        if images:
            markup = self._vision.with_markers(markup)
        # Whole prompts repeat, as all the rollouts of a group begin alike. Continuations rarely do.
        token_ids = (
            list(self._prompts[markup]) if after is None else self._vocabulary.encode_markup(markup)
        )
        if after in self.end_of_turn_ids:
            del token_ids[: self._closing_length(token_ids, after)]
        prompt = Prompt(token_ids, thinking=self._format.opens_thought(markup))
        return self._vision.expand(prompt, images) if images else prompt

    def clip(self, text: str, max_tokens: int) -> str:
        """Cut out the middle of `text` until it fits in `max_tokens`, the marker included."""
        reach = 4 * (max_tokens + 1)  # A huge text is only ever tokenized near its two ends.
        while True:
            ends = text if len(text) <= 2 * reach else text[:reach] + text[-reach:]
            offsets = self._vocabulary.offsets(ends)
            if len(offsets) > max_tokens:
                break
            if ends is text:
                return text
            reach *= 4
        keep = max_tokens - len(self.encode(CUT_MARKER.format(len(text))))
        while keep >= 0:
            head = min(offsets[(keep + 1) // 2][0], reach)
            tail = min(len(ends) - offsets[-1 - keep // 2][1], reach)
            marker = CUT_MARKER.format(len(text) - head - tail)
            clipped = text[:head] + marker + text[len(text) - tail :]
            if (excess := len(self.encode(clipped)) - max_tokens) <= 0:
                return clipped
            keep -= excess
        return "..."[:max_tokens]

    def _closing_length(self, token_ids: list[int], end: int) -> int:
        """Count the first tokens that close a reply, which its last token `end` has done."""
        if token_ids and token_ids[0] == end:
            return 1
        ends = self._closers if end in self._closers else {end}
        at = next((at for at, token in enumerate(token_ids) if token in ends), None)
        if at is None:
            return 0
        before = self.decode(token_ids[:at])
        for marker in self._format.ignored:
            before = before.replace(marker, "")
        return 0 if before.strip() else at + 1


def load_vocabulary(folder: Path, name: object) -> Vocabulary:
    """Read the tokens of the model `name`, which needs no chat template for that."""
    if not (spec := _read_json(folder / "tokenizer.json")):
        raise GymError(
            f"{name} has no tokenizer.json. Write one with transformers: "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    return Vocabulary({**spec, "added_tokens": _added_tokens(spec, _read_config(folder))})


def format_of(tokenizer: Tokenizer) -> Format:
    """Return the format that reads this model's replies. It is not part of the public API."""
    return tokenizer._format


def traits_of(tokenizer: Tokenizer) -> TemplateTraits:
    """Return what this model's chat template can show. It is not part of the public API."""
    return tokenizer._adapter.traits


def control_ids_of(tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens that only markup can write. This is not part of the public API."""
    return tokenizer._vocabulary.control_ids


def vision_of(tokenizer: Tokenizer) -> ImageTokens:
    """Return what puts images into this model's prompts. It is not part of the public API."""
    return tokenizer._vision


def with_vision(tokenizer: Tokenizer, vision: ImageTokens) -> Tokenizer:
    """Give a new tokenizer its image tokens, and return it. This is not part of the public API."""
    tokenizer._vision = vision
    return tokenizer


def require_readable(tokenizer: Tokenizer, *, tools: bool) -> None:
    """Refuse to sample replies that would be misread, since each would earn a wrong reward."""
    fit = tokenizer._fit
    if fit.thought_problem:
        problem, fix = fit.thought_problem, "Write a format"
    elif tools and fit.call_problem:
        problem = fit.call_problem
        fix = "Give --model-format prompted, which states its own form of call. Or write a format"
        if not tokenizer._format.uses_template_tools:
            fix = "Correct the chat template, or write a format"
    else:
        return
    raise BadRequest(
        f"The format {tokenizer._format.name} does not fit this model's chat template. {problem} "
        f"{fix} and give it as --model-format FILE.py:Class.",
        code=UNREADABLE_FORMAT,
    )


def with_text_content(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return the message with a string as its content.

    Templates differ in how they treat a list of parts and None, and some render either as nothing.
    """
    content = message.get("content") or ""
    if not isinstance(content, str):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise BadRequest(
                "A message's content must be text or text parts here. Only the model's own prompt "
                "can also have images, each as a part of the type 'image_url'."
            )
        content = "\n".join(part["text"] for part in content)
    return {**message, "content": content}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(orjson.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise GymError(f"Could not read {path} ({error}). Download the model again.") from error


def _read_config(folder: Path) -> dict[str, Any]:
    special = _read_json(folder / "special_tokens_map.json")
    return special | _read_json(folder / "tokenizer_config.json")


def _template_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").is_file():
        return {"default": path.read_text(encoding="utf-8")}
    # Some vision models have a template only among their processor's files.
    found = config.get("chat_template")
    found = found or _read_json(folder / "chat_template.json").get("chat_template") or []
    if isinstance(found, str):
        return {"default": found}
    return {entry["name"]: entry["template"] for entry in found}


def _added_tokens(spec: Mapping[str, Any], config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the added tokens of both files. Some models list new ones only in the config."""
    listed = config.get("added_tokens_decoder", {})
    tokens = {int(key): {**token, "id": int(key)} for key, token in listed.items()}
    tokens |= {token["id"]: token for token in spec.get("added_tokens", [])}
    return [tokens[key] for key in sorted(tokens)]
