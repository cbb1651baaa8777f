"""Checks that a run resumes with the same tasks and the same model that it started with."""

from __future__ import annotations

import hashlib

from forkgym.engines.hosted_api import HostedModel
from forkgym.engines.protocol import Engine
from forkgym.episodes.served_environment_by_name import Environments
from forkgym.errors import NotFound
from forkgym.runs.model_protocol import Policy
from forkgym.runs.resume_errors import NotServed, run_changed
from forkgym.runs.run_state import RunState
from forkgym.runs.single_weight_version_checks import check_version
from forkgym.runs.task_plan import TaskPlan
from forkgym.tokens.model_files import without_cache


async def rebuild_plan(run_state: RunState, envs: Environments) -> TaskPlan:
    """Return a stored run's task plan. Raise if its tasks are missing or have changed."""
    for part in run_state.request.parts():
        if part.env not in envs:
            raise NotServed(f"Run {run_state.id} needs {part.env}. Serve it to go on.")
    try:
        plan = await TaskPlan.of(run_state.request, envs)
    except NotFound as error:
        raise run_changed(run_state.id, f"its tasks have changed. {error}") from None
    stored = run_state.progress.tasks or run_state.metadata.fingerprint
    if (fingerprint := await plan.fingerprint()) != stored:
        if not await plan.had_fingerprint(stored):
            change = "its tasks, reward keys or reward weights have changed."
            raise run_changed(run_state.id, change)
        # A later start of the service may no longer find the older form of the tasks.
        run_state.update_task_fingerprint(fingerprint)
    return plan


def check_and_bind_model(run_state: RunState, policy: Policy, engine: Engine | HostedModel) -> None:
    """Make `policy` the run's model. Raise if the run has sampled from a different one."""
    check_model(run_state, policy, engine)
    run_state.bind_model(policy.name, policy.origin, _tokenizer_fingerprint(engine), policy.version)


def check_model(run_state: RunState, policy: Policy, engine: Engine | HostedModel) -> None:
    """Raise if the run has sampled from another model than `policy`."""
    progress, tokenizer = run_state.progress, _tokenizer_fingerprint(engine)
    if progress.model is not None:
        # Updated weights come from their own folder, so the origin matters only at version 0.
        swapped = not (
            policy.version
            or _same_model(progress.origin, policy.origin)
            or _same_model(progress.origin, policy.former_origin)
        )
        renamed = not _same_model(progress.model, policy.name)
        if swapped or renamed or progress.version > policy.version:
            raise run_changed(
                run_state.id,
                f"it was at version {progress.version} of {progress.model} ({progress.origin}), "
                f"and this service has version {policy.version} of {policy.name} "
                f"({policy.origin}).",
            )
        if progress.tokenizer != tokenizer:
            raise run_changed(run_state.id, "the model's tokenizer or chat template has changed.")
        check_version(run_state, policy.version)


def _same_model(stored: str | None, served: str) -> bool:
    return stored is not None and without_cache(stored) == without_cache(served)


def _tokenizer_fingerprint(engine: Engine | HostedModel) -> str | None:
    if isinstance(engine, HostedModel):
        return None
    sample = engine.tokenizer.encode("The 12 quick föxes\n\tjump() 跳.")
    return hashlib.sha256(repr([engine.tokenizer.info(), sample]).encode()).hexdigest()[:16]
