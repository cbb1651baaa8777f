"""Finds code of the policy's that had a say in the outcomes of pytest, such as a plugin.

There are many ways to register a plugin, so this asks only where the plugin's code came from.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from forkgym_envs.terminal.grading.original_image_files import ImageFiles
from forkgym_envs.terminal.task_spec import Verdict


def with_origins(
    verdict: Verdict,
    image: ImageFiles,
    is_changed: Callable[[str], bool],
    is_allowed: Callable[[str], bool],
) -> Verdict:
    """Mark the verdict's deciders whose files the policy left alone, or was allowed to change."""

    def is_original(file: str) -> bool:
        is_known = verdict.owns_new_files or image.exists(file)
        return is_allowed(file) or (is_known and not is_changed(file))

    marked = [replace(each, is_original=is_original(each.file)) for each in verdict.deciders]
    return replace(verdict, deciders=marked)


def foreign_files(verdict: Verdict, control: Verdict, has_solution: bool) -> list[str]:
    """Return the files of the deciders that the `control` run does not account for.

    A task may be about a plugin, if its solution changes one or if it has no solution to tell.
    """
    known = {each.digest for each in control.deciders}
    editable = {each.file for each in control.deciders if not (each.is_original and has_solution)}
    new = (each for each in verdict.deciders if not each.is_original and each.digest not in known)
    return sorted({each.file for each in new} - editable)
