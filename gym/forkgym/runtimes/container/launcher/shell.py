"""Drives a container's persistent bash, and keeps its state so that another bash can take over.

bash reads one line from its standard input for each command. That line sources the command from
a file, and then prints the exit status and the shell's state to another file. The state
starts the shell of a fork, and a new shell after `exit` or a timeout.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import signal

from . import processes
from .output import Output

# Scripts rarely choose these descriptors, and they stay usable under `ulimit -n 64`.
COMMAND_DESCRIPTOR, STATE_DESCRIPTOR, OUTPUT_DESCRIPTOR, FINISH_DESCRIPTOR = OWN = 56, 57, 58, 59
MAX_STATE_BYTES = 16 << 20
ULIMITS = range(16)

# The first command prints the fields of the state, and the others print their own script.
_SAVE = (
    r"""printf '%s\0' $? "$SHELLOPTS" "$BASHOPTS" "${PWD-}" $# "$@" "${DIRSTACK[@]}" "" """,
    *("umask -p", "declare -p", "declare -f", "alias -p", "trap -p"),
)
_RUN = (
    rf"\builtin source /dev/command </dev/null >&{OUTPUT_DESCRIPTOR} 2>&1 "
    + "".join(f"{each}>&- " for each in OWN[1:])
    + "".join(rf";\builtin {command} >&{STATE_DESCRIPTOR}" for command in _SAVE)
    + rf";\builtin echo >&{FINISH_DESCRIPTOR}"
    + "\n"
).encode()
_RESTORE = f"source /dev/fd/{STATE_DESCRIPTOR}; ".encode()
_FIRST_SCRIPT = b"export -n SHELL; shopt -s expand_aliases\n"

State = tuple[bytes, int, dict[int, tuple[int, int]], bytes]
"""A state is what `_SAVE` printed, and the shell's last exit status, ulimits and real folder."""


class Shell:
    """A shell outlives its bash processes. `pid` is 0 while it has none."""

    def __init__(self, state: State | None, output_bytes: int) -> None:
        self.state, self.pid = state, 0
        self.is_state_stale = False
        self.output = Output(output_bytes)
        self.finished = self._input = self._command = self._saved = -1
        """A line arrives at `finished` when a command has ended."""
        self._prefix = b""

    def open_descriptors(self) -> dict[int, int]:
        """Return the descriptors for a new bash, by the numbers that it must have them at."""
        script, self._input = os.pipe()
        self.finished, finish = os.pipe()
        os.set_blocking(self._input, False)
        for pipe in (script, finish):  # The kernel has a quota for the size of a user's pipes.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        self._command = memory_file(b"")
        self._saved = memory_file(_restoring_script(self.state) if self.state else _FIRST_SCRIPT)
        self._prefix = _RESTORE
        return {
            0: script,
            1: os.open("/dev/null", os.O_WRONLY),
            2: os.open("/dev/null", os.O_WRONLY),
            COMMAND_DESCRIPTOR: os.dup(self._command),
            STATE_DESCRIPTOR: os.dup(self._saved),
            OUTPUT_DESCRIPTOR: os.dup(self.output.writer),
            FINISH_DESCRIPTOR: finish,
        }

    def submit(self, command: bytes) -> None:
        os.ftruncate(self._command, 0)
        os.pwrite(self._command, command + b"\n", 0)
        os.lseek(self._saved, 0, os.SEEK_SET)
        line, self._prefix = self._prefix, b""
        if self.state and self.state[1]:
            line += rb"(\builtin exit %d) && \builtin :; " % self.state[1]  # This sets `$?`.
        with contextlib.suppress(BrokenPipeError, BlockingIOError):  # It has ended, or will hang.
            os.write(self._input, line + _RUN)
        processes.send(self.pid, signal.SIGCONT)

    def take_status(self) -> int | None:
        """Return the status of the command that has ended, or None if it is bash that has."""
        if not os.read(self.finished, 4096):
            return None
        size = os.lseek(self._saved, 0, os.SEEK_CUR)
        self.is_state_stale = size > MAX_STATE_BYTES
        saved = os.pread(self._saved, 8 if self.is_state_stale else size, 0)
        digits = saved[:8].partition(b"\0")[0]
        status = int(digits) % 256 if digits.isdigit() else 1
        if not self.is_state_stale:
            with contextlib.suppress(ProcessLookupError):
                self.state = saved, status, {n: resource.prlimit(self.pid, n) for n in ULIMITS}, b""
                self.note_folder()
        return status

    def note_folder(self) -> None:
        """Record where the shell is, since `$PWD` stays as it was when that folder is moved."""
        if self.state and self.pid:
            with contextlib.suppress(OSError):
                self.state = (*self.state[:3], os.readlink(b"/proc/%d/cwd" % self.pid))

    def forget_process(self, status: int) -> None:
        for descriptor in (self.finished, self._input, self._command, self._saved):
            os.close(descriptor)
        self.pid, self.is_state_stale = 0, False
        if self.state:
            self.state = self.state[0], status, *self.state[2:]

    def uncopyable_parts(self) -> list[str]:
        """Describe what the shell holds that its state lacks."""
        held = {int(path.rpartition("/")[2]) for path in processes.open_files(self.pid)}
        opened = [number for number in sorted(held - {0, 1, 2, *OWN}) if self._passes_on(number)]
        parts = [f"the shell's descriptor {number}" for number in opened]
        if self.state and self.state[3].endswith(b" (deleted)"):
            parts.append("the shell's folder, which has been deleted")
        return parts + ["the shell's variables, which are too large"] * self.is_state_stale

    def _passes_on(self, descriptor: int) -> bool:
        """Return whether commands inherit a descriptor, unlike those that bash keeps for itself."""
        flags = processes.read(f"{self.pid}/fdinfo/{descriptor}").partition(b"flags:")[2].split()
        return bool(flags) and not int(flags[0], 8) & os.O_CLOEXEC


def memory_file(data: bytes) -> int:
    file = os.memfd_create("forkgym")
    os.pwrite(file, data, 0)
    return file


def _restoring_script(state: State) -> bytes:
    """Return the script that puts a new bash into `state`."""
    saved, real = state[0], _quoted(state[3])
    try:
        _, options, shopts, folder, count, *fields, _, definitions = saved.split(b"\0")
        arguments, stack = fields[: int(count)], fields[int(count) + 1 :]
    except ValueError:  # The policy has garbled it.
        return _FIRST_SCRIPT
    # The order matters: variables would change `cd`, and options how functions are read.
    lines = [
        b"cd -- %s && [[ . -ef %s ]] || cd -- %s" % (_quoted(folder), real, real),
        *(b"pushd -n -- " + _quoted(each) for each in reversed(stack)),
        b"set -- " + b" ".join(map(_quoted, arguments)),
        b"unset PATH OLDPWD SHELL; shopt -s extglob",
        definitions,
        rb"IFS=: \builtin eval '\builtin shopt -u $BASHOPTS'; \builtin shopt -s "
        + shopts.replace(b":", b" "),
        rb"\builtin set +Bh" + b"".join(b" -o " + each for each in options.split(b":") if each),
    ]
    return b"\n".join(lines)


def _quoted(text: bytes) -> bytes:
    return b"'" + text.replace(b"'", rb"'\''") + b"'"
