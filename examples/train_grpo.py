"""Train with GRPO on a service's stream, while the service samples the next batch.

OMP_NUM_THREADS=1 gym serve reasoning_gym --config examples/sums.yaml
python examples/train_grpo.py reasoning_gym
"""

import csv
import shutil
import statistics
import time
from pathlib import Path

import torch
import typer
from served_model import served_model
from transformers import AutoModelForCausalLM, PreTrainedModel, logging

from forkgym.client import Batch, Client, Evaluation, mask_logprob_errors

MAX_RATIO = MAX_ERROR = 2.0
COLUMNS = ("step", "seconds", "reward", "logprob_error", "masked", "held_out", "low", "high")


def learn(model: PreTrainedModel, batch: Batch, rows_at_once: int) -> list[float]:
    """Add the batch's gradient to the model's, and return each sequence's logprob error."""
    errors = []
    for start in range(0, len(batch.token_ids), rows_at_once):
        rows = slice(start, start + rows_at_once)
        first = int(batch.loss_mask[rows].any(0).argmax())  # Earlier tokens need no logits.
        ids = torch.as_tensor(batch.token_ids[rows], device=model.device)
        sampled, advantages, trained, forced = (
            torch.as_tensor(array[rows, first:], device=model.device)
            for array in (batch.logprobs, batch.advantages, batch.loss_mask, batch.constrained)
        )
        # Padding is on the right, where no real token attends to it.
        logits = model(ids[:, :-1], logits_to_keep=ids.shape[1] - first).logits
        logprobs = logits.float().log_softmax(-1).gather(-1, ids[:, first:, None])[..., 0]
        mask, error = mask_logprob_errors(sampled, logprobs, trained, MAX_ERROR, constrained=forced)
        # The samples may be one step old, which a truncated importance ratio corrects for.
        ratio = (logprobs.detach() - sampled).exp().clamp(max=MAX_RATIO).masked_fill(forced, 1)
        loss = -(ratio * advantages * logprobs)[mask].sum() / int(batch.loss_mask.sum())
        loss.backward()
        errors += error.tolist()
    return errors


def held_out(evaluation: Evaluation | None) -> dict[str, float]:
    """Return the share of held-out tasks solved, and Wilson's 95% interval around it."""
    if not (evaluation and evaluation["summaries"]):
        return {}
    (summary,) = evaluation["summaries"]
    share = summary["rewards"]["reward/success"]
    pull = 1.96**2 / (summary["rollouts"] - summary["failed"])
    half = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    low, high = ((share + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return {"held_out": share, "low": abs(low), "high": high}


def main(
    env: str,
    url: str = "http://127.0.0.1:8000",
    model_name: str = typer.Option("", "--model", help="By default, train the service's model."),
    steps: int = 16,
    groups: int = 4,
    group_size: int = 8,
    learning_rate: float = 1e-5,
    rows_at_once: int = 16,
    eval_split: str = "test",
    eval_every: int = 8,
    out: Path = Path("grpo"),
) -> None:
    logging.disable_progress_bar()
    began, gym = time.monotonic(), Client(url)
    model = AutoModelForCausalLM.from_pretrained(
        model_name or served_model(url), dtype=torch.float32
    )
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0, fused=True)
    # The service evaluates versions that are multiples of eval_every, so step 0 gets such a one.
    start = (gym.policy_version() // eval_every + 1) * eval_every

    def publish(step: int) -> None:
        model.save_pretrained(folder := out / f"version-{start + step}")
        gym.update_weights(start + step, folder)
        shutil.rmtree(out / f"version-{start + step - 1}", ignore_errors=True)

    def write_curve(evaluations: dict[int, Evaluation]) -> None:
        with (out / "curve.csv").open("w") as file:
            (curve := csv.DictWriter(file, COLUMNS, lineterminator="\n")).writeheader()
            for step, row in enumerate(rows):
                values = {"step": step, **row, **held_out(evaluations.get(start + step))}
                curve.writerow({name: round(value, 3) for name, value in values.items()})

    publish(0)  # The service may hold other weights, so give it this model first.
    rows: list[dict[str, float]] = [{"seconds": round(time.monotonic() - began)}]
    run = gym.start_run(
        env,
        epochs=0,
        shuffle=True,
        max_groups=steps * groups,
        group_size=group_size,
        groups_per_version=groups,
        max_staleness=1,
        temperature=1.0,
        eval_every=eval_every,
        eval_split=eval_split,
    )
    for step, batch in enumerate(run.batches(consumer="trainer"), 1):
        errors = learn(model, batch, rows_at_once)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        publish(step)
        run.ack("trainer", batch.seq)
        rows.append(row := {"seconds": round(time.monotonic() - began)})
        if errors:  # A batch has no rows if all its rollouts failed.
            row["reward"] = float(batch.rewards.mean())
            row["logprob_error"] = statistics.median(errors)
            row["masked"] = sum(not error <= MAX_ERROR for error in errors)
        print(f"step {step},", ", ".join(f"{name} {value:.4g}" for name, value in row.items()))
        write_curve(run.evaluations())
    write_curve(evaluations := run.evaluations(wait=True))
    for version, evaluation in evaluations.items():
        print(f"step {version - start},", evaluation["error"] or held_out(evaluation))


if __name__ == "__main__":
    typer.run(main)
