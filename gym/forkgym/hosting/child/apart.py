"""Both ends of `run_apart`: the grader that asks, and the new process that runs the function.

A grader cannot fork such a process itself, since the fork would inherit the answers. So it answers
its `grade` command with a request, and the service's next command is the outcome.
"""

from __future__ import annotations

import base64
import json
import os
import pickle
import socket
import traceback
from collections.abc import Callable
from os import _exit  # Agent code may patch `os`.
from typing import Any, NoReturn

from forkgym.errors import GymError
from forkgym.hosting.child.worker import Worker, socket_from

_grader: ApartWorker | None = None


class ApartWorker(Worker):
    function: Callable[[], object]

    def _run(self, name: str, arguments: tuple[Any, ...]) -> None:
        global _grader
        _grader = self if name == "grade" else None
        if name == "take_function":
            vars(self.commands).update(take_function=self._take, run_function=self._call)
        super()._run(name, arguments)

    def exchange(self, request: dict[str, Any]) -> Any:
        self._send(json.dumps({"value": [request]}))  # Rewards are never a list.
        return pickle.loads(self._read(int.from_bytes(self._read(4))))[1]

    def _take(self) -> None:
        function, *streams = socket.recv_fds(self.channel, 1, 3)[1]
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        with open(function, "rb") as file:
            self.function = pickle.load(file)

    def _call(self) -> None:
        self.function()


def ask(function: Callable[[], object], stdin: bytes, seconds: float) -> Any:
    if _grader is None:
        raise GymError('run_apart works only in grade(), with isolation = "sandbox".')
    if not 0 < seconds < float("inf"):
        raise GymError(f"run_apart needs a positive number of seconds, not {seconds}.")
    parts = [base64.b64encode(part).decode() for part in (pickle.dumps(function), stdin)]
    return _grader.exchange({"parts": parts, "seconds": seconds})


def main(descriptor: int) -> NoReturn:
    try:
        ApartWorker(socket_from(descriptor)).serve()
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(0)  # Exit handlers belong to the zygote, and must not run once for every fork.
