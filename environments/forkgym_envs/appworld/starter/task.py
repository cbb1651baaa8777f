"""Writing one task's folder."""

import json
import random
import re
from pathlib import Path
from typing import Any

from appworld.apps import get_all_apps
from appworld.common.constants import DB_VERSION

from forkgym_envs.appworld.starter import sources
from forkgym_envs.appworld.starter.base import database
from forkgym_envs.appworld.starter.grading import Changes, Outcome, all_checks
from forkgym_envs.appworld.starter.people import APPS, Person
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage

# What AppWorld seeds `random` with when it opens a task. Login tokens draw on it.
APPWORLD_SEED = 100


def write_task(folder: Path, scenario: Scenario, stage: Stage, apis: Any) -> None:
    """Pose a task on the open base databases and write it out. They are left solved."""
    random.seed(stage.rng.random())  # Some of AppWorld's columns default to random codes.
    problem = scenario.pose(stage)
    _add_supervisor(stage.me, problem.instruction)
    (folder / "dbs").mkdir(parents=True)
    for app in get_all_apps():
        lines = [json.dumps(change) + "\n" for change in database(app).tracker.changes]
        _write(folder / "dbs" / f"{app}.jsonl", "".join(lines))
    specs = {
        "instruction": problem.instruction,
        "supervisor": stage.me.identity,
        "datetime": stage.now.isoformat(),
        "db_version": DB_VERSION,
    }
    _write(folder / "specs.json", json.dumps(specs, indent=1))
    calls = _record_calls(scenario, problem, apis)
    _write_ground_truth(folder / "ground_truth", scenario, problem, calls)


def _add_supervisor(me: Person, instruction: str) -> None:
    supervisor = add("supervisor.Supervisor", **me.identity, birthday=me.birthday, sex=me.sex)
    add("supervisor.Task", supervisor_id=supervisor, instruction=instruction)
    for app, password in me.passwords.items():
        add(
            "supervisor.AccountPassword",
            supervisor_id=supervisor,
            account_name=app,
            password=password,
        )
    for address in me.addresses:
        add("supervisor.Address", supervisor_id=supervisor, **address)
    for card in me.cards:
        add("supervisor.PaymentCard", supervisor_id=supervisor, **card)


def _record_calls(scenario: Scenario, problem: Problem, apis: Any) -> list[dict[str, Any]]:
    """Play the solution only to list its requests. No expected value comes from this."""
    random.seed(APPWORLD_SEED)
    apis.requester().reset_requests()
    scenario.solve(apis, **problem.given)
    return list(apis.requester().requests)


def _write_ground_truth(
    folder: Path, scenario: Scenario, problem: Problem, calls: list[dict[str, Any]]
) -> None:
    private = {"expected": problem.expected, "may_change": scenario.may_change}
    idle = all_checks(scenario.judge, Outcome(Changes()), private, problem.answer)
    compiled = sources.compiled_solution_source(scenario.solve, problem.given)
    apps = sorted({call["url"].split("/")[1] for call in calls} & set(APPS))
    endpoints = {(call["method"], re.sub(r"\d+", "", call["url"])) for call in calls}
    documents = {
        "answer": problem.answer,
        "api_calls": calls,
        "metadata": {
            "mode": "full",
            "difficulty": scenario.difficulty,
            "num_apps": len(apps),
            "num_apis": len(endpoints),
            "num_api_calls": len(calls),
            "num_solution_code_lines": len([line for line in compiled.splitlines() if line]),
        },
        "private_data": private,
        "public_data": problem.given,
        "required_apps": apps,
        "test_data": [
            {"requirement": c.requirement, "label": "no_op_pass" if c.holds() else "no_op_fail"}
            for c in idle
        ],
    }
    folder.mkdir()
    for name, document in documents.items():
        _write(folder / f"{name}.json", json.dumps(document, indent=1))
    _write(folder / "compiled_solution.py", compiled)
    _write(folder / "solution.py", sources.solution_source(scenario.solve))
    _write(folder / "evaluation.py", sources.evaluation_source(scenario.judge))


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
