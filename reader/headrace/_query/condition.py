"""A WHERE condition as a tree of AND and OR over tests, judged on boxes of windows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from headrace._arrays import Array
from headrace._lazy import cached_property
from headrace._query.coordinates import Coordinates, WindowMask
from headrace._query.evaluate import Values, evaluate
from headrace._query.evidence import Evidence
from headrace._query.expression import Expr, junction
from headrace._query.intervals import UNKNOWN, Interval, bound
from headrace._reading.grid import Grid


@dataclass(frozen=True, eq=False)
class Test:
    """An AND or an OR of `parts`, a `mask` from coordinates, or an `expr` with aggregates."""

    expr: Expr
    parts: tuple[Test, ...] = ()
    mask: WindowMask | None = None

    @cached_property
    def holding_before(self) -> Array:
        """The mask's summed-area table, which counts the windows that pass in any box."""
        assert self.mask is not None
        table = np.zeros([size + 1 for size in self.mask.holds.shape], np.int32)
        table[(slice(1, None),) * table.ndim] = self.mask.holds
        for axis in range(table.ndim):
            np.cumsum(table, axis, out=table)
        return table

    def exactly(self, grid: Grid, points: Array, leaf: Callable[[Expr], Values]) -> Array:
        if self.parts:
            combine = np.logical_and if self.expr.op == "and" else np.logical_or
            return reduce(combine, (part.exactly(grid, points, leaf) for part in self.parts))
        if self.mask is None:
            return evaluate(self.expr, leaf).is_true
        at = tuple(points[:, grid.column(dim)] for dim in self.mask.dims)
        return np.asarray(self.mask.holds[at])


def make_test(condition: Expr, coordinates: Coordinates) -> Test:
    parts = [condition]
    if condition.op == "and":
        # "At every position" distributes over AND.
        parts = list(condition.args)
    elif condition.op == "or":
        parts = [part for part in condition.args if part.aggregates]
        parts += _independent([part for part in condition.args if not part.aggregates])
    if len(parts) > 1:
        return Test(condition, tuple(make_test(part, coordinates) for part in parts))
    return Test(condition, mask=None if condition.aggregates else coordinates.everywhere(condition))


def _independent(alternatives: Sequence[Expr]) -> list[Expr]:
    """Alternatives that share no dimension can be tested apart, on far fewer positions."""
    groups: list[Expr] = []
    for alternative in alternatives:
        linked = [group for group in groups if group.bare_dims & alternative.bare_dims]
        groups = [group for group in groups if not group.bare_dims & alternative.bare_dims]
        groups.append(junction("or", [*linked, alternative]))
    return groups


class Judgement:
    """What some evidence says about every window of some boxes."""

    def __init__(
        self,
        grid: Grid,
        coordinates: Coordinates,
        lows: Array,
        highs: Array,
        evidence: Mapping[str, Evidence],
    ) -> None:
        self._grid, self._coordinates, self._evidence = grid, coordinates, evidence
        self._lows, self._highs = lows, highs
        self._intervals: dict[Expr, Interval] = {}
        self._verdicts: dict[Test, tuple[Array, Array]] = {}

    def verdict(self, test: Test) -> tuple[Array, Array]:
        """Where every window surely passes, and where some window may."""
        if test not in self._verdicts:
            if test.parts:
                combine = np.logical_and if test.expr.op == "and" else np.logical_or
                verdicts = zip(*map(self.verdict, test.parts), strict=True)
                sure, possible = (reduce(combine, ends) for ends in verdicts)
            elif test.mask is not None:
                sure, possible = self._mask_verdict(test, test.mask.dims)
            else:
                found = bound(test.expr, self.interval)
                sure, possible = found.is_true, found.may_be_true
            shape = (len(self._lows),)
            self._verdicts[test] = np.broadcast_to(sure, shape), np.broadcast_to(possible, shape)
        return self._verdicts[test]

    def interval(self, expr: Expr) -> Interval:
        if expr not in self._intervals:
            if expr.op == "aggregate":
                function, variable = expr.value
                self._intervals[expr] = self._evidence[variable].bounds(function)
            else:
                self._intervals[expr] = self._coordinate_interval(expr)
        return self._intervals[expr]

    def worth_a_look(self, test: Test) -> dict[str, Array]:
        """For each variable, the pairs whose cells could still change a verdict."""
        wanted = {name: np.zeros(len(found.owner), bool) for name, found in self._evidence.items()}
        for expr, open_boxes in self._open_leaves(test, np.ones(len(self._lows), bool)):
            for function, variable in expr.aggregates:
                evidence = self._evidence[variable]
                pairs = np.flatnonzero(open_boxes[evidence.owner] & evidence.improvable(function))
                if function in ("min", "max"):
                    pairs = pairs[self._could_tip(expr, function, variable, pairs)]
                wanted[variable][pairs] = True
        return wanted

    def _open_leaves(self, test: Test, open_above: Array) -> Iterator[tuple[Expr, Array]]:
        sure, possible = self.verdict(test)
        open_here = open_above & possible & ~sure
        if open_here.any():
            if not test.parts:
                yield test.expr, open_here
            for part in test.parts:
                yield from self._open_leaves(part, open_here)

    def _could_tip(self, expr: Expr, function: str, variable: str, pairs: Array) -> Array:
        """Whether the leaf stays open if the extreme goes no further than each pair can take it."""
        evidence = self._evidence[variable]
        boxes, reach = evidence.owner[pairs], evidence.reach(function)[pairs]

        def narrowed(leaf: Expr) -> Interval:
            found = self.interval(leaf).take(boxes)
            if leaf.op != "aggregate" or leaf.value != (function, variable):
                return found
            if function == "max":
                return found._replace(high=np.maximum(found.low, reach))
            return found._replace(low=np.minimum(found.high, reach))

        outcome, extreme = bound(expr, narrowed), evidence.bounds(function).take(boxes)
        extends = reach > extreme.low if function == "max" else reach < extreme.high
        return np.asarray(outcome.may_be_true & ~outcome.is_true & (extends | extreme.may_be_null))

    def _mask_verdict(self, test: Test, dims: tuple[str, ...]) -> tuple[Array, Array]:
        columns = [self._grid.column(dim) for dim in dims]
        ends = self._highs[:, columns], self._lows[:, columns]
        passing = sum(
            (-1) ** sum(corner)
            * test.holding_before[tuple(ends[end][:, axis] for axis, end in enumerate(corner))]
            for corner in itertools.product((0, 1), repeat=len(dims))
        )
        return passing == (ends[0] - ends[1]).prod(axis=1), np.asarray(passing > 0)

    def _coordinate_interval(self, expr: Expr) -> Interval:
        exact = evaluate(expr, lambda leaf: self._coordinates.extreme(leaf, self._lows))
        found = Interval.around(exact)
        if expr.is_constant:
            return found
        columns = [self._grid.column(dim) for dim in expr.dims]
        one_value = ((self._highs - self._lows)[:, columns] == 1).all(axis=1)
        return Interval(*(np.where(one_value, *pair) for pair in zip(found, UNKNOWN, strict=True)))
