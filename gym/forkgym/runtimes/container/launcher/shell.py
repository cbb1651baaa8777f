"""Drives a container's persistent bash, and keeps its state so that another bash can take over.

bash reads one line from its standard input for each command. That line sources the command from
a file, and then prints the exit status and the shell's state, as a script, to a pipe. The state
starts the shell of a fork, and a new shell after `exit` or a timeout.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal

from . import processes
from .output import Output

# Scripts rarely choose these descriptors, and they stay usable under `ulimit -n 64`.
COMMAND_DESCRIPTOR, STATE_DESCRIPTOR, OUTPUT_DESCRIPTOR, REPORT_DESCRIPTOR = 56, 57, 58, 59
MAX_STATE_BYTES = 16 << 20
ULIMITS = range(16)

# The order matters: variables would change `cd`, and options and aliases how functions are read.
_REPORTS = (
    r"""printf '%s\0' "$?" """,
    r"""printf 'cd -- %q\nshopt -s extglob\n' "${PWD-.}" """,
    r"""printf 'pushd -n /%.0s\n' "${DIRSTACK[@]}" """,
    r"""printf 'popd -n\nunset PATH OLDPWD\nset --'""",
    r"""printf ' %q' "" "$@" """,
    r"""printf '\nshift\n'""",
    "umask -p",
    "declare -p",
    "declare -f",
    "alias -p",
    "trap -p",
    "shopt -p",
    "set +o",
    r"printf '\0'",
)
_RUN = (
    rf"\builtin source /dev/command </dev/null >&{OUTPUT_DESCRIPTOR} 2>&1 "
    f"{OUTPUT_DESCRIPTOR}>&- {REPORT_DESCRIPTOR}>&-; "
    + "; ".join(rf"\builtin {report} >&{REPORT_DESCRIPTOR}" for report in _REPORTS)
    + "\n"
).encode()
_RESTORE = f"source /dev/fd/{STATE_DESCRIPTOR}; \\command exec {STATE_DESCRIPTOR}<&-\n".encode()
_FIRST_STATE = b"shopt -s expand_aliases\n"

State = tuple[bytes, int, dict[int, tuple[int, int]]]
"""A state is the script that restores a shell, its last exit status, and its ulimits."""


class Shell:
    """A shell outlives its bash processes. `pid` is 0 while it has none."""

    def __init__(self, state: State | None, output_bytes: int) -> None:
        self.state, self.pid = state, 0
        self.is_state_stale = False
        self.output = Output(output_bytes)
        self.reports = self._input = self._command = -1
        self._report = bytearray()

    def open_descriptors(self) -> dict[int, int]:
        """Return the descriptors for a new bash, by the numbers that it must have them at."""
        script, self._input = os.pipe()
        self.reports, report = os.pipe()
        os.set_blocking(self.reports, False)
        os.set_blocking(self._input, False)
        self._command = memory_file(b"")
        os.write(self._input, _RESTORE)
        return {
            0: script,
            1: os.open("/dev/null", os.O_WRONLY),
            2: os.open("/dev/null", os.O_WRONLY),
            COMMAND_DESCRIPTOR: os.dup(self._command),
            STATE_DESCRIPTOR: memory_file(self.state[0] if self.state else _FIRST_STATE),
            OUTPUT_DESCRIPTOR: os.dup(self.output.writer),
            REPORT_DESCRIPTOR: report,
        }

    def submit(self, command: bytes) -> None:
        os.ftruncate(self._command, 0)
        os.pwrite(self._command, command + b"\n", 0)
        self._report.clear()
        status = self.state[1] if self.state else 0
        last_status = rb"(\builtin exit %d) && \builtin :; " % status if status else b""
        with contextlib.suppress(BrokenPipeError, BlockingIOError):  # It has ended, or will hang.
            os.write(self._input, last_status + _RUN)
        processes.send(self.pid, signal.SIGCONT)

    def read_report(self) -> int | None:
        """Return the command's exit status once it has ended. Raise `EOFError` if bash has."""
        try:
            chunk = os.read(self.reports, 65536)
        except BlockingIOError:
            return None
        if not chunk:
            raise EOFError
        self._report[MAX_STATE_BYTES:] = b""
        self._report += chunk
        status, ended, script = self._report[:8].partition(b"\0")
        if not chunk.endswith(b"\0") or len(self._report) <= len(status) + 1:
            return None
        code = int(status) % 256 if ended and status.isdigit() else 1
        self.is_state_stale = len(self._report) > MAX_STATE_BYTES
        if not self.is_state_stale:
            script = self._report[len(status) + 1 : -1]
            with contextlib.suppress(ProcessLookupError):
                ulimits = {each: resource.prlimit(self.pid, each) for each in ULIMITS}
                self.state = bytes(script), code, ulimits
        self._report.clear()
        return code

    def forget_process(self, status: int) -> None:
        for descriptor in (self.reports, self._input, self._command):
            os.close(descriptor)
        self.pid, self.is_state_stale = 0, False
        if self.state:
            self.state = self.state[0], status, self.state[2]

    def uncopyable_parts(self) -> list[str]:
        """Describe what the shell holds that its state lacks."""
        own = {0, 1, 2, COMMAND_DESCRIPTOR, STATE_DESCRIPTOR, OUTPUT_DESCRIPTOR, REPORT_DESCRIPTOR}
        held = {int(path.rpartition("/")[2]) for path in processes.open_files(self.pid)}
        parts = [f"the shell's descriptor {number}" for number in sorted(held - own)]
        return parts + ["the shell's variables, which are too large"] * self.is_state_stale


def memory_file(data: bytes) -> int:
    file = os.memfd_create("forkgym")
    os.pwrite(file, data, 0)
    return file
