"""Writes the shell commands that run a verifier's script under the plugin in `pytest_guard.py`."""

from __future__ import annotations

import re
from pathlib import Path

from forkgym_envs.terminal.shell_actions import command_to_write
from forkgym_envs.terminal.task_spec import LOGS

GUARD_SOURCE = Path(__file__).with_name("pytest_guard.py").read_text()
GUARD_FOLDER = f"{LOGS}/.guard"  # Every user may write in LOGS itself, and could plant a module.
RECORD, SEALS = f"{LOGS}/pytest-guard.jsonl", f"{LOGS}/.seals"


def watched(command: str, silent: bool) -> str:
    """Return a script that runs `command`, and lets any user's pytest add to its record and output.

    The shell holds the pipe for lesser users open, and prints its content after the command.
    `silent` discards the command's output, which leaves only the lines of the plugin.
    """
    command += " &> /dev/null" * silent
    return f"""\
export FORKGYM_OUTPUT=/proc/$$/fd/1; printf $FORKGYM_OUTPUT > {LOGS}/.output
(umask 0; : > {RECORD})
{{ mkfifo -m 622 {SEALS} && exec 9<> {SEALS}; }} 2> /dev/null
{{
    {command} < /dev/null 9<&-; status=$?
    while read -t 0 -u 9 && read -r -t 1 -u 9 line; do printf '%s\\n' "$line"; done 2> /dev/null
    exit $status
}}
"""


def load_by_variables(tests_write_reward: bool = False) -> str:
    """Return commands after which every pytest that inherits the variables loads the plugin."""
    module = f"""\
if __import__("sys").version_info >= (3, 5):
    exec({GUARD_SOURCE!r})
    TESTS_WRITE_REWARD = {tests_write_reward}
"""
    return f"""\
mkdir -m 755 {GUARD_FOLDER}
{command_to_write(f"{GUARD_FOLDER}/forkgym_guard.py", module.encode())}
export PYTEST_PLUGINS=forkgym_guard PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{GUARD_FOLDER}"
"""


def with_guard_folder(commands: str) -> str:
    """Keep the plugin importable where the commands set PYTHONPATH."""
    return re.sub(r"\bPYTHONPATH=", f"PYTHONPATH={GUARD_FOLDER}:", commands)
