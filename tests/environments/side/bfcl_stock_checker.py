"""Answers a request on stdin with BFCL's own data and checker. It runs in BFCL's environment."""

import inspect
import json
import os
import sys
from importlib import import_module
from importlib.resources import files

from bfcl_eval.constants.executable_backend_config import CLASS_FILE_PATH_MAPPING
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker


def rows(*path):
    lines = files("bfcl_eval").joinpath("data", *path).read_bytes().splitlines()
    return {row["id"]: row for row in map(json.loads, lines)}


def recorders(entry):
    """Return functions that, in place of the APIs' own, return the call that was made."""
    found = {}
    for api in entry["involved_classes"]:
        instance = getattr(import_module(CLASS_FILE_PATH_MAPPING[api]), api)()
        for name, method in inspect.getmembers(instance, inspect.ismethod):
            bind = inspect.signature(method).bind
            found[name] = lambda *a, _n=name, _b=bind, **k: [_n, _b(*a, **k).arguments]
    return found


def passes(task_id, turns):
    """Check in a fork, because the checker's state outlives a task."""
    if pid := os.fork():
        return {0: 0.0, 7: 1.0}[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]
    texts = [[[f"{name}(**{arguments!r})"] for name, arguments in calls] for calls in turns]
    gold = answers[task_id]["ground_truth"]
    os._exit(7 * multi_turn_checker(texts, gold, entries[task_id], split, "model")["valid"])


request = json.load(sys.stdin)
split = request.get("gold") or request["check"]
file = f"BFCL_v4_multi_turn_{split}.json"
entries, answers = rows(file), rows("possible_answer", file)
if "gold" in request:
    result = {}
    for task_id, entry in entries.items():
        names, turns = recorders(entry), answers[task_id]["ground_truth"]
        result[task_id] = [[eval(text, names) for text in calls] for calls in turns]
else:
    result = {task_id: passes(task_id, turns) for task_id, turns in request["turns"].items()}
json.dump(result, sys.stdout)
