"""Declares the settings of a group: its size, its sampler and its advantages."""

import re
from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import Field, field_validator

from forkgym.agents.rollout_settings import MAX_STOPS, RolloutSettings
from forkgym.agents.thread_tags import Tags
from forkgym.composed_settings import ComposedSettings, SettingsPart
from forkgym.errors import BadRequest
from forkgym.sampling.advantages.group_baselines import Kind
from forkgym.sampling.shaping import ShapingSettings
from forkgym.user_input_validation import at_most

MOST = 10**9

Count = Annotated[int, Field(ge=0, le=MOST)]
Positive = Annotated[int, Field(ge=1, le=MOST)]
PrefixWeight = Literal["once", "sqrt", "each"]
Advantage = Literal[
    "centered", "std", "leave_one_out", "turn_returns", "tree_grpo", "tree_rl", "gigpo"
]

SEARCHES = ("mcts", "tree")
SETTINGS_OF_SAMPLERS = {
    ("mcts",): (
        *("width", "exploration_rate", "rollout_depth", "rollout_start_depth", "max_iterations"),
        *("max_search_tokens", "max_solutions", "too_easy", "too_hard", "process_reward_weight"),
    ),
    ("tree",): ("chains", "rounds", "fork_at"),
    SEARCHES: ("step_stop", "max_forks", "prefix_weight"),
    ("threads",): ("thread_tags", "max_threads"),
    (*SEARCHES, "threads"): ("min_reward", "value_gap"),
}
PUBLISHED_PREFIX_WEIGHTS: dict[str, PrefixWeight] = {"tree_grpo": "each", "tree_rl": "sqrt"}
SAMPLERS_OF_ADVANTAGE = {"tree_grpo": SEARCHES, "tree_rl": SEARCHES, "gigpo": ("linear",)}
USE_TURN_REWARDS = ("turn_returns", "gigpo")
RESCORED_ADVANTAGES = ("centered", "std", "leave_one_out", "turn_returns")
CREDIT_SETTINGS = ("advantage", "discount", "step_weight", "agent_baseline")


class SearchSettings(SettingsPart):
    """These settings are for the samplers mcts, tree and threads. A node is one model call."""

    width: int | None = Field(
        default=None,
        ge=2,
        le=1024,
        description="With mcts, sample this many children at each node. By default, that is "
        "group_size if it is above 1, and otherwise 4.",
    )
    exploration_rate: float = Field(
        default=0.2,
        ge=0,
        description="With mcts, give the bonus for rarely visited nodes this weight. The bonus is "
        "added to a node's value, so raise the weight if your rewards are large.",
    )
    rollout_depth: Count | None = Field(
        default=None,
        description="With mcts, estimate a new node's value by playing on for at most this many "
        "nodes. By default, the episode is played to its end.",
    )
    rollout_start_depth: Count = Field(
        default=0,
        description="With mcts, estimate a new node's value by playing on only if its parent is "
        "at least this deep in the tree.",
    )
    max_iterations: int = Field(
        default=32, ge=1, le=100_000, description="With mcts, stop after expanding this many nodes."
    )
    max_search_tokens: Positive | None = Field(
        default=None,
        description="With mcts, start no further expansion once this many tokens have been "
        "sampled.",
    )
    max_solutions: Positive | None = Field(
        default=None, description="With mcts, stop after finding this many correct answers."
    )
    too_easy: Count = Field(
        default=16,
        description="With mcts, stop once there are at least this many answers and over 80% of "
        "them are correct. 0 turns that off.",
    )
    too_hard: Count = Field(
        default=0,
        description="With mcts, stop once there are at least this many answers and over 80% of "
        "them are wrong. 0 turns that off.",
    )
    process_reward_weight: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="With mcts, give the process reward this share of a node's value. By default, "
        "the share is 0.5 if the service has a process reward.",
    )
    chains: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="With tree, sample this many whole rollouts before forking. By default, that "
        "is a third of group_size.",
    )
    rounds: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="With tree, sample the branches in this many rounds, so that later ones can "
        "start from earlier ones.",
    )
    fork_at: Literal["random", "logprob"] = Field(
        default="random",
        description="With tree, fork at random nodes, or before the nodes with the least likely "
        "tokens.",
    )
    step_stop: Annotated[list[str], at_most(MAX_STOPS)] = Field(
        default=[],
        description="With mcts or tree, end a reasoning step, and so a node, at this text. Repeat "
        "it for several texts. By default, the environment chooses them.",
    )
    max_forks: int = Field(
        default=16,
        ge=3,
        le=1024,
        description="With mcts or tree, keep at most this many live episodes for one search.",
    )
    prefix_weight: PrefixWeight | None = Field(
        default=None,
        description="With mcts or tree, choose how often a token counts in the loss when n "
        "rollouts share it: once, the square root of n times, or n times. The default is each "
        "with the advantage tree_grpo, sqrt with tree_rl, and otherwise once.",
    )
    min_reward: float | None = Field(
        default=None,
        description="Count a rollout as solved, or correct, if it earns at least this reward. By "
        "default, its reward/success must be at least 1, or without that score, its reward. With "
        "the linear sampler, this setting needs curriculum or start_from.",
    )
    value_gap: float = Field(
        default=0.25,
        ge=0,
        description="Make a preference pair of two nodes only if their values differ by at least "
        "this much.",
    )
    thread_tags: Tags = Field(
        default=Tags(),
        description="With threads, use these tag names. Give a JSON object with any of the keys "
        "parallel, goal, outline and thread.",
    )
    max_threads: int = Field(
        default=64,
        ge=1,
        le=1024,
        description="With threads, run at most this many threads in one parallel block.",
    )

    @field_validator("step_stop")
    @classmethod
    def _unescape_newlines(cls, stops: list[str]) -> list[str]:
        """Turn a typed backslash and n into a newline, since a shell leaves it as it is typed.

        Before a small letter it stays, because it is then LaTeX, such as the command neq.
        """
        return [re.sub(r"\\n(?![a-z])", "\n", stop) for stop in stops]


