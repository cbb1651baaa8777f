"""Converts a trainer's tokenizer, replies and routed experts into forkgym's types."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from forkgym.engines.join_partial_generations import cut
from forkgym.engines.protocol import ExpertRoutes, Generation, Sampling
from forkgym.formats.incremental_detokenizer import stop_length
from forkgym.formats.registry import FormatChoice
from forkgym.tokens.routed_experts import RoutesError
from forkgym.tokens.tokenizer import Tokenizer, vision_of
from forkgym.trainers.shared_rollout_runner import import_from_trainer

__all__: list[str] = []


@functools.cache
def load_tokenizer(
    source: Any, model_format: FormatChoice | None = None, model_type: str | None = None
) -> Tokenizer:
    """Load from a name, a folder, or a transformers tokenizer with its current chat template.

    To encode images too, give a processor as `source`, and its model's `model_type`. Without
    images, their placeholders are ordinary tokens, so sampling one does not fail a rollout.
    """
    if isinstance(source, str | os.PathLike):
        tokenizer = Tokenizer.load(source, model_format=model_format)
        vision_of(tokenizer).reserved_ids = frozenset()
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        if model_type:
            Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
        tokenizer = Tokenizer.load(folder, model_format=model_format)
    with contextlib.suppress(OSError):  # Engines also stop at the ids that this file lists.
        stored = import_from_trainer("transformers").GenerationConfig.from_pretrained(
            (source.tokenizer if model_type else source).name_or_path
        )
        ends = stored.eos_token_id
        tokenizer.end_of_turn_ids |= set(ends if isinstance(ends, list) else [ends]) - {None}
    return tokenizer


def cut_at_turn_end(reply: Generation, sampling: Sampling, tokenizer: Tokenizer) -> Generation:
    """Cut `reply` at its first end of turn or stop string, since not every engine stops there."""
    token_ids, ends = reply.token_ids, tokenizer.end_of_turn_ids
    if len(token_ids) != len(reply.logprobs):
        return reply  # Cutting could hide this mismatch, which the transcript must refuse.
    end = next((n for n, token in enumerate(token_ids, 1) if token in ends), None)
    end = stop_length(tokenizer, token_ids[:end], sampling.stop) or end
    return cut(reply, end) if end else reply


def routed_experts_from(experts: Any, sampling: Sampling, first: int = 0) -> ExpertRoutes | None:
    """Take the requested rows from an array `[rows, layers, top_k]` that starts at `first`."""
    if experts is None or sampling.routes_from is None:
        return None
    import numpy

    start = max(first, sampling.routes_from)
    rows = numpy.asarray(experts)[start - first :]
    if rows.ndim != 3 or not rows.size or rows.min() < 0 or rows.max() >= 2**16:
        raise RoutesError(
            f"The engine's routed experts from position {start} on, of shape {rows.shape}, are "
            "not expert ids by token and layer. Check that it captures them for this model."
        )
    count, layers, top_k = rows.shape
    data = rows.astype("<u2").tobytes()
    return ExpertRoutes(start=start, shape=(count, layers, top_k), dtype="uint16", data=data)
