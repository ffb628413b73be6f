"""Blocks into packs, whoever makes them."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headrace._arrays import Array
from headrace._format.encoding import checksum
from headrace._format.manifest import Variable
from headrace._format.schema import BLOCK_LEVEL, FANOUT_BITS, PACKS_FOLDER
from headrace._storage.location import Location
from headrace._units import MIB
from headrace_indexing._planning.shapes import bit_count
from headrace_indexing._writing.packs import encoding_for, is_constant
from headrace_indexing._writing.rows import rows_table
from headrace_indexing._writing.uniform import statistics_of

PACK_BYTES = 32 * MIB


class Packer:
    """Its packs have names of their own, so a task that runs twice never overwrites one."""

    def __init__(self, dataset: Location, job: str) -> None:
        self._dataset, self._job = dataset, job
        self._begin()

    def block(self, values: Array, variable: Variable) -> dict[str, Any]:
        """The block's row, without its place."""
        row = statistics_of(values, variable) | {"bytes": 0}
        if is_constant(row, values):
            return row
        encoding, text = encoding_for(values.dtype.str, None)
        data = encoding.encode(np.ascontiguousarray(values))
        return row | self.add(data, checksum(data), text)

    def add(self, data: bytes | memoryview, digest: int, encoding: str) -> dict[str, Any]:
        """Returns the block's address."""
        if self._size >= PACK_BYTES:
            self.flush()
        address = {"key": self._key, "offset": self._size, "bytes": len(data)}
        self._waiting.append(data)
        self._size += len(data)
        return address | {"checksum": digest, "encoding": encoding}

    def flush(self) -> None:
        if self._waiting:
            (self._dataset / self._key).write(*self._waiting)
            self._begin()

    def _begin(self) -> None:
        self._key = f"{PACKS_FOLDER}/{self._job}/{secrets.token_hex(12)}.pack"
        self._waiting: list[bytes | memoryview] = []
        self._size = 0


def block_rows(rows: Sequence[dict[str, Any]], **shared: Any) -> pa.Table:
    columns = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
    return rows_table({**columns, "level": BLOCK_LEVEL, "blocks": 1, **shared}, len(rows))


def with_columns(rows: pa.Table, **columns: Any) -> pa.Table:
    return rows_table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns, len(rows))


def top_level(blocks: Sequence[int]) -> int:
    """Of a tree whose nodes number a grid of blocks."""
    return max(bit_count(blocks) - 1, 0) // FANOUT_BITS
