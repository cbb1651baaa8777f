"""Runs ordinary code as IPython's `run_cell` does, without the bookkeeping around it.

The shell keeps no history and displays no values. IPython's events, logs and output records would
only make each new fork copy the memory pages that they touch.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from IPython.core.interactiveshell import ExecutionResult

# A cell with one of these may change how IPython runs later cells, or show the warnings that
# IPython causes each time it parses one.
CUSTOMIZES = ("get_ipython", "__future__", "warnings")
NEEDS_IPYTHON = ("await", "async", *CUSTOMIZES)  # The first two need its event loop.
# IPython may rewrite a cell that has one line, a prompt, a line of spaces or an odd character.
MAY_BE_REWRITTEN = re.compile(r"\A.*\Z|>>>|\.\.\.|In \[|^ +$|[^\n -~]", re.MULTILINE)


class CellRunner:
    def __init__(self, ipython: Any) -> None:
        self._ipython, self._names = ipython, ipython.user_ns
        self._customized = False
        self._parsed: tuple[str, ast.Module] | None = None

    def check_syntax(self, code: str) -> None:
        """Parse a cell as stock does before it runs one, and keep the tree for `run`."""
        self._parsed = f"{code}\n", ast.parse(code)

    def run(self, code: str) -> Any:
        """Run a cell, and return its result. IPython runs it, unless it is plain."""
        statements = None if self._customized else self._compiled(code)
        if statements is None:
            return self._ipython.run_cell(code)
        result = ExecutionResult(None)
        try:
            with self._ipython.builtin_trap:
                for statement in statements:
                    exec(statement, self._names)
        except BaseException as error:
            result.error_in_exec = error
        return result

    def _compiled(self, code: str) -> list[Any] | None:
        """Compile each statement of a plain cell. Return None for any other cell."""
        parsed, self._parsed = self._parsed, None
        try:
            rewritten = MAY_BE_REWRITTEN.search(code)
            cell = self._ipython.transform_cell(code) if rewritten else f"{code}\n"
            if any(word in cell for word in NEEDS_IPYTHON):
                self._customized = any(word in cell for word in CUSTOMIZES)
                return None
            name = self._ipython.compile.cache(cell, 1, raw_code=code)  # Tracebacks quote from it.
            tree = parsed[1] if parsed and parsed[0] == cell else ast.parse(cell, name)
            modules = (ast.Module([node], []) for node in tree.body)
            return [compile(module, name, "exec", dont_inherit=True) for module in modules]
        except Exception:
            return None
