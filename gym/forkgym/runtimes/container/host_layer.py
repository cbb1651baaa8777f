"""Makes an image layer from this machine's own programs, which needs no download."""

from __future__ import annotations

import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from forkgym.errors import BadRequest
from forkgym.runtimes.container.host_requirements import unsupported_host
from forkgym.runtimes.container.id_mapping import as_container_root, id_mapping

SEARCH_PATH = "/usr/bin:/bin:/usr/sbin:/sbin:/usr/local/bin"
LINKED_INTO_USR = ("bin", "sbin", "lib", "lib64")
FOLDERS = {"etc": 0o755, "root": 0o700, "run": 0o755, "tmp": 0o1777, "var/tmp": 0o1777}
FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/tmp:/bin/bash\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
}


def host_layer(programs: Sequence[str], paths: Sequence[Path], folder: Path) -> Path:
    """Return the layer's path, and first make the layer unless `folder` already has it."""
    sources = {Path("/usr/bin", Path(name).name): _find(name) for name in programs}
    sources |= {path.absolute(): path for path in paths}
    try:
        versions = [(str(to), str(path), path.stat().st_mtime_ns) for to, path in sources.items()]
    except OSError as error:
        raise BadRequest(f"{error.filename} cannot go into an image: {error.strerror}.") from None
    key = hashlib.sha256(repr((id_mapping().name, sorted(versions))).encode()).hexdigest()[:16]
    layer = folder.absolute() / f"host-{key}"
    if not layer.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _fill(draft := Path(scratch, "layer"), sources)
            _give_to_container_root(draft)
            try:
                draft.rename(layer)
            except OSError:
                if not layer.exists():  # Otherwise another process has made it meanwhile.
                    raise
    return layer


def _find(program: str) -> Path:
    if not (found := shutil.which(program, path=SEARCH_PATH)):
        raise BadRequest(f"{program} is not in {SEARCH_PATH}. Install it, or give its full path.")
    return Path(found)


def _fill(root: Path, sources: dict[Path, Path]) -> None:
    for name in LINKED_INTO_USR:
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for name in FOLDERS:
        (root / name).mkdir(parents=True)
    for name, text in FILES.items():
        (root / name).write_text(text)
        (root / name).chmod(0o644)
    binaries = [
        file
        for path in sources.values()
        for file in (path.rglob("*.so") if path.is_dir() else [path])
    ]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    libraries = {Path(path): Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}
    for path, source in (libraries | sources).items():
        target = root / path.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, ignore_dangling_symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy2(source, target)
    for path in [root, *root.rglob("*/")]:  # The service's umask must not shape the image.
        path.chmod(FOLDERS.get(str(path.relative_to(root)), 0o755))


def _give_to_container_root(folder: Path) -> None:
    command = as_container_root(["chown", "-hR", "0:0", str(folder)])
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise unsupported_host(done.stderr)
