"""Provides an agent loop for verl's V1 trainer, which samples through verl's server manager."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.client import images, routed_experts
from forkgym.client.rest_calls import DEFAULT_URL
from forkgym.endings import StopReason
from forkgym.engines.protocol import EngineError, Generation, Sampling
from forkgym.errors import BadRequest
from forkgym.images.decoding import open_image
from forkgym.records import Rollout, TokenSequence
from forkgym.seeds import derive_seed
from forkgym.tokens.tokenizer import Tokenizer, vision_of
from forkgym.tokens.vision.qwen_vl import QwenVl
from forkgym.trainers import shared_rollout_runner
from forkgym.trainers.from_trainer_types import cut_at_turn_end, load_tokenizer, routed_experts_from
from forkgym.trainers.shared_rollout_runner import EpisodeFailed, import_from_trainer

__all__ = ["AgentLoop"]

SAMPLING = ("temperature", "top_p", "top_k")
# The trainer controls these settings. Each value is the reason given to a user who sets one here.
TRAINER_SETTINGS = {
    **{name: f"verl has actor_rollout_ref.rollout.{name}" for name in (*SAMPLING, "seed")},
    "max_prompt_tokens": "verl has data.max_prompt_length",
    "max_response_tokens": "verl has data.max_response_length",
    "chat_template_kwargs": "verl has data.apply_chat_template_kwargs",
    "routed_experts": "verl has actor_rollout_ref.rollout.enable_rollout_routing_replay",
}

# verl starts a prompt's episodes together in one worker, each with a separate `AgentLoop`.
_groups: dict[str, list[asyncio.Task[Rollout]]] = {}


class AgentLoop:
    """Runs one episode. verl creates it from an entry in its `agent_loop_config_path`.

    It does not derive from `AgentLoopBase`, which would build unused tokenizer state every time.
    """

    def __init__(
        self,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        url: str = DEFAULT_URL,
        settings: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        config = trainer_config.config
        if not config.trainer.use_v1:
            raise BadRequest(
                "Set trainer.use_v1=True: verl's older trainer cannot leave a failed episode out."
            )
        for name in others.keys() & {*shared_rollout_runner.SETTINGS, "model_format"}:
            raise BadRequest(f"Move {name} under `settings:` in the agent loop's config.")
        rollout_config = config.actor_rollout_ref.rollout
        self._url = url
        self._fixed_seed = rollout_config.seed if rollout_config.get("full_determinism") else None
        given = dict(_as_dict(settings))
        model_format, processor = given.pop("model_format", None), others.get("processor")
        if obstacle := _obstacle_to_images(config, processor):
            tokenizer = load_tokenizer(tokenizer, model_format)
        else:
            tokenizer = load_tokenizer(processor, model_format, _model_type(processor))
        self._engine = _Engine(server_manager, tokenizer, rollout_config, obstacle)
        self._settings = shared_rollout_runner.check_settings(given, TRAINER_SETTINGS) | {
            "max_prompt_tokens": rollout_config.prompt_length,
            "max_response_tokens": rollout_config.response_length,
            "chat_template_kwargs": _as_dict(config.data.get("apply_chat_template_kwargs")),
            "routed_experts": rollout_config.enable_rollout_routing_replay,
        }

    async def run(self, sampling_params: Mapping[str, Any], **row: Any) -> list[Any]:
        """Return an `AgentLoopOutput` for each sequence, and none for a failed episode."""
        task = shared_rollout_runner.task_from_row(
            row.get("extra_info"), "The dataset's extra_info"
        )
        settings = self._settings | {name: sampling_params[name] for name in SAMPLING}
        if self._fixed_seed is not None:
            step, member = int(row["global_steps"]), int(row["session_id"])
            settings["seed"] = derive_seed(self._fixed_seed, task.model_dump_json(), step, member)
        episode = asyncio.create_task(
            shared_rollout_runner.play_task(self._url, task, self._engine, **settings)
        )
        group = _groups.setdefault(row["uid"], [])
        group.append(episode)
        try:
            await asyncio.wait([episode])
            await asyncio.wait(group)
        finally:
            episode.cancel()
            _groups.pop(row["uid"], None)
        scored = sum(not (member.cancelled() or member.exception()) for member in group)
        # With no row at all, only an error tells verl that the group needs replacing.
        if scored and isinstance(episode.exception(), EpisodeFailed):
            return []
        rollout = episode.result()
        # verl gives a group of one the baseline 0, which would reinforce any positive reward.
        trained = scored > 1 or len(group) == 1
        steps = self._engine.steps[rollout["id"]] or {int(row["global_steps"])}
        return [_output(rollout, sequence, steps, trained) for sequence in rollout["sequences"]]


class _Engine:
    """Adapts verl's server manager to the `Engine` protocol."""

    def __init__(
        self, servers: Any, tokenizer: Tokenizer, rollout_config: Any, image_advice: str | None
    ) -> None:
        self._servers, self.tokenizer = servers, tokenizer
        self.accepts_images, self.image_advice = not image_advice, image_advice
        self._vllm = rollout_config.name == "vllm"
        self.max_model_len: int = rollout_config.prompt_length + rollout_config.response_length
        if served := rollout_config.max_model_len:  # verl keeps one token back from SGLang.
            self.max_model_len = min(self.max_model_len, served if self._vllm else served - 1)
        self.steps: dict[str, set[int]] = defaultdict(set)
        """For each episode, this holds the training steps of the weights that sampled it."""

    async def generate(
        self, prompt_ids: Sequence[int], sampling: Sampling, *, session: str
    ) -> Generation:
        params = {name: getattr(sampling, name) for name in (*SAMPLING, "max_tokens")}
        params |= {"repetition_penalty": 1.0, "logprobs": True}
        params["stop_token_ids"] = sorted(self.tokenizer.end_of_turn_ids)
        if sampling.stop and self._vllm:  # verl starts other engines without a tokenizer.
            params["stop"] = list(sampling.stop)
        if self._vllm:  # With full_determinism, verl would give a replica's calls all one seed.
            params["seed"] = sampling.seed
        shown = {}
        if sampling.images:  # verl collapses each image's tokens again before it calls vLLM.
            shown["image_data"] = [open_image(image.url) for image in sampling.images]
        if reserved := vision_of(self.tokenizer).reserved_ids:
            params["logit_bias"] = dict.fromkeys(reserved, -100.0)
        output = await self._servers.generate(
            session, prompt_ids=list(prompt_ids), sampling_params=params, **shown
        )
        if output.stop_reason in ("aborted", "abort"):
            raise EngineError("verl's server aborted a reply before its end.")
        steps = (output.extra_fields.get(f"{end}_global_steps") for end in ("min", "max"))
        self.steps[session].update(step for step in steps if step is not None)
        reply = Generation(
            token_ids=list(output.token_ids),
            logprobs=list(output.log_probs or ()),
            finish_reason="length" if len(output.token_ids) >= sampling.max_tokens else "stop",
            routes=routed_experts_from(output.routed_experts, sampling),
        )
        return cut_at_turn_end(reply, sampling, self.tokenizer)


