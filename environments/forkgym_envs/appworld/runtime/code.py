"""What the names in a piece of agent code say about it. Hints for speed, never a defence."""

from __future__ import annotations

import ast

from appworld.common.safety_guard import ALLOWED_MODULE_NAMES, DISALLOWED_FUNCTION_PATHS

# The scan forms a call's path from names in the code, so it can only object if all are there.
FORBIDDEN_CALLS = [{*path.split(".")} for path in DISALLOWED_FUNCTION_PATHS]
FORBIDDEN_CALLS += [{"exit"}, {"quit"}, {"open"}]

# With the clock frozen and `random` seeded, these give the same results in every process.
REPEATABLE_MODULES = {
    *("bisect", "calendar", "collections", "copy", "csv", "datetime", "difflib", "enum"),
    *("fractions", "functools", "heapq", "itertools", "json", "math", "pendulum", "pprint"),
    *("random", "re", "string", "textwrap", "typing"),
}
# Ways to entropy, addresses or the process, and ways to hide one.
UNREPEATABLE_NAMES = {
    *("Random", "SystemRandom", "seed", "id", "hash", "object", "os", "sys", "builtins"),
    *("eval", "exec", "compile", "getattr", "globals", "locals", "vars", "get_ipython"),
}


class Code:
    def __init__(self, source: str) -> None:
        self.source = source
        self._names: set[str] = set()
        self._imports: set[str] = set()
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
        """False only if AppWorld's scan, which takes longer than most steps, would find nothing."""
        return not self._imports <= ALLOWED_MODULE_NAMES or any(
            names <= self._names for names in FORBIDDEN_CALLS
        )

    @property
    def repeatable(self) -> bool:
        """Whether running it again should give the same state. A replay is checked all the same."""
        return (
            self._imports <= REPEATABLE_MODULES
            and self._names.isdisjoint(UNREPEATABLE_NAMES)
            and not any(name.startswith("_") and name != "_" for name in self._names)
        )
