"""Interval arithmetic: bounds on an expression from bounds on its aggregates."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from headrace._arrays import Array
from headrace._format.summary import EXACT_FLOATS
from headrace._query.evaluate import ARITHMETIC, CHOICES, Values
from headrace._query.expression import COMPARISONS, Expr

_RISING = ("double", "sqrt", "exp", "ln", "log10", "floor", "ceil", "radians")
# IEEE 754 does not fix the last bits of these.
_INEXACT = ("pow", "exp", "ln", "log10", "sin", "cos")


class Interval(NamedTuple):
    """A value that is not NULL lies from `low` to `high`. Conditions are 0 or 1."""

    low: Array
    high: Array
    may_be_null: Array
    is_null: Array

    @staticmethod
    def around(values: Values) -> Interval:
        point = values.data.astype(np.float64)
        low, high = widen_large(point, point) if values.data.dtype.kind in "iu" else (point, point)
        return Interval(low, high, values.null, values.null)

    def take(self, rows: Array) -> Interval:
        return Interval(*(part[rows] if np.ndim(part) else part for part in self))

    @property
    def may_be_true(self) -> Array:
        return np.asarray((self.high > 0) & ~self.is_null)

    @property
    def is_true(self) -> Array:
        return np.asarray((self.low > 0) & ~self.may_be_null)


UNKNOWN = Interval(np.array(-np.inf), np.array(np.inf), np.array(True), np.array(False))


def widen_large(low: Array, high: Array) -> tuple[Array, Array]:
    """Bounds on integers, given the floats nearest to them."""
    return (
        np.where(np.abs(low) >= EXACT_FLOATS, np.nextafter(low, -np.inf), low),
        np.where(np.abs(high) >= EXACT_FLOATS, np.nextafter(high, np.inf), high),
    )


def bound(expr: Expr, leaf: Callable[[Expr], Interval]) -> Interval:
    """`leaf` bounds aggregates, and whole subexpressions that have no aggregate."""
    op = expr.op
    if op == "aggregate" or not expr.aggregates:
        return leaf(expr)
    if op in ("and", "or"):  # As a value; the planner combines conditions itself.
        return UNKNOWN
    args = [bound(arg, leaf) for arg in expr.args]
    may_be_null = reduce(np.logical_or, (arg.may_be_null for arg in args))
    is_null = reduce(np.logical_or, (arg.is_null for arg in args))
    with np.errstate(all="ignore"):
        if op in ("null", "not null"):
            sure, possible = (is_null, may_be_null) if op == "null" else (~may_be_null, ~is_null)
            return Interval(sure * 1.0, possible * 1.0, np.array(False), np.array(False))
        if op in COMPARISONS or op in ("in", "not in"):
            sure, possible = _compare(op, *args) if op in COMPARISONS else _member(expr, args[0])
            return Interval(sure * 1.0, possible * 1.0, may_be_null, is_null)
        if op in CHOICES:
            return reduce(lambda first, second: _choose(op, first, second), args)
        low, high = _arithmetic(op, args)
        if op in _INEXACT:
            low, high = low - 8 * np.spacing(np.abs(low)), high + 8 * np.spacing(np.abs(high))
    unknown = np.isnan(low) | np.isnan(high)
    return Interval(
        np.where(unknown, -np.inf, low),
        np.where(unknown, np.inf, high),
        may_be_null | unknown,
        is_null,
    )


def _compare(op: str, left: Interval, right: Interval) -> tuple[Array, Array]:
    """Whether it surely holds, and whether it may."""
    if op in ("=", "<>"):
        sure = (left.low == right.high) & (left.high == right.low)
        possible = (left.low <= right.high) & (right.low <= left.high)
        return (sure, possible) if op == "=" else (~possible, ~sure)
    test = COMPARISONS[op]
    apart, together = test(left.high, right.low), test(left.low, right.high)
    return (apart, together) if op in ("<", "<=") else (together, apart)


def _member(expr: Expr, subject: Interval) -> tuple[Array, Array]:
    listed = np.array(expr.value, np.float64)
    possible = np.searchsorted(listed, subject.high, "right") > np.searchsorted(listed, subject.low)
    sure = possible & (subject.low == subject.high)
    return (sure, possible) if expr.op == "in" else (~possible, ~sure)


def _choose(op: str, first: Interval, second: Interval) -> Interval:
    """The hull of the three cases: both are there, only the first is, only the second is."""
    both = ~first.is_null & ~second.is_null
    cases = [
        (both, CHOICES[op](first.low, second.low), CHOICES[op](first.high, second.high)),
        (~first.is_null & second.may_be_null, first.low, first.high),
        (first.may_be_null & ~second.is_null, second.low, second.high),
    ]
    return Interval(
        reduce(np.minimum, (np.where(case, low, np.inf) for case, low, _ in cases)),
        reduce(np.maximum, (np.where(case, high, -np.inf) for case, _, high in cases)),
        first.may_be_null & second.may_be_null,
        first.is_null & second.is_null,
    )


def _arithmetic(op: str, args: list[Interval]) -> tuple[Array, Array]:
    """Bounds, which are NaN where the result is unbounded or may be NaN.

    Rounding never reverses an order, so float64 bounds hold for float64 arithmetic.
    """
    function, first = ARITHMETIC[op], args[0]
    if op in _RISING or (op == "round" and len(args) == 1):
        return function(first.low), function(first.high)
    if op == "neg":
        return -first.high, -first.low
    if op == "abs":
        return np.maximum(np.maximum(first.low, -first.high), 0), np.maximum(-first.low, first.high)
    exact = reduce(np.logical_and, (arg.low == arg.high for arg in args))
    if op in ("sin", "cos"):
        value, finite = function(first.low), np.isfinite(first.high - first.low)
        return np.where(exact, value, np.where(finite, -1, np.nan)), np.where(exact, value, 1)
    second = args[1]
    corners = [function(one, other) for one in first[:2] for other in second[:2]]
    low, high = reduce(np.minimum, corners), reduce(np.maximum, corners)
    spans_zero = [(arg.low <= 0) & (arg.high >= 0) for arg in args]
    # Corners bound the result only where it rises or falls with each argument. Zero has a
    # sign that the bounds do not keep, so it is never exact as a divisor or a base.
    if op == "/":
        trusted = ~spans_zero[1]
    elif op == "pow":
        trusted = (first.low > 0) | (exact & ~spans_zero[0])
    elif op == "*":
        infinite = [np.isinf(arg.low) | np.isinf(arg.high) for arg in args]
        trusted = ~(spans_zero[0] & infinite[1]) & ~(spans_zero[1] & infinite[0])
    else:
        trusted = np.array(True) if op in ("+", "-") else exact
    return np.where(trusted, low, np.nan), high
