"""Describes each REST call as data and parses the replies, for both clients."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Mapping
from typing import Any, TypedDict
from urllib.parse import quote, urlencode

import orjson

from forkgym.environment import Action
from forkgym.episode import State, TimeLimits, action_from, message_from
from forkgym.errors import GymError
from forkgym.run_data.evaluations import Evaluation

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_TIMEOUT = 10
LONGEST_WAIT = 30  # The service answers a call that waits for an evaluation after this long.
SILENCE_TIMEOUT = 120  # A stream sends a heartbeat every ten seconds.
STATE_FIELDS = [field.name for field in dataclasses.fields(State)]


class EnvInfo(TypedDict):
    """Describes an environment that the service serves."""

    name: str
    splits: list[str]
    reward_defaults: dict[str, float]
    tools: list[dict[str, Any]]
    notice: str
    players: dict[str, str]
    scores_groups: bool


class Endpoint(TypedDict):
    """Tells an episode's agent where to find the model, as in `OpenAI(**endpoint)`."""

    base_url: str
    api_key: str


@dataclasses.dataclass(frozen=True)
class RestCall:
    """Describes one HTTP request. With `outlives_restart`, it waits for a restarting service."""

    method: str
    path: str
    body: bytes | None = None
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    outlives_restart: bool = False


def _path(*parts: str, **query: Any) -> str:
    given = urlencode({key: value for key, value in query.items() if value is not None})
    return "/v1/" + "/".join(quote(part, safe="") for part in parts) + (given and f"?{given}")


def _idempotent_call(method: str, path: str, body: Mapping[str, Any] | None = None) -> RestCall:
    """Build a call that changes something. Its idempotency key makes a retry safe."""
    headers = {"Content-Type": "application/json", "Idempotency-Key": secrets.token_hex(16)}
    return RestCall(method, path, None if body is None else _json(body), headers)


def _json(body: Mapping[str, Any]) -> bytes:
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def envs() -> RestCall:
    return RestCall("GET", _path("envs"))


def tasks(env: str, split: str | None, after: str | None) -> RestCall:
    return RestCall("GET", _path("envs", env, "tasks", split=split, after=after))


def reset(env: str, task_id: str, split: str | None, seed: int) -> RestCall:
    body = {"task_id": task_id, "split": split, "seed": seed}
    return _idempotent_call("POST", _path("envs", env, "reset"), body)


def step(
    state: State, action: str | Action | Mapping[str, Any], limits: TimeLimits | None = None
) -> RestCall:
    body: dict[str, Any] = {"action": message_from(action_from(action)), "turn": state.turn}
    if limits:
        body |= {"step_timeout": limits.step, "rollout_timeout": limits.rollout}
    return _idempotent_call("POST", _path("episodes", state.episode_id, "step"), body)


def reward(state: State) -> RestCall:
    return RestCall("GET", _path("episodes", state.episode_id, "reward"))


def fork(state: State, count: int) -> RestCall:
    return _idempotent_call("POST", _path("episodes", state.episode_id, "fork"), {"count": count})


def record(state: State, settings: Mapping[str, Any]) -> RestCall:
    return _idempotent_call("POST", _path("episodes", state.episode_id, "record"), settings)


def rollout(state: State) -> RestCall:
    return _idempotent_call("POST", _path("episodes", state.episode_id, "rollout"))


def delete(state: State) -> RestCall:
    return _idempotent_call("DELETE", _path("episodes", state.episode_id))


def start_run(env: str | None, settings: Mapping[str, Any]) -> RestCall:
    return _outliving_restart(_idempotent_call("POST", _path("runs"), {"env": env, **settings}))


def runs() -> RestCall:
    return _outliving_restart(RestCall("GET", _path("runs")))


def on_run(method: str, *parts: str, **body: Any) -> RestCall:
    """Build a call to a path under /v1/runs, with the keyword arguments as its body."""
    return _outliving_restart(_idempotent_call(method, _path("runs", *parts), body or None))


def stream(run_id: str, **query: Any) -> RestCall:
    return _outliving_restart(
        RestCall(
            "GET", _path("runs", run_id, "stream", format="binary", shared_images="true", **query)
        )
    )


def weights() -> RestCall:
    return _outliving_restart(RestCall("GET", _path("weights")))


def wait_within(timeout: float) -> int:
    """Return how long the service may let a call wait, which leaves time for its actual work."""
    return int(min(LONGEST_WAIT, timeout / 10))


def evaluations(run_id: str, wait: int) -> RestCall:
    return _outliving_restart(RestCall("GET", _path("runs", run_id, "evaluations", wait=wait)))


def by_version(reply: Mapping[str, Any]) -> dict[int, Evaluation]:
    return {evaluation["version"]: evaluation for evaluation in reply["evaluations"]}


def update_weights(version: int, path: str | os.PathLike[str] | None, wait: int) -> RestCall:
    body = {"version": version, "path": path and os.path.abspath(path)}
    call = _idempotent_call("POST", _path("weights"), body)
    call.headers["Prefer"] = f"wait={wait}"
    return _outliving_restart(call)


def _outliving_restart(call: RestCall) -> RestCall:
    return dataclasses.replace(call, outlives_restart=True)


def credentials(api_key: str | None) -> dict[str, str]:
    key = api_key or os.environ.get("GYM_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def checked_url(url: str) -> str:
    """Return the service's base URL without a trailing slash or /v1."""
    if not url.startswith(("http://", "https://")):
        raise GymError(f"The service's URL must look like {DEFAULT_URL}, unlike {url!r}.")
    return url.rstrip("/").removesuffix("/v1")


def state_from(reply: Mapping[str, Any]) -> State:
    return State(**{name: reply[name] for name in STATE_FIELDS if name in reply})


def endpoint_from(reply: Mapping[str, Any]) -> Endpoint:
    return {"base_url": reply["base_url"], "api_key": reply["api_key"]}


def error_from(status: int, body: bytes) -> GymError:
    try:
        error = orjson.loads(body)["error"]
        return GymError(error["message"], code=error["code"], status=status)
    except (ValueError, KeyError, TypeError):
        return GymError(f"HTTP {status}, and not from forkgym: {body[:200]!r}", status=status)
