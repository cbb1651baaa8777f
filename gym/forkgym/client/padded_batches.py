"""Turns groups into a batch of padded numpy arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from forkgym.client.routed_experts_array import routed_experts
from forkgym.client.sequence_images import images
from forkgym.errors import BadRequest
from forkgym.group_packing import RunLengths, Spans
from forkgym.images.parts import data_url
from forkgym.records import MAIN_AGENT, env_reward, is_trained

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Holds one row for each sequence, padded on the right. Failed and masked rollouts have none.

    Unless its note says otherwise, an array has the shape `[rows, tokens]`, and column `i` is about
    token `i`.
    """

    seq: int
    """Acknowledge this seq once the batch has been trained on."""
    groups: list[dict[str, Any]]
    """These are the stream's groups, with arrays in place of the lists in their sequences."""
    token_ids: NDArray[Any]
    attention_mask: NDArray[Any]
    loss_mask: NDArray[Any]
    logprobs: NDArray[Any]
    advantages: NDArray[Any]
    """These are already multiplied by the `weights` of tokens that rollouts share."""
    policy_versions: NDArray[Any]
    """A token that was not sampled has -1."""
    rewards: NDArray[Any]
    """This has the shape `[rows]`, and holds the reward of each row's rollout, after shaping."""
    rollout_index: NDArray[Any]
    """This gives each row's position among all rollouts of `groups`, including failed ones."""
    group_index: NDArray[Any]
    """This gives the position of each row's group in `groups`."""
    routed_experts: NDArray[Any] | None
    """This has the shape `[rows, tokens - 1, layers, top_k]`, or is None if none are recorded."""
    constrained: Any = None
    """This is true for a token that was sampled under a grammar, which its logprob reflects."""
    images: list[list[Image]] = field(default_factory=list)
    """This lists each row's images in the order of their tokens, ready for an image processor."""
    agents: list[str] = field(default_factory=list)
    """This names the agent that sampled each row."""
    agent_rewards: Any = None
    """This has the shape `[rows]`, and holds the reward that each row's agent is credited with."""
    turn_rewards: Any = None
    """This has each turn's own reward at the last token that was sampled for the turn."""
    env_rewards: Any = None
    """This is like `rewards`, but holds what the environment gave, before any shaping."""
    teacher_logprobs: Any = None
    """These are the teacher's logprobs at temperature 1, or None if the run has no teacher."""


class NumpyDecoder:
    """Decodes the arrays of a packed sequence straight into numpy."""

    def __init__(self) -> None:
        import numpy

        self._numpy = numpy

    def numbers(self, data: bytes | memoryview, dtype: str) -> Any:
        values = self._numpy.frombuffer(data, dtype)
        return values.astype("int64") if dtype.startswith("uint") else values

    def mask_and_logprobs(self, values: Any, spans: Spans, length: int) -> tuple[Any, Any]:
        mask, dense = self._numpy.zeros(length, bool), self._numpy.zeros(length, "float32")
        for start, end in spans:
            mask[start:end] = True
        dense[mask] = values
        return mask, dense

    def routed_experts(self, data: memoryview, experts: Mapping[str, Any]) -> Any:
        return self._numpy.frombuffer(data, experts["dtype"]).reshape(experts["shape"])

    def data_url(self, data: memoryview, media_type: str) -> str:
        return data_url(bytes(data), media_type)

    def expand_runs(self, runs: RunLengths) -> Any:
        values, counts = zip(*runs, strict=True)
        return self._numpy.repeat(self._numpy.array(values, "float32"), counts)


def checked_batch_size(size: int | None, settings: Mapping[str, Any]) -> int:
    """Return the number of groups in a batch. Refuse a size that the run could never fill."""
    per_version, max_unacked = settings["groups_per_version"], settings["max_unacked"]
    size = per_version if size is None else size
    if size is None or size < 1:
        raise BadRequest("Say how many groups a batch has, as in batches(32).")
    if (per_version and per_version % size) or (max_unacked and size > max_unacked):
        raise BadRequest(
            f"A batch of {size} groups could never be complete, with groups_per_version "
            f"{per_version} and max_unacked {max_unacked}. Choose a size that divides the first, "
            "and does not exceed the second."
        )
    return size


