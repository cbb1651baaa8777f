"""Declares what a run can be asked to do, and refuses requests that cannot work."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from forkgym.composed_settings import ComposedSettings, SettingsPart
from forkgym.errors import BadRequest
from forkgym.run_data.curriculum_settings import CurriculumSettings
from forkgym.run_data.evaluation_settings import EvaluationSettings, HoldSettings
from forkgym.sampling.sampler_settings import MOST, SamplerSettings
from forkgym.sampling.shaping import RewardWeights
from forkgym.user_input_validation import at_most

MAX_PARTS = 1024

TaskIds = Annotated[list[str], at_most(2**20)]


class PlanSettings(SettingsPart):
    """These settings say which tasks a run plays, in which order, and when it ends."""

    split: str | None = Field(
        default=None,
        description="Take the tasks from this split. By default, the environment's first split is "
        "used.",
    )
    task_ids: TaskIds = Field(
        default=[], description="Run only the task with this id. Repeat it for several tasks."
    )
    limit: int | None = Field(
        default=None,
        ge=1,
        le=MOST,
        description="Run only this many tasks, from the start of the split.",
    )
    shard: str = Field(
        default="0/1",
        description="Play only a share of the tasks, to divide them among several runs. With 1/4, "
        "the run takes the second of every four tasks, after limit and before shuffle. Runs with "
        "different shards never use the same seed for a group.",
    )
    epochs: int = Field(
        default=1,
        ge=0,
        le=MOST,
        description="Pass over the tasks this many times. With 0, the run goes on until it is "
        "cancelled.",
    )
    shuffle: bool = Field(
        default=False,
        description="Put the tasks in a new order in each epoch. The seed decides the order.",
    )
    max_groups: int | None = Field(
        default=None,
        ge=1,
        le=MOST,
        description="End the run after this many groups, not counting dropped ones.",
    )
    concurrency: int = Field(
        default=64, ge=1, le=MOST, description="Keep at most this many rollouts in flight."
    )
    policy: Literal["model", "reference"] = Field(
        default="model",
        description="Choose who acts. The reference policy plays each task's own solution, needs "
        "no model and gives no tokens.",
    )
    agent: str | None = Field(
        default=None,
        min_length=1,
        description="Let your own program play, instead of the built-in loop. Give a name from "
        "the setting agents, or builtin. On the command line, FILE.py:function works too.",
    )
    teacher: str | None = Field(
        default=None,
        min_length=1,
        description="Add this model's logprobs of the sampled tokens to each sequence. Give a name "
        "from second_models. On the command line, a Hugging Face name or a folder works too.",
    )
    drop_zero_variance: bool = Field(
        default=False, description="Drop a group whose scored rollouts all have the same reward."
    )
    max_failure_rate: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="Stop the run when more than this share of its rollouts fails. With 1, a "
        "run fails only if it has ended and all its rollouts have failed.",
    )

    @field_validator("shard")
    @classmethod
    def _check_shard(cls, shard: str) -> str:
        index, _, count = shard.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
            raise ValueError("Must be i/n with i from 0 to n - 1, such as 0/4")
        return shard

    def shard_numbers(self) -> tuple[int, int]:
        """Return this shard's index and the number of shards."""
        index, count = map(int, self.shard.split("/"))
        return index, count

    def number(self, index: int) -> int:
        """Return the number that the seeds of group `index` come from. No two shards share one."""
        shard, shards = self.shard_numbers()
        return index * shards + shard


