"""Provides a blocking and an async client for a forkgym service.

Every call that changes something carries a turn number or an idempotency key, so the client can
retry after a lost reply and nothing happens twice. Errors are `forkgym.GymError`, with the
service's `status` and `code`.
"""

from forkgym.client.asynchronous import AsyncClient, AsyncEpisode, AsyncRun
from forkgym.client.logprob_check import mask_logprob_errors
from forkgym.client.padded_batches import Batch
from forkgym.client.rest_calls import EnvInfo
from forkgym.client.routed_experts_array import routed_experts
from forkgym.client.sequence_images import images
from forkgym.client.synchronous import Client, Episode, Run
from forkgym.episode import State
from forkgym.records import Group, Rollout, RunStatus
from forkgym.run_data.evaluations import Evaluation

__all__ = [
    "AsyncClient",
    "AsyncEpisode",
    "AsyncRun",
    "Batch",
    "Client",
    "EnvInfo",
    "Episode",
    "Evaluation",
    "Group",
    "Rollout",
    "Run",
    "RunStatus",
    "State",
    "images",
    "mask_logprob_errors",
    "routed_experts",
]
