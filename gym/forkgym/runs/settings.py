"""What a run is asked to do."""

from typing import Literal

from pydantic import Field

from forkgym.sampling.settings import RolloutSettings


class RunSettings(RolloutSettings):
    split: str | None = Field(default=None, description="Default: the environment's first.")
    task_ids: list[str] = Field(default=[], description="Only this task. Repeat for several.")
    limit: int | None = Field(default=None, ge=1, description="Only the first so many tasks.")
    group_size: int = Field(default=1, ge=1, le=1024, description="Rollouts of each task.")
    concurrency: int = Field(default=64, ge=1, description="Rollouts in flight.")
    sampler: Literal["linear"] = Field(default="linear", description="How a group is sampled.")
    policy: Literal["model", "reference"] = Field(
        default="model", description="Who plays: the model, or each task's own solution."
    )


class RunRequest(RunSettings):
    env: str
