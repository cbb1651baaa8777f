"""Loads a user's agent function, and calls it in a fork of the fork server."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import importlib
import inspect
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import httpx

from forkgym.client import AsyncClient, AsyncEpisode, Client, Episode, State, rest_calls
from forkgym.environment import Action
from forkgym.episode import TimeLimits, action_from, current_tools, message_from
from forkgym.errors import BadRequest
from forkgym.runtimes.env_adapter.env_spec import import_file

Job = dict[str, Any]
AnyAction = str | Action | Mapping[str, Any]
NO_TIMEOUT = 1e9  # The service has the deadlines.


class _RunEpisode(Episode):
    """Lets concurrent steps take turns, since a harness may run its tools at once."""

    def __init__(self, client: Client, state: State, tools: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(client, state)
        self.tools, self._stepping = tools, threading.Lock()

    def step(self, action: AnyAction) -> State:
        with self._stepping:
            state = super().step(_plain(action))
            self.tools = current_tools(state, self.tools)
            return state

    def fork(self, count: int = 1) -> list[Episode]:
        return [_RunEpisode(self._client, twin.state, self.tools) for twin in super().fork(count)]


class _AsyncRunEpisode(AsyncEpisode):
    def __init__(self, client: AsyncClient, state: State, tools: Sequence[Mapping[str, Any]]):
        super().__init__(client, state, tools)
        self._stepping = asyncio.Lock()

    async def step(self, action: AnyAction, *, limits: TimeLimits | None = None) -> State:
        async with self._stepping:
            return await super().step(_plain(action), limits=limits)


class FunctionCall:
    """Holds the function that `spec` names, and all that can be prepared before a fork."""

    def __init__(self, spec: str) -> None:
        self._function = function = _load(spec)
        layers = (function, inspect.unwrap(function), type(function).__call__)
        self._is_async = any(map(inspect.iscoroutinefunction, layers))
        if self._is_async:
            import aiohttp  # noqa: F401  Each episode would otherwise import it.
        else:  # Building a client loads certificates, which costs more than a short episode.
            self._client = Client(timeout=NO_TIMEOUT, retries=0)

    def run(self, job: Job, result: int, errors: int) -> NoReturn:
        """Call the function, write what it returns to `result`, and exit at once.

        The process does not wait for threads or tasks that the function has left behind.
        """
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed()  # Python reseeds its own generator in a fork, and NumPy does not.
        state, key = rest_calls.state_from(job["state"]), job["model"]["api_key"]

        async def call_async() -> None:
            client = AsyncClient(job["url"], api_key=key, timeout=NO_TIMEOUT, retries=0)
            with _exit_afterwards(result, errors) as returned:
                episode = _AsyncRunEpisode(client, state, job["tools"])
                returned.append(await self._function(episode, job["model"]))

        if self._is_async:
            asyncio.run(call_async())
        with _exit_afterwards(result, errors) as returned:
            client = copy.copy(self._client)
            http = client._transport._http
            http.base_url, http.headers = httpx.URL(job["url"]), rest_calls.credentials(key)
            returned.append(self._function(_RunEpisode(client, state, job["tools"]), job["model"]))
        raise AssertionError("The process has exited.")


@contextlib.contextmanager
def _exit_afterwards(result: int, errors: int) -> Iterator[list[Any]]:
    """Report the value that the block adds to the list, or the block's error, and exit."""
    returned: list[Any] = []
    try:
        try:
            yield returned
        except SystemExit as leaving:
            if leaving.code:
                raise
        pipe, code, text = result, 0, json.dumps(_answer(returned[0] if returned else None))
    except BaseException as error:
        pipe, code, text = errors, 1, _described(error)
    try:
        with open(pipe, "wb") as file:
            file.write(text.encode(errors="replace"))
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _described(error: BaseException) -> str:
    """Return the error's traceback, without this module's frames."""
    trace = traceback.TracebackException.from_exception(error)
    ours = (__file__, contextlib.__file__)
    trace.stack[:] = [frame for frame in trace.stack if frame.filename not in ours]
    return "".join(trace.format())


def _plain(action: Any) -> Any:
    """Accept a message of OpenAI's client too."""
    return action.model_dump() if hasattr(action, "model_dump") else action


def _answer(value: Any) -> dict[str, Any]:
    """Describe a function's return value. One that is no action matters only if it is played."""
    if inspect.isawaitable(value):
        raise TypeError("The function returned an awaitable. Define it with `async def`.")
    if value is None or isinstance(value, State):
        return {}
    plain = _plain(value)
    is_message = isinstance(plain, Mapping) and plain.keys() & {"content", "tool_calls"}
    if is_message or isinstance(plain, str | Action):
        return {"action": message_from(action_from(plain))}
    return {"unplayable": type(value).__name__}


def _load(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    try:
        if source.endswith(".py"):
            module = import_file(Path(source).expanduser().resolve(), "forkgym_agent")
        else:
            module = importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise BadRequest(f"{source} cannot be loaded: {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise BadRequest(f"{source} has no function {name}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BadRequest(f"{spec} is a generator. Let it call episode.step instead of yielding.")
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise BadRequest(f"{spec} must take two arguments: episode and model.") from None
    found: Callable[..., Any] = function
    return found