class Part(BaseModel):
    """This is one environment of a mix. What it leaves out comes from the run."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    env: str
    weight: float | None = Field(
        default=None,
        gt=0,
        description="Give the environment this share of the mix. By default, its weight is its "
        "number of tasks.",
    )
    split: str | None = None
    task_ids: TaskIds = []
    limit: int | None = Field(default=None, ge=1, le=MOST)
    reward_weights: RewardWeights | None = None


class SourceSettings(SettingsPart):
    """These settings name the environments that a run takes its tasks from."""

    env: str | None = Field(default=None, description="Take the tasks from this environment.")
    mix: Annotated[list[Part], at_most(MAX_PARTS)] = Field(
        default=[],
        description="Take the tasks from several environments, in place of env. Each entry has an "
        "env, and may have its own weight, split, task_ids, limit and reward_weights.",
    )


class DeliverySettings(SettingsPart):
    """These settings say how a run keeps pace with the trainers that read it."""

    max_unacked: int | None = Field(
        default=None,
        ge=1,
        le=MOST,
        description="Pause the run when it is this many groups ahead of the last group that its "
        "slowest consumer has acknowledged. A consumer is a reader that gave a name, such as a "
        "trainer.",
    )
    max_staleness: int | None = Field(
        default=None,
        ge=0,
        le=MOST,
        description="Deliver a group only if its tokens are at most this many weight versions "
        "old. 0 is synchronous training.",
    )
    groups_per_version: int | None = Field(
        default=None,
        ge=1,
        le=MOST,
        description="Say how many groups the trainer takes for one weight update, so that the run "
        "samples no more than can be used.",
    )
    keep_acked: int | None = Field(
        default=None,
        ge=0,
        le=MOST,
        description="Delete acknowledged groups as the run goes, and keep only this many of the "
        "latest.",
    )
    routes_by_ref: bool | None = Field(
        default=None,
        description="Keep a mixture-of-experts model's routed experts in Ray's object store "
        "instead of on disk. By default, this is on if the service has --ray.",
    )


class RunRequest(ComposedSettings):
    """A request starts one run. What it leaves out comes from the service's own settings."""

    sampling: SamplerSettings
    plan: PlanSettings
    source: SourceSettings
    delivery: DeliverySettings
    adaptive: CurriculumSettings
    hold: HoldSettings
    evaluation: EvaluationSettings

    def group_seed(self, index: int) -> int:
        """Return the environment's seed for the run's group number `index`."""
        return self.sampling.rollout.seed + self.plan.number(index)

    def parts(self) -> list[Part]:
        """Return the run's environments as a mix, with the run's values where one gives none."""
        source = self.source
        shared = self.plan.model_dump(include={"split", "task_ids", "limit"})
        own = [part.model_dump(exclude_defaults=True) for part in source.mix]
        return [Part.model_construct(**shared | part) for part in own or [{"env": source.env}]]

    def check(self) -> None:
        """Refuse settings that cannot work together. Call this after applying the defaults."""
        source, plan, delivery, group = self.source, self.plan, self.delivery, self.sampling.group
        if (source.env is None) == (not source.mix):
            raise BadRequest("Give either env, or mix for several environments.")
        if len({part.weight is None for part in source.mix}) > 1:
            raise BadRequest("Give every part of the mix a weight, or none.")
        if plan.drop_zero_variance and (self.sampling.search.width or group.group_size) < 2:
            raise BadRequest("drop_zero_variance would drop every group of 1. Raise group_size.")
        if delivery.groups_per_version and delivery.max_staleness is None:
            raise BadRequest("groups_per_version needs max_staleness. 0 is synchronous training.")
        if (
            plan.max_groups
            and delivery.max_staleness is not None
            and not delivery.groups_per_version
        ):
            raise BadRequest("Stale groups would leave max_groups short. Set groups_per_version.")
        if delivery.max_unacked and delivery.max_unacked < (delivery.groups_per_version or 0):
            raise BadRequest(
                "A batch could never be complete. Raise max_unacked to groups_per_version or more."
            )
        if plan.policy != "model" and (group.sampler != "linear" or group.advantage == "gigpo"):
            raise BadRequest(
                "The reference policy plays one fixed solution and gives no tokens. Use the "
                "sampler linear and the advantage centered, or let the model play."
            )
        if plan.teacher and plan.policy != "model":
            raise BadRequest(
                "The reference policy gives no tokens to score. Leave teacher out, or set it to "
                "null if it is the service's default."
            )
        if delivery.max_staleness is not None and plan.policy != "model":
            raise BadRequest(
                "The reference policy has no versions of weights, which max_staleness needs."
            )
        self._check_holds()
        try:  # A run that is resumed must find the same values in the store.
            variables = self.sampling.rollout.chat_template_kwargs
            json.dumps(variables, allow_nan=False, ensure_ascii=False, default=str).encode()
        except ValueError:
            raise BadRequest(
                "chat_template_kwargs holds a NaN, an infinity or a lone surrogate, which a run "
                "cannot store. Remove it."
            ) from None

    def _check_holds(self) -> None:
        """Refuse a run that would hold the weights while it waits for their trainer."""
        plan, delivery, evaluates = self.plan, self.delivery, self.evaluation.eval_every
        self.evaluation.check()
        if evaluates and plan.policy != "model":
            raise BadRequest("The reference policy has no weights for eval_every to evaluate.")
        if not self.hold.hold_weights:
            return
        for name, is_set in (
            ("eval_every", evaluates),
            ("max_staleness", delivery.max_staleness is not None),
            ("max_unacked", delivery.max_unacked),
            ("epochs 0 and no max_groups", not (plan.epochs or plan.max_groups)),
        ):
            if is_set:
                raise BadRequest(
                    f"hold_weights keeps the weights from changing until the run ends, and a run "
                    f"with {name} is meant for training. Set hold_weights to false."
                )
