"""Forks the init of each container, and removes the folders of those that have ended.

The zygote lives as long as the service holds its socket. However the service ends, the zygote
then kills all containers and removes their folders. Its parent, the cleaner, only waits to do the
same, so either may be killed too: Ray kills the children of a worker that ends. If both are killed,
the next zygote removes the folders.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import fcntl
import gc
import itertools
import marshal
import os
import resource
import select
import signal
import sys
from collections.abc import Callable

from . import file_trees, init, linux, messages, mounts, reusable_init, seccomp
from .linux import FOLDER, closing, step
from .messages import Message

INLINE_REMOVALS = 100  # A larger folder is removed by a child, so that no start waits for it.
FOLDER_PREFIX = "launcher-"


class Zygote:
    """A zygote works in a folder of its own below `parent`, which it keeps locked."""

    def __init__(self, control: _socket.socket, parent: str, ids: int) -> None:
        self._control, self._exits = control, linux.child_exits()
        self._inits: dict[str, int] = {}
        self._after_exit: dict[int, list[Callable[[], None]]] = {}
        self._parent = os.open(parent, FOLDER)
        self._name = f"{FOLDER_PREFIX}{os.urandom(6).hex()}"
        fcntl.flock(self._parent, fcntl.LOCK_EX)
        self._remove_abandoned()
        os.mkdir(self._name, 0o700, dir_fd=self._parent)
        self._state = file_trees.open_folder(self._parent, self._name)
        fcntl.flock(self._state, fcntl.LOCK_EX)
        fcntl.flock(self._parent, fcntl.LOCK_UN)
        os.chdir(self._state)
        self._ids = ids

    def serve(self) -> None:
        with step("keep an overlay's marks, to mount the overlay"):
            os.setxattr(self._state, "user.forkgym", b"")
        mounts.prepare_shared_parts(self._ids)
        self._inherited = init.Inherited(self._ids)
        self._inherited.can_freeze = _can_watch_renames(self._inherited.rename_filter)
        # An init's root belongs to the policy, so no import may ever look there.
        sys.path.clear()
        sys.meta_path.clear()
        gc.freeze()
        self._control.send(b"ready")
        os.dup2(1, 2)
        while True:
            ready = select.select([self._control.fileno(), self._exits], [], [])[0]
            if self._exits in ready:
                self._reap()
            if self._control.fileno() in ready:
                data, attached, _, _ = self._control.recvmsg(8192, _socket.CMSG_LEN(4))
                if not data:
                    return
                for _, _, channel in attached:
                    self._handle(marshal.loads(data), int.from_bytes(channel, sys.byteorder))

    def shut_down(self) -> None:
        """Wait until every descendant has ended, and remove our folder if it is still there."""
        for pid in self._inits.values():
            os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        with contextlib.suppress(OSError):
            linux.unmount("dev")
        file_trees.remove(self._parent, self._name)

    def _handle(self, request: Message, channel: int) -> None:
        def answer() -> None:
            with closing(channel):
                _reply(channel, lambda: getattr(self, f"_do_{request['do']}")(request, channel))

        if pid := self._inits.get(request["init"]):  # A request first ends the init that it names.
            os.kill(pid, signal.SIGKILL)
            self._after_exit.setdefault(pid, []).append(answer)
        else:
            answer()

    def _reap(self) -> None:
        ended = linux.reap(self._exits)
        self._inits = {name: pid for name, pid in self._inits.items() if pid not in ended}
        for pid in ended:
            for answer in self._after_exit.pop(pid, []):
                answer()

    # Each method below serves one kind of request. If it returns None, a child answers.

    def _do_start(self, request: Message, channel: int) -> None:
        with step("create a container's namespaces"):
            pid = linux.clone(linux.NEW_PIDS)
        if not pid:
            try:
                reusable_init.main(channel, self._inherited)
            finally:
                os._exit(0)
        self._inits[request["init"]] = pid

    def _do_stop(self, request: Message, channel: int) -> Message:
        return {}

    def _do_remove(self, request: Message, channel: int) -> Message | None:
        steps = file_trees.removal(self._state, request["name"])
        if len(list(itertools.islice(steps, INLINE_REMOVALS))) < INLINE_REMOVALS:
            return {}
        del steps
        return self._in_child(channel, lambda: file_trees.remove(self._state, request["name"]))

    def _do_commit(self, request: Message, channel: int) -> Message | None:
        def move() -> None:
            upper, (above, name) = f"{request['name']}/upper", os.path.split(request["to"])
            try:
                os.rename(upper, request["to"])
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                parent, draft = os.open(above, FOLDER), f"{name}.{self._name}"
                try:
                    file_trees.copy_tree(os.open(upper, FOLDER), parent, draft)
                    os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
                finally:
                    file_trees.remove(parent, draft)

        return self._in_child(channel, move)

    def _in_child(self, channel: int, work: Callable[[], Message | None]) -> Message | None:
        if not linux.clone():
            try:
                linux.close_all_but(channel, self._state)
                _reply(channel, lambda: work() or {})
            finally:
                os._exit(0)
        return None

    def _remove_abandoned(self) -> None:
        for name in os.listdir(self._parent):
            if name.startswith(FOLDER_PREFIX):
                with (
                    contextlib.suppress(OSError),
                    closing(file_trees.open_folder(self._parent, name)) as folder,
                ):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    file_trees.remove(self._parent, name)


def _reply(channel: int, work: Callable[[], Message | None]) -> None:
    try:
        reply = work()
    except (OSError, linux.Refused) as error:
        reply = messages.error_reply(error)
    if reply is not None:
        with contextlib.suppress(OSError):  # The service need not wait for the answer.
            messages.send(channel, reply)


def _can_watch_renames(renames: seccomp.Filter) -> bool:
    """Return whether a filter may have a listener, which it cannot if the host's filter has one."""
    if not (pid := linux.clone()):
        try:
            renames.install(seccomp.NEW_LISTENER)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _restart_from_read_only_python() -> None:
    """Run again from a read-only mount, so that no /proc/PID/exe leads to a writable Python."""
    python = os.path.realpath(sys.executable)
    with step("create a mount namespace"):
        linux.call("unshare", linux.NEW_MOUNTS)
        linux.call("mount", None, "/", None, linux.RECURSIVE | linux.SLAVE, None)
        linux.bind(python, python)
        linux.restrict(linux.CWD, python, linux.READ_ONLY)
    os.execve(python, [python, *sys.orig_argv[1:], "restarted"], os.environ)


def main(parent: str, ids: str, restarted: str = "") -> None:
    """Serve the socket on standard input. Until that gets "ready", errors go to standard error."""
    try:
        if linux.COLUMN is None:
            raise linux.Refused(f"cannot filter system calls on {os.uname().machine}")
        if not restarted:
            _restart_from_read_only_python()
        # A signal that the service ignores would stay ignored in every command.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
            signal.signal(number, signal.SIG_DFL)
        linux.stop_ignoring_reserved_signals()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        linux.prctl(linux.SET_DUMPABLE, 0)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
        os.umask(0)
        control = _socket.socket(fileno=os.dup(0))
        os.dup2(1, 0)
        zygote = Zygote(control, parent, int(ids))
        linux.prctl(linux.ADOPT_ORPHANS, 1)
        try:
            if os.fork():
                linux.set_title("forkgym-cleaner")
                control.close()
            else:
                linux.set_title("forkgym-zygote")
                zygote.serve()
        finally:
            zygote.shut_down()
    except linux.Refused as refusal:
        sys.exit(str(refusal))
