"""Defines `Container`, through which an environment runs commands and reads and writes files."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import posixpath
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from forkgym.endings import FailureKind
from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.container import copy_and_compare_files
from forkgym.runtimes.container.background_activity import BackgroundWatch
from forkgym.runtimes.container.channel import Channel, ContainerFailure, check
from forkgym.runtimes.container.commands import CommandResult, ContainerLimits, check_positive
from forkgym.runtimes.container.episode_scope import EpisodeScope, current_scope
from forkgym.runtimes.container.image import ContainerImage
from forkgym.runtimes.container.launcher.messages import Message
from forkgym.runtimes.container.launcher_process import Launcher, shared_launcher
from forkgym.runtimes.container.spare_inits import InitHandle
from forkgym.runtimes.container.used_time import ContainerUsage
from forkgym.runtimes.forking.volatile_text import VolatileText
from forkgym.runtimes.time_limits.fair_timeout import FairTimeout, StepBudget

MAX_IMAGE_LAYERS = 400
MAX_FROZEN_LAYERS = 50  # More would slow every lookup of a file, so later forks copy instead.
HOST_TROUBLE = (errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
KILLED = 137


class _FrozenLayer:
    """A frozen layer holds a container's changes up to a fork, which all its branches share."""

    def __init__(self, name: str) -> None:
        self.name, self.holders = name, 1


