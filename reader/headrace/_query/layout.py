"""Lay windows over a dataset, and apply what its coordinates alone decide."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace._arrays import Array, offsets
from headrace._errors import QueryError, suggest
from headrace._format import times
from headrace._format.manifest import Manifest
from headrace._query.bind import resolve
from headrace._query.coordinates import Coordinates
from headrace._query.expression import Expr, Query
from headrace._reading.grid import Axis, Grid
from headrace._units import whole_number

MOST_WINDOWS = 2**60


@dataclass(frozen=True)
class Layout:
    """`grid` holds the windows that are left, and `terms` are still to be tested on them."""

    grid: Grid
    terms: tuple[Expr, ...]
    candidates: int
    over_gaps: int
    # For each condition applied here, how many of the windows left before it it ruled out.
    ruled_out: dict[str, int]


def lengths_by_dimension(given: Any, manifest: Manifest, argument: str) -> dict[str, int]:
    if not isinstance(given or {}, Mapping):
        raise QueryError(f"`{argument}` maps dimensions to lengths, as in {{'time': 4}}.")
    lengths = {}
    for name, length in (given or {}).items():
        dim = resolve(str(name), manifest.sizes)
        if dim is None:
            raise QueryError(
                f"`{argument}` names {name!r}, which is not a dimension. "
                + suggest(str(name), manifest.sizes)
            )
        lengths[dim] = whole_number(length, f"{argument}[{dim!r}]", least=1, error=QueryError)
    return lengths


def lay_out(
    manifest: Manifest, query: Query, window: dict[str, int], stride: dict[str, int], gaps: str
) -> Layout:
    if gaps not in ("skip", "allow"):
        raise QueryError(f"`gaps` is 'skip' or 'allow', not {gaps!r}.")
    for dim in stride.keys() - window.keys():
        raise QueryError(f"`stride` names {dim!r}, which `window` does not.")
    grid = Grid({dim: _axis(dim, size, window, stride) for dim, size in manifest.sizes.items()})
    candidates = grid.count
    if candidates > MOST_WINDOWS:
        raise QueryError(
            f"That makes {candidates:,} windows; the limit is 2^60. Use a larger stride."
        )
    if gaps == "skip":
        grid = _without_gaps(manifest, grid)
    over_gaps = candidates - grid.count

    def is_cut(term: Expr) -> bool:
        return not term.extreme_dims and not term.dims & window.keys()

    on_one_axis = [term for term in query.terms if len(term.dims) == 1 and not term.aggregates]
    ruled_out: dict[str, int] = {}
    # Cuts come first, since every other condition sees only the positions that they leave.
    for term in sorted(on_one_axis, key=lambda term: not is_cut(term)):
        (dim,) = term.dims
        before, coordinates = grid.count, Coordinates(manifest, grid)
        if not before:
            break
        if is_cut(term):
            grid = _cut(grid, dim, coordinates, term)
        else:
            grid = _allow(grid, dim, coordinates.everywhere(term).holds)
        ruled_out[term.sql] = ruled_out.get(term.sql, 0) + before - grid.count
    rest = tuple(term for term in query.terms if len(term.dims) != 1 or term.aggregates)
    return Layout(grid, rest, candidates, over_gaps, ruled_out)


def _axis(dim: str, size: int, window: dict[str, int], stride: dict[str, int]) -> Axis:
    if dim not in window:
        return Axis(size)
    if window[dim] > size:
        raise QueryError(
            f"The window takes {window[dim]} steps of {dim!r}, which has only {size}. "
            "Make the window smaller."
        )
    step = min(stride.get(dim, window[dim]), size)
    return Axis(window[dim], step, (size - window[dim]) // step + 1, windowed=True)


def _without_gaps(manifest: Manifest, grid: Grid) -> Grid:
    for dim, axis in grid.axes.items():
        time = manifest.time_of(dim)
        if axis.windowed and axis.window > 1 and time is not None and time.calendar:
            gaps_before = offsets(times.gaps_after(time.values, time.calendar))
            if gaps_before[-1]:
                starts = axis.starts(np.arange(axis.count))
                grid = _allow(
                    grid, dim, gaps_before[starts + axis.window - 1] == gaps_before[starts]
                )
    return grid


def _allow(grid: Grid, dim: str, holds: Array) -> Grid:
    axis = grid.axes[dim]
    allowed = np.flatnonzero(holds) if axis.allowed is None else axis.allowed[holds]
    return Grid({**grid.axes, dim: replace(axis, allowed=allowed)})


def _cut(grid: Grid, dim: str, coordinates: Coordinates, term: Expr) -> Grid:
    axis = grid.axes[dim]
    positions = axis.to_positions(np.arange(axis.window))
    kept = positions[coordinates.at(term, positions).is_true]
    return Grid({**grid.axes, dim: Axis(len(kept), candidates=min(len(kept), 1), kept=kept)})
