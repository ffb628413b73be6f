"""Sets of windows as runs of consecutive window numbers."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from headrace._arrays import Array, expand_ranges, flatten, offsets, points_of_boxes
from headrace._lazy import cached_property

_ROWS_AT_ONCE = 1 << 19


@dataclass(frozen=True, eq=False)
class Runs:
    """Rising runs that neither touch nor overlap, so equal sets have equal runs."""

    starts: Array
    stops: Array

    def __len__(self) -> int:
        return int(self._before[-1])

    @cached_property
    def _before(self) -> Array:
        return offsets(self.stops - self.starts)

    @staticmethod
    def union(ranges: Iterable[tuple[Array, Array]]) -> Runs:
        """From (starts, stops) of ranges that do not overlap, in any order."""
        parts = [_joined(*found) for found in ranges] or [(np.empty(0, np.int64),) * 2]
        return Runs(*_joined(*map(np.concatenate, zip(*parts, strict=True))))

    @staticmethod
    def of_ids(ids: Array) -> Runs:
        return Runs(*_joined(ids, ids + 1))

    @staticmethod
    def of_boxes(lows: Array, highs: Array, shape: Sequence[int]) -> Runs:
        return Runs.union((starts, stops) for _, starts, stops in box_rows(lows, highs, shape))

    def to_bytes(self) -> bytes:
        edges = np.column_stack([self.starts, self.stops]).ravel()
        return zlib.compress(np.diff(edges, prepend=0).astype("<i8").tobytes(), 1)

    @staticmethod
    def from_bytes(data: bytes) -> Runs:
        edges = np.cumsum(np.frombuffer(zlib.decompress(data), "<i8"))
        return Runs(edges[0::2].copy(), edges[1::2].copy())

    def count_before(self, ids: Array) -> Array:
        if not len(self.starts):
            return np.zeros_like(ids)
        run = np.maximum(np.searchsorted(self.starts, ids, "right") - 1, 0)
        within = np.clip(ids, self.starts[run], self.stops[run]) - self.starts[run]
        return np.asarray(self._before[run] + within)

    def contains(self, ids: Array) -> Array:
        return self.count_before(ids + 1) > self.count_before(ids)

    def at(self, ranks: Array) -> Array:
        """The windows with these ranks in the set."""
        run = np.searchsorted(self._before, ranks, "right") - 1
        return np.asarray(self.starts[run] + ranks - self._before[run])

    def within(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """The set's part of each range: the number of the range, starts and stops."""
        first = np.searchsorted(self.stops, starts, "right")
        owner, run = expand_ranges(first, np.maximum(np.searchsorted(self.starts, stops), first))
        return (
            owner,
            np.maximum(self.starts[run], starts[owner]),
            np.minimum(self.stops[run], stops[owner]),
        )

    def without(self, other: Runs) -> Runs:
        gaps = np.append(-1, other.stops), np.append(other.starts, np.iinfo(np.int64).max)
        return Runs.union([self.within(*gaps)[1:]])

    def count_in_boxes(self, lows: Array, highs: Array, shape: Sequence[int]) -> Array:
        if len(self) == math.prod(shape):
            return np.asarray((highs - lows).prod(axis=1))
        counts = np.zeros(len(lows), np.int64)
        for owner, starts, stops in box_rows(lows, highs, shape):
            np.add.at(counts, owner, self.count_before(stops) - self.count_before(starts))
        return counts


def box_rows(
    lows: Array, highs: Array, shape: Sequence[int]
) -> Iterator[tuple[Array, Array, Array]]:
    """Boxes of a grid as ranges of its C-order numbers: box, starts and stops, a chunk a time."""
    last = len(shape) - 1
    while last > 0 and np.all(highs[:, last] - lows[:, last] == shape[last]):
        last -= 1
    trailing = math.prod(shape[last + 1 :])
    lengths = (highs[:, last] - lows[:, last]) * trailing
    row_highs = highs[:, : last + 1].copy()
    row_highs[:, last] = lows[:, last] + (lengths > 0)
    for owner, points in points_of_boxes(lows[:, : last + 1], row_highs, _ROWS_AT_ONCE):
        starts = flatten(points, shape[: last + 1]) * trailing
        yield owner, starts, starts + lengths[owner]


def _joined(starts: Array, stops: Array) -> tuple[Array, Array]:
    order = np.flatnonzero(stops > starts)
    order = order[np.argsort(starts[order], kind="stable")]
    starts, stops = starts[order], stops[order]
    apart = np.ones(len(starts) + 1, bool)
    apart[1:-1] = starts[1:] != stops[:-1]
    return starts[apart[:-1]], stops[apart[1:]]
