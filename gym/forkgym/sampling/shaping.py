"""Turns the environment's rewards into those that a run trains on, and masks truncated episodes.

Shaping replaces each `reward`, so whatever computes an advantage or fills a batch uses the same
number. The environment's value moves to `env_reward`. The functions here read only records, so they
serve a run, `gym rescore` and the trainer adapters.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import Field

from forkgym.composed_settings import SettingsPart
from forkgym.endings import StopReason
from forkgym.errors import BadRequest, suggest
from forkgym.records import Shaping, env_reward, sampled_tokens
from forkgym.user_input_validation import at_most

LARGEST = 1e9  # With this bound, no weight or penalty can make a sum overflow.
LIMITS = (
    StopReason.TRUNCATED,
    StopReason.MAX_TURNS,
    StopReason.MAX_TOKENS,
    StopReason.CONTEXT_LENGTH,
    StopReason.TIMEOUT,
)

RewardWeights = Annotated[
    dict[str, Annotated[float, Field(ge=-LARGEST, le=LARGEST)]], at_most(1024)
]


class ShapingSettings(SettingsPart):
    """These settings change what a run trains on. Reports keep the environment's rewards."""

    reward_weights: RewardWeights = Field(
        default={},
        description="Train on this weighted sum of the environment's scores, as in "
        '{"reward/success": 1, "reward/progress": 0.2}. By default, a run trains on the '
        "environment's own reward.",
    )
    length_penalty: float = Field(
        default=0.0,
        ge=0,
        le=LARGEST,
        description="Subtract this from the reward for each sampled token.",
    )
    mask_truncated: bool = Field(
        default=False,
        description="Keep a rollout out of the loss and out of its group's baseline if a limit "
        "ended it or cut off one of its replies.",
    )

    def for_environment(
        self, env: str, keys: Collection[str], *, has_players: bool = False
    ) -> Shaping | None:
        """Return the shaping, or None if there is none. Refuse weights that do not fit `keys`."""
        weights = self.reward_weights
        for key in weights:
            if key not in keys:
                raise BadRequest(
                    f"{env} has no reward {key!r:.100}, which reward_weights names. "
                    f"{suggest(key, list(keys))}"
                )
        if weights and has_players:
            raise BadRequest(
                f"Each player of {env} is trained on a score of its own, which reward_weights "
                "cannot change. Leave it out."
            )
        if not (weights or self.length_penalty or self.mask_truncated):
            return None
        return {
            "reward_weights": dict(weights),
            "length_penalty": self.length_penalty,
            "mask_truncated": self.mask_truncated,
        }


def shape(rollout: Any, shaping: Shaping) -> None:
    """Shape a scored rollout in place. Doing that again starts from the environment's rewards."""
    if rollout["failure"]:
        return
    if shaping["reward_weights"] or shaping["length_penalty"]:
        rollout |= {"reward": shaped_reward(rollout, shaping), "env_reward": env_reward(rollout)}
    if (penalty := shaping["length_penalty"]) and rollout.get("agents"):
        rollout["agents"] = [_penalized(agent, rollout, penalty) for agent in rollout["agents"]]
    if must_mask(rollout, shaping):
        rollout["masked"] = True
        clear_loss_masks(rollout)


def unshaped(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a rollout or an agent with the environment's rewards. A mask stays."""
    copy = dict(record)
    copy["reward"] = copy.pop("env_reward", copy["reward"])
    return copy | {"agents": [*map(unshaped, copy["agents"])]} if copy.get("agents") else copy


def clear_loss_masks(rollout: Any) -> None:
    """Give a rollout copies of its sequences in which no token is trained on."""
    rollout["sequences"] = [
        each
        | {"loss_mask": [0] * length}
        | {name: [0.0] * length for name in ("logprobs", "teacher_logprobs") if name in each}
        for each in rollout["sequences"]
        for length in [len(each["token_ids"])]
    ]


def must_mask(rollout: Mapping[str, Any], shaping: Shaping) -> bool:
    """A cut-off reply counts, since a task of one turn is `done` however its answer ended."""
    return shaping["mask_truncated"] and (
        rollout["stop_reason"] in LIMITS or bool(rollout.get("incidents", {}).get("cut_off"))
    )


def shaped_reward(rollout: Mapping[str, Any], shaping: Shaping) -> float:
    """Return the `reward` that `shape` gives a scored rollout."""
    reward, scores = env_reward(rollout), rollout["rewards"]
    if weights := shaping["reward_weights"]:
        reward = math.fsum(weight * scores[key] for key, weight in weights.items())
    return reward - shaping["length_penalty"] * sampled_tokens(rollout)


def _penalized(agent: Any, rollout: Mapping[str, Any], penalty: float) -> Any:
    """Charge an agent's own reward for its sub-agents too, or delegating would be free."""
    if agent["reward"] is None:
        return agent
    team = {agent["name"]}
    for other in rollout["agents"]:  # A parent comes before its children.
        if other["parent"] in team:
            team.add(other["name"])
    own = env_reward(agent)
    return agent | {"reward": own - penalty * sampled_tokens(rollout, team), "env_reward": own}
