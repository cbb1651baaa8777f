"""Composes all the settings of a service. `settings_loading` reads them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from forkgym.composed_settings import ComposedSettings, SettingsPart
from forkgym.data.settings import DataSettings
from forkgym.episodes.served_environment import EnvironmentSettings
from forkgym.run_data.curriculum_settings import CurriculumSettings
from forkgym.run_data.evaluation_settings import HoldSettings
from forkgym.run_data.settings import PlanSettings
from forkgym.runtimes.settings import RuntimeSettings
from forkgym.sampling.sampler_settings import SamplerSettings
from forkgym.second_models.settings import SecondModelSettings
from forkgym_servers.agents.settings import AgentSettings, OutsideAgentSettings, name_in_runs
from forkgym_servers.model.settings import ModelSettings
from forkgym_servers.secret_setting_types import ApiKey, Urls
from forkgym_servers.trackers.settings import TrackerSettings


class HttpSettings(SettingsPart):
    """These settings say where the service listens, and who may call it."""

    host: str = Field(
        default="127.0.0.1",
        description="Listen on this address. Any address beyond loopback needs --api-key or "
        "--allow-no-key.",
    )
    port: int = Field(
        default=8000, ge=0, le=65535, description="Listen on this port. 0 picks a free one."
    )
    api_key: ApiKey = Field(
        default=None,
        description="Require this bearer token on every route except the health checks and the "
        "web page's files.",
    )
    allow_no_key: bool = Field(
        default=False,
        description="Listen beyond loopback without a key. Anyone who can reach the port can then "
        "run code on this machine.",
    )
    max_body_size: int = Field(
        default=64, ge=1, description="Accept a request body of at most this many MiB."
    )


class ClusterSettings(SettingsPart):
    """These settings spread episodes and engines over a Ray cluster."""

    ray: str | None = Field(
        default=None,
        description="Run episodes and engines on this Ray cluster, given as HOST:PORT or auto.",
    )
    ray_workers: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="Start this many workers on each node of the cluster. By default, there is "
        "one for every 32 CPUs.",
    )


class ServiceSettings(SettingsPart):
    """These settings control the service's shutdown and its log, and configure each environment."""

    drain_timeout: float = Field(
        default=25,
        ge=0,
        description="After SIGTERM, give the work in flight this many seconds to finish.",
    )
    log_format: Literal["text", "json"] = Field(
        default="text",
        description="Choose the format of the log. With json, each line is an object that "
        "includes run and episode ids.",
    )
    envs: dict[str, EnvironmentSettings] = Field(
        default={},
        description="Give each environment its own options, data and reward weights, under its "
        "name.",
    )


class SecondModelsByName(SettingsPart):
    """This setting names the models that environments ask, such as a simulated user or a judge."""

    second_models: dict[str, SecondModelSettings] = Field(
        default={},
        description="Give each second model its settings, by the name that environments ask for, "
        'as in {"user": {"url": "http://HOST:PORT/v1", "model": "NAME"}}.',
    )


class ProcessRewardSettings(SettingsPart):
    """These settings name a scorer for the unfinished rollouts of a search."""

    process_reward: Urls | None = Field(
        default=None,
        description="Score the nodes of an mcts search with this process reward, given as a URL "
        "or as FILE.py:function.",
    )
    process_reward_api_key: ApiKey = Field(
        default=None, description="Send this bearer token to the URL of --process-reward."
    )


class SuccessFileSettings(SettingsPart):
    """This setting names files on the service's machine, which is why no request can set it."""

    success_files: list[Path] = Field(
        default=[],
        description="Let runs with start_from use the successes in this file, which `gym rollout "
        "--out` wrote. Repeat it for several files.",
    )


class Settings(ComposedSettings):
    """A service has these parts. `sampling`, `plan` and `adaptive` are its runs' defaults."""

    sampling: SamplerSettings
    plan: PlanSettings
    hold: HoldSettings
    adaptive: CurriculumSettings
    inference: ModelSettings
    dataset: DataSettings
    runtime: RuntimeSettings
    http: HttpSettings
    cluster: ClusterSettings
    service: ServiceSettings
    scorer: ProcessRewardSettings
    asked: SecondModelsByName
    outside: OutsideAgentSettings
    trackers: TrackerSettings
    successes: SuccessFileSettings

    def run_defaults(self) -> dict[str, Any]:
        """Return the run settings that the user gave, which a run's request may override."""
        given = self.sampling.flat(exclude_unset=True) | self.plan.model_dump(exclude_unset=True)
        given |= self.adaptive.model_dump(exclude_unset=True)
        given |= self.hold.model_dump(exclude_unset=True)
        return given | ({"agent": name_in_runs(self.plan.agent)} if self.plan.agent else {})

    def outside_agents(self) -> Mapping[str, AgentSettings]:
        """Return the service's outside agents by name, or raise if their names do not add up."""
        return self.outside.with_default(self.plan.agent)
