"""An on-policy GRPO step that is cheap enough to run nine trainings on a CPU."""

from collections import defaultdict
from pathlib import Path

import numpy
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from forkgym.client import Batch

TRAINED_LAYERS = 10
ROWS_AT_ONCE = 8


class Learner:
    """Trains the model's last layers with AdamW, and multiplies matrices in bfloat16."""

    def __init__(self, name: str, learning_rate: float) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        self._model.requires_grad_(False)
        self._trained = self._model.model.layers[-TRAINED_LAYERS:].float().requires_grad_(True)
        self._optimizer = torch.optim.AdamW(
            self._trained.parameters(), learning_rate, weight_decay=0, fused=True
        )

    def learn(self, batch: Batch) -> bool:
        """Take one step, and return True. Return False if no token has an advantage."""
        rows = sorted(_distinct_rows(batch).items(), key=lambda row: len(row[0]))
        if not rows:
            return False
        for start in range(0, len(rows), ROWS_AT_ONCE):
            token_ids, advantages = zip(*rows[start : start + ROWS_AT_ONCE], strict=True)
            loss = self._loss(_padded(token_ids), _padded(advantages))
            (loss / int(batch.loss_mask.sum())).backward()
        torch.nn.utils.clip_grad_norm_(self._trained.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return True

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)

    def _loss(self, token_ids: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
        used = advantages[:, 1:] != 0
        with torch.autocast("cpu", torch.bfloat16):
            hidden = self._model.model(token_ids[:, :-1], use_cache=False).last_hidden_state
            logits = self._model.lm_head(hidden[used])
        surprise = cross_entropy(logits.float(), token_ids[:, 1:][used], reduction="none")
        return (advantages[:, 1:][used] * surprise).sum()


def _distinct_rows(batch: Batch) -> dict[tuple[int, ...], numpy.ndarray]:
    """Add up the advantages of equal rows, which gives the same gradient for less work."""
    rows: dict[tuple[int, ...], numpy.ndarray] = defaultdict(float)
    for token_ids, real, advantages in zip(
        batch.token_ids, batch.attention_mask.astype(bool), batch.advantages, strict=True
    ):
        rows[tuple(token_ids[real].tolist())] += advantages[real]
    return {token_ids: advantages for token_ids, advantages in rows.items() if advantages.any()}


def _padded(rows: tuple) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