class Container:
    """A container is a private Linux system over an image. Make one with `Container.start`.

    What the policy's commands do is always reported as a result. An exception means bad arguments
    or trouble on the host, and such trouble fails the episode.
    """

    def __init__(self, launcher: Launcher, config: Message, limits: ContainerLimits) -> None:
        self.lost_processes: list[str] = []
        """In a fork, this lists the parent's processes and open files that the fork lacks."""
        self._launcher, self._config, self._limits = launcher, config, limits
        self._name, self._pid = launcher.new_name(), 0
        self._init, self._may_pass_on_init = "", not config["network"]
        self._channel: Channel | None = None
        self._frozen: list[_FrozenLayer] = []
        self._lock = asyncio.Lock()
        self._has_run = False
        self._background = BackgroundWatch(self._pid, self._request, 0.0)
        self._closing: asyncio.Future[None] | None = None
        self._scope = current_scope.get() or EpisodeScope(is_episode=False)
        if self._scope.is_closed:
            raise ContainerFailure("The episode has ended, so it can start no container.")
        self._scope.containers.append(self)

    @classmethod
    async def start(
        cls,
        image: ContainerImage,
        *,
        limits: ContainerLimits = ContainerLimits(),  # noqa: B008
        mounts: Mapping[str, str | Path] | None = None,
        network: bool = False,
    ) -> Container:
        """Start a container. `mounts` maps paths in it to folders of the host, which it may read.

        With `network`, it shares the host's network. That is for building images, not for policies.
        """
        if not isinstance(image, ContainerImage):
            raise BadRequest(f"Container.start needs a ContainerImage, not {image!r:.80}.")
        if len(image.layers) > MAX_IMAGE_LAYERS:
            raise BadRequest(f"An image may have {MAX_IMAGE_LAYERS} layers. Merge some of them.")
        config = {
            "image": [os.path.abspath(layer) for layer in image.layers],
            "env": _variables(image.env),
            "workdir": _resolved("/", image.workdir),
            "user": str(image.user),
            "identity": None,
            "network": bool(network),
            "mounts": _host_folders(mounts),
            "limits": {
                "memory": int(limits.memory_mb * 2**20),
                "disk": int(limits.disk_mb * 2**20),
                "processes": int(limits.processes),
                "output": int(limits.output_bytes),
            },
        }
        container = cls(await shared_launcher(), config, limits)
        return await container._completed(container._boot())

    async def run(self, command: str, *, seconds: float | None = None) -> CommandResult:
        """Run `command` in the container's bash, which keeps its folder, variables and jobs."""
        request = {"do": "run", "command": command.encode(errors="replace")}
        return await self._command(request, seconds)

    async def execute(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        stdin: bytes = b"",
        seconds: float | None = None,
        output_bytes: int | None = None,
        mounts: Mapping[str, str | Path] | None = None,
        copies: Mapping[str, str | Path] | None = None,
        collect: Sequence[str] = (),
        files_of: Container | None = None,
        share: Sequence[str] = (),
    ) -> CommandResult:
        """Run a program with the image's defaults, whatever was done to the shell.

        Only this program and its children see `mounts` (read-only folders of the host), `copies`
        (writable copies of such folders) and `collect` (empty folders, whose files are returned).
        With `files_of`, it sees that container's files, except in the folders `share`.
        """
        if isinstance(argv, str) or not argv or not argv[0] or any("\0" in str(a) for a in argv):
            raise BadRequest(f'execute needs a list such as ["ls", "-l"], not {argv!r:.80}.')
        if output_bytes is not None:
            check_positive("output_bytes", output_bytes)
        if files_of and files_of._closing:
            raise BadRequest("files_of must be a container that is still open.")
        if files_of:  # The request names its pid, which must never come to mean another container.
            files_of._may_pass_on_init = False
        request = {
            "do": "execute",
            "argv": [str(argument) for argument in argv],
            "env": _variables(env or {}),
            "workdir": self._path(workdir or "."),
            "user": None if user is None else str(user),
            "stdin": bytes(stdin),
            "output": int(output_bytes or self._limits.output_bytes),
            "mounts": _host_folders(mounts),
            "copies": _host_folders(copies),
            "collect": _mount_points(collect),
            "files_of": files_of and files_of._pid,
            "share": _mount_points(share),
        }
        return await self._command(request, seconds)

    async def read_file(self, path: str, *, max_bytes: int = 16 << 20) -> bytes:
        """Return a file's content. Raise `OSError` if it is missing, too large or no plain file."""
        reply = await self._file_request({"do": "read", "limit": int(max_bytes)}, path)
        return bytes(reply["data"])

    async def write_file(self, path: str, data: bytes | str, *, mode: int = 0o644) -> None:
        """Write a file and its folders for the image's user. Raise `OSError` as `open` does."""
        content = data.encode(errors="replace") if isinstance(data, str) else bytes(data)
        await self._file_request({"do": "write", "data": content, "mode": int(mode)}, path)

    async def processes(self) -> list[str]:
        """Return the command lines of the processes that run in the background."""
        return list((await self._request({"do": "processes"}))["processes"])

    async def changes(self) -> dict[str, str]:
        """Map each path that differs from the image to "added", "modified" or "deleted"."""
        return dict((await self._request({"do": "changes"}))["changes"])

    async def links(self) -> dict[str, str]:
        """Map each symbolic link among the `changes` to its target."""
        return dict((await self._request({"do": "links"}))["links"])

    async def background_differences(
        self, other: Container, volatile_patterns: Sequence[str | re.Pattern[str]] = ()
    ) -> list[str]:
        """List the paths that changed between the commands of either container, and may differ.

        That includes files that cannot be compared, such as those over 16 MB.
        """
        found = await self._background_mismatches(other, volatile_patterns)
        return sorted([*found.different, *found.unread])

    async def _background_mismatches(
        self, other: Container, volatile_patterns: Sequence[str | re.Pattern[str]]
    ) -> copy_and_compare_files.Mismatches:
        volatile = VolatileText(volatile_patterns)
        paths: set[str] = set()
        for each in (self, _another(self, other)):
            await each._background.settled()
            paths.update((await each._request({"do": "background_writes"}))["paths"])
        return await copy_and_compare_files.compare(
            self._file_request, other._file_request, paths, volatile
        )

    async def copy_to(
        self, other: Container, path: str, *, skip: Callable[[str], bool] = lambda path: False
    ) -> None:
        """Copy a file or folder to the same path in `other`, with its modes, owners and links.

        Raise `OSError` if `path` cannot be copied. What cannot be copied below it is left out.
        """
        target = _another(self, other)._file_request
        await copy_and_compare_files.copy(self._file_request, target, self._path(path), skip)

    async def fork(self) -> Container:
        """Return a container with the same files and shell state, but no background process."""
        return await self._branch(revert=None)

    async def copy(self, *, revert: Sequence[str] = ()) -> Container:
        """Return a container with the same files, except that `revert` is as in the image."""
        return await self._branch([self._path(path) for path in _listed(revert)])

    async def close(self) -> None:
        """Kill the container's processes and remove its files. A cancelled call still does that."""
        await asyncio.shield(self._begin_closing())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Container:
        if self._closing:
            return self
        raise GymError(
            'Only an environment with isolation = "container" can be copied with its containers. '
            "Elsewhere, use `await container.fork()`."
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Container cannot be pickled.")

    async def _commit(self, layer: Path) -> None:
        """Close a container that was never forked, and keep its changes as an image's `layer`."""
        assert not self._frozen
        async with self, self._exclusive():
            await self._end_init()
            await self._launcher.ask("commit", name=self._name, to=os.path.abspath(layer))

    async def _boot(
        self, session: object = None, used: int = 0, revert: Sequence[str] = ()
    ) -> None:
        frozen = [layer.name for layer in self._frozen]
        state = {"frozen": frozen, "session": session, "used": used, "revert": list(revert)}
        if spare := not self._config["network"] and self._launcher.spares.take():
            self._init, self._channel = spare
        else:
            self._init = self._launcher.new_name()
            self._channel = await self._launcher.connect({"do": "start", "init": self._init})
        reply = check(await self._channel.ask(self._config | state | {"name": self._name}))
        self._pid, self._config = reply["pid"], self._config | {"identity": reply["identity"]}
        self._background = BackgroundWatch(self._pid, self._request, reply["cpu"])

    async def _completed(self, setup: Awaitable[None]) -> Container:
        """Return this new container after `setup`, or close it if that fails or is cancelled.

        The setup itself is never cancelled, since a fork's parent may be between two layers.
        """

        async def locked() -> None:
            async with self._lock:
                with self._recording_failure():
                    await setup

        task = asyncio.ensure_future(locked())
        try:
            await asyncio.shield(task)
        except BaseException:
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await self.close()
            raise
        return self

    async def _branch(self, revert: list[str] | None) -> Container:
        twin = Container(self._launcher, self._config, self._limits)
        twin._has_run = self._has_run
        return await twin._completed(self._fill(twin, revert))

    async def _fill(self, twin: Container, revert: list[str] | None) -> None:
        async with self._exclusive() as channel:
            successor = len(self._frozen) < MAX_FROZEN_LAYERS and self._launcher.new_name()
            request = {"do": "snapshot", "name": twin._name, "successor": successor}
            snapshot = await channel.ask(request)
            if snapshot.get("frozen") and successor:
                frozen, self._name = self._name, successor
                self._frozen = [*self._frozen, _FrozenLayer(frozen)]
                await self._end_init()
                await self._boot(snapshot["session"])
            elif "error" in snapshot and successor:
                await self._launcher.ask("remove", name=successor)
            twin._frozen = self._frozen
            for layer in twin._frozen:
                layer.holders += 1
        twin.lost_processes = check(snapshot)["lost"]  # A copy that failed leaves us as we were.
        session = snapshot["session"] if revert is None else None
        await twin._boot(session, snapshot["used"], revert or ())

    def _begin_closing(self) -> asyncio.Future[None]:
        if self._closing is None:
            self._scope.containers.remove(self)
            self._closing = asyncio.ensure_future(self._remove())
        return self._closing

    async def _remove(self) -> None:
        if self._lock.locked():  # This ends a running command, whose caller then lets go.
            self._may_pass_on_init = False
            with contextlib.suppress(GymError):
                await self._launcher.ask("stop", init=self._init)
        async with self._lock:
            names = [self._name]
            for layer in self._frozen:
                layer.holders -= 1
                names += [layer.name] * (not layer.holders)
            with contextlib.suppress(GymError):  # The next launcher removes what a dead one left.
                await self._end_init()
                for name in names:
                    await self._launcher.ask("remove", name=name)

    async def _end_init(self) -> None:
        """End the processes and unmount the files. The init serves another container if it can."""
        channel, self._channel = self._channel, None
        if not channel:
            return
        if self._may_pass_on_init and channel.is_settled:
            with contextlib.suppress(GymError):  # An init that is unfit for another just ends.
                since = time.monotonic()
                await channel.ask({"do": "close"})
                if self._may_pass_on_init:  # Otherwise, a request to kill it is on its way.
                    self._launcher.spares.add(InitHandle(self._init, channel), since)
                    self._init = ""
                    return
        channel.close()
        await self._launcher.ask("stop", init=self._init)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except GymError as error:
            if not self._closing:
                self._scope.failure = self._scope.failure or error
            raise

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[Channel]:
        async with self._lock:
            with self._recording_failure():
                if self._closing or not self._channel:
                    raise ContainerFailure("The container has been closed.")
                await self._channel.settle()
                yield self._channel

    def _in_own_episode(self) -> contextlib.AbstractAsyncContextManager[Channel]:
        """Refuse a call from another episode, as through a closure that a fork has inherited."""
        caller = current_scope.get()
        if caller and caller is not self._scope and self._scope.is_episode:
            caller.failure = GymError(
                "An episode used the container of another. Keep each Container in an attribute of "
                "the environment, not in a closure, a global or the class.",
                code=FailureKind.SHARED_STATE.value,
            )
            raise caller.failure
        return self._exclusive()

    async def _request(self, request: Message) -> Message:
        async with self._in_own_episode() as channel:
            return check(await channel.ask(request))

    async def _file_request(self, request: Message, path: str) -> Message:
        request["path"] = posixpath.join(self._config["workdir"], path)
        async with self._in_own_episode() as channel:
            reply = await channel.ask(request)
            if "errno" in reply and reply["errno"] not in HOST_TROUBLE:
                raise OSError(reply["errno"], reply["error"], str(path))
            return check(reply)

    async def _command(self, request: Message, seconds: float | None) -> CommandResult:
        check_positive("seconds", seconds := self._limits.seconds if seconds is None else seconds)
        await self._background.settled()
        async with self._in_own_episode() as channel:
            step = self._scope.budget or StepBudget(seconds)
            if step.used >= step.limit:
                return CommandResult(status=KILLED, output="", limit="time")
            spent = StepBudget(min(seconds, step.limit - step.used), resolution=step.resolution)
            try:
                reply, timed_out = await self._within(spent, channel, request)
            finally:
                step.used += spent.used
            if reply.get("no_shell") and not self._has_run:
                raise BadRequest("run needs bash in the image. Add it, or use execute.")
        self._has_run = True
        reply["limit"] = "time" if timed_out else reply.get("limit")
        if limit := reply["limit"]:
            self._scope.incidents["timeout" if limit == "time" else limit] += 1
        return CommandResult(
            status=reply["status"],
            output=reply["output"],
            limit=limit,
            omitted=reply["omitted"],
            seconds=spent.used,
            shell_restarted=reply.get("shell_ended", False),
            files=reply.get("files", {}),
        )

    async def _within(
        self, budget: StepBudget, channel: Channel, request: Message
    ) -> tuple[Message, bool]:
        """Return a command's reply, and whether the command used up `budget`."""
        background = self._background
        usage = ContainerUsage(self._pid, self._limits.cpus, channel.has_news, background.idle_cpu)
        reply = background.idle_cpu = None
        try:
            async with FairTimeout(usage, budget.limit, budget):
                channel.post(request)
                reply = await channel.reply()
        except BaseException as error:
            channel.post({"do": "interrupt"}, is_answered=False)
            if not isinstance(error, TimeoutError):
                raise
            return check(reply or await channel.timely_reply()), True
        finally:
            background.cpu_after_command = usage.cpu
        background.idle_cpu = usage.cpu if reply.get("idle") else None
        return check(reply), False

    def _path(self, path: str) -> str:
        return _resolved(self._config["workdir"], path)


def _resolved(folder: str, path: str) -> str:
    if "\0" in str(path):
        raise BadRequest(f"A path cannot hold a null character, as {path!r:.80} does.")
    return "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/")


def _another(container: Container, other: object) -> Container:
    if not isinstance(other, Container) or other is container or other._closing:
        raise BadRequest(f"This needs another Container that is still open, not {other!r:.80}.")
    return other


def _listed(paths: Sequence[str]) -> Sequence[str]:
    return [paths] if isinstance(paths, str) else paths


def _mount_points(paths: Sequence[str]) -> list[str]:
    for path in (paths := _listed(paths)):
        if not str(path).startswith("/") or _resolved("/", path) == "/":
            raise BadRequest(f"A folder in a container needs a full path below /, not {path!r}.")
    return [_resolved("/", path) for path in paths]


def _host_folders(folders: Mapping[str, str | Path] | None) -> dict[str, str]:
    sources = [os.path.abspath(path) for path in (folders or {}).values()]
    for source in sources:
        if not os.path.isdir(source):
            raise BadRequest(f"{source} is not a folder, so a container cannot be given it.")
    return dict(zip(_mount_points(list(folders or {})), sources, strict=True))


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise BadRequest(f"{name!r:.80} cannot be set as an environment variable.")
    return {str(name): str(value) for name, value in env.items()}
