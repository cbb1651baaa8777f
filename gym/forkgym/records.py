"""Defines the records that the stream delivers, as typed JSON objects."""

from collections.abc import Container, Mapping
from typing import Any, Literal, NotRequired, TypedDict

from forkgym.environment import MAIN_AGENT as MAIN_AGENT
from forkgym.environment import Message
from forkgym.episode import Failure

SUBAGENT_ROLE = "subagent"


class VersionSpan(TypedDict):
    """Says which weight version sampled the tokens from `start` up to, but not including, `end`."""

    version: int
    start: int
    end: int


class TokenSpan(TypedDict):
    """Names the tokens from `start` up to, but not including, `end`."""

    start: int
    end: int


class RouteSlice(TypedDict):
    """Locates the rows that one model call computed. An episode's calls are numbered from 0."""

    call: int
    start: int
    end: int
    key: NotRequired[str]


class RoutedExperts(TypedDict):
    """Holds the experts that a mixture-of-experts model chose for each token of a sequence.

    `data` is the slices' rows, concatenated, little-endian, in C order and in base64. If `data` is
    absent, `ref` names an object in Ray that has each slice under its `key`.
    """

    dtype: str
    shape: list[int]
    data: NotRequired[str]
    ref: NotRequired[str]
    slices: list[RouteSlice]


class SequenceImage(TypedDict):
    """Says which image the tokens from `start` up to, but not including, `end` stand for."""

    start: int
    end: int
    url: str
    """This is a data URL of the image as the model saw it, which is upright and RGB."""


class TokenSequence(TypedDict):
    """Holds one sequence to train on.

    `loss_mask` and `logprobs` are as long as `token_ids`, and are 0 where nothing was sampled.
    """

    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    policy_versions: list[VersionSpan]
    routed_experts: RoutedExperts | None
    images: NotRequired[list[SequenceImage]]
    teacher_logprobs: NotRequired[list[float]]
    """In a run with a teacher, these are its logprobs at temperature 1, laid out as `logprobs`."""
    advantages: NotRequired[list[float]]
    """If present, this gives each token an advantage that replaces the rollout's `advantage`."""
    weights: NotRequired[list[float]]
    """If present, this scales each token's loss, because other rollouts may share the token."""
    constrained: NotRequired[list[TokenSpan]]
    """If present, these tokens were sampled under a grammar, which their logprobs reflect."""
    agent: NotRequired[str]
    """This names the agent that sampled the trained tokens. Only older data lacks it."""
    parent: NotRequired[str | None]
    """This names the agent that started `agent`, if one did."""


class SequenceSpan(TokenSpan):
    """Names some tokens of the rollout's sequence with this index."""

    sequence: int


class Turn(TypedDict):
    """Describes one step of the environment."""

    agent: str
    reward: float | None
    """This is the step's own reward, if it gave one. It is no part of the rollout's `reward`."""
    info: dict[str, Any]
    timings: dict[str, float]
    """These are the seconds spent on the `model` before the step, and on the `environment`."""
    spans: list[SequenceSpan]
    """These are the tokens that the agent sampled since its previous turn, call by call."""
    tool_names: NotRequired[list[str]]
    """If the action called tools, these are their names, in order."""


class AgentRecord(TypedDict):
    """Describes one of the agents of an episode. A parent comes before its children."""

    name: str
    parent: str | None
    role: str
    """Agents of one role share a baseline."""
    turn: int | None
    """This is the index of the parent's turn during which the agent ran, if there is one."""
    reward: float | None
    """This is the agent's own reward. If it is None, its parent's or the rollout's counts."""
    env_reward: NotRequired[float]
    """If the run shaped `reward`, this is what the environment gave."""
    advantage: float
    stop_reason: str | None
    info: dict[str, Any]
    messages: list[Message]
    earlier_conversations: list[list[Message]]
    """These are the agent's conversations that `messages` does not continue."""


class SubagentStep(TypedDict):
    """Holds, for replays, one step of a `turn` in which the main agent asked for sub-agents.

    It is an agent's action, or an earlier action that goes on with its sub-agents' `results`.
    """

    turn: int
    agent: str
    message: Message
    results: list[dict[str, str]] | None
    digest: str
    """A replay must give an outcome with this hash."""
    lost: NotRequired[bool]
    """If present, the step lost its sandbox and was undone."""


