"""Declares the settings that hold a run to one weight version, and that evaluate a training run."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from forkgym.agents.rollout_settings import Seed
from forkgym.composed_settings import SettingsPart
from forkgym.errors import BadRequest
from forkgym.sampling.sampler_settings import MOST
from forkgym.user_input_validation import at_most

INHERITED = (
    *("agent", "concurrency", "request_rate", "max_failure_rate", "hold_timeout"),
    *("temperature", "top_p", "top_k", "stop", "history", "chat_template_kwargs"),
    *("max_turns", "max_tokens", "max_prompt_tokens", "max_response_tokens"),
    *("max_observation_tokens", "max_context_tokens", "step_timeout", "rollout_timeout"),
    *("compaction", "max_summary_tokens", "summary_prompt"),
    *("max_subagent_depth", "max_subagents", "max_subagent_tokens"),
)
"""An evaluation takes only these settings from its training run: who acts, and within what limits.

Every other setting has its built-in default, so a new training aid cannot leak into evaluations.
"""
INHERITED_WITH_THREADS = ("sampler", "thread_tags", "max_threads")
"""Parallel threads are how the model answers, whereas a search is an aid to training."""


class HoldSettings(SettingsPart):
    """These settings keep a run on one version of the weights."""

    hold_weights: bool = Field(
        default=False,
        description="Sample the whole run from the weight version that it starts with. A weight "
        "update waits until the run has ended.",
    )
    hold_timeout: float | None = Field(
        default=None,
        ge=0,
        description="Let a weight update wait at most this many seconds for an evaluation or a "
        "run with hold_weights. After that, the update goes ahead and that run fails. By default, "
        "POST /v1/weights waits 3600 s, and /pause, /sleep and vLLM's transfer routes wait 240 s.",
    )


class EvaluatedTasks(BaseModel):
    """This is one split that every evaluation plays."""

    model_config = ConfigDict(extra="forbid")

    env: str
    split: str
    task_ids: Annotated[list[str], at_most(2**20)] = []
    limit: int | None = Field(default=None, ge=1, le=MOST)


class EvaluationSettings(SettingsPart):
    """These settings evaluate the model at intervals while a run trains it."""

    eval_every: int | None = Field(
        default=None,
        ge=1,
        le=MOST,
        description="Evaluate the run's first weight version, and then each version that reaches "
        "or passes a multiple of this number.",
    )
    eval_split: str | None = Field(
        default=None, description="Evaluate on this split of each of the run's environments."
    )
    eval_mix: Annotated[list[EvaluatedTasks], at_most(1024)] = Field(
        default=[],
        description="Evaluate on these tasks, in place of eval_split. Each entry has an env and a "
        "split, and may have its own task_ids and limit.",
    )
    eval_limit: int | None = Field(
        default=None,
        ge=1,
        le=MOST,
        description="Evaluate on only this many tasks, from the start of each split.",
    )
    eval_group_size: int = Field(
        default=1, ge=1, le=1024, description="Sample this many rollouts of each evaluated task."
    )
    eval_temperature: float | None = Field(
        default=None,
        ge=0,
        description="Evaluate at this temperature. By default, it is the run's.",
    )
    eval_seed: Seed = Field(
        default=0,
        description="Use this seed in every evaluation, whatever the training run's own seed is.",
    )

    def check(self) -> None:
        """Refuse settings that would evaluate nothing."""
        if not self.eval_every:
            if given := self.model_dump(exclude_defaults=True):
                raise BadRequest(f"{next(iter(given))} does nothing without eval_every. Set that.")
        elif (self.eval_split is None) == (not self.eval_mix):
            raise BadRequest(
                "eval_every needs either eval_split, or eval_mix to give each environment its own "
                "split."
            )

    def run_settings(self, training: Mapping[str, Any], envs: list[str]) -> dict[str, Any]:
        """Return the settings of each evaluation, given the training run's settings and envs."""
        names = INHERITED + (INHERITED_WITH_THREADS if training.get("sampler") == "threads" else ())
        settings = {name: training[name] for name in names if name in training}
        if self.eval_temperature is not None:
            settings["temperature"] = self.eval_temperature
        mix = [part.model_dump(exclude_defaults=True) for part in self.eval_mix]
        mix = mix or [{"env": env, "split": self.eval_split} for env in dict.fromkeys(envs)]
        own = {"limit": self.eval_limit, "group_size": self.eval_group_size, "seed": self.eval_seed}
        return settings | own | (mix[0] if len(mix) == 1 else {"mix": mix}) | {"hold_weights": True}
