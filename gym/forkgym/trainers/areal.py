"""Provides a rollout workflow for AReaL, which samples through AReaL's inference engine."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from forkgym.client import AsyncClient
from forkgym.client.rest_calls import DEFAULT_URL, checked_url
from forkgym.engines.protocol import EngineError, Generation, Sampling
from forkgym.records import Rollout
from forkgym.tokens.tokenizer import Tokenizer
from forkgym.trainers import shared_rollout_runner
from forkgym.trainers.from_trainer_types import cut_at_turn_end, load_tokenizer
from forkgym.trainers.shared_rollout_runner import EpisodeFailed, import_from_trainer

__all__ = ["Workflow"]

# The trainer controls these settings. Each value is the reason given to a user who sets one here.
TRAINER_SETTINGS = {
    **{name: f"AReaL has gconfig.{name}" for name in ("temperature", "top_p", "top_k", "stop")},
    "seed": "AReaL seeds its servers",
    "max_tokens": "AReaL has gconfig.max_new_tokens",
    "history": "AReaL finds a group by counting rows, so an episode must be one row",
    "compaction": "AReaL finds a group by counting rows, so an episode must be one row",
    "routed_experts": "AReaL's trainers do not replay routed experts",
}


class _Workflow:
    """Runs one episode for each row of AReaL's dataset.

    `tokenizer` is a name, a folder or a transformers tokenizer. `settings` are a run's settings,
    such as `max_turns`.
    """

    def __init__(
        self, gconfig: Any, tokenizer: Any, url: str = DEFAULT_URL, **settings: Any
    ) -> None:
        self._url, self._gconfig = checked_url(url), gconfig
        self._tokenizer = load_tokenizer(tokenizer, settings.pop("model_format", None))
        self._settings = shared_rollout_runner.check_settings(settings, TRAINER_SETTINGS) | {
            "max_tokens": gconfig.max_new_tokens,
            "stop": list(gconfig.stop or ()),
        }
        self._defaults: dict[str, float] = {}

    async def arun_episode(self, engine: Any, data: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return one episode's row. In training a failure is raised, so AReaL rejects the group.

        Returning None would leave the group a row short. AReaL normalises rewards over every
        `n_samples` rows, so each later group of the batch would get a baseline from its neighbour.
        """
        context = import_from_trainer("areal.infra").workflow_context
        stats = import_from_trainer("areal.utils.stats_tracker").get(context.stat_scope())
        task = shared_rollout_runner.task_from_row(
            data.get("extra_info"), "The dataset's extra_info"
        )
        adapter = _Engine(engine, self._gconfig, self._tokenizer)
        try:
            rollout = await shared_rollout_runner.play_task(
                self._url, task, adapter, **self._settings
            )
        except EpisodeFailed:
            stats.scalar(failed=1)
            if context.get().is_eval:
                return None
            raise
        stats.scalar(failed=0, **{**rollout["rewards"], "reward": rollout["reward"]})
        return _row(rollout, await self._all_reward_defaults() | rollout["rewards"])

    async def _all_reward_defaults(self) -> dict[str, float]:
        """Return every environment's reward defaults, since all rows need the same columns."""
        if not self._defaults:
            async with AsyncClient(self._url) as client:
                envs = await client.envs()
            self._defaults = {k: v for env in envs for k, v in env["reward_defaults"].items()}
        return self._defaults


class _Engine:
    """Adapts AReaL's inference engine to the `Engine` protocol."""

    def __init__(self, engine: Any, gconfig: Any, tokenizer: Tokenizer) -> None:
        self._engine, self._gconfig, self.tokenizer = engine, gconfig, tokenizer
        self.max_model_len: int = gconfig.max_tokens

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> Generation:
        ends = sorted({*self._gconfig.stop_token_ids, *self.tokenizer.end_of_turn_ids})
        gconfig = self._gconfig.new(
            n_samples=1, max_new_tokens=sampling.max_tokens, stop_token_ids=ends
        )
        request = import_from_trainer("areal.api").ModelRequest(
            rid=session, input_ids=list(prompt_ids), gconfig=gconfig
        )
        response = await self._engine.agenerate(request)
        versions = response.output_versions
        if response.stop_reason == "abort" or not versions:
            raise EngineError("AReaL's engine aborted a reply before its end.")
        reply = Generation(
            token_ids=list(response.output_tokens),
            logprobs=list(response.output_logprobs),
            finish_reason="length" if response.stop_reason == "length" else "stop",
            version=versions[0],
            version_changes=tuple(
                (at, new) for at, new in enumerate(versions) if at and new != versions[at - 1]
            ),
        )
        return cut_at_turn_end(reply, sampling, self.tokenizer)


def _row(rollout: Rollout, rewards: Mapping[str, float]) -> dict[str, Any]:
    torch = import_from_trainer("torch")
    sequence = shared_rollout_runner.only_sequence(rollout, "AReaL")
    versions = [-1] * len(sequence["token_ids"])
    for span in sequence["policy_versions"]:
        versions[span["start"] : span["end"]] = [span["version"]] * (span["end"] - span["start"])
    columns = {
        **{key: (value, torch.float32) for key, value in rewards.items()},
        "rewards": (rollout["reward"], torch.float32),
        "input_ids": (sequence["token_ids"], torch.int32),
        "loss_mask": (sequence["loss_mask"], torch.int32),
        "logprobs": (sequence["logprobs"], torch.float32),
        "versions": (versions, torch.int32),
        "attention_mask": ([True] * len(versions), torch.bool),
    }
    return {key: torch.tensor([value], dtype=dtype) for key, (value, dtype) in columns.items()}


@functools.cache
def _workflow_class() -> type:
    """Derive from `RolloutWorkflow`, or AReaL would run the class behind its OpenAI proxy."""
    bases = (_Workflow, import_from_trainer("areal.api").RolloutWorkflow)
    return type("Workflow", bases, {"__module__": __name__, "__doc__": _Workflow.__doc__})


if TYPE_CHECKING:
    Workflow = _Workflow
else:

    def __getattr__(name: str) -> type:
        if name != "Workflow":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _workflow_class()
