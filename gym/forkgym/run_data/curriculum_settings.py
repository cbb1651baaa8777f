"""Declares the settings with which a run adapts to its own results."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import Field

from forkgym.composed_settings import SettingsPart
from forkgym.errors import BadRequest
from forkgym.user_input_validation import at_most


class CurriculumSettings(SettingsPart):
    """These settings let a run's results decide which tasks it plays, and from which turn."""

    start_from: Literal["reference", "successes", "both"] | None = Field(
        default=None,
        description="Start each group in the middle of a known good trajectory, and move that "
        "point earlier as the task gets solved. Use the task's reference solution, a stored "
        "rollout that solved it, or both in that order.",
    )
    prefix_pass_rate: float = Field(
        default=0.5,
        gt=0,
        le=1,
        description="With start_from, move a task's starting point earlier once this share of a "
        "group's rollouts solves the task.",
    )
    success_runs: Annotated[list[str], at_most(1024)] = Field(
        default=[],
        description="With start_from, also use the successes of the stored run with this id. "
        "Repeat it for several runs.",
    )
    curriculum: bool = Field(
        default=False,
        description="Favor the tasks whose recent pass rate is neither 0 nor 1.",
    )
    curriculum_explore: float = Field(
        default=0.2,
        gt=0,
        le=1,
        description="With curriculum, choose at least this share of the groups in the usual order "
        "of tasks, whatever their pass rates. That finds new tasks worth training on, and retries "
        "those that are not favored.",
    )

    @property
    def adapts(self) -> bool:
        return bool(self.start_from or self.curriculum)

    @property
    def uses_references(self) -> bool:
        return self.start_from in ("reference", "both")

    @property
    def uses_successes(self) -> bool:
        return self.start_from in ("successes", "both")

    def check_used(self, asked: Collection[str]) -> None:
        """Refuse a setting that would silently do nothing."""
        for name, applies, fix in (
            ("prefix_pass_rate", self.start_from, "start_from is set"),
            ("success_runs", self.uses_successes, "start_from is successes or both"),
            ("curriculum_explore", self.curriculum, "curriculum is on"),
        ):
            is_changed = getattr(self, name) != type(self).model_fields[name].default
            if name in asked and is_changed and not applies:
                raise BadRequest(f"{name} does nothing unless {fix}.")
