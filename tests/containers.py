"""An image for tests, made in a second from this machine's own programs."""

import contextlib
import functools
import subprocess

import psutil
from tests.support import CACHE

from forkgym import ContainerImage

PROGRAMS = """
    base64 basename cat chmod chown cp cut date dd dirname du echo env false find grep head id ln
    ls mkdir mkfifo mktemp mv nohup readlink rm rmdir sed seq setsid sleep sort stat tail tar
    tee touch tr true truncate uname uniq unshare wc xargs yes
""".split()  # noqa: SIM905
SYSTEM_PYTHON = "/usr/bin/python3"


@functools.cache
def small_image(python=False, folder=CACHE / "host-images"):
    """bash and the usual small tools, and with `python` the system's python3."""
    if not python:
        return ContainerImage.from_host(PROGRAMS, folder)
    ask = [SYSTEM_PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"]
    library = subprocess.check_output(ask, text=True).strip()
    return ContainerImage.from_host([*PROGRAMS, SYSTEM_PYTHON], folder, paths=[library])


async def said(container, command):
    """What a command that must succeed prints."""
    result = await container.run(command)
    assert (result.status, result.limit) == (0, None), result
    return result.output.strip()


def sleeping(service, *command):
    """The process of a container that sleeps in `command`, or None."""
    for each in service.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            if each.cmdline() == list(command) and each.status() == psutil.STATUS_SLEEPING:
                return each
    return None
