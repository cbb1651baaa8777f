"""Runs a program for a check, so that a hang or a crash in a driver cannot take the command too."""

import tempfile
from collections.abc import Mapping, Sequence

from forkgym.runtimes.supervision.supervised_process import SupervisedProcess


async def run_program(
    command: Sequence[str], variables: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """Return a program's exit code, and all that it printed. Cancelling this ends the program."""
    with tempfile.TemporaryFile() as output:
        process = await SupervisedProcess.start(command, env=variables, output=output)
        try:
            code = await process.wait()
        finally:
            await process.stop()
        output.seek(0)
        return code, output.read().decode(errors="replace").strip()


def last_words(code: int, output: str) -> str:
    """Return the last line of a program that failed, or else its exit code."""
    return output.rpartition("\n")[2][:500] or f"It ended with code {code}."
