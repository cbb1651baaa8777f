"""Carries the files that a task names from the policy's container to a separate verifier's."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import posixpath
from collections.abc import Sequence

from forkgym import Container
from forkgym_envs.terminal.task_spec import Artifact


async def carry_artifacts(
    source: Container, workdir: str, target: Container, wanted: Sequence[Artifact]
) -> None:
    for artifact in wanted:
        root = posixpath.normpath(posixpath.join(workdir, artifact.path))
        is_excluded = functools.partial(_is_excluded, root, artifact.exclude)
        with contextlib.suppress(OSError):  # The policy has not made it.
            await source.copy_to(target, root, skip=is_excluded)


def _is_excluded(root: str, globs: Sequence[str], path: str) -> bool:
    parts = posixpath.relpath(path, root).split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    return any(fnmatch.filter(tails, glob.strip("/")) for glob in globs)
