"""Compares a saved observation, whose texts may have been shortened, with that of a replay."""

from __future__ import annotations

import re
from collections.abc import Sequence

from forkgym.environment import Message
from forkgym.images.decoding import model_image, open_image
from forkgym.images.parts import BadImage, image_urls
from forkgym.runtimes.forking.replay import Diverged, compare
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.tokens.tokenizer import CUT_MARKER

CUT = re.compile(re.escape(CUT_MARKER).replace(re.escape("{}"), r"(\d{1,15})"))
CUT_MARGIN = 80  # This many characters on each side of a cut are not compared.


def check_same(
    what: str, saved: Sequence[Message], fresh: Sequence[Message], volatile: VolatileText
) -> None:
    """Raise `Diverged`, and name `what`, unless a model would see the same in both."""
    compare(f"{what}'s list of roles", [m["role"] for m in saved], [m["role"] for m in fresh])
    for before, now in zip(saved, fresh, strict=True):
        _compare_images(what, image_urls(before), image_urls(now))
        old_texts, new_texts = _texts(before), _texts(now)
        compare(f"{what}'s number of texts", len(old_texts), len(new_texts))
        for was, text in zip(old_texts, new_texts, strict=True):
            if not (_is_cut_from(was, text) or _is_cut_from_similar(was, text, volatile)):
                compare(what, was, text, volatile)


def _texts(message: Message) -> list[str]:
    """Return the texts that `max_observation_tokens` cuts separately, and '' for an image."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return [content]
    texts = [str(part.get("text", "")) for part in content]
    return texts if image_urls(message) else ["\n".join(texts)]


def _compare_images(what: str, saved: list[str], fresh: list[str]) -> None:
    compare(f"{what}'s number of images", len(saved), len(fresh))
    for number, (before, now) in enumerate(zip(saved, fresh, strict=True), 1):
        if before != now and _pixels(before) != _pixels(now):
            raise Diverged(f"{what} now has another picture as its image {number}.")


def _pixels(url: str) -> object:
    """Return what a model sees of an image. Versions of Pillow compress it differently."""
    try:
        image = open_image(model_image(url).url)
    except BadImage:
        return url
    return image.size, image.tobytes()


def _is_cut_from(saved: str, whole: str) -> bool:
    """Return whether `max_observation_tokens` could have shortened `whole` to `saved`."""
    for cut in CUT.finditer(saved):
        head, tail = saved[: cut.start()], saved[cut.end() :]
        if whole.startswith(head) and whole[len(head) + int(cut[1]) :] == tail:
            return len(whole) == len(head) + int(cut[1]) + len(tail)
    return False


def _is_cut_from_similar(saved: str, whole: str, volatile: VolatileText) -> bool:
    """Do as `_is_cut_from`, but ignore volatile text and the cut's edges, which may split some."""
    if not (volatile and CUT.search(saved)) or (steady := volatile.removed_from(whole)) == whole:
        return False
    for cut in CUT.finditer(saved):
        head, tail = volatile.removed_from([saved[: cut.start()], saved[cut.end() :]])
        if steady.startswith(head[:-CUT_MARGIN]) and steady.endswith(tail[CUT_MARGIN:]):
            return True
    return False
