"""Where windows lie. A window is a point of a grid that has an axis for each dimension.

Cuts remove positions from a dimension. "Cells" count the positions that are left, so that a
window is always a box of cells, or every `step`-th cell of one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace._arrays import Array, ceil_div, unflatten


@dataclass(frozen=True, eq=False)
class Axis:
    window: int
    stride: int = 1
    # Before `allowed` is applied.
    candidates: int = 1
    offset: int = 0
    windowed: bool = False
    # The candidates that are left, and the positions that a cut left. None means all.
    allowed: Array | None = None
    kept: Array | None = None
    step: int = 1
    # Where the last candidate starts, if it is shifted back to end at the border.
    shifted: int | None = None

    @property
    def extent(self) -> int:
        """From a window's first cell to just past its last."""
        return (self.window - 1) * self.step + 1

    @property
    def last_start(self) -> int:
        return (
            self.offset + (self.candidates - 1) * self.stride
            if self.shifted is None
            else self.shifted
        )

    @property
    def count(self) -> int:
        return self.candidates if self.allowed is None else len(self.allowed)

    def starts(self, numbers: Array) -> Array:
        """The first cell of these windows."""
        candidates = numbers if self.allowed is None else self.allowed[numbers]
        return np.asarray(np.minimum(self.offset + candidates * self.stride, self.last_start))

    def count_before(self, cells: Array) -> Array:
        """How many windows start before each cell."""
        candidates = np.clip(ceil_div(cells - self.offset, self.stride), 0, self.candidates)
        if self.shifted is not None:
            candidates = np.where(cells > self.shifted, self.candidates, candidates)
        if self.allowed is None:
            return np.asarray(candidates)
        return np.asarray(np.searchsorted(self.allowed, candidates))

    def overlapping(self, lows: Array, highs: Array) -> tuple[Array, Array]:
        """For each range of cells, the range of windows that touch it."""
        return self.count_before(lows - self.extent + 1), self.count_before(highs)

    def to_cells(self, positions: Array) -> Array:
        return positions if self.kept is None else np.searchsorted(self.kept, positions)

    def to_positions(self, cells: Array) -> Array:
        return cells if self.kept is None else self.kept[cells]

    def positions(self, numbers: Array) -> Array:
        """Every position of these windows, a row for each."""
        return self.to_positions(
            self.starts(numbers)[:, None] + np.arange(0, self.extent, self.step)
        )


@dataclass(frozen=True, eq=False)
class Grid:
    axes: dict[str, Axis]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.axes.values())

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def column(self, dim: str) -> int:
        return list(self.axes).index(dim)

    def columns(self, dims: Iterable[str]) -> list[int]:
        return list(map(self.column, dims))

    def window_shape(self, dims: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.axes[dim].window for dim in dims)

    def steps(self, dims: Sequence[str]) -> Array:
        return np.array([self.axes[dim].step for dim in dims])

    def points(self, ids: Array) -> Array:
        """The grid points of windows, which are numbered in C order."""
        return unflatten(ids, self.shape)

    def starts(self, points: Array, dims: Sequence[str]) -> Array:
        columns = [self.axes[dim].starts(points[:, self.column(dim)]) for dim in dims]
        return np.stack(columns, axis=1)

    def extent(self, lows: Array, highs: Array, dims: Sequence[str]) -> tuple[Array, Array]:
        """The boxes of cells that boxes of windows span."""
        extents = [self.axes[dim].extent for dim in dims]
        return self.starts(lows, dims), self.starts(highs - 1, dims) + extents

    def origins(self, points: Array) -> Array:
        """Each window's first position in every dimension."""
        axes = enumerate(self.axes.values())
        return np.stack([axis.to_positions(axis.starts(points[:, n])) for n, axis in axes], axis=1)
