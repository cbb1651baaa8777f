"""verl's own config, dataset, V1 worker, server client and GRPO, with Ray's parts left out."""

import asyncio
import functools
import json
from base64 import b64decode
from pathlib import Path
from types import SimpleNamespace

import httpx
import hydra
import numpy
import torch
import verl
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.config import model
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

job = json.loads(Path("job.json").read_text())
# Each case has a worker, which would load these again.
model.hf_tokenizer = functools.cache(model.hf_tokenizer)
model.hf_processor = functools.cache(model.hf_processor)


class Servers(LLMServerClient):
    """In place of the load balancer and a replica's actor."""

    async def _acquire_server(self, request_id, **_):
        return "only", SimpleNamespace(generate=SimpleNamespace(remote=self.sample))

    def _release_server(self, *_, **__):
        pass

    async def sample(self, prompt_ids, sampling_params, **_):
        self.seeds.append(sampling_params["seed"])
        routed = self.config.actor_rollout_ref.rollout.enable_rollout_routing_replay
        params = sampling_params | {"max_new_tokens": sampling_params["max_tokens"]}
        body = {"input_ids": prompt_ids, "sampling_params": params, "return_routed_experts": routed}
        meta = (await self.http.post(job["sglang"], json=body)).json()["meta_info"]
        experts = numpy.frombuffer(b64decode(meta.get("routed_experts", "")), "<i4")
        return TokenOutput(
            token_ids=[entry[1] for entry in meta["output_token_logprobs"]],
            log_probs=[entry[0] for entry in meta["output_token_logprobs"]],
            routed_experts=experts.reshape(-1, *job["routes"]) if routed else None,
            stop_reason="completed",
            extra_fields={"global_steps": 3 + prompt_ids.count(2) // 4},  # A turn adds two.
        )


class Queue:
    """In place of the TransferQueue."""

    def __init__(self):
        self.status, self.rows = {}, {}

    def init(self):
        pass

    async def async_kv_put(self, key, tag, **_):
        self.status[key] = tag["status"]

    async def async_kv_batch_put(self, keys, fields, tags, **_):
        names = {"input_ids", "response_mask", "rollout_log_probs", "rm_scores", "routed_experts"}
        for at, key in enumerate(keys):
            row = {name: fields[name][at].tolist() for name in names & set(fields.keys())}
            extra = tensordict_utils.get(fields, "extra_fields")[at]
            self.rows[key] = row | tags[at] | {"info": dict(extra["reward_extra_info"])}


def configured(overrides):
    folder = Path(verl.__file__).parent / "trainer/config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    validate_config(config, need_reference_policy(config), need_critic(config))
    return config


def described(config):
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    return {
        "batches": [config.data.train_batch_size, config.data.val_batch_size, rollout.n],
        "lengths": [rollout.prompt_length, rollout.response_length, rollout.max_model_len],
        "fits": actor.ppo_max_token_len_per_gpu * actor.engine.ulysses_sequence_parallel_size,
        "filtered": config.data.filter_overlong_prompts,
        "env": dict(config.ray_kwargs.ray_init.runtime_env.env_vars),
    }


def add_advantages(rows, config):
    def padded(name):
        columns = [torch.tensor(row[name]) for row in rows.values()]
        return torch.nn.utils.rnn.pad_sequence(columns, batch_first=True)

    data = verl.DataProto.from_dict(
        {"token_level_rewards": padded("rm_scores"), "response_mask": padded("response_mask")},
        {"uid": numpy.array([key.split("_")[0] for key in rows], dtype=object)},
    )
    algorithm = config.algorithm
    data = compute_advantage_for_multi_trajectories(
        data,
        list(rows),
        algorithm.adv_estimator,
        norm_adv_by_std_in_grpo=algorithm.norm_adv_by_std_in_grpo,
    )
    for row, advantages in zip(rows.values(), data.batch["advantages"], strict=True):
        row["advantages"] = advantages[: row["response_len"]].tolist()


async def played(name, case):
    config = OmegaConf.merge(configs["appworld_grpo.sh"], OmegaConf.from_dotlist(case["overrides"]))
    queue = agent_loop_tq.tq = Queue()
    servers = Servers(config)
    servers.seeds = seeds[name] = []
    worker = agent_loop_tq.AgentLoopWorkerTQ.__ray_actor_class__(config, servers)
    dataset = RLHFDataset(config.data.train_files, worker.tokenizer, config.data)
    rows = [dataset[at] for at in range(len(dataset))]
    if "tasks" in case:
        rows = [rows[0] | {"extra_info": task} for task in case["tasks"]]
    if not rows:
        return {"status": {}}
    uids = numpy.array([f"g{at}" for at in range(len(rows))], dtype=object)
    batch = tensordict_utils.get_tensordict(collate_fn(rows) | {"uid": uids})
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", 9)
    async with httpx.AsyncClient(trust_env=False, timeout=120) as servers.http:
        await worker.generate_sequences(batch)
        await asyncio.gather(*worker.background_tasks)
    if queue.rows:
        add_advantages(queue.rows, config)
    return {"status": queue.status, "rows": queue.rows}


configs = {name: configured(overrides) for name, overrides in job["scripts"].items()}
seeds = {}
report = {name: described(config) for name, config in configs.items()} | {"seeds": seeds}
report |= {name: asyncio.run(played(name, case)) for name, case in job["cases"].items()}
Path("report.json").write_text(json.dumps(report))
