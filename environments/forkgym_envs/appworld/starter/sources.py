"""Turning our functions into the stand-alone files that AppWorld keeps for each task.

Solutions and judges are ordinary, linted functions here. A data root must work without this
package, so each is copied out with the imports, constants and helpers that it uses.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from textwrap import indent
from typing import Any

from forkgym_envs.appworld.starter.grading import Judge, all_checks, read_outcome

# AppWorld quotes a failed test from the body of `evaluate`, and crashes if it is not there.
EVALUATE = """

def evaluate(test, public_data, private_data, main_user, models, ground_truth_answer):
    for check in all_checks({judge}, read_outcome(models), private_data, ground_truth_answer):
        with test(check.requirement):
            if not check.holds():
                raise AssertionError(f"found {{check.found}}, wanted {{check.wanted}}")
"""


def solution_source(solve: Callable[..., None]) -> str:
    """The text of `solution.py`, which takes the instruction's values from the public data."""
    body = f"{_standalone(solve)}\n\n{solve.__name__}(apis, **public_data)\n"
    return f"def solution(main_user, apis, requester, public_data):\n{indent(body, '    ')}"


def compiled_solution_source(solve: Callable[..., None], given: dict[str, Any]) -> str:
    """The text of `compiled_solution.py`, which has the instruction's values written in."""
    arguments = "".join(f", {name}={value!r}" for name, value in given.items())
    body = f"{_standalone(solve)}\n\n{solve.__name__}(apis{arguments})\n"
    return f"def solution(apis, requester):\n{indent(body, '    ')}"


def evaluation_source(judge: Judge) -> str:
    """The text of `evaluation.py`."""
    return _standalone(read_outcome, all_checks, judge) + EVALUATE.format(judge=judge.__name__)


@cache
def _standalone(*functions: Callable[..., Any]) -> str:
    pieces = [piece for f in functions for piece in _pieces(f.__module__, f.__name__)]
    imports = {piece for piece in pieces if piece.startswith(("import ", "from "))}
    definitions = [piece for piece in dict.fromkeys(pieces) if piece not in imports]
    return "\n\n".join(["\n".join(sorted(imports)), *definitions])


def _pieces(module: str, name: str) -> Iterator[str]:
    """Yield the statement that binds a name in a module, after those that it depends on."""
    statement, text = _bindings(module)[name]
    if isinstance(statement, ast.Import):
        yield f"import {name}"
    elif isinstance(statement, ast.ImportFrom):
        if statement.module and statement.module.startswith(f"{__package__}."):
            yield from _pieces(statement.module, name)
        else:
            yield f"from {statement.module} import {name}"
    else:
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        for dependency in sorted(used & _bindings(module).keys() - {name}):
            yield from _pieces(module, dependency)
        yield text


@cache
def _bindings(module: str) -> dict[str, tuple[ast.stmt, str]]:
    """Map a module's top-level names to the statements that bind them, and to their text."""
    source = inspect.getsource(sys.modules[module])
    lines = source.splitlines()
    bindings: dict[str, tuple[ast.stmt, str]] = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                names = [alias.name for alias in aliases]
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
            ):
                names = [name]
            case _:
                continue
        text = "\n".join(lines[statement.lineno - 1 : statement.end_lineno])
        bindings.update(dict.fromkeys(names, (statement, text)))
    return bindings
