"""Derives the seeds of rollouts and model calls from a run's seed, or draws new ones."""

import hashlib
import secrets


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a seed. Consecutive seeds would give an engine overlapping samples.

    >>> derive_seed(0, 1) == derive_seed(0, 1) != derive_seed(1, 0)
    True
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def seed_to_send(seed: int | None) -> int:
    """Return a caller's seed, or a new one in place of None or of -1, which vLLM reads as None.

    Without a seed an engine draws from its own generator, which starts in the same state in every
    replica and after every restart. The replicas would then give the same replies.
    """
    return secrets.randbits(31) if seed is None or seed == -1 else seed
