"""Runs the tool calls of one action in order, and collects their results into one `Step`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any

from forkgym.action_and_step import Action, Message, Step, ToolCall
from forkgym.delegation import Delegation, describe
from forkgym.errors import GymError
from forkgym.tools.json_schema import ToolError
from forkgym.tools.results import observation_content, result_content
from forkgym.tools.toolbox import prepare_call, tools_of

TURN_PASSED = "Done."
"""This answers a tool call whose observation goes to the next player."""


def run_calls(environment: object, action: Action) -> Step:
    results = _ToolResults(environment, action)
    for call in results.calls():
        try:
            result = results.prepare(call)()
            results.add(call, _run_coroutine(result) if inspect.iscoroutine(result) else result)
        except ToolError as error:
            results.add(call, f"Error: {error}")
    return results.step


async def run_calls_async(environment: object, action: Action, in_service: bool) -> Step:
    """Run the calls from an event loop. `in_service` says that other episodes share that loop."""
    results = _ToolResults(environment, action)
    for call in results.calls():
        try:
            run = results.prepare(call)
            on_thread = in_service and not inspect.iscoroutinefunction(run)
            result = await asyncio.to_thread(run) if on_thread else run()
            results.add(call, await result if inspect.isawaitable(result) else result)
        except ToolError as error:
            results.add(call, f"Error: {error}")
    return results.step


class _ToolResults:
    """Collects the results of an action's tool calls into one `Step`."""

    def __init__(self, environment: object, action: Action) -> None:
        self._environment = environment
        self._messages: list[Message] = []
        self._for_next_player: list[Message] = []
        self._action = action
        self._resume: Callable[[], Any] | None = None
        if action.results is not None:
            self._messages, then = self._waiting_calls().pop(action.agent)
            self._resume = functools.partial(then, action.results)
        self.step = Step(self._messages)
        if not action.tool_calls:
            self.step = Step(f"Call a tool: {', '.join(tools_of(environment))}.")

    def calls(self) -> Iterator[ToolCall]:
        """Yield the calls that have no result yet, up to one that asks for sub-agents."""
        for call in self._action.tool_calls[len(self._messages) :]:
            if not self.step.delegation:
                yield call

    def prepare(self, call: ToolCall) -> Callable[[], Any]:
        if resume := self._resume:
            self._resume = None
            return resume
        if self.step.done or self.step.truncated:
            raise ToolError("The episode has ended, so this call was not run.")
        if self.step.player:
            raise ToolError("Your turn has ended, so this call was not run.")
        return prepare_call(self._environment, call.name, call.arguments)

    def add(self, call: ToolCall, result: Any) -> None:
        if isinstance(result, Step) and result.delegation:
            raise GymError("A tool asks for sub-agents by returning the Delegation itself.")
        if isinstance(result, Delegation):
            self._wait(result)
            return
        if isinstance(result, Step):
            info = {**self.step.info, **result.info}
            reward = self.step.reward
            if result.reward is not None:
                reward = result.reward if reward is None else reward + result.reward
            tools = self.step.tools if result.tools is None else result.tools
            self.step = replace(
                result, observation=self._messages, info=info, reward=reward, tools=tools
            )
            if not result.player:
                content = observation_content(result.observation)
            elif isinstance(seen := result.observation, str):
                content, self._for_next_player = TURN_PASSED, [{"role": "user", "content": seen}]
            else:
                content, self._for_next_player = TURN_PASSED, list(seen)
        else:
            content = result_content(result)
        self._messages.append({"role": "tool", "content": content, "tool_call_id": call.id})
        if self._for_next_player:
            self.step = replace(self.step, observation=self._messages + self._for_next_player)

    def _wait(self, delegation: Delegation) -> None:
        """Note where the calls go on. A fork copies the note, but would share a closure."""
        then = delegation.then or describe
        method = then.func if isinstance(then, functools.partial) else then
        if then is not describe and getattr(method, "__self__", None) is not self._environment:
            raise GymError(
                "Delegation.then must be a method of the environment, or a functools.partial of "
                f"one, so that the episode can be forked. It is {then!r:.80}."
            )
        self._waiting_calls()[self._action.agent] = self._messages, then
        self.step = replace(self.step, observation=[], delegation=replace(delegation, then=None))

    def _waiting_calls(self) -> dict[str, tuple[list[Message], Callable[..., Any]]]:
        waiting: dict[str, Any] = vars(self._environment).setdefault("_waiting_tool_calls", {})
        return waiting


def _run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run an async tool from a blocking `step`, which is impossible inside an event loop."""
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        coroutine.close()
        raise GymError("An async step() runs async tools with `await self.call_tools_async(...)`.")
    return asyncio.run(coroutine)
