"""Exercising the apps in the zygote, so that no episode pays for their first use.

It knows no task: the calls are made up from the API docs, by a user of the base databases.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from appworld.common.utils import import_apis_module, import_models_module
from appworld.requester import _get_api_name_to_doc

from forkgym import Task
from forkgym_envs.appworld.data import APPS
from forkgym_envs.appworld.runtime import evaluation
from forkgym_envs.appworld.runtime.code import Code
from forkgym_envs.appworld.runtime.databases import Databases
from forkgym_envs.appworld.runtime.shell import Shell

CPU_SECONDS = 10  # On large databases, stop early. What is left cold is only slower.
EXAMPLES = {"integer": 1, "number": 1.0, "boolean": False, "string": "a"}
CELLS = (
    "import re\nrows = [{'n': f'{n:>3}'} for n in range(3) if n]\nprint(rows)",
    "print(apis.supervisor.show_active_task())",
    "apis.supervisor.no_such_api()",
    "import os\nos.listdir()",
    "def broken(:",
)
EVALUATOR = """
def evaluate(test, models, **_):
    with test("changes"):
        for name in models.changed_model_names():
            models.changed_records(name)
        test.answer("a", "a")
        test.case([1], "==", [2], ignore_order=True)
"""


def warm_up(shell: Shell, start: Databases, end: Databases) -> None:
    """This changes `end`, so restore it afterwards."""
    documented = {app: _get_api_name_to_doc(app, include_private_apis=True) for app in APPS}
    stop = time.process_time() + CPU_SECONDS
    for app, api, arguments in _calls(documented):
        if time.process_time() < stop:
            with contextlib.suppress(Exception):  # Made-up arguments are often refused.
                shell.apis[app][api](**arguments)
    for source in CELLS * 10:  # Often enough for the interpreter to specialise the code.
        shell.run(Code(source))
    _evaluate(start, end)
    for app in APPS:
        if manager := import_apis_module(app).logging_manager:
            manager.blacklisted_tokens.clear()


def _calls(documented: dict[str, dict[str, Any]]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Reads first and deletions last, so that there is something to read."""
    known = {app: _credentials(app) for app in APPS}
    for methods in (("GET",), ("POST", "PUT", "PATCH"), ("DELETE",)):
        for app, docs in documented.items():
            for api, doc in docs.items():
                if doc["method"].upper() in methods and api not in ("logout", "delete_account"):
                    required = [p for p in doc["parameters"] if p["required"]]
                    arguments = {p["name"]: EXAMPLES.get(p["type"], []) for p in required}
                    yield app, api, {k: known[app].get(k, v) for k, v in arguments.items()}


def _credentials(app: str) -> dict[str, Any]:
    login_by = import_apis_module(app).login_by
    users = getattr(import_models_module(app), "User", None)
    if not login_by or not users or not (user := users.first()):
        return {"app_name": "supervisor", "api_name": "complete_task"}
    username = getattr(user, login_by)
    manager = import_apis_module(app).logging_manager
    token = manager.create_access_token(data={"sub": f"{app}+{username}"})
    return {"username": username, "password": user.password, "access_token": token}


def _evaluate(start: Databases, end: Databases) -> None:
    counters = end.changes()["counters"]
    views = evaluation.collection(start), evaluation.collection(end)
    end.replay({"sql": {}, "counters": counters})
    private = dict.fromkeys(("public_data", "private_data", "answer")) | {
        "modules": {"evaluation": EVALUATOR},
        "test_data": [{"requirement": "changes", "label": "no_op_fail"}],
        "metadata": {"difficulty": 1},
    }
    evaluation.passed_requirements(Task("", {"supervisor": {"email": ""}}, private), *views)
