"""Block shapes, task shapes, and the numbering of blocks in the hierarchy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from headrace._arrays import Array, ceil_div
from headrace._units import KIB, MIB

TASK_BYTES = 64 * MIB

_BLOCK_BYTES = 256 * KIB
_FIRST_TIME_STEPS = 4
_MOST_BLOCKS_IN_TASK = 4096


def choose_block(
    sizes: Mapping[str, int], item_bytes: int, time: str | None, given: Mapping[str, int]
) -> tuple[int, ...]:
    """About 256 KiB: square in the last two dimensions and a few steps long, or else a cube."""
    block = {dim: min(given.get(dim, 1), size) for dim, size in sizes.items()}
    others = [dim for dim in sizes if dim != time]
    if time is not None and time in sizes:
        block[time] = min(given.get(time, _FIRST_TIME_STEPS), sizes[time])
        turns = [others[-2:], [time], others[:-2]]
    else:
        turns = [others]
    for dims in turns:
        while growing := [d for d in dims[::-1] if d not in given and block[d] < sizes[d]]:
            if 1.5 * math.prod(block.values()) * item_bytes > _BLOCK_BYTES:
                break
            dim = min(growing, key=block.__getitem__)
            block[dim] = min(2 * block[dim], sizes[dim])
    # A given length stands even if the first files are shorter, since appends may be longer.
    return tuple(given[dim] if dim == time and dim in given else n for dim, n in block.items())


def choose_task(
    blocks: Sequence[int], block: Sequence[int], item_bytes: int, chunks: Sequence[int] | None
) -> list[int]:
    """A task's size in blocks. It spans the source's chunks, and then its stored order."""
    most = min(max(TASK_BYTES // (math.prod(block) * item_bytes), 1), _MOST_BLOCKS_IN_TASK)
    task = [1] * len(blocks)
    one_chunk = list(map(ceil_div, chunks or block, block))
    for goal in (one_chunk, blocks):
        for axis in reversed(range(len(blocks))):
            room = most // (math.prod(task) // task[axis])
            wanted = min(goal[axis], blocks[axis])
            task[axis] = max(
                task[axis], wanted if wanted <= room else room // task[axis] * task[axis]
            )
    return task


def bit_count(shape: Sequence[int]) -> int:
    return sum((size - 1).bit_length() for size in shape)


def interleave(points: Array, shape: Sequence[int]) -> Array:
    """Number a grid's points so that every aligned run of 2^k numbers is a compact box."""
    numbers, place = np.zeros(len(points), np.int64), 0
    for bit in range((max(shape) - 1).bit_length()):
        for axis in reversed(range(len(shape))):
            if (shape[axis] - 1) >> bit:
                numbers |= (points[:, axis] >> bit & 1) << place
                place += 1
    return numbers
