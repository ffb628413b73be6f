"""Windows to groups, and parts of groups to batches of NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from headrace._arrays import Array
from headrace._format import times
from headrace._loader.draw import Draw
from headrace._loader.order import Windows
from headrace._query.cells import Cells, column
from headrace._query.plan import Plan
from headrace._reading.buffers import BufferPool
from headrace._reading.group import Group, Pieces, window_pieces
from headrace._reading.overlaps import Lookup
from headrace._reading.pipeline import Claim
from headrace._sql.evaluate import Values
from headrace._sql.expression import Expr, aggregates_of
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
    stored = plan.outcome.labels.columns if plan.outcome.labels else {}
    for output, expr in (*query.vectors.items(), *query.scalars.items()):
        # Only the values of a table's text tell how wide it is.
        dtype = stored[output].data.dtype if output in stored else expr.dtype
        columns[output] = grid.window_shape(list(expr.bare_dims)), dtype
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
        every = list(map(columns_of, draw.plans))
        self._columns = {
            output: (shape, np.result_type(*(columns[output][1] for columns in every)))
            for output, (shape, _) in every[0].items()
        }
        self._lookups = [
            Lookup(plan.index, fetcher, plan.layout.grid)
            for plan, fetcher in zip(draw.plans, fetchers, strict=True)
        ]

    def group(self, windows: Windows) -> Group[_Label]:
        count = len(windows.number)
        points, origins = np.zeros((2, count, *self._columns["_origin"][0]), np.int64)
        pieces = {}
        for source in np.unique(windows.source).tolist():
            lookup, rows = self._lookups[source], np.flatnonzero(windows.source == source)
            lookup.index.files.expect_blocks(lookup.fetcher)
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
        plan = self._draw.plans[source]
        query, grid, points = plan.query, plan.layout.grid, label.points[regions]
        aggregates, values = aggregates_of(query.scalars.values()), []
        homes: dict[str, list[Array]] = {name: [] for name in label.pieces[source]}
        for output, name in query.tensors.items():
            homes[name].append(batch[output])
        if aggregates:
            lows, highs = grid.extent(points, points + 1, list(grid.axes))
        for at, (row, region) in enumerate(zip(rows.tolist(), regions.tolist(), strict=True)):
            windows = {}
            for name, pieces in label.pieces[source].items():
                outputs = homes[name]
                windows[name] = window = outputs[0][row] if outputs else self._scratch(plan, name)
                pieces.paste(region, window)
                for copy in outputs[1:]:
                    copy[row] = window
            if aggregates:
                cells = Cells(plan.coordinates, windows, list(grid.axes), lows[at], highs[at])
                values.append(cells.aggregates(aggregates))
        for output, expr in query.vectors.items():
            (dim,) = expr.bare_dims
            positions = grid.axes[dim].positions(points[:, grid.column(dim)])
            batch[output][rows] = _delivered(expr, plan.coordinates.at(expr, positions))
        if query.scalars:
            listed = plan.listed(label.windows.number[regions])
            read = zip(aggregates, zip(*values, strict=True), strict=True)
            known = {**listed.known, **{expr: column(found, expr.dtype) for expr, found in read}}
            for output, expr in query.scalars.items():
                batch[output][rows] = _delivered(expr, replace(listed, known=known).values(expr))

    def _scratch(self, plan: Plan, name: str) -> Array:
        variable = plan.index.manifest.variables[name]
        shape = plan.layout.grid.window_shape(variable.dims)
        return self._buffers.empty(shape, np.dtype(variable.dtype))


def _delivered(expr: Expr, values: Values) -> Array:
    """Times in seconds, and NULL as the missing value of its type."""
    data = values.data // times.SECOND if expr.calendar else values.data
    if not values.null.any():
        return data
    missing = {"f": np.nan, "b": False, "U": ""}.get(data.dtype.kind)
    if data.dtype.kind in "iu":
        ends = np.iinfo(data.dtype)
        is_cell = expr.op == "aggregate" and expr.args[0].op == "cell"
        nodata = expr.args[0].value[2] if is_cell else None
        missing = (ends.min or ends.max) if nodata is None else nodata
    return np.where(values.null, np.array(missing, data.dtype), data)
