"""A selection as a table, a row for each window."""

from __future__ import annotations

from functools import partial

import numpy as np
import pyarrow as pa

from headrace._errors import QueryError
from headrace._format import times
from headrace._progress import progress
from headrace._query.coordinates import Coordinates
from headrace._query.evaluate import Values, evaluate
from headrace._query.expression import Expr, variables_of
from headrace._query.plan import Plan
from headrace._query.scalars import leaf_values, read_aggregates

_WINDOWS_AT_ONCE = 1 << 16


def window_table(plan: Plan, limit: int | None = None) -> pa.Table:
    grid, scalars, count = (
        plan.layout.grid,
        plan.query.scalars,
        min(len(plan.windows), limit or len(plan.windows)),
    )
    starts = [f"{dim}_start" for dim in grid.axes]
    for name in scalars.keys() & starts:
        raise QueryError(f"The column name {name!r} is taken. Give it another with AS.")
    if not count:
        empty = [_column(expr, Values.of(np.empty(0, expr.dtype)), 0) for expr in scalars.values()]
        return pa.table([*[pa.array([], pa.int64())] * len(starts), *empty], [*starts, *scalars])
    coordinates = Coordinates(plan.index.manifest, grid)
    total = count * len(variables_of(scalars.values()))
    parts = []
    with plan.lookup() as lookup, progress("Working out scalars", total) as advance:
        for first in range(0, count, _WINDOWS_AT_ONCE):
            ranks = np.arange(first, min(first + _WINDOWS_AT_ONCE, count))
            points = grid.points(plan.windows.at(ranks))
            aggregates = read_aggregates(lookup, scalars.values(), points, advance)
            leaf = partial(leaf_values, coordinates, points, aggregates)
            columns = [_column(e, evaluate(e, leaf), len(points)) for e in scalars.values()]
            parts.append(pa.table([*grid.origins(points).T, *columns], [*starts, *scalars]))
    return pa.concat_tables(parts)


def _column(expr: Expr, values: Values, count: int) -> pa.Array:
    data, null = (np.array(np.broadcast_to(part, count)) for part in values)
    if expr.calendar is None:
        return pa.array(data, mask=null)
    if expr.calendar in ("standard", "proleptic_gregorian"):
        return pa.array(data.astype("datetime64[us]"), mask=null)
    # A timestamp cannot hold 30 February.
    return pa.array(times.to_text(data, expr.calendar), pa.string(), mask=null)
