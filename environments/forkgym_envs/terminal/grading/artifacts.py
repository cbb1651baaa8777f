"""Carries the files that a task names from the policy's container to a separate verifier's."""

from __future__ import annotations

import contextlib
import fnmatch
import posixpath
from collections.abc import Iterator, Sequence

from forkgym import Container
from forkgym_envs.terminal.grading.image_files import ImageFiles
from forkgym_envs.terminal.grading.protected_files import parents_of
from forkgym_envs.terminal.task_spec import Artifact

MAX_FILE = 256_000_000


async def carry_artifacts(
    source: Container,
    image: ImageFiles,
    workdir: str,
    target: Container,
    wanted: Sequence[Artifact],
) -> None:
    """Copy regular files, without running any program of the policy's container."""
    changes = await source.changes()
    for artifact in wanted:
        root = posixpath.normpath(posixpath.join(workdir, artifact.path))
        changed = (path for path in changes if root in (path, *parents_of(path)))
        for path in sorted({*_files_under(image, root), *changed}):
            parts = posixpath.relpath(path, root).split("/")
            tails = {"/".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
            if any(fnmatch.filter(tails, glob.strip("/")) for glob in artifact.exclude):
                continue
            with contextlib.suppress(OSError):  # It is a folder, or was deleted.
                content = await source.read_file(path, max_bytes=MAX_FILE)
                is_program = content.startswith((b"#!", b"\x7fELF"))
                await target.write_file(path, content, mode=0o755 if is_program else 0o644)


def _files_under(image: ImageFiles, path: str) -> Iterator[str]:
    yield path
    for name in image.names_in(path):
        yield from _files_under(image, posixpath.join(path, name))