def _model_type(processor: Any) -> str | None:
    return getattr(getattr(processor, "config", None), "model_type", None)


def _obstacle_to_images(config: Any, processor: Any) -> str | None:
    """Return what to change before verl can train on images exactly, or None if it can."""
    if _model_type(processor) not in QwenVl.model_types:
        return (
            f"Use a model of one of these types: {', '.join(QwenVl.model_types)}. If it is one, "
            "look for verl's warning 'Failed to create processor'."
        )
    if config.actor_rollout_ref.rollout.name != "vllm":
        return "Set actor_rollout_ref.rollout.name=vllm."
    if config.data.get("mm_processor_kwargs"):
        return "Remove data.mm_processor_kwargs, and save the model's processor with them."
    return None


def _output(rollout: Rollout, sequence: TokenSequence, steps: set[int], trained: bool) -> Any:
    start = shared_rollout_runner.prompt_length(sequence)
    mask = sequence["loss_mask"][start:]
    cut_short = rollout["stop_reason"] != StopReason.DONE
    return import_from_trainer("verl.experimental.agent_loop").AgentLoopOutput(
        prompt_ids=sequence["token_ids"][:start],
        response_ids=sequence["token_ids"][start:],
        response_mask=mask if trained else [0] * len(mask),
        response_logprobs=sequence["logprobs"][start:],
        routed_experts=(
            routed_experts(sequence).astype("int16") if sequence["routed_experts"] else None
        ),
        multi_modal_data={"images": images(sequence)} if sequence.get("images") else None,
        reward_score=rollout["reward"],
        num_turns=len(rollout["messages"]),
        metrics={
            "generate_sequences": rollout["timings"]["model"],
            "tool_calls": rollout["timings"]["environment"],
        },
        extra_fields={
            "reward_extra_info": rollout["rewards"] | {"cut_short": float(cut_short)},
            "min_global_steps": min(steps),
            "max_global_steps": max(steps),
        },
    )


def _as_dict(config: Any) -> dict[str, Any]:
    omega = import_from_trainer("omegaconf").OmegaConf
    if omega.is_config(config):
        config = omega.to_container(config, resolve=True)
    return dict(config or {})
