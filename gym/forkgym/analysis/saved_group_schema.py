"""Defines the fields that a saved group must have.

Older versions of forkgym wrote only these fields. Fields that later versions add pass through.
"""

from typing import Annotated, Any, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12.

from forkgym.records import MAIN_AGENT

_ALLOW_EXTRA = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)


@with_config(_ALLOW_EXTRA)
class _Span(TypedDict):
    start: int
    end: int


@with_config(_ALLOW_EXTRA)
class _VersionSpan(_Span):
    version: Annotated[int, Field(ge=0, lt=2**63)]


@with_config(_ALLOW_EXTRA)
class _Image(_Span):
    url: str


@with_config(_ALLOW_EXTRA)
class _Sequence(TypedDict):
    token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]]
    loss_mask: list[Annotated[int, Field(ge=0, le=1)]]
    logprobs: list[float]
    teacher_logprobs: NotRequired[list[float]]
    policy_versions: NotRequired[list[_VersionSpan]]
    constrained: NotRequired[list[_Span]]
    images: NotRequired[list[_Image]]
    advantages: NotRequired[list[float]]
    weights: NotRequired[list[float]]
    agent: NotRequired[str]
    parent: NotRequired[str | None]


@with_config(_ALLOW_EXTRA)
class _Function(TypedDict):
    name: str


@with_config(_ALLOW_EXTRA)
class _Call(TypedDict):
    function: _Function


@with_config(_ALLOW_EXTRA)
class _Message(TypedDict):
    role: Annotated[str, Field(pattern="^[a-z_]+$")]  # "Assistant" would pass for an observation.
    content: NotRequired[str | list[dict[str, Any]] | None]
    tool_calls: NotRequired[list[_Call] | None]


class _SubagentResult(TypedDict):
    agent: str
    text: str
    outcome: str


@with_config(_ALLOW_EXTRA)
class _SubagentStep(TypedDict):
    turn: int
    agent: str
    message: _Message
    results: list[_SubagentResult] | None
    digest: str


@with_config(_ALLOW_EXTRA)
class _SequenceSpan(_Span):
    sequence: int


@with_config(_ALLOW_EXTRA)
class _Turn(TypedDict):
    agent: str
    reward: float | None
    info: dict[str, Any]
    timings: dict[str, float]
    spans: list[_SequenceSpan]
    tool_names: NotRequired[list[str]]


@with_config(_ALLOW_EXTRA)
class _Agent(TypedDict):
    name: str
    parent: str | None
    role: str
    turn: int | None
    reward: float | None
    env_reward: NotRequired[float]
    advantage: float
    messages: list[_Message]
    earlier_conversations: list[list[_Message]]


@with_config(_ALLOW_EXTRA)
class _Rollout(TypedDict):
    id: NotRequired[str]
    messages: list[_Message]
    reward: float
    env_reward: NotRequired[float]
    masked: NotRequired[bool]
    rewards: dict[str, float]
    advantage: NotRequired[float]
    stop_reason: str
    failure: dict[str, str] | None
    incidents: NotRequired[dict[str, int]]
    info: NotRequired[dict[str, Any]]
    timings: NotRequired[dict[str, float]]
    tokens: NotRequired[dict[str, int] | None]
    sequences: list[_Sequence]
    subagent_steps: NotRequired[list[_SubagentStep]]
    turns: NotRequired[list[_Turn]]
    agents: NotRequired[list[_Agent]]


def _check_references(rollout: _Rollout) -> _Rollout:
    """Check that the agents and the tokens that a rollout's fields name exist."""
    names: list[str] = []
    sequences = rollout["sequences"]
    for agent in rollout.get("agents", ()):
        if agent["name"] in names or agent["parent"] not in (None, *names):
            raise ValueError("Each agent needs a name of its own, and must come after its parent")
        names.append(agent["name"])
    if rollout.get("masked") and not all("policy_versions" in each for each in sequences):
        raise ValueError("A masked rollout needs policy_versions, which locate its sampled tokens")
    turns = rollout.get("turns", ())
    named = {each.get("agent", MAIN_AGENT) for each in sequences} | {t["agent"] for t in turns}
    if unknown := named - set(names or [MAIN_AGENT]):
        raise ValueError(f"The agent {min(unknown)!r:.40} is not among the rollout's agents")
    for turn in turns if sequences else ():
        for span in turn["spans"]:
            if not (
                0 <= span["sequence"] < len(sequences)
                and sequences[span["sequence"]].get("agent", MAIN_AGENT) == turn["agent"]
                and 0 <= span["start"] <= span["end"]
                and span["end"] <= len(sequences[span["sequence"]]["token_ids"])
            ):
                raise ValueError("A turn's span must lie within a sequence of the turn's agent")
    return rollout


@with_config(_ALLOW_EXTRA)
class _Node(TypedDict):
    parent: int | None
    kind: str
    messages: list[_Message]
    value: float | None
    process_reward: float | None
    rollout: int | None


@with_config(_ALLOW_EXTRA)
class _Pair(TypedDict):
    chosen: int
    rejected: int
    gap: float


@with_config(_ALLOW_EXTRA)
class _Tree(TypedDict):
    sampler: str
    stopped: str
    calls: int
    tokens: Annotated[int, Field(ge=0, lt=2**53)]
    process_reward_weight: float
    nodes: list[_Node]
    correct: NotRequired[list[int]]
    incorrect: NotRequired[list[int]]
    pairs: list[_Pair]
    timings: NotRequired[dict[str, float]]


def _check_tree(tree: _Tree) -> _Tree:
    """Check that the nodes form a tree, and that each preference pair names two turns."""
    nodes = tree["nodes"]
    if any(
        node["parent"] not in range(n) if n else node["parent"] is not None
        for n, node in enumerate(nodes)
    ):
        raise ValueError("Each node but the first must come after its parent")
    turns = {n for n, node in enumerate(nodes) if node["kind"] == "turn"}
    named = {pair[side] for pair in tree["pairs"] for side in ("chosen", "rejected")}
    if not (named <= turns and all(nodes[turn]["messages"] for turn in turns)):
        raise ValueError("A pair must name two turns, and a turn must have its reply")
    return tree


@with_config(_ALLOW_EXTRA)
class _Shaping(TypedDict):
    reward_weights: dict[str, float]
    length_penalty: float
    mask_truncated: bool


@with_config(_ALLOW_EXTRA)
class GroupSchema(TypedDict):
    seq: NotRequired[int]
    run_id: NotRequired[str]
    group_id: NotRequired[str | None]
    env: str
    split: str
    task_id: str
    seed: NotRequired[int]
    skipped_rows: NotRequired[int]
    prefix_turns: NotRequired[Annotated[int, Field(ge=0, lt=2**31)]]
    shaping: NotRequired[_Shaping]
    rollouts: list[Annotated[_Rollout, AfterValidator(_check_references)]]
    tree: NotRequired[Annotated[_Tree, AfterValidator(_check_tree)] | None]
