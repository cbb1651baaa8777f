"""Lays out a run as the experiment folder that stock's `appworld evaluate` and `pack` read."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from forkgym import Action, GymError, Message, Task
from forkgym_envs.appworld import action_execution

RULE = "-" * 76
HEADING = re.compile(r"#+ (Execution|Environment Interaction) \d")

Turn = tuple[Action, Sequence[Message]]


class ExperimentFolder:
    """Is AppWorld's `submission_format`, for `gym export --format appworld`."""

    options = {"log_api_calls": True}
    ranked_splits = ("test_normal", "test_challenge")

    def check_folder(self, folder: Path, split: str) -> list[str]:
        name, notes = (folder := folder.resolve()).name, []
        if "memory" in name:
            raise GymError(
                "AppWorld takes any path with `memory` in it for an in-memory database, so it "
                f"could not read {name}. Give --out another name."
            )
        if folder.parent.parts[-2:] != ("experiments", "outputs"):
            notes.append("AppWorld looks for the folder in experiments/outputs, in its data root.")
        if split not in self.ranked_splits:
            notes.append(f"AppWorld's leaderboard takes only {' and '.join(self.ranked_splits)}.")
        elif not re.fullmatch(rf"[a-z0-9_-]*_{split}", name):
            notes.append(
                f"Rename the folder before `appworld pack`. Its name must end in _{split}, and "
                "hold only lowercase letters, digits, hyphens and underscores."
            )
        return notes

    async def files(
        self, task: Task, turns: Sequence[Turn], ask_backend: Callable[..., Awaitable[Any]]
    ) -> dict[str, str]:
        files = await ask_backend("stock_output_files") | {"logs/environment_io.md": _io_log(turns)}
        return {f"tasks/{task.id}/{name}": text for name, text in files.items()}


def _io_log(turns: Sequence[Turn]) -> str:
    """Return the log whose entries the leaderboard counts as the agent's interactions."""
    return "".join(
        f"\n### Environment Interaction {number}\n{RULE}\n"
        f"```python\n{_inert(code.strip())}\n```\n\n```\n{_inert(output.rstrip())}\n```\n\n"
        for number, (code, output) in enumerate(_interactions(turns), 1)
    )


def _interactions(turns: Sequence[Turn]) -> Iterator[tuple[str, str]]:
    """Yield each piece of code that was run, with its output. A cut-off last step has none."""
    for action, observation in turns:
        parts = [Action(tool_calls=(call,)) for call in action.tool_calls] or [action]
        for number, part in enumerate(parts):
            for code in action_execution.code_in(part):
                output = observation[number]["content"] if number < len(observation) else ""
                yield code, output.removesuffix(action_execution.ONLY_FIRST)


def _inert(text: str) -> str:
    """Quote the lines that stock's parser would take for the start of another entry.

    A lone surrogate, which a tool call's JSON can spell and a file cannot hold, is escaped.
    """
    text = text.encode(errors="backslashreplace").decode()
    return "".join(
        f"> {line}" if line.strip() == RULE or HEADING.match(line) else line
        for line in text.splitlines(keepends=True)
    )
