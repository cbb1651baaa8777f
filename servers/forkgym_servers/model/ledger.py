"""Which weights are current, kept on disk so that a service can be killed at any time."""

from __future__ import annotations

import os
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from forkgym.errors import GymError


class Current(BaseModel, frozen=True):
    version: int = 0
    path: str | None = None
    """The folder of the whole weights, unless they are those the engine started with."""
    adapter: str | None = None
    pushed: bool = False
    """The trainer put them into the engines, and no folder holds them."""
    fingerprint: str | None = None
    """Of the folder of the whole weights, when the engines loaded it."""
    adapter_fingerprint: str | None = None


ENTRIES = TypeAdapter(dict[str, Current])


class Ledger:
    """One file, with an entry for each model that has been served from this state folder."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def read(self, model: str) -> Current:
        return self._entries().get(model, Current())

    def write(self, model: str, current: Current) -> None:
        draft = self.file.with_suffix(".new")
        try:
            content = ENTRIES.dump_json(self._entries() | {model: current}, indent=2)
            with draft.open("wb") as opened:
                opened.write(content)
                opened.flush()
                os.fsync(opened.fileno())
            draft.replace(self.file)
        except OSError as error:
            raise GymError(f"Cannot write {self.file}: {error}.", code="store_error") from None

    def _entries(self) -> dict[str, Current]:
        try:
            return ENTRIES.validate_json(self.file.read_bytes()) if self.file.exists() else {}
        except (OSError, ValueError) as error:
            raise GymError(
                f"Cannot read {self.file} ({error!s:.200}). Delete it to serve the model's own "
                "weights as version 0."
            ) from None