class GroupSettings(SettingsPart):
    """These settings say how the rollouts of one task are sampled and compared."""

    sampler: Literal["linear", "mcts", "tree", "threads"] = Field(
        default="linear",
        description="Choose how a group is sampled. The linear sampler plays independent "
        "rollouts, mcts and tree fork one episode, and threads lets the model reason in parallel.",
    )
    group_size: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="Sample this many rollouts of each task. Advantages need at least 2. With the "
        "tree sampler, the default is 6, or three times chains.",
    )
    request_rate: float | None = Field(
        default=None, gt=0, description="Start at most this many calls to the model in a second."
    )
    advantage: Advantage = Field(
        default="centered",
        description="Choose how the rewards of a group become advantages. The default subtracts "
        "the group's mean reward.",
    )
    discount: float = Field(
        default=0.95,
        ge=0,
        le=1,
        description="With turn_returns or gigpo, multiply a reward by this factor for each turn "
        "that it lies ahead.",
    )
    step_weight: float = Field(
        default=1.0,
        ge=0,
        description="With turn_returns or gigpo, give the turn's own advantage this weight beside "
        "the episode's.",
    )
    agent_baseline: Literal["role", "rollout"] = Field(
        default="role",
        description="Choose what a sub-agent's own reward is compared with: the rewards of the "
        "group's agents in the same role, or those of the group's rollouts.",
    )

    @property
    def baseline(self) -> Kind:
        """Return how a whole episode's reward is compared with those of its group."""
        match self.advantage:
            case "std" | "leave_one_out":
                return self.advantage
        return "centered"

    def check_agent_baseline(self) -> None:
        if self.agent_baseline == "rollout" and self.advantage in ("std", "tree_grpo", "tree_rl"):
            raise BadRequest(
                f"agent_baseline rollout subtracts a mean reward, which the advantage "
                f"{self.advantage} does not. Use centered or leave_one_out."
            )

    @property
    def searches(self) -> bool:
        """Say whether one sample is a whole group, grown from forks of one episode."""
        return self.sampler in SEARCHES

    @property
    def members(self) -> int:
        """Return the number of samples that make one group."""
        return 1 if self.searches else self.group_size


