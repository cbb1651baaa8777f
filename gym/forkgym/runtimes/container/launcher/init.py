"""Runs as the first process of a container, and serves the service's requests one at a time.

The kernel kills every process of the container when this one ends, which it does as soon as the
service closes its channel or the zygote dies. `reusable_init` runs it.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable

from . import container_files, file_entries, file_trees, linux, messages, mounts, processes, seccomp
from .background_writes import BackgroundWrites
from .frozen_folder_renames import FrozenRenames
from .linux import FOLDER, closing
from .messages import Message
from .output import Output
from .per_command_mounts import PrivateMounts
from .resource_watch import ResourceWatch, host_memory_kills
from .shell import Shell, memory_file
from .spawning import DEFAULT_PATH, NOT_FOUND, Program, Spawner, SpawnFailure, UserNamespace

COMMAND_WATCH_SECONDS, BACKGROUND_WATCH_SECONDS = 0.05, 0.25
# Beyond these sizes, copying the changes costs more than starting the parent again.
MAX_COPIED_ENTRIES, MAX_COPIED_BYTES = 200, 8 << 20
ALL_CHILDREN = 0x40000000  # This also waits for a child that ends without sending SIGCHLD.
DISK_FULL = {"error": "The disk that holds --container-dir is full. Free some of it."}


class Inherited:
    """Holds what a container gets from the zygote, and from earlier containers of its init."""

    def __init__(self, ids: int) -> None:
        self.ids = ids
        self.host_mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self.state = os.open(".", FOLDER)
        self.command_filter = seccomp.command_filter(ids)
        self.rename_filter = seccomp.rename_filter()
        self.can_freeze = False
        self.users, self.has_unused_network = UserNamespace(ids), False

    def descriptors(self) -> list[int]:
        return [each for each in (self.host_mounts, self.state, self.users.descriptor) if each >= 0]


class Command:
    """Tracks the command that the service is waiting for."""

    def __init__(
        self, output: Output, older: set[int], private: PrivateMounts | None = None
    ) -> None:
        self.output, self.private = output, private
        self.pid = 0
        self.older = older
        self.limit: str | None = None
        self.host_memory_kills = host_memory_kills()


class Init:
    """An init sets up its container from the current folder, which is the zygote's."""

    def __init__(self, channel: int, inherited: Inherited, config: Message) -> None:
        self._channel, self._inherited, self._config = channel, inherited, config
        self._limits = limits = config["limits"]
        self._host_pid = int(os.readlink("/proc/self"))
        self._state = os.open(".", FOLDER)
        self._set_up_root()
        self._user = config["identity"] or self._first_user()
        self._spawner = Spawner(
            inherited.users, inherited.command_filter, limits, self._pid_counter
        )
        self._watch = ResourceWatch(
            self._layers.upper, limits["memory"], limits["disk"], config["used"]
        )
        self._writes = BackgroundWrites({"": self._layers.upper, "/dev/shm": self._shared_memory})
        session = config["session"] or {}  # A fork goes on where its parent's session stands.
        self._shell = Shell(session.get("shell"), limits["output"])
        self._shell.output.unread = session.get("unread", (b"", 0))
        self._shell_pid, self._spawner.last_pid = session.get("pids", (0, 0))
        self._command: Command | None = None
        self._is_open = True
        self._next_watch: float | None = None
        self._unreported_limit: str | None = session.get("limit")
        self._exits = linux.child_exits()
        self._poll, self._handlers = select.poll(), dict[int, Callable[[], object]]()
        self._listen(self._exits, self._reap)
        self._listen(self._shell.output.reader, self._shell.output.read)
        self._listen(channel, self._handle_request)
        if self._layers.frozen:
            renames = FrozenRenames(inherited.rename_filter, self._root, self._layers)
            self._listen(renames.listener, renames.answer)

    def serve(self) -> None:
        """Answer requests until the service closes the container."""
        earlier_cpu = sum(os.times()[2:4])  # The processes of earlier containers have used this.
        started = {"pid": self._host_pid, "identity": self._user, "cpu": earlier_cpu}
        messages.send(self._channel, started)
        while self._is_open:
            due = self._next_watch and max(0.0, self._next_watch - time.monotonic()) * 1000
            ready = [(each, self._handlers[each]) for each, _ in self._poll.poll(due)]
            for descriptor, handler in ready:
                if self._handlers.get(descriptor) is handler:  # An earlier one may have closed it.
                    handler()
            if self._next_watch and time.monotonic() >= self._next_watch:
                self._enforce_limits()

    def end_processes(self) -> bool:
        """Make the pid namespace as it was when new, and return whether that was possible."""
        if self._layers.frozen or self._pid_counter is None:  # The filter on renames would stay.
            return False
        processes.send(processes.EVERYONE, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-1, ALL_CHILDREN)
        # In a new init, the process that makes the user namespace takes the pid 2.
        os.pwrite(self._pid_counter, b"1" if self._inherited.users.descriptor < 0 else b"2", 0)
        return True

    def _set_up_root(self) -> None:
        config = self._config
        with closing(file_trees.make_folder(self._state, config["name"])) as own:
            self._layers = mounts.mount_root(
                own, config["image"], config["frozen"], config["network"]
            )
            self._root = os.open("root", FOLDER)
            if config["revert"]:
                self._layers.revert(self._root, config["revert"])
            self._pid_counter = mounts.mount_kernel_folders(
                config["network"], self._inherited.has_unused_network, self._limits["memory"]
            )
            self._shared_memory = os.open("root/dev/shm", FOLDER)
            if os.access("shm", os.F_OK, dir_fd=own):
                with closing(file_trees.open_folder(own, "shm")) as saved:
                    file_trees.restore_into(saved, self._shared_memory)
        mounts.check_mount_points(self._layers, config["mounts"])
        binds = {to: mounts.read_only_bind(path) for to, path in config["mounts"].items()}
        mounts.enter_root()
        mounts.attach_all(self._root, binds)

    def _first_user(self) -> container_files.User:
        user = container_files.find_user(self._root, self._config["user"], self._inherited.ids)
        container_files.make_folders(self._root, self._config["workdir"], user)
        return user

    def _listen(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN)

    def _ignore(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def _handle_request(self) -> None:
        request = messages.receive(self._channel)
        try:
            reply = getattr(self, f"_do_{request['do']}")(request)
        except SpawnFailure as failure:
            reply = failure.reply
        except (OSError, linux.Refused) as error:
            reply = messages.error_reply(error)
        if reply is not None:
            messages.send(self._channel, reply)

    # Each method below serves one kind of request. One that returns None is answered later.

    def _do_run(self, request: Message) -> Message | None:
        shell = self._shell
        self._writes.end()
        self._reap()
        if not shell.pid and not self._start_shell():
            note = "bash: No such file or directory\n"
            return {"status": NOT_FOUND, "no_shell": True, **shell.output.take(note)}
        command = Command(shell.output, self._other_pids())
        command.pid = shell.pid
        shell.submit(request["command"])
        self._begin(command)
        return None

    def _do_execute(self, request: Message) -> None:
        mounts.check_mount_points(self._layers, PrivateMounts.paths_in(request))
        self._writes.end()
        private = PrivateMounts(request, self._inherited.host_mounts, self._limits["memory"])
        output = Output(request["output"])
        command = Command(output, processes.pids(), private)

        def read() -> None:
            if not output.read():  # The command has ended, and so has all that it left running.
                self._ignore(output.reader)
                os.close(output.reader)

        self._listen(output.reader, read)
        descriptors = {0: memory_file(request["stdin"])}
        descriptors |= {number: os.dup(output.writer) for number in (1, 2)}
        env = self._config["env"] | request["env"]
        program = Program(request["argv"], env, request["workdir"], descriptors)
        program.is_shielded = bool(private)
        try:
            # No background process may disturb the making of the mount points.
            with processes.paused() if private else contextlib.nullcontext():
                command.pid = self._spawner.start(
                    program, lambda: private.enter(self._inherited.ids, self._user)
                )
        except BaseException:
            os.close(output.writer)
            private.finish()
            raise
        self._begin(command)

    def _do_close(self, request: Message) -> None:
        self._is_open = False

    def _do_interrupt(self, request: Message) -> None:
        if command := self._command:
            command.limit = command.limit or "time"
            processes.kill_all_but(command.older)

    def _do_read(self, request: Message) -> Message:
        return {"data": container_files.read_file(self._root, request["path"], request["limit"])}

    def _do_write(self, request: Message) -> Message:
        path, data, mode = request["path"], request["data"], request["mode"]
        return self._write(container_files.write_file, path, data, mode, self._user)

    def _do_read_entry(self, request: Message) -> Message:
        return file_entries.read(self._root, request["path"], request["limit"], request["follow"])

    def _do_write_entry(self, request: Message) -> Message:
        path, entry, follow = request["path"], request["entry"], request["follow"]
        return self._write(file_entries.write, path, entry, self._user, follow)

    def _write(self, write: Callable[..., None], *arguments: object) -> Message:
        try:
            write(self._root, *arguments)
        except OSError:
            if self._watch.is_host_disk_full():
                return DISK_FULL
            raise
        return {}

    def _do_processes(self, request: Message) -> Message:
        return {"processes": self._background()}

    def _do_activity(self, request: Message) -> Message:
        table = {pid: each for pid, each in processes.living().items() if pid != self._shell.pid}
        return {
            "programs": [name for pid in table if (name := processes.program(pid))],
            "jobs": [pid for pid, each in table.items() if each.parent not in table],
            "sockets": processes.open_sockets(),
            "busy": any(map(processes.is_busy, table)),
        }

    def _do_changes(self, request: Message) -> Message:
        with processes.paused():
            return {"changes": self._layers.changes()}

    def _do_links(self, request: Message) -> Message:
        with processes.paused():
            return {"links": self._layers.links(self._root)}

    def _do_background_writes(self, request: Message) -> Message:
        return {"paths": self._writes.paths()}

    def _do_snapshot(self, request: Message) -> Message:
        """Fill the folder of a fork. If the changes are to be frozen, also fill our next folder."""
        shell = self._shell
        with processes.paused():
            shell.note_folder()
            lost = self._background() + (shell.uncopyable_parts() if shell.pid else [])
            survey = file_trees.Survey(self._layers.upper)
            count, size = survey.entries - survey.kept_entries, survey.bytes - survey.kept_bytes
            is_large = count > MAX_COPIED_ENTRIES or size > MAX_COPIED_BYTES
            # A copy has new inodes, which would make git take its index for outdated.
            freezes = bool(
                (is_large or survey.has_git_index)
                and request["successor"]
                and self._inherited.can_freeze
                and not lost
            )
            only = survey.kept if freezes else None
            for name in (request["name"], request["successor"])[: 1 + freezes]:
                with closing(file_trees.make_folder(self._state, name)) as folder:
                    file_trees.copy_tree(self._layers.upper, folder, "upper", only)
                    if os.listdir(self._shared_memory):
                        file_trees.copy_tree(self._shared_memory, folder, "shm")
            if freezes:
                processes.kill_all_but(())
        used = 0 if freezes else survey.bytes
        session = {
            "shell": shell.state,
            "unread": shell.output.unread,
            "limit": self._unreported_limit,
            "pids": (shell.pid or self._shell_pid, self._spawner.last_pid or processes.last_pid()),
        }
        return {"lost": lost, "frozen": freezes, "session": session, "used": used}

    # The methods below follow a command to its end.

    def _start_shell(self) -> bool:
        shell, config = self._shell, self._config
        folders = f"{config['env'].get('PATH', '')}:{DEFAULT_PATH}".split(":")
        paths = (f"{folder}/bash" for folder in folders if folder.startswith("/"))
        if not (bash := next(filter(os.path.isfile, paths), None)):
            return False
        env, workdir = config["env"], config["workdir"]
        if shell.state:  # bash passes on a variable such as `a.b`, but cannot list or unset it.
            env = {k: v for k, v in env.items() if not (k.isascii() and k.isidentifier())}
            env, workdir = {k: v for k, v in env.items() if not k.startswith("BASH_FUNC_")}, "/"
        workdir = workdir if os.path.isdir(workdir) else "/"
        # Without SHELL, bash would first look for it in the user database.
        program = Program(
            [bash, "--norc"], {"SHELL": bash} | env, workdir, shell.open_descriptors()
        )
        program.is_alone = not self._other_pids()
        if shell.state:
            program.inherits_defaults, program.ulimits = False, shell.state[2]
        program.pid, self._shell_pid = self._shell_pid, 0
        shell.pid = self._spawner.start(program, lambda: self._user)
        self._listen(shell.finished, self._on_shell_finished)
        return True

    def _begin(self, command: Command) -> None:
        self._command = command
        command.limit, self._unreported_limit = self._unreported_limit, None
        self._next_watch = time.monotonic() + COMMAND_WATCH_SECONDS

    def _on_shell_finished(self) -> None:
        if (status := self._shell.take_status()) is None:
            self._ignore(self._shell.finished)
        elif self._command and self._command.pid == self._shell.pid:
            self._finish(self._command, status)

    def _reap(self) -> None:
        statuses, shell, command = linux.reap(self._exits), self._shell, self._command
        was_in_shell = bool(command and command.pid == shell.pid)
        if shell.pid in statuses:
            self._ignore(shell.finished)
            shell.forget_process(statuses[shell.pid])
        if command and command.pid in statuses:
            self._finish(command, statuses[command.pid], shell_ended=was_in_shell)

    def _finish(self, command: Command, status: int, shell_ended: bool = False) -> None:
        reply: Message = {"status": status, "shell_ended": shell_ended}
        if command.private is not None:
            if command.private:
                processes.kill_all_but(command.older)
            os.close(command.output.writer)
            reply["files"] = command.private.finish()
        self._watch.expect_freed_space()
        if self._watch.is_disk_exceeded():
            command.limit = "disk"
            processes.kill_all_but(())
        if self._watch.is_host_disk_full():
            reply = dict(DISK_FULL)
        elif status and not command.limit and host_memory_kills() != command.host_memory_kills:
            reply = {"error": "The machine ran out of memory. Lower the concurrency."}
        reply |= command.output.take()
        self._command = None
        self._rest_if_idle()
        if self._next_watch:
            self._writes.begin()
        messages.send(self._channel, reply | {"limit": command.limit, "idle": not self._next_watch})

    def _enforce_limits(self) -> None:
        limit = "memory" if self._watch.enforce_memory() else None
        if self._watch.is_disk_exceeded():
            limit = "disk"
            processes.kill_all_but(())
        if self._command:
            self._command.limit = limit or self._command.limit
            self._next_watch = time.monotonic() + COMMAND_WATCH_SECONDS
        else:
            self._unreported_limit = limit or self._unreported_limit
            self._rest_if_idle()

    def _rest_if_idle(self) -> None:
        """Stop a shell that is alone. Nothing can run then, so nothing needs to be watched."""
        shell = self._shell.pid
        is_idle = not self._background_pids()
        if is_idle and shell:
            processes.send(shell, signal.SIGSTOP)
            if not (is_idle := not self._background_pids()):
                processes.send(shell, signal.SIGCONT)
        self._next_watch = None if is_idle else time.monotonic() + BACKGROUND_WATCH_SECONDS

    def _other_pids(self) -> set[int]:
        """Return the pids besides the shell's. A container at rest cannot have got any."""
        return processes.pids() - {self._shell.pid} if self._next_watch else set()

    def _background_pids(self) -> list[int]:
        if processes.pids() <= {self._shell.pid}:
            return []
        return [pid for pid in processes.living() if pid != self._shell.pid]

    def _background(self) -> list[str]:
        return [processes.command_line(pid) for pid in self._background_pids()]
