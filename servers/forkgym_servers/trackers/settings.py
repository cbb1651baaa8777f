"""Declares the settings of trackers. They are the service's, so no request can choose a target."""

from __future__ import annotations

from pydantic import Field, field_validator

from forkgym.composed_settings import SettingsPart

SHORT_FLUSH_SECONDS = 1.0
ROLLOUT_FLUSH_SECONDS = 10.0
"""`gym rollout` stops as soon as its run ends, and no later service may send what is left."""


class TrackerSettings(SettingsPart):
    """These settings send the figures of every run to experiment trackers."""

    tracker: list[str] = Field(
        default=[],
        description="Send each run's rewards, other figures and sample transcripts to "
        "tensorboard=FOLDER, wandb=PROJECT, mlflow=URL or mlflow=sqlite:///FILE. Repeat it for "
        "several trackers.",
    )
    tracker_interval: int = Field(
        default=64,
        ge=1,
        description="Send a point after this many groups, besides one for each weight version.",
    )
    transcript_interval: int = Field(
        default=256,
        ge=0,
        description="Send the transcript of one group in this many. 0 sends none.",
    )
    tracker_flush_timeout: float | None = Field(
        default=None,
        ge=0,
        description="When the service stops, give trackers that are working this many seconds to "
        "take their last points. By default, gym serve waits 1 s and gym rollout 10 s.",
    )

    @field_validator("tracker")
    @classmethod
    def _check_destinations(cls, texts: list[str]) -> list[str]:
        if texts:
            from forkgym_servers.trackers.registry import Destination

            for text in texts:
                Destination.parse(text)
        return texts
