"""Presents a world's pickled entries as a mapping, and finds the ones that a method changed.

An entry is the hash of its key and value, followed by its pickled value. The service keeps entries
in this form, and never unpickles them.
"""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

HASH_BYTES = 8
ENTRY_OVERHEAD = 128  # An entry takes about this many bytes beyond its key and its content.
IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})

Changes = dict[str, bytes | None]
"""This maps each changed key to its new entry, or to None if it was deleted."""


class Commit(NamedTuple):
    """Holds one call's changes, and the size of the world after them.

    A world's digest is the XOR of its entries' hashes, so `digest_change` updates it.
    """

    changes: Changes
    digest_change: int
    size: int

    @classmethod
    def of(cls, changes: Changes, entries: Mapping[str, bytes], size: int) -> Commit:
        digest_change = 0
        for key, new in changes.items():
            old = entries.get(key)
            digest_change ^= _hash_of(old) ^ _hash_of(new)
            size += size_of(key, new) - size_of(key, old)
        return cls(changes, digest_change, size)


def apply(changes: Changes, entries: dict[str, bytes]) -> None:
    for key, entry in changes.items():
        if entry is None:
            del entries[key]
        else:
            entries[key] = entry


def size_of(key: str, entry: bytes | None) -> int:
    return 0 if entry is None else len(key) + len(entry) + ENTRY_OVERHEAD


def _hash_of(entry: bytes | None) -> int:
    return int.from_bytes(entry[:HASH_BYTES]) if entry else 0


class WorldView(MutableMapping[str, Any]):
    """Serves as `Backend.world` for one method. It leaves `entries` as they are."""

    def __init__(self, entries: Mapping[str, bytes]) -> None:
        self._entries = entries
        self._touched: dict[str, Any] = {}
        self._deleted: dict[str, None] = {}

    def __getitem__(self, key: str) -> Any:
        if key in self._touched:
            return self._touched[key]
        if key in self._deleted:
            raise KeyError(key)
        value = pickle.loads(memoryview(self._entries[key])[HASH_BYTES:])
        if type(value) not in IMMUTABLE:  # It may be changed in place.
            self._touched[key] = value
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(f"A key of a backend's world must be text, not {key!r:.80}.")
        self._deleted.pop(key, None)
        self._touched[key] = value

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._touched.pop(key, None)
        if key in self._entries:
            self._deleted[key] = None

    def __contains__(self, key: object) -> bool:
        return key in self._touched or (key in self._entries and key not in self._deleted)

    def __iter__(self) -> Iterator[str]:
        kept = [key for key in self._entries if key not in self._deleted]
        return iter(kept + self._added())

    def __len__(self) -> int:
        return len(self._entries) - len(self._deleted) + len(self._added())

    def changes(self) -> Changes:
        changes: Changes = dict(self._deleted)
        for key, value in self._touched.items():
            pickled = pickle.dumps(value, 5)
            if self._entries.get(key, b"")[HASH_BYTES:] != pickled:
                changes[key] = _hash(key, value, pickled) + pickled
        return changes

    def _added(self) -> list[str]:
        return [key for key in self._touched if key not in self._entries]


def _hash(key: str, value: Any, pickled: bytes) -> bytes:
    """Hash an entry by its value alone.

    An ordinary pickle also records which equal strings are one object. That can depend on what the
    worker served before, and would make a replay seem to diverge.
    """
    if type(value) not in IMMUTABLE:
        pickler = pickle.Pickler(written := io.BytesIO(), 5)
        pickler.fast = True
        try:
            pickler.dump(value)
            pickled = written.getvalue()
        except (ValueError, RecursionError):  # The value contains itself.
            pass
    return hashlib.sha256(ascii(key).encode() + pickled).digest()[:HASH_BYTES]
