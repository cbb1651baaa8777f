"""verl's dataset and V1 worker on a tiny Qwen3-VL, which samples in place of verl's vLLM."""

import asyncio
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
import transformers
from omegaconf import OmegaConf
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput

here = Path(__file__).parent
families = SimpleNamespace(**runpy.run_path(str(here.parents[1] / "images/families.py")))
folder = families.save_model(Path("model").absolute(), "qwen3_vl")
text = SimpleNamespace(**runpy.run_path(str(here / "with_verl.py")))
model = transformers.AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)
# Qwen's processor for videos needs torchvision, so the processor is built without one.
processor = families.save_processor(Path("processor"), "qwen3_vl")
type(processor).__name__ = "Qwen3VLProcessor"
processor.chat_template = processor.tokenizer.chat_template
transformers.AutoProcessor.from_pretrained = lambda *_, **__: processor
families.recomputed_logprobs.__globals__["_stock"] = lambda _: (model, processor.image_processor)


class Servers(text.Servers):
    async def sample(self, prompt_ids, sampling_params, image_data=None, **_):
        """Reply with two fixed tokens, unless the placeholder is allowed or is forced."""
        pad = processor.image_token_id
        forced = self.stray or pad not in sampling_params.get("logit_bias", ())
        reply = [pad if forced else 20, processor.tokenizer.eos_token_id]
        places = range(len(prompt_ids), len(prompt_ids) + 2)
        logprobs = [-1.0, -1.0]
        if image_data and not forced:
            logprobs = families.recomputed_logprobs(folder, prompt_ids + reply, image_data, places)
        return TokenOutput(token_ids=reply, log_probs=logprobs, stop_reason="completed")


class Queue(text.Queue):
    async def async_kv_batch_put(self, keys, fields, tags, **_):
        """Compute the logprobs from the fields that verl's actor reads, and with other pixels."""
        ids, mask = fields["input_ids"][0], fields["response_mask"][0].bool()
        given = tensordict_utils.get(fields, "multi_modal_inputs")[0]
        if "image_grid_thw" not in given:
            self.rows[keys[0]] = {"images": 0}
            return
        inputs = {"image_grid_thw": given["image_grid_thw"], "input_ids": ids[None]}
        inputs["position_ids"] = fields["position_ids"][0][:, None]
        row = {"images": len(given["image_grid_thw"])}
        row["sampled"] = fields["rollout_log_probs"][0][mask].tolist()
        for name, sign in (("trained", 1), ("other", -1)):
            logits = model(**inputs, pixel_values=sign * given["pixel_values"]).logits[0, :-1]
            logprobs = logits.log_softmax(-1).gather(-1, ids[1:, None])[-len(mask) :, 0]
            row[name] = logprobs[mask].tolist()
        self.rows[keys[0]] = row


async def played(case):
    overrides = OmegaConf.from_dotlist(case["overrides"])
    config = OmegaConf.merge(text.configs["appworld_grpo.sh"], overrides)
    queue = agent_loop_tq.tq = Queue()
    servers = Servers(config)
    servers.stray = case.get("stray")
    worker = agent_loop_tq.AgentLoopWorkerTQ.__ray_actor_class__(config, servers)
    dataset = RLHFDataset(config.data.train_files, worker.tokenizer, config.data, worker.processor)
    rows = collate_fn([dataset[0], dataset[1]]) | {"uid": numpy.array(["g0", "g1"], dtype=object)}
    batch = tensordict_utils.get_tensordict(rows)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", 9)
    await worker.generate_sequences(batch)
    await asyncio.gather(*worker.background_tasks)
    content = dataset[0]["raw_prompt"][0]["content"]
    parts = ["text"] if isinstance(content, str) else [part["type"] for part in content]
    return {"status": queue.status, "rows": queue.rows, "prompt": parts}


with torch.no_grad():
    report = {name: asyncio.run(played(case)) for name, case in text.job["image_cases"].items()}
Path("report.json").write_text(json.dumps(report))
