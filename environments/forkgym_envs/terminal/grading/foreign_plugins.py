"""Finds code of the policy's that had a say in the outcomes of pytest, such as a plugin.

There are many ways to register a plugin, so this asks only where the plugin's code came from.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import replace

from forkgym_envs.terminal.grading.original_image_files import ImageFiles
from forkgym_envs.terminal.task_spec import Decider, Verdict


def with_origins(
    verdict: Verdict,
    image: ImageFiles,
    is_changed: Callable[[str], bool],
    is_allowed: Callable[[str], bool],
) -> Verdict:
    """Mark the verdict's deciders whose files the policy left alone, or was allowed to change.

    Leave out those that served only tests which the policy wrote.
    """

    def is_original(file: str) -> bool:
        is_known = verdict.owns_new_files or image.exists(file)
        return is_allowed(file) or (is_known and not is_changed(file))

    def serves_policys_test(decider: Decider) -> bool:
        return decider.test_file in verdict.other_test_files and is_changed(decider.test_file)

    relevant = (each for each in verdict.deciders if not serves_policys_test(each))
    marked = [replace(each, is_original=is_original(each.file)) for each in relevant]
    return replace(verdict, deciders=marked)


def foreign_files(
    verdict: Verdict, control: Verdict, image: ImageFiles, has_solution: bool
) -> list[str]:
    """Return the files of the deciders that the `control` run does not account for.

    A task may be about a plugin, if its solution changes one or if it has no solution to tell.
    """
    known = {each.digest for each in control.deciders}
    skips = {each.skip for each in control.deciders if each.skip}
    editable = {each.file for each in control.deciders if not (each.is_original and has_solution)}
    solved = [path for path in control.changes if path.endswith(".py")]
    packages = tuple(
        package
        for package in _plugin_packages(control, image)
        if not has_solution or any(path.startswith(package) for path in solved)
    )
    new = {
        each.file
        for each in verdict.deciders
        if not (each.is_original or each.digest in known or each.skip in skips)
    }
    return sorted(file for file in new - editable if not file.startswith(packages))


def _plugin_packages(verdict: Verdict, image: ImageFiles) -> set[str]:
    """Return the packages that are plugins as a whole, unlike a library that also offers one."""
    places = {posixpath.split(each.file) for each in verdict.deciders if not each.skip}
    return {
        f"{folder}/"
        for folder, name in places
        if name in ("plugin.py", "__init__.py") or posixpath.basename(folder).startswith("pytest")
        if image.exists(f"{folder}/__init__.py")
    }
