"""What a test written in Python needs and runs, read from its text before any program is."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Iterator

from forkgym import GymError
from forkgym_envs.code.values import VALUE_TYPES

BUILT_IN = frozenset(vars(builtins)) | {"__file__"}
PLAIN = (str, bytes, int, float, list, tuple, dict, set, *VALUE_TYPES)
PLAIN_ATTRIBUTES = frozenset(name for kind in PLAIN for name in dir(kind))
Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Script:
    """`context` is the code that runs first, and `function` the row's entry point, if any."""

    def __init__(self, source: str, context: str, function: str) -> None:
        self.tree, self._function = ast.parse(source), function
        self._nodes = [*ast.walk(ast.parse(context)), *ast.walk(self.tree)]
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        self.called = {_name(call.func) for call in self._calls} - {""}
        self._defined = {*filter(None, map(_bound, self._nodes))}
        self._used = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        self._free = self._used - self._defined - BUILT_IN - {function}
        self.uses_class = "Solution" in self._free
        owners = {_name(node.value) for node in self._nodes if isinstance(node, ast.Attribute)}
        self.modules = sorted(self._free & owners & sys.stdlib_module_names)
        self._free -= {"Solution", *self.modules}
        self.functions = [function] if function else sorted(self._free & self._as_functions())

    def methods(self) -> list[str]:
        """Those of `Solution` that it uses."""
        found = self._attributes_of({"Solution"}) if self.uses_class else []
        return sorted({node.attr for node in found})

    def entries(self) -> list[ast.FunctionDef]:
        """The functions that the script leaves for a test runner to call."""
        return [
            node
            for node in self.tree.body
            if isinstance(node, ast.FunctionDef) and node.name not in self.called
            if (node.name.startswith("test") and len(node.args.args) == len(node.args.defaults))
            or (node.name == "check" and self._function and node.args.args)
        ]

    def check(self) -> None:
        """Refuse a script that could pass a wrong program, or fail a right one."""
        if problem := next(self._problems(), None):
            raise GymError(f"One of the row's tests {problem}, or take the row out.")

    def _problems(self) -> Iterator[str]:
        if not _asserts(self.tree):
            yield "asserts nothing. Add an assert"
        for name in self._never_run():
            yield (
                f"has asserts in `{name}`, which would never run. Use plain `def test_...()` "
                "functions with names of their own, or `check(candidate)` with an `entry_point`"
            )
        if not self.functions and not self.uses_class:
            yield "never calls the program. Name it in `entry_point`, and do not import it"
        if (unknown := sorted(self._free - {*self.functions})) and "*" not in self._defined:
            yield f"uses `{unknown[0]}`, which it does not define. Define it in `test_setup_code`"
        if any(_name(c.func) == "Solution" and (c.args or c.keywords) for c in self._calls):
            yield "gives `Solution` arguments, but no state is kept between calls. Rewrite it"
        program = {*self.functions, *self.methods(), *({"candidate"} & self._defined)}
        for node in self._attributes_of(program):
            if node.attr not in PLAIN_ATTRIBUTES:
                yield f"uses `.{node.attr}` of a result, which arrives as plain data. Rewrite it"
        for call in self._calls:
            lazy = _last_name(call.func) in ("next", "islice", "takewhile")
            if lazy and any(self._comes_from(program, each) for each in call.args):
                yield "steps through a result, which arrives as a whole list. Compare it with one"

    def _never_run(self) -> Iterator[str]:
        entries = self.entries()
        mentioned = self._used | {n.attr for n in self._nodes if isinstance(n, ast.Attribute)}
        last = {node.name: node for node in self.tree.body if isinstance(node, Definition)}
        for node in ast.walk(self.tree):
            if not isinstance(node, Definition) or not _asserts(node):
                continue
            if node in entries:
                yields = any(isinstance(n, ast.Yield | ast.YieldFrom) for n in _own_nodes(node))
                if yields or last[node.name] is not node:
                    yield node.name
            elif node.name not in mentioned and not node.name.startswith("__"):
                yield node.name

    def _as_functions(self) -> set[str]:
        """What is called, or handed to something that calls it, as in `map(f, ...)`."""
        takers = {"map", "filter", "starmap", "reduce", "partial"} | self._defined
        names = set(self.called)
        for call in self._calls:
            if _last_name(call.func) in takers:
                names.update(map(_name, call.args[:1]))
            names.update(_name(each.value) for each in call.keywords if each.arg == "key")
        return names

    def _attributes_of(self, functions: set[str]) -> list[ast.Attribute]:
        attributes = (node for node in self._nodes if isinstance(node, ast.Attribute))
        holders = self._holders(functions)
        return [n for n in attributes if _is_call(n.value, functions) or _name(n.value) in holders]

    def _comes_from(self, functions: set[str], node: ast.expr) -> bool:
        return _is_call(node, functions) or _name(node) in self._holders(functions)

    def _holders(self, functions: set[str]) -> set[str]:
        """The variables that are given a result of `functions`."""
        assigned = (node for node in self._nodes if isinstance(node, ast.Assign))
        return {_name(n.targets[0]) for n in assigned if _is_call(n.value, functions)} - {""}


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else _name(node)


def _is_call(node: ast.AST, functions: set[str]) -> bool:
    return isinstance(node, ast.Call) and _last_name(node.func) in functions


def _bound(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
    return getattr(node, "name", None)  # A function, a class, or what `except` or `case` binds.


def _asserts(tree: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Assert) or _last_name(node).lower().startswith("assert")
        for node in ast.walk(tree)
    )


def _own_nodes(parent: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, Definition | ast.Lambda):
            yield node
            yield from _own_nodes(node)
