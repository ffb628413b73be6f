"""Random numbers as a hash of their purpose: the same on any machine and any NumPy."""

from __future__ import annotations

import numpy as np
import xxhash

from headrace._arrays import Array, expand_ranges


def uniform(count: int, *purpose: object) -> Array:
    """`count` numbers in [0, 1)."""
    return np.asarray((_bits(count, purpose) >> np.uint64(11)) * 2.0**-53)


def below(limit: int, count: int, *purpose: object) -> Array:
    return np.asarray(_bits(count, purpose) % np.uint64(limit)).astype(np.int64)


def _bits(count: int, purpose: tuple[object, ...]) -> Array:
    """SplitMix64."""
    seed = np.uint64(xxhash.xxh3_64_intdigest(repr(purpose).encode()))
    bits = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + seed
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def spread(count: int, strata: int, *purpose: object) -> Array:
    """A permutation in which any `strata` neighbours come from all over 0 to `count`.

    That range is cut into `strata` stretches, each is shuffled, and they take turns. With one
    stratum, every permutation is as likely as any other.
    """
    # Turned by a random amount, so that the stretches' ends move.
    turned = (np.arange(count) + int(uniform(1, *purpose, "turn")[0] * count)) % count
    stratum = turned * strata // count
    shuffled = np.lexsort((uniform(count, *purpose, "shuffle"), stratum))
    sizes = np.bincount(stratum, minlength=strata)
    own, turn = expand_ranges(np.zeros_like(sizes), sizes)
    phase = uniform(strata, *purpose, "phase")
    return np.asarray(shuffled[np.argsort((turn + phase[own]) / sizes[own], kind="stable")])
