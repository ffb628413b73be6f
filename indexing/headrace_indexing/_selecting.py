"""`headrace select`: decide a query on an engine's workers, and save the selection."""

from __future__ import annotations

import math
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

import headrace
from headrace import _cli as cli

if TYPE_CHECKING:
    from headrace._arrays import Array
    from headrace._query.plan import Plan
    from headrace._query.report import Report
    from headrace._query.runs import Runs

_MOST_PARTS = 1024
# Each part walks the index from its root, which a smaller one would not be worth.
_LEAST_CELLS = 1 << 28


@cli.app.command()
def select(
    dataset: cli.DatasetArgument,
    sql: cli.SqlArgument,
    output: Annotated[str, typer.Option(metavar="URL", help="Where to save the selection.")],
    window: cli.WindowOption = None,
    stride: cli.StrideOption = None,
    step: cli.StepOption = None,
    offset: cli.OffsetOption = None,
    edges: cli.EdgesOption = "drop",
    gaps: cli.GapsOption = "skip",
    table: cli.TableOption = None,
    param: cli.ParamOption = None,
    engine: Annotated[str, typer.Option(help="'local' or 'spark'.")] = "local",
    version: cli.VersionOption = None,
    branch: cli.BranchOption = None,
    as_json: cli.JsonOption = False,
    storage_option: cli.StorageOption = None,
    allow: cli.AllowOption = None,
) -> None:
    """Decide a query, and save its windows for headrace.load_selection.

    Example: headrace select era5 "max(tp) > 0.02" --window time=4 --output wet.json --engine spark
    """
    options = cli.pairs(storage_option, "--storage-option")
    opened = headrace.open(dataset, version, options, branch=branch, allow=allow)
    asked = cli.query_options(stride, step, offset, edges, gaps, table, param)
    plan = opened._plan(sql, cli.lengths(window, "--window"), asked)
    if engine != "local":
        decide_on(engine, plan)
    selection = headrace.Selection(plan)
    selection.save(output)
    if as_json:
        cli.print_selection(selection, with_plan=True, with_rows=False)
    else:
        print(f"{selection.explain()}\nSaved {len(selection):,} windows to {output}")


def decide_on(engine: str, plan: Plan) -> None:
    """Workers decide the windows. Joins and the final order, which need them all, are done here."""
    from headrace_indexing._engines import make_engine

    boxes = _parts(plan)
    with closing(make_engine(engine, plan.index.location)) as workers:
        decided = workers.map(_Decide(plan), boxes, "Deciding windows") if boxes else []
    plan.outcome = plan.concluded(decided)


class _Decide:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __call__(self, box: Array) -> tuple[Runs, Report]:
        return self._plan.decide(box[:1], box[1:])


def _parts(plan: Plan) -> list[Array]:
    """Boxes of windows, cut along the earliest axes so that few blocks are read twice."""
    import numpy as np

    from headrace._arrays import expand_boxes

    grid, manifest = plan.layout.grid, plan.index.manifest
    size = sum(math.prod(manifest.shape(found)) for found in manifest.variables.values())
    wanted, counts = min(max(size // _LEAST_CELLS, 8), _MOST_PARTS), []
    for length in grid.shape:
        counts.append(min(length, wanted))
        wanted //= max(counts[-1], 1)
    _, corners = expand_boxes(np.zeros((1, len(counts)), np.int64), np.array([counts]))
    return [np.array([corner, corner + 1]) * grid.shape // counts for corner in corners]
