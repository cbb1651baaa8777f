"""Replaces a store that is too damaged to take writes with a new file of its intact rows.

A repair in place is impossible: SQLite cannot mend a broken page, and refuses writes to one.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path

from forkgym.storage import schema
from forkgym.storage.damage_tolerant_reader import StoreReader
from forkgym.storage.errors import StoreDamaged
from forkgym.storage.row_copier import RowCopier

log = logging.getLogger("forkgym")

DRAFT, REBUILT = "runs.rebuilding.sqlite", "runs.rebuilt.sqlite"
SIDE_FILES = ("-wal", "-shm")


def check_room_to_rebuild(path: Path) -> None:
    """Raise `StoreDamaged` if the disk has no room for a second copy of the store."""
    files = [path, *(Path(f"{path}{ending}") for ending in SIDE_FILES)]
    size = sum(file.stat().st_size for file in files if file.exists())
    if shutil.disk_usage(path.parent).free < size:
        raise StoreDamaged(
            f"{path} is too damaged to take writes. forkgym copies what is intact to a new file "
            f"once the disk has {size / 1e6:.0f} MB of room. Free that much."
        )


def rebuild(source: StoreReader) -> None:
    """Copy what is intact to a new file. Afterwards, close the old one and call `adopt_rebuilt`."""
    log.warning("%s is too damaged to take writes. Copying what is intact in it.", source.path)
    draft = source.path.with_name(DRAFT)
    draft.unlink(missing_ok=True)
    try:
        with contextlib.closing(schema.connect(draft)) as db:
            schema.prepare_new_file(db)
            db.execute("PRAGMA journal_mode = OFF")
            with db:
                schema.begin_format(db, 0)
                RowCopier(source, db, in_place=False).copy()
        _fsync(draft)
        draft.rename(draft.with_name(REBUILT))
        _fsync(draft.parent)
    finally:
        draft.unlink(missing_ok=True)


def adopt_rebuilt(path: Path) -> None:
    """Put a rebuilt file in the damaged one's place. This also finishes a swap that crashed."""
    path.with_name(DRAFT).unlink(missing_ok=True)
    if not (rebuilt := path.with_name(REBUILT)).exists():
        return
    status = rebuilt.stat()
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime(status.st_mtime))
    damaged_copy = path.with_name(f"runs.damaged-{when}-{status.st_ino}.sqlite")
    for ending in ("", *SIDE_FILES):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{path}{ending}", f"{damaged_copy}{ending}")
    _fsync(path.parent)  # The old WAL must never meet the new file.
    rebuilt.rename(path)
    _fsync(path.parent)
    log.warning(
        "%s is rebuilt. Check its disk. The damaged file is kept as %s, which you can delete.",
        path,
        damaged_copy.name,
    )


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
