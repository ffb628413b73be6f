"""Boxes of undecided windows, paired with the index nodes that they overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace._arrays import (
    Array,
    expand_boxes,
    expand_ranges,
    offsets,
    points_of_boxes,
    weighted_slices,
)
from headrace._format.schema import BLOCK_LEVEL
from headrace._query.evidence import Evidence
from headrace._reading.overlaps import Lookup, Overlaps

_PAIRS_TO_OPEN_AT_ONCE = 1 << 13
_PAIRS_OF_SINGLES = 1 << 18


@dataclass(frozen=True, eq=False)
class Frontier:
    """Every window of a box overlaps every node that is paired with the box."""

    lookup: Lookup
    lows: Array
    highs: Array
    overlaps: dict[str, Overlaps]

    @staticmethod
    def at_roots(lookup: Lookup, variables: Sequence[str], lows: Array, highs: Array) -> Frontier:
        known = lookup.index.manifest.variables
        roots = {name: lookup.roots(known[name], len(lows)) for name in variables}
        return Frontier(lookup, lows, highs, roots)

    def __len__(self) -> int:
        return len(self.lows)

    @property
    def window_counts(self) -> Array:
        return np.asarray((self.highs - self.lows).prod(axis=1))

    def evidence(self) -> dict[str, Evidence]:
        return {
            name: Evidence.of(found, self.lows, self.highs) for name, found in self.overlaps.items()
        }

    def boxes(self, chosen: Array) -> Frontier:
        overlaps = {name: found.regions(chosen) for name, found in self.overlaps.items()}
        return Frontier(self.lookup, self.lows[chosen], self.highs[chosen], overlaps)

    def any_pair(self, masks: dict[str, Array]) -> Array:
        """The boxes that own a pair in these masks."""
        found = np.zeros(len(self), bool)
        for name, mask in masks.items():
            found[self.overlaps[name].owner[mask]] = True
        return found

    def coarse(self, masks: dict[str, Array]) -> dict[str, Array]:
        """Those of these pairs whose node has children."""
        return {
            name: mask & (self.overlaps[name].field("level") > BLOCK_LEVEL)
            for name, mask in masks.items()
        }

    def descend(self, opened: dict[str, Array]) -> Iterator[Frontier]:
        """The boxes that own opened pairs, one level down and split at the new nodes' edges."""
        owning = np.flatnonzero(self.any_pair(opened))
        for chunk in weighted_slices(self._pair_counts()[owning], _PAIRS_TO_OPEN_AT_ONCE):
            chosen = np.zeros(len(self), bool)
            chosen[owning[chunk]] = True
            part = self.boxes(chosen)
            overlaps = dict(part.overlaps)
            for name, found in part.overlaps.items():
                mask = opened[name][chosen[self.overlaps[name].owner]]
                if mask.any():
                    cells = self.lookup.grid.extent(part.lows, part.highs, found.variable.dims)
                    overlaps[name] = found.descend(mask, *cells)
            yield replace(part, overlaps=overlaps)._split()

    def singles(self) -> Iterator[Frontier]:
        """The same windows, each in a box of its own."""
        limit = max(_PAIRS_OF_SINGLES // int(self._pair_counts().max(initial=1)), 1)
        for box, points in points_of_boxes(self.lows, self.highs, limit):
            overlaps = {}
            for name, found in self.overlaps.items():
                owner, pair = expand_ranges(*np.searchsorted(found.owner, [box, box + 1]))
                overlaps[name] = replace(found.pairs(pair), owner=owner)
            yield Frontier(self.lookup, points, points + 1, overlaps)

    def _pair_counts(self) -> Array:
        counts = np.zeros(len(self), np.int64)
        for found in self.overlaps.values():
            counts += np.bincount(found.owner, minlength=len(self))
        return counts

    def _split(self) -> Frontier:
        """Cut each box wherever the set of nodes under its windows changes."""
        touched = {name: self._touched(found) for name, found in self.overlaps.items()}
        boxes = np.arange(len(self))
        owners = np.concatenate([boxes, *(found.owner for found in self.overlaps.values())])
        lows = np.concatenate([self.lows, *(low for low, _ in touched.values())])
        highs = np.concatenate([self.highs, *(high for _, high in touched.values())])
        # Along each axis: the edges of all boxes in turn, and each range's ends among them.
        edges, first, last = [], np.empty_like(lows), np.empty_like(highs)
        for axis in range(lows.shape[1]):
            values, ranks = np.unique([lows[:, axis], highs[:, axis]], return_inverse=True)
            keys = owners * len(values) + ranks.reshape(2, -1)
            distinct, places = np.unique(keys, return_inverse=True)
            edges.append(values[distinct % len(values)])
            first[:, axis], last[:, axis] = places.reshape(2, -1)

        box_first, box_last = first[: len(self)], last[: len(self)]
        _, cells = expand_boxes(box_first, box_last)
        sizes = box_last - box_first
        bases = offsets(sizes.prod(axis=1))
        overlaps, done = {}, len(self)
        for name, found in self.overlaps.items():
            pair, points = expand_boxes(*(end[done : done + len(found)] for end in (first, last)))
            done += len(found)
            box = found.owner[pair]
            number = np.zeros(len(pair), np.int64)
            for axis in range(points.shape[1]):
                number = number * sizes[box, axis] + points[:, axis] - box_first[box, axis]
            number += bases[box]
            order = np.argsort(number, kind="stable")
            overlaps[name] = replace(found.pairs(pair[order]), owner=number[order])
        new_lows, new_highs = (
            np.stack([edge[cells[:, axis] + step] for axis, edge in enumerate(edges)], axis=1)
            for step in (0, 1)
        )
        return Frontier(self.lookup, new_lows, new_highs, overlaps)

    def _touched(self, found: Overlaps) -> tuple[Array, Array]:
        """For each pair, the windows of its box that overlap its node."""
        lows, highs = (end[found.at] for end in found.windows_touching)
        box_lows, box_highs = self.lows[found.owner], self.highs[found.owner]
        return np.clip(lows, box_lows, box_highs), np.clip(highs, box_lows, box_highs)
