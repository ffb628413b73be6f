"""The exact value of an expression. This defines the answers; the index only bounds them."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from headrace._arrays import Array
from headrace._format import times
from headrace._format.summary import EXACT_FLOATS, valid_cells
from headrace._query.expression import COMPARISONS, Expr


class Values(NamedTuple):
    """Two arrays that broadcast together. `data` means nothing where `null` is set."""

    data: Array
    null: Array

    @staticmethod
    def of(data: Any) -> Values:
        data = np.asarray(data)
        return Values(data, np.isnan(data) if data.dtype.kind == "f" else np.zeros((), bool))

    @property
    def is_true(self) -> Array:
        return np.asarray(self.data & ~self.null)


def _round(values: Array, digits: Any = 0.0) -> Array:
    """Half away from zero, as in DuckDB."""
    scale = 10.0**digits
    scaled = np.abs(values) * scale
    whole = np.floor(scaled)
    rounded = np.copysign(whole + (scaled - whole >= 0.5), values) / scale
    return np.where(np.isfinite(scaled), rounded, values)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.fmod,
    "pow": np.power,
    "neg": np.negative,
    "double": np.positive,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "ln": np.log,
    "log10": np.log10,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": _round,
    "sin": np.sin,
    "cos": np.cos,
    "radians": np.radians,
}
# These pass over NULL arguments.
CHOICES: dict[str, Callable[[Array, Array], Array]] = {
    "least": np.fmin,
    "greatest": np.fmax,
    "coalesce": lambda first, second: np.where(np.isnan(first), second, first),
}


def evaluate(expr: Expr, leaf: Callable[[Expr], Values]) -> Values:
    """`leaf` gives the values of coordinates, extremes and aggregates."""
    op = expr.op
    if op == "literal":
        is_null = expr.value is None
        return Values(
            np.zeros((), expr.dtype) if is_null else np.array(expr.value, expr.dtype),
            np.array(is_null),
        )
    if op in ("coordinate", "extreme", "aggregate"):
        return leaf(expr)
    args = [evaluate(arg, leaf) for arg in expr.args]
    if op in ("null", "not null"):
        null = np.broadcast_to(args[0].null, np.broadcast(*args[0]).shape)
        return Values.of(null if op == "null" else ~null)
    any_null = reduce(np.logical_or, (arg.null for arg in args))
    if op in ("and", "or"):
        decisive = reduce(np.logical_or, ((a.data == (op == "or")) & ~a.null for a in args))
        return Values(decisive if op == "or" else ~decisive, any_null & ~decisive)
    if op in COMPARISONS:
        return Values(np.asarray(COMPARISONS[op](*_comparable(*args)), bool), any_null)
    if op in ("in", "not in"):
        listed = np.array(
            expr.value, None if args[0].data.dtype.kind == "U" else args[0].data.dtype
        )
        return Values(np.isin(args[0].data, listed, invert=op == "not in"), any_null)
    if op == "field":
        assert expr.args[0].calendar is not None
        return Values(times.field(args[0].data, expr.value, expr.args[0].calendar), any_null)
    floats = [np.where(arg.null, np.nan, arg.data.astype(np.float64)) for arg in args]
    if op in CHOICES:
        return Values.of(reduce(CHOICES[op], floats))
    with np.errstate(all="ignore"):
        return Values.of(np.where(any_null, np.nan, ARITHMETIC[op](*floats)))


def aggregate(function: str, window: Array, nodata: int | None) -> Any:
    """One aggregate of one assembled window, or None for NULL."""
    cells = valid_cells(window, nodata)
    if function == "count":
        return cells.size
    if function == "valid_fraction":
        return cells.size / window.size
    if not cells.size:
        return None
    if function not in ("min", "max"):
        cells = cells.astype(np.float64)
    with np.errstate(all="ignore"):
        value = getattr(cells, function)()
    return None if value != value else value


def column(values: list[Any], dtype: np.dtype[Any]) -> Values:
    """Results of `aggregate` as one array."""
    null = np.array([value is None for value in values], bool)
    return Values(np.array([0 if value is None else value for value in values], dtype), null)


def _comparable(*sides: Values) -> list[Array]:
    """NumPy would round a large integer to compare it with a float; Python does not."""
    arrays = [side.data for side in sides]
    integers = [array for array in arrays if array.dtype.kind in "iu"]
    if len(integers) == 1 and np.any(np.abs(integers[0].astype(np.float64)) >= EXACT_FLOATS):
        return [np.where(side.null, 0, side.data).astype(object) for side in sides]
    return arrays
