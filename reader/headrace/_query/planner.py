"""Give every window its verdict: from the index where it can, by reading where it must."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from headrace._arrays import Array
from headrace._format.summary import SUMMARY_DTYPE, reduce_by, summarise, valid_cells
from headrace._progress import progress
from headrace._query.condition import Judgement, Test, make_test
from headrace._query.coordinates import Coordinates
from headrace._query.evidence import Evidence
from headrace._query.expression import BOOL, Expr, variables_of
from headrace._query.frontier import Frontier
from headrace._query.runs import Runs
from headrace._query.scalars import leaf_values, read_aggregates
from headrace._reading.overlaps import Lookup, Overlaps
from headrace._reading.scan import scan_pairs

# Stand beside the index's own levels in a report.
BY_COORDINATES, AT_ROOT, BY_READING = 1000, 999, -1


@dataclass
class Report:
    """How the verdicts were reached. It is plain JSON, so that a saved selection keeps it."""

    # [level, skipped, accepted], from the root down.
    levels: list[list[int]] = field(default_factory=list)
    # By term: the windows for which it was the first one known to fail.
    ruled_out: list[int] = field(default_factory=list)
    block_bytes: int = 0


def decide(lookup: Lookup, terms: Sequence[Expr]) -> tuple[Runs, Report]:
    grid = lookup.grid
    if not grid.count:
        return Runs.union([]), Report(ruled_out=[0] * len(terms))
    if not terms:
        return Runs(np.array([0]), np.array([grid.count])), Report(
            [[BY_COORDINATES, 0, grid.count]]
        )
    with progress("Deciding windows", grid.count) as advance:
        return _Planner(lookup, terms, advance).run()


class _Planner:
    def __init__(self, lookup: Lookup, terms: Sequence[Expr], advance: Callable[[int], None]):
        self._lookup, self._terms, self._advance = lookup, terms, advance
        self._coordinates = Coordinates(lookup.index.manifest, lookup.grid)
        tests = tuple(make_test(term, self._coordinates) for term in terms)
        self._test = Test(Expr("and", BOOL, tuple(terms)), tests)
        self._accepted: list[Runs] = []
        self._levels: dict[int, list[int]] = {}
        self._report = Report(ruled_out=[0] * len(terms))
        # Windows that the bar counted while their blocks were being read.
        self._shown_early = 0

    def run(self) -> tuple[Runs, Report]:
        lows, highs = (
            np.zeros((1, len(self._lookup.grid.axes)), np.int64),
            [self._lookup.grid.shape],
        )
        roots = Frontier.at_roots(self._lookup, variables_of(self._terms), lows, np.array(highs))
        self._settle(roots, AT_ROOT if roots.overlaps else BY_COORDINATES)
        report = self._report
        report.levels = [[level, *self._levels[level]] for level in sorted(self._levels)[::-1]]
        return Runs.union((runs.starts, runs.stops) for runs in self._accepted), report

    def _judge(self, frontier: Frontier, evidence: dict[str, Evidence]) -> Judgement:
        return Judgement(
            self._lookup.grid, self._coordinates, frontier.lows, frontier.highs, evidence
        )

    def _settle(self, frontier: Frontier, level: int | None = None) -> None:
        judgement = self._judge(frontier, frontier.evidence())
        levels = self._finest_levels(frontier) if level is None else np.full(len(frontier), level)
        undecided = self._record(frontier, self._term_verdicts(judgement), levels)
        if not undecided.any():
            return
        opened = frontier.coarse(judgement.worth_a_look(self._test))
        rest = undecided & ~frontier.any_pair(opened)
        for finer in frontier.descend(opened):
            self._settle(finer)
        if not rest.any():
            return
        frontier = frontier.boxes(rest)
        if np.all(frontier.window_counts == 1):
            self._read_to_decide(frontier)
        else:
            for singles in frontier.singles():
                self._settle(singles, level)

    def _read_to_decide(self, windows: Frontier) -> None:
        """Read a variable at a time, since what one shows may make the next needless."""
        fetched = self._lookup.fetcher.counters.bytes
        evidence = windows.evidence()
        for name, found in windows.overlaps.items():
            pairs = np.flatnonzero(self._judge(windows, evidence).worth_a_look(self._test)[name])
            pairs = pairs[found.field("level")[pairs] == 0]
            share = len(windows) / len(windows.overlaps)
            summaries = self._summarise_pieces(found.pairs(pairs), windows.lows, share)
            evidence[name] = evidence[name].with_exact(pairs, summaries)
        levels = np.full(len(windows), BY_READING)
        close = self._record(windows, self._term_verdicts(self._judge(windows, evidence)), levels)
        if close.any():
            # Within the error bound of a threshold, only the assembled window can tell.
            windows = windows.boxes(close)
            aggregates = read_aggregates(self._lookup, self._terms, windows.lows)
            leaf = partial(leaf_values, self._coordinates, windows.lows, aggregates)
            passes = [
                part.exactly(self._lookup.grid, windows.lows, leaf) for part in self._test.parts
            ]
            exact = [(np.broadcast_to(found, len(windows)),) * 2 for found in passes]
            self._record(windows, exact, levels[close])
        self._report.block_bytes += self._lookup.fetcher.counters.bytes - fetched

    def _summarise_pieces(self, found: Overlaps, points: Array, windows: float) -> Array:
        variable = found.variable
        functions = {f for f, name in self._test.expr.aggregates if name == variable.name}
        moments = bool(functions & {"sum", "mean", "std"})
        summaries = np.empty(len(found), SUMMARY_DTYPE)
        done, shown = 0, 0

        def visit(pair: int, values: Array) -> None:
            summaries[pair] = summarise(valid_cells(values, variable.nodata), moments=moments)

        def advance(pairs: int) -> None:
            nonlocal done, shown
            done += pairs
            step = int(windows * done / len(found)) - shown
            shown += step
            self._shown_early += step
            self._advance(step)

        cells = found.shared_cells(*self._lookup.grid.extent(points, points + 1, variable.dims))
        scan_pairs(found, *cells, visit, advance)
        return summaries

    def _term_verdicts(self, judgement: Judgement) -> list[tuple[Array, Array]]:
        return [judgement.verdict(part) for part in self._test.parts]

    def _record(self, boxes: Frontier, verdicts: list[tuple[Array, Array]], levels: Array) -> Array:
        """Keep the verdicts that are in, and return which boxes have none."""
        counts = boxes.window_counts
        sure, possible = np.ones((2, len(boxes)), bool)
        for term, (term_sure, term_possible) in enumerate(verdicts):
            self._report.ruled_out[term] += int(counts[possible & ~term_possible].sum())
            sure &= term_sure
            possible &= term_possible
        shape = self._lookup.grid.shape
        self._accepted.append(Runs.of_boxes(boxes.lows[sure], boxes.highs[sure], shape))
        decided = sure | ~possible
        for level in np.unique(levels[decided]).tolist():
            tally = self._levels.setdefault(level, [0, 0])
            tally[0] += int(counts[(levels == level) & ~possible].sum())
            tally[1] += int(counts[(levels == level) & sure].sum())
        self._advance(int(counts[decided].sum()) - self._shown_early)
        self._shown_early = 0
        return np.asarray(~decided)

    def _finest_levels(self, frontier: Frontier) -> Array:
        levels = np.full(len(frontier), AT_ROOT)
        for found in frontier.overlaps.values():
            finest = reduce_by(np.minimum, found.field("level"), found.owner, len(levels), AT_ROOT)
            levels = np.minimum(levels, finest)
        return levels
