"""Starts a private service around the model, and samples a short group of each environment."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from forkgym.checking.environment_under_test import Broken, NotApplicable
from forkgym.client import AsyncClient
from forkgym.episodes.environment_discovery import served_name
from forkgym_servers.doctor.environments import INSTALL_SECONDS
from forkgym_servers.doctor.protocol import Check
from forkgym_servers.doctor.setup_under_test import SetupUnderTest
from forkgym_servers.http_server import serving
from forkgym_servers.service import Service
from forkgym_servers.trackers.registry import installed_destinations

NAMES = ("service", "rollout")

SHORT_RUN = {
    "group_size": 2,
    "max_turns": 2,
    "max_tokens": 16,
    "epochs": 1,
    "shard": "0/1",
    "max_failure_rate": 1.0,
    "drop_zero_variance": False,
    "mask_truncated": False,  # These limits truncate every rollout.
    "success_runs": [],  # The private service does not have the user's stored runs.
}
SAME_ERROR = "Correct what the error names. `gym serve` would meet it too."


def checks(setup: SetupUnderTest) -> Iterator[Check]:
    yield Check("service", _service, SAME_ERROR, INSTALL_SECONDS, needs=("ray",))
    for spec in setup.specs:
        name = served_name(spec)
        yield Check("rollout", partial(_rollout, spec), SAME_ERROR, 900, name, ("format",))


async def _service(setup: SetupUnderTest) -> str:
    if setup.settings.cluster.ray and not setup.cluster:
        raise NotApplicable("It needs ray to pass.")
    if not setup.started:
        raise NotApplicable("It needs an environment that the check data could start.")
    installed_destinations(setup.settings.trackers.tracker)
    service = Service([*setup.started], setup.private.replace(no_model=True), cluster=setup.cluster)
    service.model = setup.model
    url = await setup.cleanup.enter_async_context(serving(service))
    await service.environments_ready()
    setup.url = url
    return f"A private service started with {', '.join(service.envs)}."


async def _rollout(spec: str, setup: SetupUnderTest) -> str:
    if spec not in setup.started:
        raise NotApplicable("It needs data to pass.")
    if not setup.url:
        raise NotApplicable("It needs service to pass.")
    await setup.serving()
    env, split, task, _ = setup.started[spec]
    asked = SHORT_RUN | {"split": split, "task_ids": [task.id]}
    if setup.settings.sampling.group.searches:  # A search would not be short.
        asked |= {"sampler": "linear", "advantage": "centered"}
    async with AsyncClient(setup.url, api_key=setup.api_key, retries=0) as client:
        run = await client.start_run(env.name, **asked)
        rollouts = [each async for group in run.groups() for each in group["rollouts"]]
    if failure := next((each["failure"] for each in rollouts if each["failure"]), None):
        raise Broken(f"A rollout of task {task.id!r} failed: {failure['message']}", SAME_ERROR)
    sequences = [sequence for each in rollouts for sequence in each["sequences"]]
    if not (sampled := sum(sum(sequence["loss_mask"]) for sequence in sequences)):
        raise Broken(
            f"Task {task.id!r} ended as {rollouts[0]['stop_reason']}, with no token to train on.",
            "If its prompt is too long, raise max_model_len.",
        )
    longest = max(len(sequence["token_ids"]) for sequence in sequences)
    setup.rollout_tokens = max(setup.rollout_tokens, longest)
    return f"{len(rollouts)} short rollouts sampled {sampled} tokens, and were stored and streamed."
