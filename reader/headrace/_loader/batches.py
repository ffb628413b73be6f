"""Windows to groups, and parts of groups to batches of NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from headrace._arrays import Array
from headrace._format import times
from headrace._loader.draw import Draw
from headrace._loader.order import Windows
from headrace._query.coordinates import Coordinates
from headrace._query.evaluate import Values, aggregate, evaluate
from headrace._query.expression import Expr
from headrace._query.plan import Plan
from headrace._query.scalars import Aggregates, leaf_values
from headrace._reading.buffers import BufferPool
from headrace._reading.group import Group, Pieces, window_pieces
from headrace._reading.overlaps import Lookup
from headrace._reading.pipeline import Claim
from headrace._storage.fetcher import Fetcher

Batch: TypeAlias = dict[str, Array]
# A batch's outputs: the shape of one sample, and the type.
Columns: TypeAlias = dict[str, tuple[tuple[int, ...], np.dtype]]


def columns_of(plan: Plan) -> Columns:
    query, grid, variables = plan.query, plan.layout.grid, plan.index.manifest.variables
    columns: Columns = {
        output: (grid.window_shape(variables[name].dims), np.dtype(variables[name].dtype))
        for output, name in query.tensors.items()
    }
    for output, expr in (*query.vectors.items(), *query.scalars.items()):
        columns[output] = grid.window_shape(list(expr.bare_dims)), expr.dtype
    return {**columns, "_origin": ((len(grid.axes),), np.dtype(np.int64))}


@dataclass(frozen=True, eq=False)
class _Label:
    windows: Windows
    points: Array
    origins: Array
    # By source, then by variable.
    pieces: dict[int, dict[str, Pieces]]


class BatchMaker:
    def __init__(
        self, draw: Draw, fetchers: Sequence[Fetcher], buffers: BufferPool, marks_padding: bool
    ) -> None:
        self._draw, self._buffers, self._marks_padding = draw, buffers, marks_padding
        self._columns = columns_of(draw.plans[0])
        self._lookups = [
            Lookup(plan.index, fetcher, plan.layout.grid)
            for plan, fetcher in zip(draw.plans, fetchers, strict=True)
        ]
        self._coordinates = [Coordinates(p.index.manifest, p.layout.grid) for p in draw.plans]

    def group(self, windows: Windows) -> Group[_Label]:
        count = len(windows.number)
        points, origins = np.zeros((2, count, *self._columns["_origin"][0]), np.int64)
        pieces = {}
        for source in np.unique(windows.source).tolist():
            lookup, rows = self._lookups[source], np.flatnonzero(windows.source == source)
            points[rows] = lookup.grid.points(windows.number[rows] % lookup.grid.count)
            origins[rows] = lookup.grid.origins(points[rows])
            pieces[source] = {
                variable.name: window_pieces(lookup, variable, points[rows], rows, count)
                for variable in self._draw.plans[source].fetched_variables
            }
        every = [found for several in pieces.values() for found in several.values()]
        return Group(count, every, _Label(windows, points, origins, pieces))

    def batch(self, claim: Claim) -> tuple[Batch, list[int]]:
        """A batch, and its windows' places in the lane."""
        size = sum(len(regions) for _, regions in claim)
        batch = {
            output: self._buffers.empty((size, *shape), dtype)
            for output, (shape, dtype) in self._columns.items()
        }
        if self._marks_padding:
            batch["_padded"] = np.empty(size, bool)
        if self._draw.is_mix:
            batch["_source"] = np.empty(size, np.int64)
        places: list[int] = []
        for group, regions in claim:
            label: _Label = group.label
            rows, sources = len(places) + np.arange(len(regions)), label.windows.source[regions]
            places += label.windows.place[regions].tolist()
            batch["_origin"][rows] = label.origins[regions]
            if self._marks_padding:
                batch["_padded"][rows] = label.windows.padded
            if self._draw.is_mix:
                batch["_source"][rows] = sources
            for source in label.pieces:
                if (own := sources == source).any():
                    self._fill(batch, rows[own], label, source, regions[own])
        return batch, places

    def _fill(self, batch: Batch, rows: Array, label: _Label, source: int, regions: Array) -> None:
        plan, coordinates = self._draw.plans[source], self._coordinates[source]
        query, grid, points = plan.query, plan.layout.grid, label.points[regions]
        aggregates: Aggregates = {
            pair: [] for expr in query.scalars.values() for pair in expr.aggregates
        }
        for name, pieces in label.pieces[source].items():
            outputs = [batch[output] for output, found in query.tensors.items() if found == name]
            functions = [function for function, variable in aggregates if variable == name]
            shape, dtype = grid.window_shape(pieces.variable.dims), np.dtype(pieces.variable.dtype)
            for row, region in zip(rows.tolist(), regions.tolist(), strict=True):
                window = outputs[0][row] if outputs else self._buffers.empty(shape, dtype)
                pieces.paste(region, window)
                for copy in outputs[1:]:
                    copy[row] = window
                for function in functions:
                    value = aggregate(function, window, pieces.variable.nodata)
                    aggregates[function, name].append(value)
        for output, expr in query.vectors.items():
            (dim,) = expr.bare_dims
            positions = grid.axes[dim].positions(points[:, grid.column(dim)])
            batch[output][rows] = _delivered(plan, expr, coordinates.at(expr, positions))
        for output, expr in query.scalars.items():
            values = evaluate(expr, partial(leaf_values, coordinates, points, aggregates))
            batch[output][rows] = _delivered(plan, expr, values)


def _delivered(plan: Plan, expr: Expr, values: Values) -> Array:
    """Times in seconds, and NULL as the missing value of its type."""
    data = values.data // times.SECOND if expr.calendar else values.data
    if not values.null.any():
        return data
    if expr.op == "aggregate" and expr.dtype.kind != "f":
        missing = plan.index.manifest.variables[expr.value[1]].fill
    else:
        missing = np.nan if expr.dtype.kind == "f" else 0
    return np.where(values.null, np.array(missing, expr.dtype), data)
