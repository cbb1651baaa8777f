"""Defines the blocking client, with its handles for episodes and runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any, Self, cast

from forkgym.client import rest_calls
from forkgym.client.padded_batches import Batch, NumpyDecoder, checked_batch_size, padded_batch
from forkgym.client.retry_policy import RetryPolicy
from forkgym.client.stream_reader import StreamReader
from forkgym.client.sync_transport import SyncTransport
from forkgym.environment import Action
from forkgym.episode import State
from forkgym.records import Group, Rollout, RunStatus
from forkgym.run_data.evaluations import Evaluation


class Client:
    """Calls a forkgym service, and blocks until it answers.

    `api_key` defaults to GYM_API_KEY. `timeout` bounds the wait for one reply, in seconds. Calls
    about runs and weights wait up to `restart_timeout` seconds for a service that is restarting.
    """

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
        self._transport = SyncTransport(self._url, api_key, timeout, retry_policy)

    def envs(self) -> list[rest_calls.EnvInfo]:
        """Describe each environment that the service serves."""
        return list(self._transport.send(rest_calls.envs())["envs"])

    def tasks(self, env: str, split: str | None = None) -> list[str]:
        """Return the ids of a split's tasks."""
        pages = [self._transport.send(rest_calls.tasks(env, split, None))]
        while pages[-1]["next"]:
            pages.append(self._transport.send(rest_calls.tasks(env, split, pages[-1]["next"])))
        return [task["id"] for page in pages for task in page["tasks"]]

    def reset(self, env: str, task_id: str, *, split: str | None = None, seed: int = 0) -> Episode:
        """Start a new episode of a task."""
        return Episode(
            self,
            rest_calls.state_from(
                self._transport.send(rest_calls.reset(env, task_id, split, seed))
            ),
        )

    def start_run(self, env: str | None = None, **settings: Any) -> Run:
        """Start a run. Settings that are left out come from the service."""
        return Run(self, self._transport.send(rest_calls.start_run(env, settings))["run_id"])

    def run(self, run_id: str) -> Run:
        """Return a handle to a run that was started earlier."""
        return Run(self, run_id)

    def runs(self) -> list[RunStatus]:
        """Return the status of every stored run, oldest first."""
        return list((self._transport.send(rest_calls.runs()))["runs"])

    def policy_version(self) -> int:
        """Return the weight version that the service samples from."""
        return int((self._transport.send(rest_calls.weights()))["version"])

    def update_weights(self, version: int, path: str | PathLike[str] | None = None) -> None:
        """Serve the weights in `path` as `version`, and return once they are in use.

        An evaluation of the current version ends first.
        """
        self._transport.send(rest_calls.update_weights(version, path, self._wait))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Episode:
    """Controls a live episode. `state` is its latest state. Leaving a `with` block closes it."""

    def __init__(self, client: Client, state: State) -> None:
        self.state = state
        self._client = client
        self._closed = False
        self._rollout: Rollout | None = None

    def step(self, action: str | Action | Mapping[str, Any]) -> State:
        """Take one action, and return the new state."""
        return self._update(rest_calls.step(self.state, action))

    def reward(self) -> State:
        """Score the episode now. It can continue afterwards."""
        return self._update(rest_calls.reward(self.state))

    def fork(self, count: int = 1) -> list[Episode]:
        """Return `count` independent copies of the episode."""
        states = self._client._transport.send(rest_calls.fork(self.state, count))["episodes"]
        return [Episode(self._client, rest_calls.state_from(state)) for state in states]

    def record(self, **settings: Any) -> rest_calls.Endpoint:
        """Return a base URL and a key, under which the service records an agent's model calls."""
        return rest_calls.endpoint_from(
            self._client._transport.send(rest_calls.record(self.state, settings))
        )

    def rollout(self) -> Rollout:
        """Close a recorded episode, and return its agent's calls as a scored rollout."""
        if self._rollout is None:
            self._rollout = cast(
                Rollout, self._client._transport.send(rest_calls.rollout(self.state))
            )
        self.close()
        return self._rollout

    def close(self) -> State:
        """Delete the episode, and return its final state, scored."""
        if not self._closed:
            self._update(rest_calls.delete(self.state))
            self._closed = True
        return self.state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _update(self, call: rest_calls.RestCall) -> State:
        self.state = rest_calls.state_from(self._client._transport.send(call))
        return self.state