class SamplerSettings(ComposedSettings):
    """A sampler needs these parts to turn one task into a group."""

    search: SearchSettings
    rollout: RolloutSettings
    group: GroupSettings
    shaping: ShapingSettings

    @property
    def lines(self) -> int:
        """Return the most model calls that one member of a group has in flight.

        A search can ask for a reply without a fork, since it needs the fork only once it acts.
        """
        return (self.search.width or self.group.group_size) if self.group.searches else 1

    def complete(self, has_process_reward: bool) -> None:
        """Refuse what cannot work, and fill in derived defaults so that a stored run keeps them."""
        group, search = self.group, self.search
        samplers = SAMPLERS_OF_ADVANTAGE.get(group.advantage, (group.sampler,))
        if group.sampler not in samplers:
            raise BadRequest(
                f"The advantage {group.advantage} needs the sampler {' or '.join(samplers)}."
            )
        if group.sampler == "threads" and self.rollout.compaction:
            raise BadRequest("The sampler threads cannot use compaction. Leave one of them out.")
        group.check_agent_baseline()
        if group.sampler == "mcts":
            search.width = search.width or (group.group_size if group.group_size > 1 else 4)
            if search.process_reward_weight is None:
                search.process_reward_weight = 0.5 * has_process_reward
            if search.process_reward_weight and not has_process_reward:
                raise BadRequest("process_reward_weight needs a service with a --process-reward.")
        if group.sampler == "tree":
            if "group_size" not in group.model_fields_set:
                group.group_size = 3 * (search.chains or 2)
            search.chains = search.chains or max(group.group_size // 3, 1)
            if search.chains > group.group_size:
                raise BadRequest(f"{search.chains} chains need a group_size of at least that.")
        if group.searches and not search.prefix_weight:
            search.prefix_weight = PUBLISHED_PREFIX_WEIGHTS.get(group.advantage, "once")

    def check_fits(self, env: str, *, has_players: bool, scores_groups: bool) -> None:
        """Refuse a sampler or an advantage that would misread this environment's rewards."""
        group = self.group
        if scores_groups and group.sampler == "mcts":
            raise BadRequest(
                f"{env} scores whole groups, and mcts needs each reward as soon as its episode "
                "ends. Use the sampler linear or tree."
            )
        if not has_players:
            return
        if group.sampler in ("mcts", "threads"):
            raise BadRequest(
                f"{env} has players, and the sampler {group.sampler} follows only one agent. Use "
                "linear or tree."
            )
        if group.advantage == "gigpo":
            raise BadRequest(f"{env} has players, and gigpo follows only one. Use turn_returns.")
        for name, is_set in (
            ("step_stop", self.search.step_stop),
            ("agent_baseline", group.agent_baseline != "role"),
        ):
            if is_set:
                raise BadRequest(f"{name} does not apply to the players of {env}. Leave it out.")

    def check_used(self, asked: Collection[str]) -> None:
        """Refuse a setting of another sampler or advantage, which would silently do nothing."""
        group = self.group
        changed = {
            name
            for part in (self.search, group)
            for name, field in type(part).model_fields.items()
            if name in asked and getattr(part, name) != field.default
        }
        for samplers, names in SETTINGS_OF_SAMPLERS.items():
            for name in () if group.sampler in samplers else names:
                if name in changed:
                    raise BadRequest(
                        f"{name} does nothing for the sampler {group.sampler}. Leave it out, or "
                        f"set the sampler to {' or '.join(samplers)}."
                    )
        for name in () if group.advantage in USE_TURN_REWARDS else ("discount", "step_weight"):
            if name in changed:
                raise BadRequest(
                    f"{name} does nothing for the advantage {group.advantage}. Leave it out, or "
                    "set the advantage to gigpo or turn_returns."
                )
        for name in {"max_summary_tokens", "summary_prompt"}.intersection(asked):
            is_changed = getattr(self.rollout, name) != RolloutSettings.model_fields[name].default
            if is_changed and self.rollout.compaction != "summarize":
                raise BadRequest(f"{name} does nothing unless compaction is summarize.")
        if {"width", "group_size"} <= changed and self.search.width != group.group_size:
            raise BadRequest("For mcts, group_size is another name for width. Give only one.")
