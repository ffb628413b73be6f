"""A variable, or a lazy slice of one."""

from __future__ import annotations

import copy
import math
import operator
from typing import Any

import numpy as np

from headrace._arrays import Array, box_slices
from headrace._errors import HeadraceError, PositionError
from headrace._format.manifest import Variable
from headrace._index.tree import Index
from headrace._progress import progress
from headrace._reading.grid import Axis, Grid
from headrace._reading.overlaps import Lookup
from headrace._reading.scan import scan_pairs
from headrace._storage.fetcher import Fetcher
from headrace._units import format_bytes


class View:
    """Indexing fetches nothing; `read()` and `np.asarray()` do."""

    def __init__(
        self, index: Index, variable: Variable, picks: tuple[range | int, ...] | None = None
    ) -> None:
        self._index, self._variable = index, variable
        self._picks = picks or tuple(map(range, index.manifest.shape(variable)))

    @property
    def dims(self) -> tuple[str, ...]:
        pairs = zip(self._variable.dims, self._picks, strict=True)
        return tuple(dim for dim, pick in pairs if isinstance(pick, range))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(pick) for pick in self._picks if isinstance(pick, range))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._variable.dtype)

    @property
    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._variable.attrs)

    @property
    def nodata(self) -> int | None:
        """The value of an integer variable's missing cells. Missing floats are NaN."""
        return self._variable.nodata

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A view of one cell has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{dim}: {n}" for dim, n in zip(self.dims, self.shape, strict=True))
        return f"<headrace view of {self._variable.name!r} ({sizes}) {self.dtype}>"

    def __getitem__(self, key: Any) -> View:
        given = iter(self._one_for_each_dimension(key if isinstance(key, tuple) else (key,)))
        picks = [
            _narrow(pick, next(given), dim) if isinstance(pick, range) else pick
            for dim, pick in zip(self._variable.dims, self._picks, strict=True)
        ]
        return View(self._index, self._variable, tuple(picks))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(), dtype)

    def read(self) -> Array:
        """Fetch the values."""
        ranges = [
            pick if isinstance(pick, range) else range(pick, pick + 1) for pick in self._picks
        ]
        try:
            out = np.empty([len(positions) for positions in ranges], self.dtype)
        except (MemoryError, ValueError):
            size = format_bytes(math.prod(self.shape) * self.dtype.itemsize)
            raise HeadraceError(f"{self!r} holds {size}, too much for memory. Slice it.") from None
        if out.size:
            flips = tuple(slice(None, None, 1 if found.step > 0 else -1) for found in ranges)
            self._fill(out[flips], [found[flip] for found, flip in zip(ranges, flips, strict=True)])
        return out.reshape(self.shape)

    def _fill(self, out: Array, ranges: list[range]) -> None:
        variable = self._variable
        grid = Grid(dict(zip(variable.dims, map(_axis, ranges), strict=True)))
        point = np.zeros((1, len(ranges)), np.int64)
        first, last = grid.extent(point, point + 1, variable.dims)
        with Fetcher(self._index.location) as fetcher:
            found = Lookup(self._index, fetcher, grid).blocks(variable, point)
            lows, highs = found.shared_cells(first, last)
            if (highs - lows).prod(axis=1).sum() < out.size:
                out[...] = variable.fill
            starts, stops = (lows - first).tolist(), (highs - first).tolist()

            def paste(pair: int, values: Array) -> None:
                out[box_slices(starts[pair], stops[pair])] = values

            with progress(f"Reading blocks of {variable.name}", len(found)) as advance:
                scan_pairs(found, lows, highs, paste, advance)

    def _one_for_each_dimension(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        ellipses = [at for at, part in enumerate(key) if part is Ellipsis]
        spare = len(self.dims) - len(key) + len(ellipses)
        if spare < 0 or len(ellipses) > 1:
            raise PositionError(f"Too many indices for {self!r}.")
        at = ellipses[0] if ellipses else len(key)
        return (*key[:at], *[slice(None)] * spare, *key[at + 1 :])


def _narrow(positions: range, key: Any, dim: str) -> range | int:
    try:
        if isinstance(key, bool | np.bool_):
            raise TypeError
        return positions[key] if isinstance(key, slice) else positions[operator.index(key)]
    except IndexError:
        raise PositionError(f"{key} is outside {dim!r}, of size {len(positions)}.") from None
    except (TypeError, ValueError):
        raise PositionError(
            f"Cannot index {dim!r} with {key!r}. Use integers, slices and `...`."
        ) from None


def _axis(rising: range) -> Axis:
    if rising.step == 1:
        return Axis(len(rising), offset=rising.start)
    return Axis(len(rising), kept=np.arange(rising.start, rising.stop, rising.step))
