"""Makes the folder that stands in for the package servers while a task's scripts run offline."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.oci.build_subprocesses import run_worker
from forkgym.runtimes.oci.layer_cache import LayerCache
from forkgym.runtimes.oci.offline.downloads import Downloads, files_version, script_text
from forkgym.runtimes.oci.offline.script_needs import ScriptNeeds, read_needs
from forkgym.runtimes.oci.stored_image import Layer, StoredImage, key_of


@dataclass(frozen=True)
class OfflinePackages:
    """Holds a package mirror. Mount `folder` read-only at `mount_point`, and set `env`."""

    folder: Path
    mount_point: str
    unavailable: tuple[str, ...]
    """This lists the scripts' commands whose downloads the mirror cannot hold."""

    def env(self, path: str) -> dict[str, str]:
        """Return the variables that make apt, pip and uv use the mirror. `path` is the old PATH."""
        index = f"file://{self.mount_point}/simple"
        variables = {
            "PATH": f"{self.mount_point}/bin:{path}",
            "PIP_INDEX_URL": index,
            "PIP_EXTRA_INDEX_URL": index,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "UV_DEFAULT_INDEX": index,
            "UV_CONFIG_FILE": f"{self.mount_point}/uv.toml",
            "UV_NO_CACHE": "1",
            "UV_PYTHON_DOWNLOADS": "manual",
        }
        if (self.folder / "apt.conf").exists():
            variables["APT_CONFIG"] = f"{self.mount_point}/apt.conf"
        if (self.folder / "python").exists():
            variables["UV_PYTHON_INSTALL_DIR"] = f"{self.mount_point}/python"
        return variables


async def make_mirror(
    cache: LayerCache,
    image: StoredImage,
    scripts: Sequence[Path],
    files: Mapping[str, Path],
    env: Mapping[str, str],
    name: str,
    including: OfflinePackages | None,
) -> OfflinePackages:
    """Return a mirror with all that `scripts` install when they run in `image`."""
    if not re.fullmatch(r"[\w-]+", name):
        raise BadRequest(f"The name of offline packages must be one word, not {name!r}.")
    variables = {**image.env, **env}
    needs = await asyncio.to_thread(read_needs, scripts, files, variables, image.workdir)

    async def download() -> dict[str, Any]:
        downloads = Downloads(cache, image, needs, files)
        try:
            await downloads.fetch()
        except GymError as error:
            names = ", ".join(map(str, scripts))
            raise GymError(f"Could not download what {names} installs. {error}") from None
        return {"parts": list(dict.fromkeys(downloads.parts)), "unavailable": downloads.unavailable}

    reads_files = any(install.paths for install in needs.python)
    inputs = (asdict(image), asdict(needs), await files_version(files) if reads_files else None)
    found = await cache.remember(key_of("mirror", inputs), download)
    mount_point = f"/opt/forkgym/{name}"
    own_files = _own_files(needs, mount_point)
    more_wheels = [including.folder / "wheels"] if including else []

    async def assemble(target: Path) -> None:
        parts = [(await cache.folders([Layer(*part)]))[0] for part in found["parts"]]
        async with cache.layer_scratch() as scratch:
            failure = "Could not assemble the offline packages"
            await run_worker(
                scratch,
                failure,
                "assemble_mirror",
                parts=parts,
                wheels=more_wheels,
                files=own_files,
                target=target,
            )

    key = key_of("mirror", found["parts"], own_files, list(map(str, more_wheels)))
    folder = await cache.local_folder(key, assemble)
    return OfflinePackages(folder, mount_point, (*needs.unavailable, *found["unavailable"]))


def _own_files(needs: ScriptNeeds, mount_point: str) -> dict[str, str]:
    """Return the mirror's settings and wrappers, by their paths in it."""
    files = {"uv.toml": ""}
    if needs.apt:
        files |= dict.fromkeys(("bin/apt", "bin/apt-get"), script_text("apt_wrapper.sh"))
        files["apt/Packages"] = ""
        files["apt.list"] = "deb [trusted=yes] file:@MIRROR@/apt ./\n"
        files["apt.conf"] = (
            'Dir::Etc::SourceList "@MIRROR@/apt.list";\nDir::Etc::SourceParts "/dev/null";\n'
        )
    if needs.uv is not None:
        files |= dict.fromkeys(("bin/curl", "bin/wget"), script_text("download_wrapper.sh"))
        files |= {f"bin/{n}": f'#!/bin/sh\nexec @MIRROR@/uv/{n} "$@"\n' for n in ("uv", "uvx")}
    return {path: text.replace("@MIRROR@", mount_point) for path, text in files.items()}
