"""Random numbers as a hash of their purpose: the same on any machine and any NumPy."""

from __future__ import annotations

import numpy as np
import xxhash

from headrace._arrays import Array


def uniform(count: int, *purpose: object) -> Array:
    """`count` numbers in [0, 1), by SplitMix64."""
    seed = np.uint64(xxhash.xxh3_64_intdigest(repr(purpose).encode()))
    bits = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + seed
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


def permutation(count: int, *purpose: object) -> Array:
    return np.argsort(uniform(count, *purpose), kind="stable")
