"""Real GRPOTrainer steps on tiny vision models. report.json gets the logprobs at each stage."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from datasets import Dataset, load_dataset
from PIL import ImageOps
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from forkgym import GymError
from forkgym.images.decoding import open_image
from forkgym.trainers.trl import enable_images, episode_reward, make_rollout_func

job = json.loads(Path("job.json").read_text())
families = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "images/families.py")))
COMMON = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
COMMON |= {"max_steps": 1, "learning_rate": 0.01}


def loaded(kind):
    processor = families.save_processor(Path("processor"), kind)
    processor.chat_template = processor.tokenizer.chat_template
    processor.tokenizer.pad_token = "<|im_end|>"
    return transformers.AutoModelForImageTextToText.from_pretrained(kind), processor


class Watched(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, ids, mask, keep, **options):
        result = super()._get_per_token_logps_and_entropies(model, ids, mask, keep, **options)
        for row, attended, logprobs in zip(ids, mask.bool(), result[0], strict=True):
            own = logprobs[attended[-keep:]].tolist()
            self.passes.append((row[attended].tolist(), own, torch.is_grad_enabled()))
        return result

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        for at, row in enumerate(inputs):
            prompt, rest = (batch[f"{p}_mask"][at].bool() for p in ("prompt", "completion"))
            ids = batch["prompt_ids"][at][prompt].tolist()
            places = (batch["tool_mask"][at][rest].nonzero()[:, 0] + len(ids)).tolist()
            ids += batch["completion_ids"][at][rest].tolist()
            self.rows.append((ids, places, row["episode"]))
        batch["advantages"] = torch.arange(len(inputs)) - 1.5  # A random model earns nothing.
        return batch


def record_sampling(model):
    """Return the logprob that the model gave each token when it sampled it, by its context."""
    generate, sampled = model.generate, {}

    def recording(input_ids, attention_mask, generation_config, **inputs):
        generation_config.update(output_logits=True, return_dict_in_generate=True)
        inputs |= {"attention_mask": attention_mask, "generation_config": generation_config}
        made = generate(input_ids=input_ids, **inputs)
        for row, whole in enumerate(made.sequences):
            context = input_ids[row][attention_mask[row].bool()].tolist()
            for logits, token in zip(made.logits, whole[input_ids.size(1) :], strict=True):
                context.append(int(token))
                sampled.setdefault(tuple(context), []).append(logits[row].log_softmax(-1)[token])
        return made.sequences

    model.generate = recording
    return sampled


def record_encoder(model):
    """Return a list that notes each call of the vision encoder, and each gradient that it gets."""
    calls, names = [], ("visual", "vision_tower", "vision_model")
    encoder = next(part for name, part in model.named_modules() if name.endswith(names))
    encoder.register_forward_hook(lambda *_: calls.append("forward"))
    next(encoder.parameters()).register_hook(lambda _: calls.append("backward"))
    return calls


def pretend_vllm(trainer, processor, width):
    """A stand-in for TRL's colocated vLLM, which expands each marker to `width` tokens."""
    pad = processor.image_token_id

    def generate(prompts, images, num_generations):
        assert [p.count(pad) for p in prompts] == [len(row or ()) for row in images]
        assert vllm.generation_kwargs["logit_bias"][pad] == -100
        echoed = [
            [t for token in p for t in [token] * (width if token == pad else 1)] for p in prompts
        ]
        return echoed, [[20, 21]] * len(prompts), [[[-0.5], [-0.25]]] * len(prompts), None, None

    vllm = SimpleNamespace(generate=generate, sync_weights=lambda: None, return_sampling_mask=False)
    vllm.mode, vllm.generation_kwargs, vllm.max_completion_length = "colocate", {}, 512
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, vllm, -1


def described(kind, trainer, sampled, row):
    ids, places, episode = row
    parts = [p for m in episode["messages"] if isinstance(m["content"], list) for p in m["content"]]
    images = [open_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
    if not places:
        return {"images": 0, "failed": bool(episode["failure"]), "tokens": []}
    passes = [(own, grad) for seen, own, grad in trainer.passes if seen == ids]
    other = [ImageOps.invert(image) for image in images]
    return {
        "images": len(images),
        "failed": False,
        "tokens": [trainer.processing_class.tokenizer.decode(ids[at]) for at in places],
        "sampled": [[*map(float, sampled.get(tuple(ids[: at + 1]), ()))] for at in places],
        "loss": [[own[at - len(ids)] for at in places] for own, grad in passes if grad],
        "reference": [[own[at - len(ids)] for at in places] for own, grad in passes if not grad],
        "stock": families.recomputed_logprobs(kind, ids, images, places),
        "other": families.recomputed_logprobs(kind, ids, other, places),
    }


def train(case):
    model, processor = loaded(kind := case["kind"])
    config = COMMON | {"num_generations": 2, "per_device_train_batch_size": 2}
    config |= {"gradient_accumulation_steps": len(case["prompts"]), "shuffle_dataset": False}
    trainer = Watched(
        model,
        processing_class=processor,
        reward_funcs=episode_reward,
        rollout_func=make_rollout_func(job["url"], max_tokens=2),
        train_dataset=Dataset.from_dict({"prompt": case["prompts"]}),
        args=GRPOConfig("out", **config | case.get("config", {})),
    )
    trainer.passes, trainer.rows, sampled = [], [], record_sampling(model)
    encoder_calls = record_encoder(model)
    if width := case.get("vllm"):
        pretend_vllm(trainer, processor, width)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    try:
        if not case.get("forgets"):
            enable_images(trainer)
        trainer.train()
    except GymError as error:
        return {"error": str(error)}
    moved = [name for name, now in model.named_parameters() if not torch.equal(before[name], now)]
    return {
        "rows": [described(kind, trainer, sampled, row) for row in trainer.rows],
        "moved": moved,
        "encoder_calls": encoder_calls,
    }


def train_on_export(form, file):
    """Take a step on an exported file, and return the number of images in each row's pixels."""
    model, processor = loaded("gemma3")
    rows = load_dataset(Path(file).suffix[1:].rstrip("l"), data_files=file, split="train")
    kind, config = (DPOTrainer, DPOConfig) if form == "dpo" else (SFTTrainer, SFTConfig)
    args = config("out", **COMMON, max_length=None)
    trainer = kind(model, args=args, train_dataset=rows, processing_class=processor)
    assert trainer.train().training_loss > 0
    return [len(trainer.data_collator([row]).get("pixel_values", ())) for row in rows]


for kind in {case["kind"] for case in job["cases"].values()}:
    families.save_model(Path(kind), kind)  # Once training has begun, only the first rank saves.
report = {name: train(case) for name, case in job["cases"].items()}
report |= {form: train_on_export(form, file) for form, file in job["exports"].items()}
Path("report.json").write_text(json.dumps(report))
