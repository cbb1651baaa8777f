"""What a saved group must have. Older versions wrote no more, and later fields pass through."""

from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12.

_OPEN = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)


@with_config(_OPEN)
class _Span(TypedDict):
    version: int
    start: int
    end: int


@with_config(_OPEN)
class _Sequence(TypedDict):
    token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]]
    loss_mask: list[Annotated[int, Field(ge=0, le=1)]]
    logprobs: list[float]
    policy_versions: NotRequired[list[_Span]]


@with_config(_OPEN)
class _Function(TypedDict):
    name: str


@with_config(_OPEN)
class _Call(TypedDict):
    function: _Function


@with_config(_OPEN)
class _Message(TypedDict):
    role: Annotated[str, Field(pattern="^[a-z_]+$")]  # "Assistant" would pass for an observation.
    content: NotRequired[str | list[dict[str, Any]] | None]
    tool_calls: NotRequired[list[_Call] | None]


@with_config(_OPEN)
class _Rollout(TypedDict):
    id: NotRequired[str]
    messages: list[_Message]
    reward: float
    rewards: dict[str, float]
    advantage: NotRequired[float]
    stop_reason: str
    failure: dict[str, str] | None
    incidents: NotRequired[dict[str, int]]
    info: NotRequired[dict[str, Any]]
    timings: NotRequired[dict[str, float]]
    sequences: list[_Sequence]


@with_config(_OPEN)
class GroupSchema(TypedDict):
    seq: NotRequired[int]
    run_id: NotRequired[str]
    group_id: NotRequired[str | None]
    env: str
    split: str
    task_id: str
    seed: NotRequired[int]
    rollouts: list[_Rollout]
