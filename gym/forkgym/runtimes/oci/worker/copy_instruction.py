"""Places the sources of a COPY or ADD instruction in `/`, which is the image being built."""

from __future__ import annotations

import contextlib
import os
import tarfile
from pathlib import Path

from forkgym.runtimes.oci.worker.source_files import FROM_FOLDER, NAMED_FILE
from forkgym.runtimes.oci.worker.tar_extraction import Extraction, path_inside


def place_sources(
    tar: tarfile.TarFile, destination: str, chown: str, mode: int | None, unpack: bool
) -> None:
    """Extract `tar`, whose names come from `find_sources`. `unpack` extracts archives in it too."""
    extraction = Extraction(owner=find_owner(chown) if chown else None, mode=mode, follow=True)
    members = tar.getmembers()
    into_folder = destination.endswith("/") or os.path.isdir(destination)
    files_only = all(member.name.startswith(NAMED_FILE) for member in members)
    if len(members) > 1 and files_only and not into_folder:
        raise ValueError(f"there are several sources, so write the destination as {destination}/")

    def path_of(name: str) -> str:
        kind, _, rest = name.partition("/")
        renamed = kind == NAMED_FILE and files_only and not into_folder
        return destination if renamed else path_inside(destination, rest)

    for member in members:
        if member.name == FROM_FOLDER:
            extraction.make_folder(destination)
        elif not (unpack and _unpack(tar, member, destination, extraction)):
            link = path_of(member.linkname) if member.islnk() else ""
            extraction.write(tar, member, path_of(member.name), link)
    extraction.finish()


def find_owner(text: str) -> tuple[int, int]:
    """Return the ids for `USER[:GROUP]`. Without a group, a user's name also gives its group."""
    user, _, group = text.partition(":")
    ids = [user, user] if user.isdecimal() else _entry("/etc/passwd", user)
    if group:
        ids[1] = group if group.isdecimal() else _entry("/etc/group", group)[0]
    return int(ids[0]), int(ids[1])


def _entry(database: str, name: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        for line in Path(database).read_bytes().decode(errors="replace").splitlines():
            if line.startswith(name + ":"):
                return line.split(":")[2:]
    if name == "root":
        return ["0", "0"]
    raise ValueError(f"the image's {database} has no {name}")


def _unpack(
    tar: tarfile.TarFile, member: tarfile.TarInfo, folder: str, extraction: Extraction
) -> bool:
    """Extract `member` into `folder` if ADD named it and it is a tar archive, and say if it was."""
    content = tar.extractfile(member) if member.name.startswith(NAMED_FILE) else None
    if not (content and tarfile.is_tarfile(content)):
        return False
    content.seek(0)
    with tarfile.open(fileobj=content) as inner:
        for entry in inner:
            link = path_inside(folder, entry.linkname) if entry.islnk() else ""
            extraction.write(inner, entry, path_inside(folder, entry.name), link)
        return bool(inner.getmembers())
