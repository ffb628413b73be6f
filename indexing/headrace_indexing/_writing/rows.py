"""Index rows as Arrow tables: a block's statistics, and the levels above them."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from headrace._arrays import Array, run_starts
from headrace._format.manifest import Variable
from headrace._format.schema import (
    EXACT_COLUMNS,
    FANOUT_BITS,
    KEY_COLUMNS,
    ROW_SCHEMA,
    SEGMENT_LEVEL,
)
from headrace._format.summary import (
    EXACT_FLOATS,
    SUMMARY_DTYPE,
    Summary,
    merge,
    summarise,
    valid_cells,
)
from headrace_indexing._writing.histograms import histogram_from, histogram_of, merge_histograms
from headrace_indexing._writing.tiles import tile_statistics

# Rows that agree in `node >> ROUND_BITS` give this many levels without meeting any others.
LEVELS_IN_ROUND = 3
ROUND_BITS = LEVELS_IN_ROUND * FANOUT_BITS
# Squares of larger values could overflow.
_HUGE = 1e140
_WORTH_COUNTING = 1 << 16


def rows_table(columns: Mapping[str, Any], count: int) -> pa.Table:
    """A table in `ROW_SCHEMA`. A column is a sequence or one value; an absent one is NULL."""

    def column(field: pa.Field) -> Any:
        values = columns.get(field.name)
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values.cast(field.type)
        if isinstance(values, np.ndarray) and values.ndim == 2:
            bounds = np.arange(count + 1, dtype=np.int32) * values.shape[1]
            return pa.ListArray.from_arrays(bounds, values.ravel(), field.type)
        if values is None:
            return pa.nulls(count, field.type)
        values = values if isinstance(values, list | np.ndarray) else [values] * count
        return pa.array(
            values, field.type, mask=_nans(values) if field.type == pa.float64() else None
        )

    return pa.table([column(field) for field in ROW_SCHEMA], schema=ROW_SCHEMA)


def _nans(values: Any) -> Array | None:
    """Engines order NaN differently, so the table has NULL for it."""
    numbers = np.asarray(values)
    return np.isnan(numbers) if numbers.dtype.kind == "f" else None


def block_statistics(values: Array, variable: Variable) -> dict[str, Any]:
    is_plain = variable.nodata is None and variable.tile is None
    if is_plain and values.dtype == np.uint8 and values.size >= _WORTH_COUNTING:
        return _statistics_of_bytes(values.reshape(-1), variable.classes)
    cells = valid_cells(values, variable.nodata)
    summary = summarise(cells)
    one_signed = summary.min > 0 or summary.max < 0
    row: dict[str, Any] = summary._asdict()
    row["missing"] = values.size - cells.size
    row["nonzero"] = cells.size if one_signed else np.count_nonzero(cells != 0)
    if cells.dtype.kind != "f":
        row |= _exact_statistics(cells)
    has_infinities = summary.pos_inf or summary.neg_inf
    finite = cells[np.isfinite(cells)] if has_infinities else cells
    largest = np.abs(finite).max(initial=0) if has_infinities else max(-summary.min, summary.max)
    if float(largest) >= (_HUGE if cells.dtype.kind == "f" else EXACT_FLOATS):
        return row
    if variable.classes:
        row |= histogram_of(finite, variable.classes)
    is_uniform = not cells.size or (summary.min == summary.max and not row["missing"])
    if variable.tile and not has_infinities and not is_uniform:
        row |= tile_statistics(values, variable, row)
    return row


def _statistics_of_bytes(cells: Array, classes: int) -> dict[str, Any]:
    """All from one count of each value. Otherwise they take longer than decoding a picture."""
    even = cells.size // 2 * 2
    pairs = np.bincount(np.ascontiguousarray(cells[:even]).view(np.uint16), minlength=1 << 16)
    counts = np.bincount(cells[even:], minlength=256)
    counts += sum(pairs.reshape(256, 256).sum(axis=axis) for axis in (0, 1))
    values = np.flatnonzero(counts)
    low, high, size = int(values[0]), int(values[-1]), cells.size
    total, squares = (int(counts[values] @ values**power) for power in (1, 2))
    m2 = (size * squares - total * total) / size
    row = Summary(size, 0, 0, float(low), float(high), float(total), m2)._asdict()
    row |= {"missing": 0, "nonzero": size - int(counts[0])}
    row |= zip(EXACT_COLUMNS, map(Decimal, (low, high, total, squares)), strict=True)
    return row | (histogram_from(counts, classes) if classes else {})


def _exact_statistics(cells: Array) -> dict[str, Decimal | None]:
    """In halves that cannot overflow int64. Squares of 64-bit integers do not fit a decimal."""
    total: int
    squares: int | None = None
    if cells.dtype.itemsize == 8:
        total = (int((cells >> 32).sum()) << 32) + int((cells & 0xFFFFFFFF).sum())
    else:
        wide = cells.astype(np.int64)
        total = int(wide.sum())
        if cells.dtype.itemsize <= 2:
            squares = int(wide @ wide)
        else:
            high, low = wide >> 16, wide & 0xFFFF
            squares = (int(high @ high) << 32) + (int(high @ low) << 17) + int(low @ low)
    ends = (int(cells.min()), int(cells.max())) if cells.size else (None, None)
    numbers = zip(EXACT_COLUMNS, (*ends, total, squares), strict=True)
    return {name: None if number is None else Decimal(number) for name, number in numbers}


def boxes_of(rows: pa.Table) -> tuple[Array, Array]:
    starts, stops = (
        np.array(rows[name].combine_chunks().flatten()).reshape(len(rows), -1)
        for name in ("start", "stop")
    )
    return starts, stops


def in_key_order(rows: pa.Table) -> pa.Table:
    return rows.sort_by([(name, "ascending") for name in KEY_COLUMNS])


def parents_of(rows: pa.Table, starts: Array, stops: Array) -> dict[str, Any]:
    """The columns of the next level up, for sorted rows of one level and tree with these boxes."""
    nodes = np.asarray(rows["node"]) >> FANOUT_BITS
    firsts = run_starts(nodes)
    owner = np.searchsorted(firsts, np.arange(len(rows)), "right") - 1
    parts = np.empty(len(rows), SUMMARY_DTYPE)
    for name in SUMMARY_DTYPE.names or ():
        parts[name] = np.asarray(rows[name])
    merged = merge(parts, owner, len(firsts))
    exact = (
        rows.select(EXACT_COLUMNS)
        .append_column("owner", pa.array(owner))
        .group_by("owner", use_threads=False)
        .aggregate(list(zip(EXACT_COLUMNS, ("min", "max", "sum", "sum"), strict=True)))
        .sort_by("owner")
        .drop_columns("owner")
    )
    return {
        **{name: rows[name].take(firsts) for name in ("tree", "variable", "segment")},
        "level": rows["level"][0].as_py() + 1,
        "node": nodes[firsts],
        "start": np.minimum.reduceat(starts, firsts),
        "stop": np.maximum.reduceat(stops, firsts),
        **{name: np.ascontiguousarray(merged[name]) for name in SUMMARY_DTYPE.names or ()},
        **{
            name: np.add.reduceat(np.asarray(rows[name]), firsts)
            for name in ("missing", "nonzero", "blocks", "bytes")
        },
        **dict(zip(EXACT_COLUMNS, exact.columns, strict=True)),
        **merge_histograms(rows, firsts),
    }


def roll_up(rows: pa.Table, top_levels: Mapping[int, int]) -> pa.Table:
    """The next `LEVELS_IN_ROUND` levels above rows of one level and tree.

    Above a tree's top level comes the segment's row, which the committer places.
    """
    rows = in_key_order(rows.cast(ROW_SCHEMA))
    tree, levels = rows["tree"][0].as_py(), []
    for _ in range(LEVELS_IN_ROUND):
        columns = parents_of(rows, *boxes_of(rows))
        is_last = columns["level"] > top_levels[tree]
        if is_last:
            columns |= {"level": SEGMENT_LEVEL, "child_tree": tree, "child_level": top_levels[tree]}
        rows = rows_table(columns, len(columns["node"]))
        levels.append(rows)
        if is_last:
            break
    return pa.concat_tables(levels)
