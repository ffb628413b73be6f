"""Statistics of a constant block, which may be far too large to hold in memory."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import numpy as np

from headrace._arrays import Array
from headrace._format.manifest import Variable
from headrace_indexing._writing.rows import block_statistics

_PER_CELL = ("valid", "missing", "nonzero", "pos_inf", "neg_inf", "sum", "bin_counts")


def statistics_of(values: Array, variable: Variable) -> dict[str, Any]:
    """As `block_statistics`, for any layout. One value that is broadcast is measured once."""
    if any(step and length > 1 for step, length in zip(values.strides, values.shape, strict=True)):
        return block_statistics(np.ascontiguousarray(values), variable)
    row = block_statistics(np.array(values[(slice(1),) * values.ndim]), variable)
    for name in row.keys() & _PER_CELL:
        row[name] = row[name] * values.size
    for name in ("int_sum", "int_squares"):
        if row.get(name) is not None:
            row[name] = Decimal(int(row[name]) * values.size)
    return row
