"""The exact values of scalar expressions, one for each window."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from headrace._arrays import Array
from headrace._query.coordinates import Coordinates
from headrace._query.evaluate import Values, aggregate, column
from headrace._query.evidence import Evidence
from headrace._query.expression import Expr, variables_of
from headrace._reading.overlaps import Lookup
from headrace._reading.scan import scan_windows

# By (function, variable): a value, or None for NULL, for each window.
Aggregates: TypeAlias = dict[tuple[str, str], list[Any]]


def leaf_values(
    coordinates: Coordinates, points: Array, aggregates: Aggregates, leaf: Expr
) -> Values:
    if leaf.op == "extreme":
        return coordinates.extreme(leaf, points)
    return column(aggregates[leaf.value], leaf.dtype)


def read_aggregates(
    lookup: Lookup,
    exprs: Iterable[Expr],
    points: Array,
    advance: Callable[[int], None] = lambda _: None,
) -> Aggregates:
    """The aggregates in some expressions. Windows are read unless the index has the very value."""
    exprs = list(exprs)
    wanted = sorted({pair for expr in exprs for pair in expr.aggregates})
    found: Aggregates = {}
    for name in variables_of(exprs):
        functions = [function for function, variable in wanted if variable == name]
        for function, values in _of_variable(lookup, name, functions, points, advance).items():
            found[function, name] = values
    return found


def _of_variable(
    lookup: Lookup, name: str, functions: list[str], points: Array, advance: Callable[[int], None]
) -> dict[str, list[Any]]:
    variable = lookup.index.manifest.variables[name]
    evidence = Evidence.of(lookup.blocks(variable, points), points, points + 1)
    found: dict[str, list[Any]] = {}
    known = np.ones(len(points), bool)
    for function in functions:
        low, high, may_be_null, null = np.broadcast_arrays(*evidence.bounds(function))
        known &= null | ((low == high) & ~may_be_null)
        found[function] = np.where(null, None, low).tolist()  # type: ignore[call-overload]
    unknown = np.flatnonzero(~known)

    def visit(number: int, windows: Mapping[str, Array]) -> None:
        for function in functions:
            found[function][unknown[number]] = aggregate(function, windows[name], variable.nodata)

    advance(len(points) - len(unknown))
    scan_windows(lookup, [variable], points[unknown], visit, advance)
    return found
