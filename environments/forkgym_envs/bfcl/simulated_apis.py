"""Runs calls on BFCL's simulated APIs.

BFCL's own runner passes each call to `eval`, and keeps the APIs in module globals that it never
frees. Here a call is looked up by its name, and the APIs belong to one episode.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import json
from collections.abc import Mapping
from typing import Any

Call = tuple[str, dict[str, Any]]
"""A call is a function's name and its keyword arguments."""

API_NAMES = (
    *("GorillaFileSystem", "MathAPI", "MessageAPI", "TicketAPI"),
    *("TradingBot", "TravelAPI", "TwitterAPI", "VehicleControlAPI"),
)


def api_class(name: str) -> Any:
    from bfcl_eval.constants.executable_backend_config import CLASS_FILE_PATH_MAPPING

    return getattr(importlib.import_module(CLASS_FILE_PATH_MAPPING[name]), name)


class SimulatedApis:
    """Holds the APIs of one task, each in the task's initial state."""

    def __init__(self, task_data: Mapping[str, Any]) -> None:
        self.by_name = {name: api_class(name)() for name in task_data["apis"]}
        self._functions: dict[str, Any] = {}
        for name, api in self.by_name.items():
            if hasattr(api, "_load_scenario"):
                scenario = copy.deepcopy(task_data["apis"][name])
                api._load_scenario(scenario, long_context=task_data["long_context"])
            methods = inspect.getmembers(api, inspect.ismethod)
            self._functions |= {n: method for n, method in methods if not n.startswith("_")}

    def run(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Return the call's output in BFCL's words. The reward compares these texts."""
        try:
            if name not in self._functions:
                raise NameError(f"name {name!r} is not defined")
            result = self._functions[name](**copy.deepcopy(arguments))  # An API may keep a list.
            if type(result) is dict:
                with contextlib.suppress(TypeError, ValueError):
                    return json.dumps(result)
            return str(result)
        except MemoryError:
            raise
        except Exception as error:
            return f"Error during execution: {error}"