class Run:
    """Reads and controls one run of the service."""

    def __init__(self, client: Client, run_id: str) -> None:
        self.id = run_id
        self._wait = max(client._wait, 1)
        self._transport = client._transport

    def status(self) -> RunStatus:
        return cast(RunStatus, self._transport.send(rest_calls.on_run("GET", self.id)))

    def groups(
        self, *, consumer: str | None = None, after: int | None = None, include_stale: bool = False
    ) -> Iterator[Group]:
        """Yield groups as they come, after seq `after` or the consumer's last acknowledgement.

        The iterator raises `GymError` if the run fails or is cancelled.
        """
        return self._transport.follow(StreamReader(self.id, consumer, after, include_stale))

    def batches(
        self,
        size: int | None = None,
        *,
        consumer: str | None = None,
        after: int | None = None,
        pad_id: int = 0,
    ) -> Iterator[Batch]:
        """Yield `size` groups at a time as arrays. Only a run's last batch may be smaller.

        `size` defaults to the run's `groups_per_version`. Each batch is fetched only when it is
        asked for.
        """
        size = checked_batch_size(size, self.status()["settings"])
        reader = StreamReader(self.id, consumer, after, decoder=NumpyDecoder())
        while groups := list(self._transport.follow(reader.take(size))):
            yield padded_batch(groups, pad_id)

    def evaluations(self, *, wait: bool = False) -> dict[int, Evaluation]:
        """Return the run's evaluations by weight version. With `wait`, let a running one end."""
        call = rest_calls.evaluations(self.id, self._wait if wait else 0)
        while (reply := self._transport.send(call))["pending"] and wait:
            pass
        return rest_calls.by_version(reply)

    def evaluate(self) -> Evaluation:
        """Evaluate the current weight version, unless that is done already, and return the result.

        The run must have been started with `eval_every`.
        """
        started = self._transport.send(rest_calls.on_run("POST", self.id, "evaluations"))
        return (self.evaluations(wait=True))[started["version"]]

    def ack(self, consumer: str, seq: int) -> None:
        """Acknowledge every group up to `seq` for a consumer."""
        self._transport.send(rest_calls.on_run("POST", self.id, "ack", consumer=consumer, seq=seq))

    def rewind(self, consumer: str, seq: int) -> None:
        """Put a consumer back to `seq`. Its next iterator starts after that seq."""
        self._transport.send(
            rest_calls.on_run("POST", self.id, "rewind", consumer=consumer, seq=seq)
        )

    def delete_consumer(self, consumer: str) -> None:
        """Forget a consumer, so that the run no longer waits for it."""
        self._transport.send(rest_calls.on_run("DELETE", self.id, "consumers", consumer))

    def prune(self, seq: int | None = None) -> None:
        """Delete the groups that every consumer has acknowledged, or those of them up to `seq`."""
        self._transport.send(rest_calls.on_run("POST", self.id, "prune", seq=seq))

    def cancel(self) -> RunStatus:
        """Stop sampling, and stop evaluating. Finished groups stay readable."""
        return cast(RunStatus, self._transport.send(rest_calls.on_run("POST", self.id, "cancel")))

    def resume(self) -> RunStatus:
        """Continue a run that was cancelled or has failed."""
        return cast(RunStatus, self._transport.send(rest_calls.on_run("POST", self.id, "resume")))

    def delete(self) -> None:
        """Delete a run that is over, with all its groups and evaluations."""
        self._transport.send(rest_calls.on_run("DELETE", self.id))