class Rollout(TypedDict):
    """Holds one finished episode: its messages, its rewards and the tokens to train on."""

    id: str
    messages: list[Message]
    reward: float
    """This is the reward to train on, after any shaping. Advantages are computed from it."""
    env_reward: NotRequired[float]
    """If the run shaped `reward`, this is what the environment gave. Reports use this one."""
    rewards: dict[str, float]
    """These are the environment's scores, which a run never changes."""
    advantage: float
    masked: NotRequired[bool]
    """If present, `mask_truncated` cleared the loss masks. The rollout is still scored."""
    stop_reason: str
    """This is one of the values of `forkgym.endings.StopReason`."""
    failure: Failure | None
    incidents: dict[str, int]
    """This counts lost sandbox steps, limits reached, `cut_off` replies and `ungraded` scorings."""
    info: dict[str, Any]
    """This is the `info` of the last step. Its `answer`, if any, is what majority@k counts."""
    timings: dict[str, float]
    """These are the seconds spent on the `model` and on the `environment`, including scoring.

    A run adds the `reset`, and an outside agent adds its own time as `agent`.
    """
    has_tokens: bool
    """This is False if there is nothing to train on, as with a hosted model or the reference."""
    tokens: NotRequired[dict[str, int]]
    """With parallel threads, this counts the tokens in `total` and on the `critical_path`."""
    sequences: list[TokenSequence]
    turns: NotRequired[list[Turn]]
    """Only older data lacks this."""
    tools: NotRequired[list[dict[str, Any]]]
    """If a step changed the tools, these are the last ones. The group has the first."""
    agents: NotRequired[list[AgentRecord]]
    """This is present if there are several agents or conversations. The main agent is first."""
    subagent_steps: NotRequired[list[SubagentStep]]


def env_reward(record: Mapping[str, Any]) -> float:
    """Return what the environment gave a rollout, or an agent that has a reward of its own."""
    reward: float = record.get("env_reward", record["reward"])
    return reward


def is_trained(rollout: Mapping[str, Any]) -> bool:
    """Return whether a rollout counts in the loss and in its group's baseline."""
    return not (rollout["failure"] or rollout.get("masked"))


def sampled_tokens(rollout: Mapping[str, Any], agents: Container[str] | None = None) -> int:
    """Count the tokens that `agents`, or all, sampled in a scored rollout, even a masked one."""
    own = (s for s in rollout["sequences"] if not agents or s.get("agent", MAIN_AGENT) in agents)
    if rollout.get("masked"):
        return sum(span["end"] - span["start"] for s in own for span in s["policy_versions"])
    return sum(sequence["loss_mask"].count(1) for sequence in own)


def is_solved(rollout: Mapping[str, Any], min_reward: float | None = None) -> bool:
    """Return whether the reward reaches `min_reward`, or by default whether `reward/success` is 1.

    The reward is the environment's. The default avoids it because reward weights can move a
    correct answer's total off 1.
    """
    if rollout["failure"]:
        return False
    if min_reward is not None:
        return env_reward(rollout) >= min_reward
    return bool(rollout["rewards"].get("reward/success", env_reward(rollout)) >= 1)


def players_of(rollout: Mapping[str, Any]) -> list[AgentRecord]:
    """Return the players of a game, and nothing for any other rollout."""
    roots = [agent for agent in rollout.get("agents") or () if not agent["parent"]]
    return roots if any(agent["name"] != MAIN_AGENT for agent in roots) else []


def count_replies(rollout: Mapping[str, Any]) -> int:
    """Count the assistant's messages in the main conversation, or in those of all players."""
    conversations = [player["messages"] for player in players_of(rollout)] or [rollout["messages"]]
    return sum(message["role"] == "assistant" for each in conversations for message in each)


def sampled_turns(rollout: Mapping[str, Any], given_turns: int) -> int:
    """Count the policy's replies, without a prefix's `given_turns` or a prompt's example answers.

    Only the record of turns tells an example from a reply. Older data lacks it, a failure can cut
    it short, and an outside agent's replies need not be turns, so there every reply counts.
    """
    replies = max(count_replies(rollout) - given_turns, 0)
    turns = rollout.get("turns")
    if not turns or rollout["failure"] or "agent" in rollout.get("timings", ()):
        return replies
    if subagents := {agent["name"] for agent in rollout.get("agents", ()) if agent["parent"]}:
        turns = [turn for turn in turns if turn["agent"] not in subagents]
    return min(replies, len(turns))


