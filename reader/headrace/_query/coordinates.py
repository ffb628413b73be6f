"""Expressions of coordinates, worked out for windows without touching the index."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from headrace._arrays import Array
from headrace._errors import QueryError
from headrace._format.manifest import Manifest
from headrace._query.evaluate import Values, evaluate
from headrace._query.expression import Expr
from headrace._reading.grid import Axis, Grid

MOST_POSITIONS = 1 << 28


@dataclass(frozen=True, eq=False)
class WindowMask:
    """Whether a condition holds, for each combination of windows along some dimensions."""

    dims: tuple[str, ...]
    holds: Array


class Coordinates:
    def __init__(self, manifest: Manifest, grid: Grid) -> None:
        self._manifest, self._grid = manifest, grid
        self._extremes: dict[Expr, Values] = {}

    def at(self, expr: Expr, positions: Array) -> Values:
        """An expression of one dimension's bare coordinates."""
        found = evaluate(expr, lambda leaf: self._labels(leaf, positions))
        return Values(*np.broadcast_arrays(found.data, found.null, positions)[:2])

    def extreme(self, expr: Expr, points: Array) -> Values:
        (dim,) = expr.extreme_dims
        return self._extreme_at(expr, points[:, self._grid.column(dim)])

    def everywhere(self, condition: Expr) -> WindowMask:
        """Test a condition at every position of every window."""
        axes = {dim: axis for dim, axis in self._grid.axes.items() if dim in condition.dims}
        lengths = [_sample_count(condition, dim, axis) for dim, axis in axes.items()]
        if math.prod(lengths) > MOST_POSITIONS:
            raise QueryError(
                f"`{condition.sql}` would be tested at {math.prod(lengths):,} combinations of "
                f"{', '.join(axes)}; the limit is {MOST_POSITIONS:,}. Split it into conditions "
                "on fewer dimensions, or use min() and max() of the coordinates."
            )

        def leaf(expr: Expr) -> Values:
            (dim,) = expr.dims
            axis, windows = axes[dim], np.arange(axes[dim].count)
            shape = [-1 if other == dim else 1 for other in axes]
            if expr.op == "extreme":
                repeats = axis.window if dim in condition.bare_dims else 1
                return self._extreme_at(expr, windows.repeat(repeats).reshape(shape))
            if dim in condition.extreme_dims:
                return self._labels(expr, axis.positions(windows).reshape(shape))
            return self._labels(expr, axis.to_positions(np.arange(_span(axis))).reshape(shape))

        holds = np.broadcast_to(evaluate(condition, leaf).is_true, lengths)
        for number, (dim, axis) in enumerate(axes.items()):
            if dim in condition.bare_dims:
                windows = np.arange(axis.count)
                apart = dim in condition.extreme_dims
                starts = windows * axis.window if apart else axis.starts(windows)
                along_first = np.moveaxis(holds, number, 0)
                holds = np.moveaxis(
                    _sliding(np.minimum, along_first, starts, axis.window), 0, number
                )
        return WindowMask(tuple(axes), holds)

    def _labels(self, leaf: Expr, positions: Array) -> Values:
        stored = self._manifest.coordinates.get(leaf.value[0])
        return Values.of(positions if stored is None else stored.values[positions])

    def _extreme_at(self, expr: Expr, windows: Array) -> Values:
        if expr not in self._extremes:
            (dim,) = expr.extreme_dims
            axis = self._grid.axes[dim]
            data, null = self.at(expr.args[0], axis.to_positions(np.arange(_span(axis))))
            starts = axis.starts(np.arange(axis.count))
            if null.any() and not null.all():
                harmless = data[~null].max() if expr.value == "min" else data[~null].min()
                data = np.where(null, harmless, data)
            how = np.minimum if expr.value == "min" else np.maximum
            self._extremes[expr] = Values(
                _sliding(how, data, starts, axis.window),
                _sliding(np.minimum, null, starts, axis.window),
            )
        found = self._extremes[expr]
        return Values(found.data[windows], found.null[windows])


def _span(axis: Axis) -> int:
    return axis.offset + (axis.candidates - 1) * axis.stride + axis.window


def _sample_count(condition: Expr, dim: str, axis: Axis) -> int:
    if dim not in condition.extreme_dims:
        return _span(axis)
    return axis.count * (axis.window if dim in condition.bare_dims else 1)


def _sliding(how: np.ufunc, values: Array, starts: Array, length: int) -> Array:
    """The least or greatest of each stretch along the first axis, in log(length) passes."""
    reach = 1
    while 2 * reach <= length:
        values = how(values[:-reach], values[reach:])
        reach *= 2
    return np.asarray(how(values[starts], values[starts + length - reach]))
