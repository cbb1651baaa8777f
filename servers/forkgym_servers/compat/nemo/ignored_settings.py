"""Warns of the settings for a service's runs that `/run` cannot apply."""

import logging

from forkgym_servers.settings import Settings

log = logging.getLogger("forkgym")


def warn_of_ignored(settings: Settings) -> None:
    """Name each such setting that differs from its default. The service's own runs may need it."""
    fields, applied = Settings.fields(), type(settings.sampling.rollout).model_fields.keys()
    ignored = [
        name
        for name, value in settings.run_defaults().items()
        if (name not in applied or name == "seed") and value != fields[name].default
    ]
    if ignored:
        log.warning(
            "NeMo Gym's /run ignores these settings of the service: %s. It plays one rollout of "
            "the row's task from its first turn, with the built-in loop. To use them, start a run "
            "with POST /v1/runs.",
            ", ".join(sorted(ignored)),
        )
