"""Keeps each image of a packed group once, as a file at the end of the group's body.

The frame's object then starts with `images`, a list of `{type, sha256, data}`. The `url` of an
image, in a message or in a sequence, is its position in that list.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkgym.images.parts import DATA_URL, BadImage, data_url, file_of

HEAD_START = b'{"images":'


def has_images(group: Mapping[str, Any]) -> bool:
    return any(True for _ in _url_holders(group))


def with_images_in(body: bytearray, head: Mapping[str, Any]) -> dict[str, Any]:
    """Append the images of a frame's object to its body, and return a copy that refers to them.

    A URL that would not come back exactly as it is stays in place.
    """
    copy: dict[str, Any] = _unshared(head)
    entries: list[dict[str, Any]] = []
    numbers: dict[str, int | str] = {}
    for holder in _url_holders(copy["group"]):
        if isinstance(url := holder.get("url"), str):
            if url not in numbers:
                entry = _append(url, body)
                numbers[url] = len(entries) if entry else url
                entries += [entry] if entry else []
            holder["url"] = numbers[url]
    return {"images": entries, **copy} if entries else copy


def restore_images(group: Mapping[str, Any], urls: Sequence[Any]) -> None:
    """Put `urls` in place of the positions that `with_images_in` left in `group`."""
    for holder in _url_holders(group):
        if type(number := holder.get("url")) is int:
            holder["url"] = urls[number]


def _unshared(value: Any) -> Any:
    """Copy every dict and list. Unlike `copy.deepcopy`, this separates two uses of one dict."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list | tuple) else value


def _append(url: str, body: bytearray) -> dict[str, Any] | None:
    try:
        file = file_of(url)
    except BadImage:
        return None
    if not (head := DATA_URL.match(url)) or data_url(file, head[1]) != url:
        return None
    body += file
    place = [len(body) - len(file), len(body)]
    return {"type": head[1], "sha256": hashlib.sha256(file).hexdigest(), "data": place}


def _url_holders(group: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for rollout in group["rollouts"]:
        for sequence in rollout["sequences"]:
            yield from sequence.get("images") or ()
    for messages in _conversations(group):
        for message in messages:
            for part in content if isinstance(content := message.get("content"), list) else ():
                # `url_of` would skip a packed part, whose `url` is a number.
                if isinstance(part, dict) and isinstance(part.get("image_url"), dict):
                    yield part["image_url"]


def _conversations(group: Mapping[str, Any]) -> Iterator[Sequence[Any]]:
    for owner in (*group["rollouts"], *(group["tree"]["nodes"] if "tree" in group else ())):
        yield owner.get("messages") or ()
        for agent in owner.get("agents") or ():
            for packed in (agent["messages"], *agent["earlier_conversations"]):
                yield packed[1:]  # A number comes before the messages.
