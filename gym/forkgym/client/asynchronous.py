"""Defines the async client, with its handles for episodes and runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from os import PathLike
from typing import Any, Self, cast

from forkgym.client import rest_calls
from forkgym.client.async_transport import AsyncTransport
from forkgym.client.padded_batches import Batch, NumpyDecoder, checked_batch_size, padded_batch
from forkgym.client.retry_policy import RetryPolicy
from forkgym.client.stream_reader import StreamReader
from forkgym.environment import Action
from forkgym.episode import State, TimedEpisode, TimeLimits, current_tools
from forkgym.records import Group, Rollout, RunStatus
from forkgym.run_data.evaluations import Evaluation


class AsyncClient:
    """Offers the calls of `Client` as coroutines. `forkgym.rollout` accepts its episodes."""

    def __init__(
        self,
        url: str = rest_calls.DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float = 7200,
        retries: int = 5,
        restart_timeout: float = 600,
    ) -> None:
        self._url = rest_calls.checked_url(url)
        self._wait = rest_calls.wait_within(timeout)
        retry_policy = RetryPolicy(self._url, retries, restart_timeout)
        self._transport = AsyncTransport(self._url, api_key, timeout, retry_policy)
        self._tools: dict[str, list[dict[str, Any]]] = {}

    async def envs(self) -> list[rest_calls.EnvInfo]:
        """Describe each environment that the service serves."""
        envs = list((await self._transport.send(rest_calls.envs()))["envs"])
        self._tools = {info["name"]: info["tools"] for info in envs}
        return envs

    async def tasks(self, env: str, split: str | None = None) -> list[str]:
        """Return the ids of a split's tasks."""
        pages = [await self._transport.send(rest_calls.tasks(env, split, None))]
        while pages[-1]["next"]:
            pages.append(
                await self._transport.send(rest_calls.tasks(env, split, pages[-1]["next"]))
            )
        return [task["id"] for page in pages for task in page["tasks"]]

    async def reset(
        self, env: str, task_id: str, *, split: str | None = None, seed: int = 0
    ) -> AsyncEpisode:
        """Start a new episode of a task."""
        if env not in self._tools:
            await self.envs()
        state = rest_calls.state_from(
            await self._transport.send(rest_calls.reset(env, task_id, split, seed))
        )
        return AsyncEpisode(self, state, self._tools[env])

    async def start_run(self, env: str | None = None, **settings: Any) -> AsyncRun:
        """Start a run. Settings that are left out come from the service."""
        return AsyncRun(
            self, (await self._transport.send(rest_calls.start_run(env, settings)))["run_id"]
        )

    def run(self, run_id: str) -> AsyncRun:
        """Return a handle to a run that was started earlier."""
        return AsyncRun(self, run_id)

    async def runs(self) -> list[RunStatus]:
        """Return the status of every stored run, oldest first."""
        return list((await self._transport.send(rest_calls.runs()))["runs"])

    async def policy_version(self) -> int:
        """Return the weight version that the service samples from."""
        return int((await self._transport.send(rest_calls.weights()))["version"])

    async def update_weights(self, version: int, path: str | PathLike[str] | None = None) -> None:
        """Serve the weights in `path` as `version`, and return once they are in use.

        An evaluation of the current version ends first.
        """
        await self._transport.send(rest_calls.update_weights(version, path, self._wait))

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncEpisode(TimedEpisode):
    """Controls a live episode. `state` is its latest state. Leaving `async with` closes it."""

    def __init__(self, client: AsyncClient, state: State, tools: Sequence[Mapping[str, Any]]):
        self.state, self.tools = state, current_tools(state, tools)
        self._client = client
        self._closed = False
        self._rollout: Rollout | None = None

    async def step(
        self, action: str | Action | Mapping[str, Any], *, limits: TimeLimits | None = None
    ) -> State:
        """Take one action, and return the new state.

        `forkgym.rollout` passes `limits`, because only the service can measure an action's time.
        """
        return await self._update(rest_calls.step(self.state, action, limits))

    async def reward(self) -> State:
        """Score the episode now. It can continue afterwards."""
        return await self._update(rest_calls.reward(self.state))

    async def fork(self, count: int = 1) -> list[AsyncEpisode]:
        """Return `count` independent copies of the episode."""
        states = (await self._client._transport.send(rest_calls.fork(self.state, count)))[
            "episodes"
        ]
        return [AsyncEpisode(self._client, rest_calls.state_from(s), self.tools) for s in states]

    async def record(self, **settings: Any) -> rest_calls.Endpoint:
        """Return a base URL and a key, under which the service records an agent's model calls."""
        return rest_calls.endpoint_from(
            await self._client._transport.send(rest_calls.record(self.state, settings))
        )

    async def rollout(self) -> Rollout:
        """Close a recorded episode, and return its agent's calls as a scored rollout."""
        if self._rollout is None:
            self._rollout = cast(
                Rollout, await self._client._transport.send(rest_calls.rollout(self.state))
            )
        await self.close()
        return self._rollout

    async def close(self) -> State:
        """Delete the episode, and return its final state, scored."""
        if not self._closed:
            await self._update(rest_calls.delete(self.state))
            self._closed = True
        return self.state

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _update(self, call: rest_calls.RestCall) -> State:
        self.state = rest_calls.state_from(await self._client._transport.send(call))
        self.tools = current_tools(self.state, self.tools)
        return self.state


