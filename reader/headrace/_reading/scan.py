"""Run a function over parts of blocks, or over whole windows, on the decoding threads.

The arrays that it is given are reused once it returns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from headrace._arrays import Array, offsets, weighted_slices
from headrace._errors import QueryError
from headrace._format.manifest import Variable
from headrace._reading.grid import Grid
from headrace._reading.group import Group, Pieces, window_pieces
from headrace._reading.overlaps import Lookup, Overlaps
from headrace._reading.pipeline import Claim, Limits, Pipeline
from headrace._storage.process import core_count
from headrace._units import GIB, MIB, format_bytes

MOST_THREADS = 8
LARGEST_WINDOW = 4 * GIB

_MEMORY = 384 * MIB
_GROUP_BYTES = 128 * MIB
_GROUP_REGIONS = 1 << 16
_TASK_BYTES = 4 * MIB


def window_bytes(grid: Grid, variables: Iterable[Variable]) -> int:
    """The size of one assembled window. Refuses one that is too large to assemble."""
    size = sum(
        math.prod(grid.window_shape(variable.dims)) * np.dtype(variable.dtype).itemsize
        for variable in variables
    )
    if size > LARGEST_WINDOW:
        raise QueryError(
            f"One window holds {format_bytes(size)}, and at most {format_bytes(LARGEST_WINDOW)} "
            "can be assembled. Name more dimensions in `window`, or make it smaller."
        )
    return size


def scan_pairs(
    found: Overlaps,
    lows: Array,
    highs: Array,
    visit: Callable[[int, Array], None],
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Call `visit(pair, values)` with the box of cells `lows[pair]:highs[pair]` of each block."""
    if not len(found):
        return
    nodes = found.nodes
    by_address = np.lexsort((nodes["offset"], nodes["key"]))
    pairs = np.argsort(np.argsort(by_address)[found.at], kind="stable")
    uses = np.bincount(found.at, minlength=len(nodes))[by_address]
    sizes = found.node_volumes[by_address] * np.dtype(found.variable.dtype).itemsize
    weights = np.maximum(sizes, uses * (_GROUP_BYTES // _GROUP_REGIONS))
    bounds = offsets(uses)

    def groups() -> Iterator[Group[Array]]:
        for blocks in weighted_slices(weights, _GROUP_BYTES):
            chosen = pairs[bounds[blocks.start] : bounds[blocks.stop]]
            alone = replace(found.pairs(chosen), owner=np.arange(len(chosen)))
            yield Group(len(chosen), [Pieces(alone, lows[chosen], highs[chosen])], chosen)

    def one(group: Group[Array], region: int) -> None:
        group.pieces[0].visit(region, partial(visit, int(group.label[region])))

    _run(found.lookup, groups(), one, int(sizes.sum()) // len(found), len(found), advance)


def scan_windows(
    lookup: Lookup,
    variables: Sequence[Variable],
    points: Array,
    visit: Callable[[int, dict[str, Array]], None],
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    """Call `visit(number, {variable: window})` for each of some windows."""
    size = window_bytes(lookup.grid, variables)
    blocks = sum(math.prod(v.block) * np.dtype(v.dtype).itemsize for v in variables)
    step = min(max(_GROUP_BYTES // max(size, blocks), 1), _GROUP_REGIONS)

    def groups() -> Iterator[Group[int]]:
        for first in range(0, len(points), step):
            some = points[first : first + step]
            yield Group(len(some), [window_pieces(lookup, v, some) for v in variables], first)

    def one(group: Group[int], region: int) -> None:
        windows = {}
        for variable, pieces in zip(variables, group.pieces, strict=True):
            out = lookup.spares.take(
                lookup.grid.window_shape(variable.dims), np.dtype(variable.dtype)
            )
            pieces.paste(region, out)
            windows[variable.name] = out
        visit(group.label + region, windows)
        for out in windows.values():
            lookup.spares.put(out)

    if len(points):
        _run(lookup, groups(), one, size, len(points), advance)


def _run(
    lookup: Lookup,
    groups: Iterator[Group[Any]],
    one: Callable[[Group[Any], int], None],
    region_bytes: int,
    regions: int,
    advance: Callable[[int], None],
) -> None:
    def work(claim: Claim) -> int:
        for group, some in claim:
            for region in some.tolist():
                one(group, region)
        return sum(len(some) for _, some in claim)

    each = min(max(_TASK_BYTES // max(region_bytes, 1), 1), 256)
    fitting = max(_MEMORY // max(region_bytes, 1), 1)
    threads = min(core_count(), MOST_THREADS, -(-regions // each), fitting)
    limits = Limits(each, threads, results_ahead=4 * threads, memory=_MEMORY)
    with closing(Pipeline([lookup.fetcher], groups, work, limits)) as pipeline:
        for done in pipeline:
            advance(done)
