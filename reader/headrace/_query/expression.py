"""A bound query: expressions whose names and types have been checked against a dataset."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace._lazy import cached_property

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)

AGGREGATES = ("min", "max", "sum", "mean", "std", "count", "valid_fraction")
COMPARISONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "=": np.equal,
    "<>": np.not_equal,
}
OPPOSITES = {
    one: other
    for pair in [("<", ">="), (">", "<="), ("=", "<>"), ("in", "not in"), ("null", "not null")]
    for one, other in (pair, pair[::-1])
} | {"and": "or", "or": "and"}


@dataclass(frozen=True)
class Expr:
    """One node. By `op`, `value` is:

    - "literal": the value, None for NULL
    - "coordinate": (name, dimension)
    - "aggregate": (function, variable)
    - "extreme", the least or greatest of a coordinate in the window: "min" or "max"
    - "in" and "not in": the sorted values
    - "field", a part of a time: the field's name

    NOT does not exist: binding pushes it to the leaves.
    """

    op: str
    dtype: np.dtype[Any]
    args: tuple[Expr, ...] = ()
    value: Any = None
    # Set on times, which are int64 microseconds.
    calendar: str | None = None
    sql: str = field(default="", compare=False)

    @cached_property
    def bare_dims(self) -> frozenset[str]:
        """The dimensions along which the value changes within a window."""
        if self.op == "coordinate":
            return frozenset([self.value[1]])
        return frozenset() if self.op == "extreme" else _union(a.bare_dims for a in self.args)

    @cached_property
    def extreme_dims(self) -> frozenset[str]:
        if self.op == "extreme":
            return self.args[0].bare_dims
        return _union(arg.extreme_dims for arg in self.args)

    @cached_property
    def aggregates(self) -> frozenset[tuple[str, str]]:
        if self.op == "aggregate":
            return frozenset([self.value])
        return _union(arg.aggregates for arg in self.args)

    @property
    def dims(self) -> frozenset[str]:
        return self.bare_dims | self.extreme_dims

    @property
    def is_constant(self) -> bool:
        return not (self.dims or self.aggregates)


@dataclass(frozen=True)
class Query:
    """What is SELECTed, by output name, and the top-level AND terms of the condition."""

    tensors: dict[str, str]
    vectors: dict[str, Expr]
    scalars: dict[str, Expr]
    terms: tuple[Expr, ...]


def junction(op: str, parts: Iterable[Expr]) -> Expr:
    """The AND or the OR of some conditions, flattened."""
    flat = [inner for part in parts for inner in (part.args if part.op == op else [part])]
    if len(flat) == 1:
        return flat[0]
    sql = f" {op.upper()} ".join(f"({p.sql})" if p.op in ("and", "or") else p.sql for p in flat)
    return Expr(op, BOOL, tuple(flat), sql=sql)


def variables_of(exprs: Iterable[Expr]) -> list[str]:
    return sorted({variable for expr in exprs for _, variable in expr.aggregates})


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    return frozenset().union(*sets)
