"""Keeps a server from sampling the tokens that a trainer would take for an image.

Such a reply fails its rollout, so a policy that could sample one could escape a zero. The ban holds
for prompts of text too, because a later turn or another row of the batch may have an image.
"""

from __future__ import annotations

from forkgym.engines.protocol import Sampling
from forkgym.tokens.tokenizer import Tokenizer, vision_of


def placeholder_ban(tokenizer: Tokenizer, sampling: Sampling) -> dict[str, dict[str, float]]:
    """Return the sampling parameters to add, which vLLM and SGLang read alike."""
    reserved = vision_of(tokenizer).reserved_ids
    # A teacher only scores its prompt, and its vocabulary may lack these tokens.
    if not reserved or (sampling.prompt_logprobs and sampling.max_tokens == 1):
        return {}
    return {"logit_bias": {str(token): -100.0 for token in reserved}}
