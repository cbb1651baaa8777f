"""Writes a run as TensorBoard's event files, in a folder of its own."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from forkgym.run_data.tracker_tally import Point
from forkgym_servers.trackers.protocol import TrackedRun


class TensorBoardTracker:
    """Writes each point as one event, so that a crash leaves all of it or none.

    TensorBoard's `EventFileWriter` writes in a thread that hangs its caller after a failed write,
    so this uses the `RecordWriter` below it.
    """

    library: ClassVar[str] = "tensorboard"

    def __init__(self, target: str, run: TrackedRun) -> None:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := Path(target, run.name)).mkdir(parents=True, exist_ok=True)
        files = sorted(folder.glob("events.out.tfevents.*.forkgym"))
        tags = [
            event.summary.value[0].tag
            for file in files
            for event in LegacyEventFileLoader(str(file)).Load()
            if event.summary.value
        ]
        self.held = len(tags) - tags.count("settings")
        # Readers take the files in the order of their names.
        name = f"events.out.tfevents.{int(time.time()):010d}.{len(files):06d}.forkgym"
        self._writer = RecordWriter((folder / name).open("xb"))
        self._add(wall_time=time.time(), file_version="brain.Event:2")
        if not tags:
            settings = _text("settings", json.dumps(run.settings, indent=2))
            self._add(wall_time=time.time(), summary={"value": [settings]})

    @staticmethod
    def checked_target(target: str) -> str:
        if "://" in target:
            raise ValueError("TensorBoard takes a local folder, as in tensorboard=boards")
        return str(Path(target).expanduser().absolute())

    @staticmethod
    def local_folder(target: str) -> Path | None:
        return Path(target)

    @staticmethod
    def environment(variables: Mapping[str, str]) -> dict[str, str]:
        return dict(variables)

    def write(self, position: int, point: Point) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in point["values"].items()]
        values += [_text(name, text) for name, text in point.get("texts", {}).items()]
        self._add(wall_time=point["time"], step=point["step"], summary={"value": values})

    def close(self, status: str) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(**fields).SerializeToString())
        self._writer.flush()


def _text(tag: str, text: str) -> dict[str, Any]:
    """TensorBoard reads text as Markdown. In an indented block, a model's markup stays text."""
    block = "".join(f"    {line}\n" for line in text.splitlines())
    return {
        "tag": tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [block.encode()]},
    }