class AsyncRun:
    """Reads and controls one run of the service."""

    def __init__(self, client: AsyncClient, run_id: str) -> None:
        self.id = run_id
        self._wait = max(client._wait, 1)
        self._transport = client._transport

    async def status(self) -> RunStatus:
        return cast(RunStatus, await self._transport.send(rest_calls.on_run("GET", self.id)))

    def groups(
        self, *, consumer: str | None = None, after: int | None = None, include_stale: bool = False
    ) -> AsyncIterator[Group]:
        """Yield groups as they come, after seq `after` or the consumer's last acknowledgement.

        The iterator raises `GymError` if the run fails or is cancelled.
        """
        return self._transport.follow(StreamReader(self.id, consumer, after, include_stale))

    async def batches(
        self,
        size: int | None = None,
        *,
        consumer: str | None = None,
        after: int | None = None,
        pad_id: int = 0,
    ) -> AsyncIterator[Batch]:
        """Yield `size` groups at a time as arrays. Only a run's last batch may be smaller.

        `size` defaults to the run's `groups_per_version`. Each batch is fetched only when it is
        asked for.
        """
        size = checked_batch_size(size, (await self.status())["settings"])
        reader = StreamReader(self.id, consumer, after, decoder=NumpyDecoder())
        while groups := [group async for group in self._transport.follow(reader.take(size))]:
            yield padded_batch(groups, pad_id)

    async def evaluations(self, *, wait: bool = False) -> dict[int, Evaluation]:
        """Return the run's evaluations by weight version. With `wait`, let a running one end."""
        call = rest_calls.evaluations(self.id, self._wait if wait else 0)
        while (reply := await self._transport.send(call))["pending"] and wait:
            pass
        return rest_calls.by_version(reply)

    async def evaluate(self) -> Evaluation:
        """Evaluate the current weight version, unless that is done already, and return the result.

        The run must have been started with `eval_every`.
        """
        started = await self._transport.send(rest_calls.on_run("POST", self.id, "evaluations"))
        return (await self.evaluations(wait=True))[started["version"]]

    async def ack(self, consumer: str, seq: int) -> None:
        """Acknowledge every group up to `seq` for a consumer."""
        await self._transport.send(
            rest_calls.on_run("POST", self.id, "ack", consumer=consumer, seq=seq)
        )

    async def rewind(self, consumer: str, seq: int) -> None:
        """Put a consumer back to `seq`. Its next iterator starts after that seq."""
        call = rest_calls.on_run("POST", self.id, "rewind", consumer=consumer, seq=seq)
        await self._transport.send(call)

    async def delete_consumer(self, consumer: str) -> None:
        """Forget a consumer, so that the run no longer waits for it."""
        await self._transport.send(rest_calls.on_run("DELETE", self.id, "consumers", consumer))

    async def prune(self, seq: int | None = None) -> None:
        """Delete the groups that every consumer has acknowledged, or those of them up to `seq`."""
        await self._transport.send(rest_calls.on_run("POST", self.id, "prune", seq=seq))

    async def cancel(self) -> RunStatus:
        """Stop sampling, and stop evaluating. Finished groups stay readable."""
        return cast(
            RunStatus, await self._transport.send(rest_calls.on_run("POST", self.id, "cancel"))
        )

    async def resume(self) -> RunStatus:
        """Continue a run that was cancelled or has failed."""
        return cast(
            RunStatus, await self._transport.send(rest_calls.on_run("POST", self.id, "resume"))
        )

    async def delete(self) -> None:
        """Delete a run that is over, with all its groups and evaluations."""
        await self._transport.send(rest_calls.on_run("DELETE", self.id))