class TreeNode(TypedDict):
    """Describes one node of a group's tree. docs/reference/search.md explains the fields."""

    parent: int | None
    kind: str
    messages: list[Message]
    text: str
    tokens: int
    samples: int
    visits: int
    value: float | None
    process_reward: float | None
    lost: bool
    lost_reason: NotRequired[str]
    player: NotRequired[str]
    tools: NotRequired[list[dict[str, Any]]]
    rollout: int | None


class Pair(TypedDict):
    """Names two nodes that end different replies to the same conversation."""

    chosen: int
    rejected: int
    gap: float


class Tree(TypedDict):
    """Describes how a group's rollouts branch. `correct` and `incorrect` index its rollouts."""

    sampler: str
    stopped: str
    calls: int
    tokens: int
    process_reward_weight: float
    nodes: list[TreeNode]
    correct: list[int]
    incorrect: list[int]
    pairs: list[Pair]
    timings: NotRequired[dict[str, float]]
    """A search has these seconds as a rollout does, with shared turns once and with `forks`."""


class Shaping(TypedDict):
    """Holds the settings that turned a group's `env_reward` values into its `reward` values."""

    reward_weights: dict[str, float]
    length_penalty: float
    mask_truncated: bool


class TeacherInfo(TypedDict):
    """Says which model gave a group's `teacher_logprobs`."""

    name: str
    """This is the run's setting `teacher`."""
    model: str
    temperature: float


class Group(TypedDict):
    """Holds the rollouts of one task and environment seed."""

    type: Literal["group"]
    seq: int
    run_id: str
    group_id: str
    env: str
    split: str
    task_id: str
    seed: int
    tools: NotRequired[list[dict[str, Any]]]
    skipped_rows: NotRequired[int]
    """This counts the bad rows of the split's data that `--skip-bad-rows` left out, if any."""
    labels: NotRequired[dict[str, str]]
    """This is what the environment's `report_labels` says of the task, if anything."""
    prefix_turns: NotRequired[int]
    """If present, each rollout began after this many given turns of a known good trajectory.

    Their replies are in `messages`, but were not sampled, and `turns` leaves them out. A group
    that began at the task's true start lacks this field.
    """
    shaping: NotRequired[Shaping]
    teacher: NotRequired[TeacherInfo]
    rollouts: list[Rollout]
    tree: NotRequired[Tree]


class Attempt(TypedDict):
    """Describes one attempt at one rollout. Times are in seconds since 1970."""

    number: int
    group_id: str
    env: str
    task_id: str
    member: int
    began: float
    ended: float | None
    outcome: str
    failure: Failure | None


class RunSeconds(TypedDict):
    """Divides the time for which a run was running. The fields up to `other` add up to it."""

    sampling: float
    trainer: float
    """The run waited for new weights or an acknowledgement, or the weights were being changed."""
    evaluations: float
    """The run waited for new weights, which in turn waited for an evaluation to end."""
    teacher: NotRequired[float]
    """The run waited for its teacher's logprobs. A run that never did lacks this."""
    other: float
    engines_idle: float | None
    """This is a replica's mean time without a call. It is None if the service has no engines."""
    complete: bool
    """This is false if the run began under a version of forkgym that did not time it."""


class RunStatus(TypedDict):
    """Reports a run's progress, its recent failures and its settings."""

    run_id: str
    created: float
    status: str
    error: str | None
    pause_reason: str | None
    damage: str | None
    """This says which parts of the stored run are damaged, and what to do about it."""
    model: str | None
    policy_version: int | None
    evaluation_of: NotRequired[str | None]
    """If the run is one evaluation of a training run, this is that run's id."""
    groups_total: int | None
    """This counts the planned groups, before any are dropped. It is None for an endless run."""
    groups_done: int
    """This is the last `seq` of the stream."""
    groups_running: int
    groups_held: int
    """These groups are stored, and wait for their place in a batch."""
    dropped: dict[str, int]
    rollouts_done: int
    rollouts_failed: int
    retries: int
    interrupted: int
    failures: list[Attempt]
    """These are the most recent attempts that failed."""
    slowest: list[Attempt]
    """These are the attempts that have been running longest."""
    consumers: dict[str, int]
    pruned: int
    seconds: RunSeconds | None
    """This is None if the run has not begun to sample, or if an older forkgym sampled it."""
    settings: dict[str, Any]
