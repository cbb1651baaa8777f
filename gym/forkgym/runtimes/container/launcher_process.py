"""Starts the launcher's zygote, which all containers of this process share, and talks to it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import itertools
import marshal
import os
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

from forkgym.errors import GymError
from forkgym.runtimes.container.channel import Channel, ContainerFailure, check
from forkgym.runtimes.container.host_requirements import unsupported_host
from forkgym.runtimes.container.id_mapping import as_container_root, id_mapping
from forkgym.runtimes.container.launcher.messages import Message
from forkgym.runtimes.container.spare_inits import SpareInits

BOOT = (
    "import sys; sys.path += sys.argv[1:2]; from launcher.zygote import main; main(*sys.argv[2:])"
)
START_SECONDS, EXIT_SECONDS, RETRY_SECONDS = 300, 30, 0.01

_lock = threading.Lock()
_launchers: dict[tuple[int, Path], Launcher] = {}
_folder = Path("/var/tmp")


def keep_containers_in(folder: Path) -> None:
    """Choose where this process keeps the changes of the containers that it starts from now on."""
    global _folder
    _folder = folder


async def shared_launcher() -> Launcher:
    key = os.getpid(), _folder

    def start() -> Launcher:
        with _lock:
            if key not in _launchers or not _launchers[key].is_alive():
                if dead := _launchers.pop(key, None):
                    dead.stop()
                _launchers[key] = Launcher(key[1])
            return _launchers[key]

    launcher = _launchers.get(key)
    return launcher if launcher and launcher.is_alive() else await asyncio.to_thread(start)


def stop_launchers() -> None:
    """End this process's containers before it exits, and wait until their files are gone."""
    with _lock:
        while _launchers:
            _launchers.popitem()[1].stop()


class Launcher:
    """A launcher knows by name each init, and each folder that holds a container's changes."""

    def __init__(self, folder: Path) -> None:
        self._names, self._owner = itertools.count(), os.getpid()
        self.spares = SpareInits()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [Path(__file__).parent, _private_folder(folder), id_mapping().size]
        command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", BOOT, *map(str, arguments)]
        with theirs:
            self._process = subprocess.Popen(
                as_container_root(command),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={
                    key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in os.environ
                },
                cwd="/",
                start_new_session=True,  # A signal to the service's group must leave it to tidy up.
            )
        assert self._process.stderr
        with self._process.stderr as errors:
            self._control.settimeout(START_SECONDS)
            if not self._control.recv(16):
                self.stop()
                raise unsupported_host(errors.read().decode(errors="replace"))
        self._control.setblocking(False)
        atexit.register(self.stop)

    def is_alive(self) -> bool:
        try:
            return bool(self._control.recv(1))  # The zygote sends nothing, so this is its end.
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def new_name(self) -> str:
        return str(next(self._names))

    async def connect(self, request: Message) -> Channel:
        """Send `request`, and return the channel on which it is answered."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unless_sent:
            unless_sent.enter_context(ours)
            while True:
                try:
                    socket.send_fds(self._control, [marshal.dumps(request)], [theirs.fileno()])
                    break
                except BlockingIOError:
                    await asyncio.sleep(RETRY_SECONDS)
                except OSError as error:
                    raise ContainerFailure(f"The launcher of containers failed: {error}.") from None
            unless_sent.pop_all()
        return Channel(ours)

    async def ask(self, do: str, *, init: str = "", **details: str) -> None:
        """Have the zygote end `init`, if one is named, and then serve the request."""
        with contextlib.closing(await self.connect({"do": do, "init": init, **details})) as channel:
            check(await channel.ask())

    def stop(self) -> None:
        """End all containers, and wait until their files are gone."""
        self._control.close()
        self.spares.close()
        if os.getpid() == self._owner:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)


def _private_folder(parent: Path) -> Path:
    """Return a folder that only this user can enter, since containers may leave setuid files."""
    folder = parent / f"forkgym-containers-{os.geteuid()}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(0, "It belongs to another user")
        os.chown(folder, -1, os.getegid())
        folder.chmod(0o700)
    except OSError as error:
        raise GymError(
            f"Containers cannot be kept in {folder}: {error.strerror}. Set --container-dir to a "
            "folder on a local disk that this user may write."
        ) from None
    return folder
