"""Gives each agent of an episode a shell of its own, in which code can await sub-agents.

A cell that awaits is a coroutine. It stays suspended between steps while the sub-agents act, so it
needs no thread, and is forked and replayed with the rest of the process. All agents use one
IPython, whose variables are swapped: they are kept apart for convenience, not for security.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import asdict, dataclass
from random import Random, getstate, setstate  # Agent code may patch `random`.
from typing import Any

from IPython.core.interactiveshell import ExecutionResult

from forkgym import Action, Delegation, Message, Observation, Step, Subagent, SubagentResult
from forkgym_envs.appworld import action_execution
from forkgym_envs.appworld.shell.ipython_shell import CUT, Shell

MAX_GOALS = 256
NO_OUTPUT = "Execution successful."

Results = Sequence[SubagentResult] | None
Cell = Coroutine[Any, Any, None]


@dataclass
class _AgentState:
    variables: dict[str, Any]
    random_state: Any
    """With a stream of its own, an agent's access tokens do not depend on what the others do."""
    interactions: int = 0
    action: Generator[Delegation, Results, Observation] | None = None


class _Request:
    """Suspends the cell that awaits it, and gives it `convert(results)` when it goes on."""

    def __init__(self, delegation: Delegation, convert: Callable[[list[Any]], Any]) -> None:
        self._delegation, self._convert = delegation, convert

    def __await__(self) -> Generator[Delegation, Sequence[SubagentResult], Any]:
        results = yield self._delegation
        return self._convert([asdict(result) for result in results])

    def __repr__(self) -> str:
        return "<Nothing has happened yet. Write `await` before the call.>"


class SubagentShells:
    """Runs each action in its agent's shell. It is built in the zygote, before any episode."""

    def __init__(self, shell: Shell, forks: bool) -> None:
        self._shell, self._forks = shell, forks
        self._run_plain_cell = shell._shell_run_cell
        shell._shell_run_cell = self._run_cell  # type: ignore[method-assign]
        self._variables: dict[str, Any] = shell.shell.user_ns
        functions = [self.launch_subagent, self.launch_subagents, *[self.keep_fork] * forks]
        self._variables.update({function.__name__: function for function in functions})
        self._first_variables = dict(self._variables)
        self._current = Action().agent
        self._agents = {self._current: _AgentState({}, None)}
        self._to_resume: tuple[Cell, Results] | None = None
        self._suspended: tuple[Cell, Delegation] | None = None
        self._abandoned: list[object] = []  # Freeing a cell would run its `finally` blocks.

    def start(self, opening: Callable[[str], list[Message]], seed: int) -> None:
        """Begin an episode. `opening` makes a sub-agent's prompt from its goal."""
        self._opening, self._seed = opening, seed

    # Agent code calls the next three methods.

    def launch_subagent(self, goal: str, fork: bool = False) -> _Request:
        return _Request(self._delegation([goal], fork), lambda results: results[0])

    def launch_subagents(self, goals: list[str], fork: bool = False) -> _Request:
        return _Request(self._delegation(goals, fork), list)

    def keep_fork(self, result: dict[str, str]) -> _Request:
        if not isinstance(result, dict) or not isinstance(name := result.get("agent"), str):
            raise TypeError("keep_fork takes one result of launch_subagent or launch_subagents.")
        return _Request(Delegation(keep=[name]), lambda results: results[0]["outcome"] == "kept")

    def step(self, action: Action) -> Step:
        agent = self._switch_to(action.agent)
        if action.results is None:
            if agent.action:
                self._abandoned.append(agent.action)
            agent.action = self._perform(action)
        assert agent.action
        try:
            return Step([], delegation=agent.action.send(action.results))
        except StopIteration as end:
            agent.action = None
            return Step(end.value)

    def _delegation(self, goals: object, fork: bool) -> Delegation:
        if not isinstance(goals, list | tuple) or not all(isinstance(goal, str) for goal in goals):
            raise TypeError("A goal is a string, and launch_subagents takes a list of them.")
        if len(goals) > MAX_GOALS or sum(map(len, goals)) > self._shell.max_output_chars:
            raise ValueError("There are too many goals, or they are too long.")
        if fork and not self._forks:
            raise ValueError("Sub-agents cannot work on forks here. Leave out `fork`.")
        return Delegation(
            [
                Subagent(
                    self._opening(goal), world="fork" if fork else "shared", action_marker="```"
                )
                for goal in goals
            ]
        )

    def _switch_to(self, name: str) -> _AgentState:
        if name != self._current:
            old = self._agents[self._current]
            old.variables, old.random_state = dict(self._variables), getstate()
            old.interactions = self._shell.num_interactions
            if name not in self._agents:
                stream = Random(f"{self._seed} {name}").getstate()
                self._agents[name] = _AgentState(self._first_variables, stream)
            new, self._current = self._agents[name], name
            self._variables.clear()
            self._variables.update(new.variables)
            setstate(new.random_state)
            self._shell.num_interactions = new.interactions
        return self._agents[name]

    def _perform(self, action: Action) -> Generator[Delegation, Results, Observation]:
        outputs = []
        for source in action_execution.code_in(action):
            outputs.append((yield from self._execute(source)))
        return action_execution.perform(action, lambda _: outputs.pop(0))

    def _execute(self, source: str) -> Generator[Delegation, Results, str]:
        """Run one cell to its end, and return all that it printed before and after each wait."""
        parts, limit = [self._shell.run(source)], self._shell.max_output_chars
        while self._suspended:
            (cell, delegation), self._suspended = self._suspended, None
            self._to_resume = cell, (yield delegation)
            parts.append(self._shell.run("pass"))
        output = "".join(part for part in parts if part != NO_OUTPUT) or NO_OUTPUT
        return output[:limit] + CUT.format(limit) if len(output) > limit else output

    def _run_cell(self, code: str) -> Any:
        """Stand in for the call in which stock's `execute` runs a cell, inside its guard."""
        (cell, results), self._to_resume = self._to_resume or (self._as_coroutine(code), None), None
        if cell is None:
            return self._run_plain_cell(code)
        outcome = ExecutionResult(None)
        try:
            asked = cell.send(results)
            while not isinstance(asked, Delegation):
                asked = cell.throw(TypeError("Only the functions for sub-agents can be awaited."))
            self._suspended = cell, asked
        except StopIteration:
            pass
        except MemoryError:
            raise
        except BaseException as error:
            outcome.error_in_exec = error
        return outcome

    def _as_coroutine(self, code: str) -> Cell | None:
        if "await" not in code:
            return None
        name = self._shell.shell.compile.cache(code)  # Tracebacks then show the cell's lines.
        try:
            compiled = compile(
                code, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
            )
        except SyntaxError:
            return None
        cell: Cell | None = None
        if compiled.co_flags & inspect.CO_COROUTINE:
            cell = eval(compiled, self._variables)
        return cell
