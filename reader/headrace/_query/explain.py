"""A plan in words."""

from __future__ import annotations

from headrace._format.schema import BLOCK_LEVEL, SEGMENT_LEVEL
from headrace._query.coverage import Coverage
from headrace._query.layout import Layout
from headrace._query.planner import AT_ROOT, BY_COORDINATES, BY_READING, Report
from headrace._query.runs import Runs
from headrace._reading.overlaps import Lookup
from headrace._units import format_bytes

_LEVEL_NAMES = {
    BY_COORDINATES: "coordinates",
    AT_ROOT: "root",
    SEGMENT_LEVEL: "segments",
    BLOCK_LEVEL: "blocks",
    BY_READING: "read to decide",
}


def explain(
    lookup: Lookup, layout: Layout, report: Report, windows: Runs, variables: list[str]
) -> str:
    shape = ", ".join(f"{dim}={axis.window}" for dim, axis in layout.grid.axes.items())
    tallies = {level: [skipped, accepted] for level, skipped, accepted in report.levels}
    if by_coordinates := sum(layout.ruled_out.values()):
        tallies.setdefault(BY_COORDINATES, [0, 0])[0] += by_coordinates
    tallies.setdefault(BY_READING, [0, 0])
    rows = [("decided by", "skipped", "accepted")]
    if layout.over_gaps:
        rows.append(("gaps in time", f"{layout.over_gaps:,}", "0"))
    for level, (skipped, accepted) in sorted(tallies.items(), reverse=True):
        rows.append((_LEVEL_NAMES.get(level, f"level {level}"), f"{skipped:,}", f"{accepted:,}"))
    width = max(len(cell) for row in rows for cell in row[1:])

    blocks = size = stored = 0
    for name in variables:
        variable = lookup.index.manifest.variables[name]
        stored += int(lookup.index.root(lookup.fetcher, variable)["bytes"][0])
        for found, _ in Coverage(lookup, windows, variable).walk():
            blocks += int(found.nodes["blocks"].sum())
            size += int(found.nodes["bytes"].sum())
    lines = [
        f"Selected {len(windows):,} of {layout.candidates:,} windows ({shape})",
        "",
        *(
            f"  {name:<16}{skipped:>{width}}  {accepted:>{width}}"
            for name, skipped, accepted in rows
        ),
        "",
        f"Read to decide: {format_bytes(report.block_bytes)} of blocks",
        f"To fetch: {format_bytes(size)} in {blocks:,} blocks, of {format_bytes(stored)} stored",
    ]
    if not len(windows):
        lines.append(why_empty(layout, report))
    return "\n".join(lines)


def why_empty(layout: Layout, report: Report) -> str:
    causes = {f"`{sql}`": count for sql, count in layout.ruled_out.items()}
    for term, count in zip(layout.terms, report.ruled_out, strict=True):
        causes[f"`{term.sql}`"] = causes.get(f"`{term.sql}`", 0) + count
    causes = {"missing time steps (see gaps='allow')": layout.over_gaps, **causes}
    *earlier, (last, count) = [cause for cause in causes.items() if cause[1]]
    if not earlier:
        return f"No window matches: {last} ruled out all {count:,}."
    before = ", ".join(f"{cause} ruled out {some:,}" for cause, some in earlier)
    return f"No window matches: {before}, and {last} the remaining {count:,}."
