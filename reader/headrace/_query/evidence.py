"""What index nodes prove about an aggregate over the windows that they overlap."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from headrace._arrays import Array
from headrace._format.summary import EXACT_FLOATS, SUMMARY_DTYPE, finite_count, merge, reduce_by
from headrace._lazy import cached_property
from headrace._query.intervals import Interval, widen_large
from headrace._reading.overlaps import Overlaps

# The index and the scan add in different orders. Mean and std differ by less than this share of
# the largest magnitude, and a sum by that much for each cell.
ERROR_BOUND = 2.0**-26
_UNDERFLOW, _OVERFLOW = 1e-150, 1e140


@dataclass(frozen=True, eq=False)
class Evidence:
    """For each pair, a summary of `volume` cells, of which each window of its owner has between
    `least` and `most`. Cells under no node are missing.
    """

    summaries: Array
    volume: Array
    least: Array
    most: Array
    owner: Array
    owners: int
    window_cells: int
    is_integer: bool

    @staticmethod
    def of(found: Overlaps, lows: Array, highs: Array) -> Evidence:
        """`lows` and `highs` are the owners' boxes of windows."""
        grid, dims = found.lookup.grid, found.variable.dims
        shape = np.array(grid.window_shape(dims))
        node_lows, node_highs = (end[found.at] for end in found.node_cells)
        first, last = (grid.starts(points, dims)[found.owner] for points in (lows, highs - 1))

        def shared(start: Array) -> Array:
            lengths = np.minimum(node_highs, start + shape) - np.maximum(node_lows, start)
            return np.asarray(np.maximum(lengths, 0))

        summaries = np.empty(len(found), SUMMARY_DTYPE)
        for name in SUMMARY_DTYPE.names or ():
            summaries[name] = found.field(name)
        return Evidence(
            summaries,
            volume=found.node_volumes[found.at],
            least=np.minimum(shared(first), shared(last)).prod(axis=1),
            most=shared(np.clip(node_lows, first, last)).prod(axis=1),
            owner=found.owner,
            owners=len(lows),
            window_cells=int(shape.prod()),
            is_integer=np.dtype(found.variable.dtype).kind != "f",
        )

    def with_exact(self, pairs: Array, summaries: Array) -> Evidence:
        """With the summaries of just the shared cells, for pairs of single windows."""
        better, volume = self.summaries.copy(), self.volume.copy()
        better[pairs], volume[pairs] = summaries, self.least[pairs]
        return replace(self, summaries=better, volume=volume)

    @cached_property
    def whole(self) -> Array:
        return np.asarray(self.least == self.volume)

    @cached_property
    def _valid(self) -> tuple[Array, Array]:
        valid = self.summaries["valid"]
        return np.maximum(self.least - (self.volume - valid), 0), np.minimum(self.most, valid)

    @cached_property
    def _count(self) -> tuple[Array, Array]:
        low, high = (self._reduce(np.add, end, 0) for end in self._valid)
        return low, np.minimum(high, self.window_cells)

    def improvable(self, function: str) -> Array:
        """The pairs whose share of the aggregate a closer look could narrow."""
        low, high = self._valid
        if function in ("count", "valid_fraction"):
            return np.asarray(low != high)
        uniform = (self.summaries["min"] == self.summaries["max"]) & (low == high)
        return np.asarray(~self.whole & (high > 0) & ~(uniform & (function != "std")))

    def bounds(self, function: str) -> Interval:
        low, high = self._count
        if function in ("count", "valid_fraction"):
            never, cells = np.array(False), self.window_cells if function != "count" else 1
            return Interval(low / cells, high / cells, never, never)
        with np.errstate(all="ignore"):
            if function in ("min", "max"):
                return Interval(*self._extreme(function), low == 0, high == 0)
            return self._moment(function)

    def reach(self, function: str) -> Array:
        """For "min" or "max", how far each pair could take it."""
        values = self.summaries[function]
        return widen_large(values, values)[function == "max"] if self.is_integer else values

    def _reduce(self, how: np.ufunc, values: Array, start: float) -> Array:
        return reduce_by(how, values, self.owner, self.owners, start)

    @cached_property
    def _range(self) -> tuple[Array, Array]:
        """Bounds on every valid cell."""
        possible = self._valid[1] > 0
        return (
            self._reduce(np.minimum, np.where(possible, self.summaries["min"], np.inf), np.inf),
            self._reduce(np.maximum, np.where(possible, self.summaries["max"], -np.inf), -np.inf),
        )

    def _extreme(self, function: str) -> tuple[Array, Array]:
        (low, high), sure = self._range, self._valid[0] > 0
        least, greatest = self.summaries["min"], self.summaries["max"]
        if function == "max":
            attained = np.where(sure, np.where(self.whole, greatest, least), -np.inf)
            low = np.maximum(low, self._reduce(np.maximum, attained, -np.inf))
        else:
            attained = np.where(sure, np.where(self.whole, least, greatest), np.inf)
            high = np.minimum(high, self._reduce(np.minimum, attained, np.inf))
        return widen_large(low, high) if self.is_integer else (low, high)

    def _moment(self, function: str) -> Interval:
        (low, high), (fewest, most) = self._range, self._count
        largest = np.maximum(np.abs(low), np.abs(high))
        error = np.where(largest > 0, ERROR_BOUND * largest + _UNDERFLOW, 0)
        if function == "std":
            merged = merge(self.summaries, self.owner, self.owners)
            known = self._reduce(np.add, self.improvable("std") * 1, 0) == 0
            std = np.sqrt(merged["m2"] / finite_count(merged))
            low, high = np.where(known, std, 0), np.where(known, std, (high - low) / 2)
            return self._with_infinities(
                function, np.maximum(low - error, 0), high + error, largest
            )
        # Integers add without rounding while the total stays below 2^53.
        error = np.where(self.is_integer & (largest * most < EXACT_FLOATS), 0, error)
        sum_low, sum_high = self._sum()
        if function == "sum":
            low, high = sum_low - error * most, sum_high + error * most
        else:
            counts = np.maximum(fewest, 1), most
            low = np.maximum(low, np.minimum(*(sum_low / count for count in counts))) - error
            high = np.minimum(high, np.maximum(*(sum_high / count for count in counts))) + error
        return self._with_infinities(function, low, high, largest)

    def _sum(self) -> tuple[Array, Array]:
        summaries, (fewest, most) = self.summaries, self._valid
        ends = []
        for name, pick in (("min", np.minimum), ("max", np.maximum)):
            part = np.where(most > 0, pick(fewest * summaries[name], most * summaries[name]), 0)
            ends.append(self._reduce(np.add, np.where(self.whole, summaries["sum"], part), 0))
        return ends[0], ends[1]

    def _with_infinities(self, function: str, low: Array, high: Array, largest: Array) -> Interval:
        """An infinite cell settles a moment, and huge finite ones may overflow it."""
        fewest, most = self._count
        sure = {}
        for name in ("pos_inf", "neg_inf"):
            count = self.summaries[name]
            sure[name] = self._reduce(np.add, (count > self.volume - self.least) * 1, 0) > 0
        unbounded = ~(largest < _OVERFLOW) | np.isnan(low) | np.isnan(high)
        low, high = np.where(unbounded, -np.inf, low), np.where(unbounded, np.inf, high)
        if function == "std":
            null = (most == 0) | sure["pos_inf"] | sure["neg_inf"]
            return Interval(low, high, (fewest == 0) | unbounded, null)
        # Finite cells of the other sign could overflow, and turn the infinity into NaN.
        rises = sure["pos_inf"] & (self._range[0] > -_OVERFLOW)
        falls = sure["neg_inf"] & (self._range[1] < _OVERFLOW)
        return Interval(
            np.where(rises, np.inf, low),
            np.where(falls, -np.inf, high),
            (fewest == 0) | (unbounded & ~rises & ~falls),
            (most == 0) | (sure["pos_inf"] & sure["neg_inf"]),
        )
