"""Run one task: read its box, write its pack, and return its block rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from headrace._arrays import Array
from headrace._errors import SourceError
from headrace._format.encoding import Encoding, ValueRules, checksum
from headrace._format.manifest import Variable
from headrace._format.schema import BLOCK_LEVEL
from headrace._format.summary import EXACT_FLOATS
from headrace_indexing._planning.shapes import interleave
from headrace_indexing._planning.tasks import Excerpt, Task
from headrace_indexing._sources.files import open_source
from headrace_indexing._writing.rows import block_statistics, rows_table

BLOSC_LZ4 = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}


def run_task(task: Task) -> pa.Table:
    slabs = [(excerpt, _read(task, excerpt)) for excerpt in task.excerpts]
    points = list(itertools.product(*(range(len(edges) - 1) for edges in task.edges)))
    starts, stops = (
        np.array([[e[n + end] for e, n in zip(task.edges, point, strict=True)] for point in points])
        for end in (0, 1)
    )
    rows, pack, size = [], [], 0
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        values, stored, rules = _block(task, slabs, start, stop)
        row = block_statistics(values, task.variable) | {"bytes": 0}
        if not _is_constant(row, values):
            encoding, text = _encoding(stored.dtype.str, rules)
            data = encoding.encode(stored)
            row |= {"key": task.key, "offset": size, "bytes": len(data)}
            row |= {"checksum": checksum(data), "encoding": text}
            pack.append(data)
            size += len(data)
        rows.append(row)
    if pack:
        (task.dataset / task.key).write(*pack)
    columns: dict[str, Any] = {
        name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}
    }
    nodes = task.first_node + interleave(np.array(points), task.shape)
    columns |= {"level": BLOCK_LEVEL, "tree": task.tree, "node": nodes, "blocks": 1}
    columns |= {
        "variable": task.variable.name,
        "segment": task.segment,
        "start": starts,
        "stop": stops,
    }
    return rows_table(columns, len(rows)).take(np.argsort(nodes))


def _read(task: Task, excerpt: Excerpt) -> Array:
    box = [slice(edges[0], edges[-1]) for edges in task.edges]
    box[task.axis] = slice(excerpt.start - excerpt.origin, excerpt.stop - excerpt.origin)
    with open_source(excerpt.file) as source:
        return excerpt.decoding.normalise(source.read(task.variable.name, tuple(box)))


def _block(
    task: Task, slabs: Sequence[tuple[Excerpt, Array]], start: list[int], stop: list[int]
) -> tuple[Array, Array, ValueRules | None]:
    """A block's values, what to store for them, and the rules that lead from that to them."""
    axis, parts = task.axis, []
    box = [slice(a - e[0], b - e[0]) for a, b, e in zip(start, stop, task.edges, strict=True)]
    for excerpt, slab in slabs:
        if excerpt.start < stop[axis] and start[axis] < excerpt.stop:
            box[axis] = slice(max(start[axis] - excerpt.start, 0), stop[axis] - excerpt.start)
            parts.append((excerpt, np.array(slab[tuple(box)], order="C")))
    values = _joined([_delivered(task.variable, *part) for part in parts], axis)
    decoding = parts[0][0].decoding
    is_packed = decoding.rules.packed and decoding.stored.kind != "f"
    # The reader unpacks into the variable's type, so that must be what this file rounds to.
    if (
        is_packed
        and decoding.delivered == values.dtype
        and all(e.decoding == decoding for e, _ in parts)
    ):
        return values, _joined([stored for _, stored in parts], axis), decoding.rules
    return values, values, None


def _joined(parts: list[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _delivered(variable: Variable, excerpt: Excerpt, stored: Array) -> Array:
    """`stored` is the caller's own copy, and is reused unless it is packed."""
    rules = excerpt.decoding.rules
    if rules.packed:
        return excerpt.decoding.values(stored).astype(variable.dtype, copy=False)
    missing = rules.missing(stored)
    values = stored.astype(variable.dtype, copy=False)
    if values.dtype.kind != "f":
        _check_marker(variable, excerpt, values, missing)
    if missing is not None and missing.any():
        values[missing] = variable.fill
    return values


def _check_marker(
    variable: Variable, excerpt: Excerpt, values: Array, missing: Array | None
) -> None:
    where = f"{variable.name!r} in {excerpt.file}"
    if variable.nodata is None:
        if missing is not None and missing.any():
            raise SourceError(f"{where} has missing cells, and the dataset has no marker for them.")
    elif variable.nodata not in excerpt.decoding.rules.markers:
        marked = values == variable.nodata
        if (marked if missing is None else marked & ~missing).any():
            raise SourceError(
                f"{where} holds {variable.nodata} as a value, and the dataset uses that to mark "
                f"missing cells. If it marks them here too, pass --nodata {variable.nodata}."
            )


def _is_constant(row: dict[str, Any], values: Array) -> bool:
    """Whether the row alone gives every bit of the block."""
    if not row["valid"]:
        return True
    if row["missing"] or row["min"] != row["max"]:
        return False
    if values.dtype.kind != "f":
        return bool(abs(row["min"]) < EXACT_FLOATS)
    return bool(row["min"] != 0 or not np.signbit(values).any())


@lru_cache(maxsize=256)
def _encoding(dtype: str, rules: ValueRules | None) -> tuple[Encoding, str]:
    encoding = Encoding(dtype, (BLOSC_LZ4,), rules)
    return encoding, encoding.to_json()
