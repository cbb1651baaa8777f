"""Builds from the settings what both a service and a cluster's workers need."""

from __future__ import annotations

import contextlib
import logging
import resource
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from pydantic import SecretStr

from forkgym.engines.hosted_api import HostedModel
from forkgym.episodes.environment_discovery import find
from forkgym.episodes.registry import EpisodeRegistry
from forkgym.episodes.served_environment import EnvironmentSettings, ServedEnvironment
from forkgym.errors import BadRequest, suggest
from forkgym.sampling.sampler import OutsideAgent
from forkgym.sampling.search.process_reward import ProcessReward
from forkgym.second_models.pool import LocalModelPool
from forkgym.second_models.settings import SecondModelSettings
from forkgym.second_models.teacher import Teacher
from forkgym_servers.agents.settings import function_name
from forkgym_servers.model.served_model import Admission, EnginePlacer, Model
from forkgym_servers.model.settings import ModelSettings, check_settings
from forkgym_servers.model.teachers import serving_teachers
from forkgym_servers.model.weights import replica_admission
from forkgym_servers.settings import ProcessRewardSettings, Settings

log = logging.getLogger("forkgym")


def load_environments(specs: Sequence[str], settings: Settings) -> dict[str, ServedEnvironment]:
    """Find each environment that `specs` names, and return them by name, not yet started."""
    envs: dict[str, ServedEnvironment] = {}
    second_models, pool = settings.asked.second_models, LocalModelPool()
    for found in map(find, specs):
        if found.name in envs:
            raise BadRequest(f"Two environments are called {found.name}. Drop or rename one.")
        own = settings.service.envs.get(found.name, EnvironmentSettings())
        envs[found.name] = ServedEnvironment(
            found, own, settings.runtime, settings.dataset, second_models
        )
        envs[found.name].models.pool = pool
    for name in settings.service.envs.keys() - envs.keys():
        log.warning(
            "The config has settings for %r, which is not served. %s", name, suggest(name, envs)
        )
    asked = [name for env in envs.values() for name in env.models.names]
    for name in second_models.keys() - {*asked, settings.plan.teacher}:
        log.warning(
            "No environment asks for the second model %r, so it can only be a run's teacher. %s",
            name,
            suggest(name, asked) if asked else "",
        )
    return envs


def with_own_agents(settings: Settings, envs: Mapping[str, ServedEnvironment]) -> Settings:
    """Return the settings with each agent that an environment names as its `played_by`."""
    for env in envs.values():
        if function := env.cls.played_by:
            if not (isinstance(function, str) and function_name(function)):
                raise BadRequest(f"{env.name}: played_by must have the form module:function.")
            settings = settings.replace(agents=settings.outside.with_default(function))
    return settings


def model(
    settings: Settings, cluster: EnginePlacer | None, admit: Admission = replica_admission.admit
) -> Model:
    """Return the model that gives tokens, not yet started."""
    return Model(
        settings.inference,
        settings.runtime.state_dir / "logs",
        cache_dir=model_cache(settings),
        routed_experts=settings.sampling.rollout.routed_experts,
        cluster=cluster,
        admit=admit,
    )


def model_cache(settings: Settings) -> Path | None:
    """Return the cache that the user chose, or None to share their Hugging Face cache."""
    runtime = settings.runtime
    return runtime.cache_dir if "cache_dir" in runtime.model_fields_set else None


def teachers(
    settings: Settings, envs: Mapping[str, ServedEnvironment]
) -> contextlib.AbstractAsyncContextManager[dict[str, Teacher]]:
    """Return a block in which runs can ask the second models, by name, as their teachers."""
    asked = {name for env in envs.values() for name in env.models.names}
    models = {  # Without a url here, a model that an environment asks is at the environment's own.
        name: each
        for name, each in settings.asked.second_models.items()
        if each.url or (each.model and name not in asked)
    }
    if (default := settings.plan.teacher) and default not in models:
        if "://" in default:
            raise BadRequest(
                "teacher cannot be a URL. Give the server a name, as in --second-models "
                """'{"large": {"url": "http://HOST:8001"}}', and then set teacher to large."""
            )
        if "/" not in default:
            raise BadRequest(
                "teacher must be a Hugging Face name, a folder such as ./teacher, or one of "
                f"second_models that has a url or a model. {suggest(default, models)}"
            )
        models[default] = SecondModelSettings(model=default)
    return serving_teachers(models, settings.runtime.state_dir, model_cache(settings))


def hosted_model(settings: ModelSettings) -> HostedModel | None:
    """Return the client of the hosted API, or None if the settings choose another engine."""
    if settings.engine != "openai" or settings.no_model:
        return None
    check_settings(settings)
    key = _secret_text(settings.model_api_key)
    return HostedModel(settings.model_urls()[0], str(settings.model), key)


def process_reward(settings: ProcessRewardSettings) -> ProcessReward | None:
    """Return the process reward, or None if the settings name none."""
    if not settings.process_reward:
        return None
    return ProcessReward(settings.process_reward, _secret_text(settings.process_reward_api_key))


@contextlib.asynccontextmanager
async def outside_agents(
    settings: Settings, registry: EpisodeRegistry
) -> AsyncIterator[Mapping[str, OutsideAgent]]:
    """Load the outside agents for the length of the block, and yield them by name."""
    if not (names := settings.outside_agents()):
        yield {}
        return
    from forkgym_servers.agents.pool import AgentPool  # It needs the routes, which need a service.

    async with AgentPool.running(settings, registry) as pool:
        yield {name: partial(pool.play, name) for name in names}


def allow_open_files() -> None:
    """Raise this process's limit on open files as far as the system allows."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # An episode holds two or three.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def tidy(envs: Iterable[ServedEnvironment]) -> None:
    """Let each environment's runtime release what it no longer needs."""
    for env in envs:
        try:
            await env.runtime.tidy()
        except OSError as error:
            log.warning("Could not tidy up after %s: %s", env.name, error)


def _secret_text(key: SecretStr | None) -> str | None:
    return key.get_secret_value() if key else None
