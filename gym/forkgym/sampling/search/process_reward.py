"""Calls a process reward model, which scores the conversation so far at a node of a search."""

from __future__ import annotations

import contextlib
import copy
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forkgym.endings import FailureKind
from forkgym.engines.http_connection import Connection, without_password
from forkgym.environment import Message, Task
from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.env_adapter.env_spec import import_file
from forkgym.runtimes.inprocess.environment_method_executor import EpisodeExecutor
from forkgym.runtimes.protocol import EnvironmentFailure
from forkgym.sampling.retries import with_retries


class ProcessRewardError(GymError):
    """The process reward model gave no usable score, even after retries."""

    code = FailureKind.PROCESS_REWARD_ERROR.value


class ProcessReward:
    """Calls the scorer that `spec` names: a URL, `FILE.py:function` or `module:function`."""

    def __init__(self, spec: str, api_key: str | None = None) -> None:
        self.name = without_password(spec)
        self._connection = self._function = None
        if spec.startswith(("http://", "https://")):
            scheme, _, host, *rest = spec.split("/", 3)
            self._path = "/" + "".join(rest)
            self._connection = Connection(f"{scheme}//{host}", api_key=api_key)
            self._connection.label = "The server"
        else:
            self._function = _load_function(spec)

    async def score(self, env: str, task: Task, messages: list[Message], timeout: float) -> float:
        """Score `messages`. A missing score is an error, since it would look like a bad step."""

        async def attempt() -> float:
            return _as_number(await self._ask(env, task, messages, timeout))

        try:
            return await with_retries(attempt, permanent=(), catch=(GymError,))
        except GymError as error:
            raise ProcessRewardError(
                f"The process reward {self.name} gave no score. {error}"
            ) from None

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    async def _ask(self, env: str, task: Task, messages: list[Message], timeout: float) -> Any:
        if self._function:
            with contextlib.closing(EpisodeExecutor(timeout)) as executor:
                return await executor.call(self._function, *copy.deepcopy((messages, task)))
        assert self._connection
        body = {"env": env, "task_id": task.id, "messages": messages}
        reply = await self._connection.send("POST", self._path, body, timeout=timeout)
        if reply.status != 200 or not isinstance(reply.body, dict) or "reward" not in reply.body:
            raise GymError(
                'The server must answer 200 with {"reward": N}, but it answered '
                f"{reply.status}: {reply.message}"
            )
        return reply.body["reward"]


def _as_number(score: Any) -> float:
    """Return the score as one number. If the model scores every step, the lowest score counts.

    >>> _as_number([0.9, 0.2]), _as_number(1)
    (0.2, 1.0)
    """
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        score = score.tolist() if hasattr(score, "tolist") else score
        scores = score if isinstance(score, list | tuple) else [score]
        if all(map(math.isfinite, scores)):
            return float(min(scores))
    raise EnvironmentFailure(
        f"A score must be a finite number or a list of them, not {score!r:.100}."
    )


def _load_function(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise BadRequest(
            f"process_reward must be a URL, FILE.py:function or module:function, not {spec!r}."
        )
    try:
        if source.endswith(".py"):
            module = import_file(Path(source).expanduser().resolve(), "forkgym_process_reward")
        else:
            module = importlib.import_module(source)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise BadRequest(f"The process reward {source} cannot be loaded: {cause}") from None
    if not callable(function := getattr(module, name, None)):
        raise BadRequest(f"{source} has no function {name}. Check process_reward.")
    found: Callable[..., Any] = function
    return found
