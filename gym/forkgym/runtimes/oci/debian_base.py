"""Builds the image `forkgym/debian` with mmdebstrap, from this machine's package sources."""

from __future__ import annotations

import logging
import platform
import re
import shutil
from pathlib import Path

from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.container.id_mapping import id_mapping
from forkgym.runtimes.oci.build_subprocesses import require_program, run_program, run_worker
from forkgym.runtimes.oci.layer_cache import LayerCache
from forkgym.runtimes.oci.stored_image import StoredImage

log = logging.getLogger("forkgym")

NAME = "forkgym/debian"
RELEASES = {"latest": "bookworm", "12": "bookworm", "13": "trixie"}
OPTIONS = [
    "--variant=minbase",
    "--include=ca-certificates",
    *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
    "--dpkgopt=path-include=/usr/share/man/man[0-9]",
    "--dpkgopt=force-unsafe-io",
    '--aptopt=Acquire::Languages "none"',
    '--aptopt=DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb || true"; }',
    '--aptopt=Dir::Cache::pkgcache ""; Dir::Cache::srcpkgcache ""',
]
FILES = {"usr/sbin/policy-rc.d": "#!/bin/sh\nexit 101\n"}
"""As in Debian's own image, installing a package starts no service."""

HOST_APT_SETTINGS = re.compile(r"Acquire::(Check-Valid-Until|Check-Date) .*")


async def debian_base(cache: LayerCache, tag: str) -> StoredImage:
    """Return a minimal Debian with certificates. `tag` is a release's code name or number."""
    release = RELEASES.get(tag or "latest", tag)
    if not re.fullmatch("[a-z]+", release):
        raise BadRequest(f"{NAME} has no tag {tag}. Name a release, such as {NAME}:trixie.")

    async def write(folder: Path, archive: Path) -> None:
        program = require_program("mmdebstrap", f"Building {NAME}")
        if id_mapping().size == 1:
            raise GymError(
                f"Building {NAME} needs a range for this user in /etc/subuid and /etc/subgid, and "
                "the program newuidmap. Or run `gym prepare` elsewhere, and copy the cache."
            )
        log.info("Building %s:%s. This happens once, and takes about a minute.", NAME, release)
        options = [*OPTIONS, *await _host_apt_options(), "--mode=root", "--skip=chroot/mount/sys"]
        command = [program, *options, release, folder, *await _host_sources(release)]
        failure = f"Could not build {NAME}:{release} from this machine's package sources"
        await run_worker(
            folder.parent,
            failure,
            "bootstrap",
            command=command,
            files=FILES,
            target=folder,
            archive=archive,
        )

    step = (NAME, release, platform.machine(), OPTIONS, FILES)
    return await cache.add_layer(StoredImage(cmd=("bash",)), step, write)


def debian_sources(listing: str, host_release: str, release: str) -> list[str]:
    """Return the sources of `release`, given the host's as lines of URL, suite and component.

    >>> debian_sources("file:/a/ bookworm-updates main\\nfile:/b/ nodistro main", "bookworm", "sid")
    ['deb file:/a/ sid-updates main']
    """
    suite = rf"(?:{host_release}|stable|oldstable)(|-updates|-security)"
    found = re.findall(rf"^(\S+) {suite} main$", listing, re.MULTILINE)
    return list(dict.fromkeys(f"deb {url} {release}{kind} main" for url, kind in found))


async def _host_sources(release: str) -> list[str]:
    """Return no sources on a host that is not Debian, so that mmdebstrap uses its default."""
    host = platform.freedesktop_os_release()
    if host["ID"] != "debian" or not shutil.which("apt-get"):
        return []
    fields = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    command = ["apt-get", "indextargets", "--format", fields]
    failure = "Could not list this machine's package sources"
    # Other vendors use Debian's suite names too. Only lists that were downloaded tell the origin.
    listing = await run_program([*command, "Origin: Debian"], failure)
    listing = listing or await run_program([*command, "--no-release-info"], failure)
    return debian_sources(listing, host.get("VERSION_CODENAME", "stable"), release)


async def _host_apt_options() -> list[str]:
    """Return the host's settings without which a snapshot of the archive counts as expired."""
    settings = await run_program(["apt-config", "dump"], "Could not read apt's settings")
    return [f"--aptopt={line}" for line in settings.splitlines() if HOST_APT_SETTINGS.match(line)]
