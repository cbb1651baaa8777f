"""Builds the shell in the sandbox's zygote, from which every episode is forked."""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import TYPE_CHECKING

from forkgym import Action, Task
from forkgym_envs.appworld import action_execution, prompt
from forkgym_envs.appworld.api_messages import Reply
from forkgym_envs.appworld.shell import appworld_without_apps
from forkgym_envs.appworld.shell.backend_link import BackendLink
from forkgym_envs.prompts_and_replies import fenced

if TYPE_CHECKING:
    from forkgym_envs.appworld.shell.ipython_shell import Shell

# IPython and httpx import these if they can, for features that the shell never uses.
OPTIONAL_IMPORTS = ("jedi", "trio", "anyio", "click")
WARM_UP_REPLY = Reply(200, json.dumps([{"id": 1, "name": "a", "price": 1.5, "tags": []}] * 3))
WARM_UP_USER = dict.fromkeys(("first_name", "last_name", "email", "phone_number"), "a")
WARM_UP_TASK = Task("warm-up", {"instruction": "a", "supervisor": WARM_UP_USER})
WARM_UP_CELLS = (
    "import re\nrows = [{'n': f'{n:>3}'} for n in range(3) if n]\nprint(rows)",
    "print(apis.supervisor.show_active_task())\nprint(pendulum.now('UTC').format('MMMM'))",
    "apis.venmo.login(username='a', password='a'), apis.supervisor.complete_task()",
    "apis.venmo.show_transaction(transaction_id='a b', access_token='a')",
    "apis.supervisor.no_such_api()",
    "import os\nos.listdir()",
    "def broken(:",
)
WARM_UP_RUNS = 10  # This many let the interpreter specialise the code before it is shared.


def build_shell(link: BackendLink, max_output_chars: int, *, subclassed: bool) -> Shell:
    """Return a new shell, after using another so that no episode pays for a first use."""
    sys.modules.update(dict.fromkeys(OPTIONAL_IMPORTS))  # type: ignore[arg-type]
    from forkgym_envs.appworld.shell.api_client import ApiClient

    client = ApiClient(lambda _: WARM_UP_REPLY)
    _import_ipython()
    appworld_without_apps.install(client, link.report_attempt)
    from forkgym_envs.appworld.shell import skip_repeated_step_work
    from forkgym_envs.appworld.shell.ipython_shell import Shell

    skip_repeated_step_work.apply()
    shell = Shell(max_output_chars)
    for source in WARM_UP_CELLS * WARM_UP_RUNS:
        action_execution.perform(Action(text=fenced(source)), shell.run)
    client.send = link.send
    shell = Shell(max_output_chars)
    for run in range(WARM_UP_RUNS):
        shell.start(f"2023-05-18T12:00:{run:02}", run)
        prompt.opening(WARM_UP_TASK)
    shell.safety_guard.stays_on = not subclassed
    return shell


def _import_ipython() -> None:
    """Import IPython without the hook that stops its history thread, which the shell never has."""
    register, os.register_at_fork = os.register_at_fork, lambda **_: None
    try:
        importlib.import_module("IPython.core.history")
    finally:
        os.register_at_fork = register
