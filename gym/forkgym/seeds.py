"""Derives the seeds of rollouts and model calls from a run's seed."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a seed. Consecutive seeds would give an engine overlapping samples.

    >>> derive_seed(0, 1) == derive_seed(0, 1) != derive_seed(1, 0)
    True
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1
