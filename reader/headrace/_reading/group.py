"""A group: regions that are fetched together, and so share their blocks and requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from headrace._arrays import Array, box_slices, offsets
from headrace._format.manifest import Variable
from headrace._reading.blocks import Request, make_blocks
from headrace._reading.buffers import BufferPool
from headrace._reading.overlaps import Lookup, Overlaps

Label = TypeVar("Label")


class Pieces:
    """How one variable's blocks make up each region."""

    def __init__(self, found: Overlaps, lows: Array, highs: Array) -> None:
        self.variable = found.variable
        self.blocks, self.requests, request_of = make_blocks(found)
        self.owner, self.request_of = found.owner, request_of[found.at]
        starts, stops = found.shared_cells(lows, highs)
        in_block, in_region = found.node_cells[0][found.at], lows[found.owner]
        self._rank = lows.shape[1]
        self._table = np.column_stack(
            [found.at, starts - in_block, stops - in_block, starts - in_region, stops - in_region]
        )
        bounds = offsets(np.bincount(found.owner, minlength=len(lows)))
        self._bounds: list[int] = bounds.tolist()

        volumes, region_volumes = (stops - starts).prod(axis=1), (highs - lows).prod(axis=1)
        self._has_holes: list[bool] = (np.diff(offsets(volumes)[bounds]) < region_volumes).tolist()
        uses = np.bincount(found.at, minlength=len(found.nodes))
        whole = (volumes == found.node_volumes[found.at]) & (uses[found.at] == 1)
        # Such a block is contiguous in its region, and is decoded straight into place.
        straight = whole & ((stops - starts) == (highs - lows)[found.owner])[:, 1:].all(axis=1)
        self._table = np.column_stack([self._table, straight])
        only_block = np.full(len(lows), -1)
        alone = whole & (volumes == region_volumes[found.owner])
        only_block[found.owner[alone]] = found.at[alone]
        self._only_block: list[int] = only_block.tolist()
        shared = (uses > 1) & (found.nodes["key"] != 0)
        self.shared_bytes = (
            int(found.node_volumes[shared].sum()) * np.dtype(found.variable.dtype).itemsize
        )

    def paste(self, region: int, out: Array, buffers: BufferPool) -> None:
        """Assemble a region in `out`, which is C-contiguous."""
        if (only := self._only_block[region]) >= 0:
            self.blocks[only].decode_into(out)
            return
        if self._has_holes[region]:
            out[...] = self.variable.fill
        a, b, c, d = (1 + self._rank * n for n in range(1, 5))
        for row in self._table[self._bounds[region] : self._bounds[region + 1]].tolist():
            block, target = self.blocks[row[0]], tuple(map(slice, row[b:c], row[c:d]))
            if row[d]:
                block.decode_into(out[target])
            else:
                out[target] = block.cells(buffers)[tuple(map(slice, row[1:a], row[a:b]))]

    def view(self, region: int, buffers: BufferPool) -> Array:
        """A region that lies within one block, without a copy."""
        row = self._table[self._bounds[region]].tolist()
        a, b = 1 + self._rank, 1 + 2 * self._rank
        return self.blocks[row[0]].cells(buffers)[box_slices(row[1:a], row[a:b])]


class Group(Generic[Label]):
    """`label` is the caller's own record of what the regions are."""

    def __init__(self, count: int, pieces: Sequence[Pieces], label: Label) -> None:
        self.count, self.pieces, self.label = count, pieces, label
        self.shared_bytes = sum(found.shared_bytes for found in pieces)
        self.requests: list[Request] = []
        self._need_owner = self._need_request = np.empty(0, np.int64)
        self._order_requests(pieces)
        self.arrived = np.zeros(len(self.requests), bool)

    def _order_requests(self, every: Sequence[Pieces]) -> None:
        """Put the requests in the order of their first use."""
        requests = [request for found in every for request in found.requests]
        if requests:
            bases = offsets(np.array([len(found.requests) for found in every]))
            owner = np.concatenate([found.owner[found.request_of >= 0] for found in every])
            request = np.concatenate(
                [
                    found.request_of[found.request_of >= 0] + base
                    for found, base in zip(every, bases, strict=False)
                ]
            )
            first_use = np.full(len(requests), self.count)
            np.minimum.at(first_use, request, owner)
            order = np.argsort(first_use, kind="stable")
            self.requests = [requests[number] for number in order.tolist()]
            self._need_owner, self._need_request = owner, np.argsort(order)[request]
        needed = np.zeros(self.count, np.int64)
        np.maximum.at(needed, self._need_owner, self._need_request + 1)
        # How many of the requests must be under way before each region can be made.
        self.requests_through = np.maximum.accumulate(needed)

    def ready(self) -> Array:
        """Which regions have all their bytes."""
        ready = np.ones(self.count, bool)
        ready[self._need_owner[~self.arrived[self._need_request]]] = False
        return ready


def window_pieces(
    lookup: Lookup, variable: Variable, points: Array, rows: Array | None = None, count: int = 0
) -> Pieces:
    """The pieces of some windows, which are regions `rows` of `count` (default: all, in turn)."""
    found = lookup.blocks(variable, points)
    lows, highs = lookup.grid.extent(points, points + 1, variable.dims)
    if rows is None:
        return Pieces(found, lows, highs)
    spread = np.zeros((2, count, lows.shape[1]), np.int64)
    spread[:, rows] = lows, highs
    return Pieces(Overlaps(lookup, variable, found.nodes, rows[found.owner], found.at), *spread)
