"""What deciding costs: as the index grows, for a billion windows, and with tiles."""

import itertools
import statistics
from functools import partial

from benchmarks import indexes


def at_most(run, workload, ours, beside, ratio, limit):
    run.note(workload, ours, beside, f"{ratio:.2f} x", f"at most {limit} x", ratio <= limit)


def scale(run):
    for size in indexes.SIZES:
        run.measure("deciding.generate_index", size=size)
    found = run.paired(
        **{size: partial(run.measure, "deciding.cold_query", size=size) for size in indexes.SIZES},
        duckdb=partial(run.measure, "deciding.duckdb_filter", size="1e8"),
    )

    def median(name, key):
        return statistics.median(result[key] for result in found[name])

    for small, large in itertools.pairwise(indexes.SIZES):
        for key, unit, scale in (("seconds", "ms", 1e3), ("bytes", "MB", 1e-6)):
            before, after = (median(size, key) * scale for size in (small, large))
            workload = f"Open and plan, {large} blocks" * (key == "seconds")
            at_most(
                run, workload, f"{after:.3g} {unit}", f"{small}: {before:.3g}", after / before, 2
            )
    ours, theirs = ([result["seconds"] for result in found[name]] for name in ("1e8", "duckdb"))
    run.ratio("", ours, theirs, "DuckDB on the block rows", 10, unit="s")
    opening = (
        f"{median('1e8', 'open_seconds') * 1e3:.3g} ms, {median('1e8', 'open_bytes') / 1e6:.2g} MB"
    )
    run.note("Of that, open", opening)


def billion(run):
    for sql in ("SELECT * FROM windows", "max(v) < 390"):
        found = run.measure("deciding.billion_windows", ["full"], sql=sql)
        run.note(
            f"First shuffled batch of {found['windows']:.2g} windows: `{sql}`",
            f"{found['peak'] / 1e9:.2f} GB",
            f"{found['seconds']:.0f} s, of which planning {found['planned']:.0f} s",
            "",
            "under 2 GB",
            found["peak"] < 2e9,
        )


def tiles(run):
    found = run.measure("deciding.tiles", ["ingest.nc"])
    for function in ("max", "mean"):
        ours, without = (found[f"{function}_{name}"] / 1e6 for name in ("tiles", "none"))
        workload, cut = f"Read to decide `{function}`, 225 x 225", without / ours
        run.note(
            workload, f"{ours:.3g} MB", f"no tiles: {without:.3g}", f"{cut:.1f} x", "3 x", cut >= 3
        )
    share, plain = found["index_tiles"], found["index_none"]
    run.note(
        "Index, of the raw data",
        f"{share:.2%}",
        f"no tiles: {plain:.2%}",
        "",
        "under 1%",
        share < 0.01,
    )


WORKLOADS = {workload.__name__: workload for workload in (scale, billion, tiles)}
