"""The levels above the segments. An append rewrites only the last, open page of each."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace._format.manifest import Manifest, Variable
from headrace._format.schema import FANOUT, SEGMENT_LEVEL
from headrace_indexing._writing.rows import boxes_of, in_key_order, parents_of, rows_table


def extend_spine(
    manifest: Manifest, open_rows: pa.Table, segment_rows: pa.Table
) -> tuple[pa.Table, pa.Table]:
    """Place the manifest's last segment.

    `open_rows` are those that the last commit left open. Returns the rows that are open now,
    and the pages that this segment has filled, which never change again.
    """
    still_open, sealed = [open_rows.slice(0, 0)], [open_rows.slice(0, 0)]
    for variable in manifest.variables.values():
        earlier = open_rows.filter(pc.field("variable") == variable.name)
        new = segment_rows.filter(pc.field("variable") == variable.name)
        if not len(new):
            still_open.append(earlier)
            continue
        for page, is_final in _pages(manifest, variable, earlier, new):
            (sealed if is_final else still_open).append(page)
    return pa.concat_tables(still_open), pa.concat_tables(sealed)


def _pages(
    manifest: Manifest, variable: Variable, earlier: pa.Table, new: pa.Table
) -> Iterator[tuple[pa.Table, bool]]:
    """The last page of each level, from the segments up to the root."""
    slot = len(manifest.segments) - 1 if manifest.along in variable.dims else 0
    columns = dict(zip(new.column_names, new.columns, strict=True))
    row = rows_table({**columns, "tree": variable.tree, "node": slot}, 1)
    root_level = manifest.root_level(variable)
    for level in range(SEGMENT_LEVEL, root_level + 1):
        node = row["node"][0].as_py()
        siblings = earlier.filter((pc.field("level") == level) & (pc.field("node") < node))
        page = in_key_order(pa.concat_tables([siblings, row]))
        yield page, (slot + 1) % FANOUT ** (level - SEGMENT_LEVEL + 1) == 0
        if level < root_level:
            row = rows_table(
                parents_of(page, *_boxes_from_first_segment(manifest, variable, page)), 1
            )


def _boxes_from_first_segment(
    manifest: Manifest, variable: Variable, page: pa.Table
) -> tuple[np.ndarray, np.ndarray]:
    starts, stops = boxes_of(page)
    positions = np.array([manifest.segment_positions[id] for id in page["segment"].to_pylist()])
    for ends in (starts, stops):
        ends[:, variable.dims.index(manifest.along)] += positions - positions[0]
    return starts, stops
