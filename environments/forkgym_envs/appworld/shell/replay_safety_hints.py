"""Infers from the names in an agent's code whether it needs a safety scan and can be replayed.

The answers only save time. They are not a security boundary.
"""

from __future__ import annotations

import ast
import re

from appworld.common.safety_guard import ALLOWED_MODULE_NAMES, DISALLOWED_FUNCTION_PATHS

# AppWorld's scan builds a call's path from names in the code, so it can object to a forbidden call
# only if every part of the path appears.
FORBIDDEN_CALLS = [{*path.split(".")} for path in DISALLOWED_FUNCTION_PATHS]
FORBIDDEN_CALLS += [{"exit"}, {"quit"}, {"open"}]

# With the clock frozen and `random` seeded, these give the same results in every process.
REPEATABLE_MODULES = {
    *("bisect", "calendar", "collections", "copy", "csv", "datetime", "difflib", "enum"),
    *("fractions", "functools", "heapq", "itertools", "json", "math", "pendulum", "pprint"),
    *("random", "re", "string", "textwrap", "typing"),
}
# These names can reach entropy, memory addresses or the process, or can hide such an access.
UNREPEATABLE_NAMES = {
    *("Random", "SystemRandom", "seed", "id", "hash", "object", "os", "sys", "builtins"),
    *("eval", "exec", "compile", "getattr", "globals", "locals", "vars", "get_ipython"),
}

# Each forbidden call has one of these names in it: its module's, or that of a built-in.
TELLING_NAMES = {"import", "exit", "quit", "open", *UNREPEATABLE_NAMES}
TELLING_NAMES |= {path.partition(".")[0] for path in DISALLOWED_FUNCTION_PATHS}
TELLING_WORD = re.compile(rf"(?<![a-zA-Z_])(?:_\w|(?:{'|'.join(sorted(TELLING_NAMES))})\b)")


class Code:
    """Holds those names and modules in one step's source that can matter."""

    def __init__(self, source: str) -> None:
        self._names: set[str] = set()
        self._imports: set[str] = set()
        if source.isascii() and not TELLING_WORD.search(source):
            return  # Most steps have no name that matters, and need no parsing to show it.
        try:
            nodes = list(ast.walk(ast.parse(source.strip())))
        except (SyntaxError, ValueError, RecursionError):
            nodes = []
        for node in nodes:
            if isinstance(node, ast.Name):
                self._names.add(node.id)
            elif isinstance(node, ast.Attribute):
                self._names.add(node.attr)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                paths = [alias.name for alias in node.names]
                modules = paths if isinstance(node, ast.Import) else [node.module or "."]
                self._imports.update(module.partition(".")[0] for module in modules)
                self._names.update(*(path.split(".") for path in {*paths, *modules}))

    @property
    def needs_safety_scan(self) -> bool:
        """Return False only if AppWorld's scan, which outlasts most steps, would find nothing."""
        if not self._imports <= ALLOWED_MODULE_NAMES:
            return True
        return bool(self._names) and any(names <= self._names for names in FORBIDDEN_CALLS)

    @property
    def repeatable(self) -> bool:
        """Return whether a second run should give the same state. Replays are still checked."""
        return (
            self._imports <= REPEATABLE_MODULES
            and self._names.isdisjoint(UNREPEATABLE_NAMES)
            and not any(name.startswith("_") and name != "_" for name in self._names)
        )
