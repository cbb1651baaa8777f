"""The REST calls as data, and the reading of their replies: all that both clients share."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Mapping
from typing import Any, TypedDict
from urllib.parse import quote, urlencode

import orjson

from forkgym.environment import Action
from forkgym.episode import State, action_from, message_from
from forkgym.errors import GymError, Unavailable
from forkgym.records import Group

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_TIMEOUT = 10
SILENCE_TIMEOUT = 120  # A stream sends a heartbeat every ten seconds.
STATE_FIELDS = [field.name for field in dataclasses.fields(State)]


class EnvInfo(TypedDict):
    name: str
    splits: list[str]
    reward_defaults: dict[str, float]
    tools: list[dict[str, Any]]
    notice: str


class Endpoint(TypedDict):
    """Where an episode's agent finds the model: `OpenAI(**endpoint)`."""

    base_url: str
    api_key: str


@dataclasses.dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: bytes | None = None
    headers: dict[str, str] = dataclasses.field(default_factory=dict)


def _path(*parts: str, **query: Any) -> str:
    given = urlencode({key: value for key, value in query.items() if value is not None})
    return "/v1/" + "/".join(quote(part, safe="") for part in parts) + (given and f"?{given}")


def _change(method: str, path: str, body: Mapping[str, Any] | None = None) -> Call:
    headers = {"Content-Type": "application/json", "Idempotency-Key": secrets.token_hex(16)}
    return Call(method, path, None if body is None else orjson.dumps(body), headers)


def envs() -> Call:
    return Call("GET", _path("envs"))


def tasks(env: str, split: str | None, after: str | None) -> Call:
    return Call("GET", _path("envs", env, "tasks", split=split, after=after))


def reset(env: str, task_id: str, split: str | None, seed: int) -> Call:
    body = {"task_id": task_id, "split": split, "seed": seed}
    return _change("POST", _path("envs", env, "reset"), body)


def step(state: State, action: str | Action | Mapping[str, Any]) -> Call:
    body = {"action": message_from(action_from(action)), "turn": state.turn}
    return _change("POST", _path("episodes", state.episode_id, "step"), body)


def reward(state: State) -> Call:
    return Call("GET", _path("episodes", state.episode_id, "reward"))


def fork(state: State, count: int) -> Call:
    return _change("POST", _path("episodes", state.episode_id, "fork"), {"count": count})


def record(state: State, settings: Mapping[str, Any]) -> Call:
    return _change("POST", _path("episodes", state.episode_id, "record"), settings)


def rollout(state: State) -> Call:
    return _change("POST", _path("episodes", state.episode_id, "rollout"))


def delete(state: State) -> Call:
    return _change("DELETE", _path("episodes", state.episode_id))


def start_run(env: str, settings: Mapping[str, Any]) -> Call:
    return _change("POST", _path("runs"), {"env": env, **settings})


def run_status(run_id: str) -> Call:
    return Call("GET", _path("runs", run_id))


def cancel(run_id: str) -> Call:
    return _change("POST", _path("runs", run_id, "cancel"))


def ack(run_id: str, consumer: str, seq: int) -> Call:
    return _change("POST", _path("runs", run_id, "ack"), {"consumer": consumer, "seq": seq})


def credentials(api_key: str | None) -> dict[str, str]:
    key = api_key or os.environ.get("GYM_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def checked_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise GymError(f"The service's URL must look like {DEFAULT_URL}, unlike {url!r}.")
    return url.rstrip("/").removesuffix("/v1")


def state_from(reply: Mapping[str, Any]) -> State:
    return State(**{name: reply[name] for name in STATE_FIELDS})


def endpoint_from(reply: Mapping[str, Any]) -> Endpoint:
    return {"base_url": reply["base_url"], "api_key": reply["api_key"]}


def error_from(status: int, body: bytes) -> GymError:
    try:
        error = orjson.loads(body)["error"]
        return GymError(error["message"], code=error["code"], status=status)
    except (ValueError, KeyError, TypeError):
        return GymError(f"HTTP {status}, and not from forkgym: {body[:200]!r}", status=status)


class Patience:
    """Decides, for one call, whether and when to try again."""

    def __init__(self, url: str, retries: int) -> None:
        self._url, self._retries = url, retries
        self._tries = 0

    def after_silence(self, cause: object) -> float:
        message = f"No answer from {self._url} ({cause!r}). Is `gym serve` running there?"
        return self._pause(Unavailable(message, code="unreachable"))

    def after_error(self, status: int, headers: Mapping[str, str], body: bytes) -> float:
        error = error_from(status, body)
        if status not in (429, 502, 503, 504):
            raise error
        return self._pause(error, headers.get("Retry-After", ""))

    def _pause(self, error: GymError, retry_after: str = "") -> float:
        self._tries += 1
        if self._tries > self._retries:
            raise error from None
        backoff = min(0.1 * 2.0**self._tries, 10)
        return max(backoff, min(int(retry_after), 60) if retry_after.isdecimal() else 0)


class Reader:
    """A place in a run's stream. It outlives a connection, so that the next one can go on."""

    def __init__(self, run_id: str, consumer: str | None, after: int | None) -> None:
        self._run_id, self._consumer, self._after = run_id, consumer, after
        self._pending: list[bytes] = []
        self._end: dict[str, Any] | None = None

    def connect(self) -> Call:
        self._pending = []
        query = {"consumer": self._consumer, "after": self._after}
        return Call("GET", _path("runs", self._run_id, "stream", **query))

    def feed(self, chunk: bytes) -> list[Group]:
        """The groups that `chunk` completes."""
        *ends, rest = chunk.split(b"\n")
        groups = []
        for end in ends:
            line = orjson.loads(b"".join([*self._pending, end]))
            self._pending = []
            if line["type"] == "group":
                self._after = line["seq"]
                groups.append(line)
            elif line["type"] == "end":
                self._end = line
        self._pending.append(rest)
        return groups

    def finished(self) -> bool:
        """Whether the run is done. Raises if it ended early, lest it pass for complete."""
        if self._end and (status := self._end["status"]) != "done":
            cause = self._end["error"] or "Its finished groups were delivered."
            raise GymError(f"Run {self._run_id} ended as {status}. {cause}", code=f"run_{status}")
        return self._end is not None
