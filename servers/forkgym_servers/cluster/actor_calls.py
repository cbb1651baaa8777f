"""Calls Ray actors so that errors and cancellation behave as they do within one process."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import secrets
from collections import OrderedDict
from typing import Any

import ray

from forkgym.endings import FailureKind
from forkgym.errors import GymError

log = logging.getLogger("forkgym")

MAX_CALLS = 100_000
MAX_REMEMBERED_CANCELS = 16_384
# As an actor ends, Ray would kill its direct children. Those are subreapers, which must live on to
# end their descendants, or an engine would be left holding its GPUs.
SPARE_CHILDREN = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class NodeLost(GymError):
    """An actor died or stopped answering."""

    status = 503
    code = FailureKind.NODE_LOST.value


class Callee:
    """Our actors derive from this class, which lets `Actor.call` reach their async methods."""

    def __init__(self) -> None:
        self._calls: dict[str, asyncio.Task[Any]] = {}
        self._cancelled: OrderedDict[str, None] = OrderedDict()

    async def answer(self, call: str, method: str, *arguments: Any) -> tuple[Any, Any]:
        """Run a method, and return its result and the parts of its error, one of which is None.

        An error is returned and not raised, because Ray's wrapping would lose its code.
        """
        if call in self._cancelled:  # Ray may run calls out of order.
            return None, None
        task = self._calls[call] = asyncio.ensure_future(getattr(self, method)(*arguments))
        try:
            await asyncio.wait([task])
            return None if call in self._cancelled else task.result(), None
        except GymError as error:
            return None, (type(error), str(error), vars(error))
        except (Exception, asyncio.CancelledError) as error:
            log.error("A call of %s failed.", method, exc_info=error)
            return None, (GymError, f"{type(error).__name__}: {error}", {})
        finally:
            del self._calls[call]

    async def cancel(self, call: str) -> None:
        """Cancel the call with this id, even if it has not arrived yet."""
        self._cancelled[call] = None
        if len(self._cancelled) > MAX_REMEMBERED_CANCELS:
            self._cancelled.popitem(last=False)
        if task := self._calls.get(call):
            task.cancel()


class Actor:
    """The service calls one Ray actor through this handle.

    Once the actor is given up, its replies are ignored, even if it was only cut off or slow.
    """

    def __init__(self, kind: type[Callee], name: str, /, *arguments: Any, **options: Any) -> None:
        options = {"num_cpus": 0, "max_concurrency": MAX_CALLS} | options
        options["runtime_env"] = SPARE_CHILDREN
        self._attach(ray.remote(kind).options(**options).remote(*arguments), name, owned=True)

    @classmethod
    def of(cls, handle: Any, name: str) -> Actor:
        """Call an actor that another process owns. Giving it up does not kill it."""
        actor = cls.__new__(cls)
        actor._attach(handle, name, owned=False)
        return actor

    def _attach(self, handle: Any, name: str, *, owned: bool) -> None:
        self.handle, self.name, self._owned = handle, name, owned
        self.lost: NodeLost | None = None
        self._waiting: set[asyncio.Future[Any]] = set()

    async def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call a method and return its result. Give the actor up if that exceeds `timeout`."""
        if self.lost:
            raise NodeLost(str(self.lost))
        call, loop = secrets.token_hex(8), asyncio.get_running_loop()
        reply: asyncio.Future[Any] = loop.create_future()

        def on_done(done: concurrent.futures.Future[Any]) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._deliver_reply, reply, done)

        ref = self.handle.answer.remote(call, method, *arguments)
        ref.future().add_done_callback(on_done)
        self._waiting.add(reply)
        alarm = timeout and loop.call_later(timeout, self.give_up, f"was silent for {timeout:g} s")
        try:
            result, error = await reply
        except asyncio.CancelledError:
            self.tell("cancel", call)
            raise
        finally:
            self._waiting.discard(reply)
            if alarm:
                alarm.cancel()
        if error:
            raise rebuild_error(*error)
        return result

    def tell(self, method: str, *arguments: Any) -> None:
        """Call a method without waiting for its result."""
        if not self.lost:
            self.handle.answer.remote("told-" + secrets.token_hex(8), method, *arguments)

    def give_up(self, why: str) -> None:
        """Kill the actor, and fail its pending and future calls with `NodeLost`."""
        if not self.lost:
            self.lost = NodeLost(f"{self.name} {why}.")
            # Killing runs in a thread, since it waits for the cluster's head, which may be gone.
            if self._owned:
                asyncio.get_running_loop().run_in_executor(None, _kill, self.handle)
            for reply in self._waiting:
                if not reply.done():
                    reply.set_exception(NodeLost(str(self.lost)))

    def _deliver_reply(
        self, reply: asyncio.Future[Any], done: concurrent.futures.Future[Any]
    ) -> None:
        if error := done.exception():
            self.give_up(f"was lost ({' '.join(str(error).split())[:300]})")
        elif not reply.done():
            reply.set_result(done.result())


def _kill(handle: Any) -> None:
    if ray.is_initialized():  # Otherwise Ray would start a cluster of its own.
        with contextlib.suppress(Exception):
            ray.kill(handle)


def rebuild_error(kind: type[GymError], message: str, fields: dict[str, Any]) -> GymError:
    """Rebuild an error from its parts, without calling its constructor."""
    error = kind.__new__(kind)
    error.args = (message,)
    vars(error).update(fields)
    return error


def on_node(node: str) -> Any:
    """Return a scheduling strategy that pins an actor to the node with this id."""
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