def padded_batch(groups: list[dict[str, Any]], pad_id: int) -> Batch:
    import numpy

    rollouts = [rollout for group in groups for rollout in group["rollouts"]]
    with_replies = [r for r in rollouts if any(m["role"] == "assistant" for m in r["messages"][1:])]
    if with_replies and not any(rollout["has_tokens"] for rollout in with_replies):
        raise BadRequest(
            "These rollouts have no tokens, as with the reference policy or a hosted model. "
            "Read them with groups()."
        )
    group_of = [number for number, group in enumerate(groups) for _ in group["rollouts"]]
    rows = [
        (index, rollout, sequence)
        for index, rollout in enumerate(rollouts)
        if is_trained(rollout)
        for sequence in rollout["sequences"]
    ]
    lengths = numpy.array([len(sequence["token_ids"]) for *_, sequence in rows], "int64")
    shape = (len(rows), int(lengths.max(initial=0)))
    token_ids, versions = numpy.full(shape, pad_id, "int64"), numpy.full(shape, -1, "int64")
    loss_mask, logprobs = numpy.zeros(shape, bool), numpy.zeros(shape, "float32")
    advantages, constrained = numpy.zeros(shape, "float32"), numpy.zeros(shape, bool)
    for row, (_, rollout, sequence) in enumerate(rows):
        token_ids[row, : lengths[row]] = sequence["token_ids"]
        loss_mask[row, : lengths[row]] = sequence["loss_mask"]
        logprobs[row, : lengths[row]] = sequence["logprobs"]
        token_advantages = sequence.get("advantages", rollout["advantage"])
        advantages[row, : lengths[row]] = token_advantages * sequence.get("weights", 1)
        for span in sequence["policy_versions"]:
            versions[row, span["start"] : span["end"]] = span["version"]
        for span in sequence.get("constrained", ()):
            constrained[row, span["start"] : span["end"]] = True
    return Batch(
        seq=groups[-1]["seq"],
        groups=groups,
        token_ids=token_ids,
        attention_mask=numpy.arange(shape[1]) < lengths[:, None],
        loss_mask=loss_mask,
        logprobs=logprobs,
        advantages=numpy.where(loss_mask, advantages, numpy.float32(0)),
        policy_versions=versions,
        rewards=numpy.array([rollout["reward"] for _, rollout, _ in rows], "float32"),
        rollout_index=numpy.array([index for index, *_ in rows], "int64"),
        group_index=numpy.array([group_of[index] for index, *_ in rows], "int64"),
        routed_experts=_pad_routed_experts([sequence for *_, sequence in rows]),
        constrained=constrained,
        images=[images(sequence) for *_, sequence in rows],
        agents=[sequence.get("agent", MAIN_AGENT) for *_, sequence in rows],
        agent_rewards=numpy.array([_agent_reward(*row[1:]) for row in rows], "float32"),
        turn_rewards=_turn_rewards([*filter(is_trained, rollouts)], shape),
        env_rewards=numpy.array([env_reward(rollout) for _, rollout, _ in rows], "float32"),
        teacher_logprobs=_teacher_logprobs(rows, shape) if "teacher" in groups[0] else None,
    )


def _teacher_logprobs(rows: list[Any], shape: tuple[int, int]) -> NDArray[Any]:
    import numpy

    padded = numpy.zeros(shape, "float32")
    for row, (*_, sequence) in enumerate(rows):
        padded[row, : len(sequence["token_ids"])] = sequence["teacher_logprobs"]
    return padded


def _agent_reward(rollout: Mapping[str, Any], sequence: Mapping[str, Any]) -> float:
    """Return the reward of the sequence's agent, or of the nearest ancestor that has one."""
    agents = {agent["name"]: agent for agent in rollout.get("agents", ())}
    agent = agents.get(sequence.get("agent"))
    while agent and agent["reward"] is None:
        agent = agents.get(agent["parent"])
    return float((agent or rollout)["reward"])


def _turn_rewards(rollouts: list[Any], shape: tuple[int, int]) -> NDArray[Any]:
    """Place each turn's reward. If no token led to a turn, its agent's previous token gets it."""
    import numpy

    rewards, first_row = numpy.zeros(shape, "float32"), 0
    for rollout in rollouts:
        latest = {}
        for turn in rollout.get("turns", ()):
            if turn["spans"]:
                latest[turn["agent"]] = turn["spans"][-1]
            if turn["reward"] and (span := latest.get(turn["agent"])):
                rewards[first_row + span["sequence"], span["end"] - 1] += turn["reward"]
        first_row += len(rollout["sequences"])
    return rewards


def _pad_routed_experts(sequences: list[Any]) -> NDArray[Any] | None:
    """Stack the routed experts. The padding names distinct experts, as router replay needs."""
    import numpy

    if not sequences or not all(sequence["routed_experts"] for sequence in sequences):
        return None
    arrays = [*map(routed_experts, sequences)]
    shape = (len(arrays), max(map(len, arrays)), *arrays[0].shape[1:])
    joined = numpy.empty(shape, "int32" if any(a.itemsize > 1 for a in arrays) else "uint8")
    joined[...] = numpy.arange(shape[-1])
    for row, array in enumerate(arrays):
        joined[row, : len(array)] = array
    return joined
