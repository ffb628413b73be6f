"""Blocks on their way from a pack to an array, and the range requests that bring them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from headrace._arrays import Array, offsets, run_starts, weighted_slices
from headrace._errors import StorageError
from headrace._format.encoding import Encoding
from headrace._format.manifest import Variable
from headrace._format.schema import PACKS_FOLDER
from headrace._reading.buffers import BufferPool
from headrace._reading.overlaps import Overlaps
from headrace._storage.fetcher import Fetcher
from headrace._storage.read import Part, Read
from headrace._units import MIB

_LARGEST_REQUEST = 4 * MIB


def merge_ranges(keys: Array, starts: Array, lengths: Array) -> list[slice]:
    """Runs of touching ranges, for ranges sorted by key and start."""
    firsts = run_starts(keys, starts - offsets(lengths)[:-1]).tolist()
    merged = []
    for first, last in zip(firsts, [*firsts[1:], len(keys)], strict=False):
        total = int(lengths[first:last].sum())
        if total <= _LARGEST_REQUEST:
            merged.append(slice(first, last))
            continue
        even_share = total // -(-total // _LARGEST_REQUEST) + int(lengths[first:last].max())
        for piece in weighted_slices(lengths[first:last], even_share):
            merged.append(slice(first + piece.start, first + piece.stop))
    return merged


class Request:
    """A read whose bytes are held until each of its blocks has been decoded."""

    __slots__ = ("_undecoded", "fetcher", "on_spent", "read", "result", "size")

    def __init__(self, fetcher: Fetcher, read: Read, size: int) -> None:
        self.fetcher = fetcher
        self.read = read
        self.size = size
        self.result: Future[Any] | None = None
        self.on_spent: Callable[[int], None] | None = None
        # Popped once for each block, the True last. A list's pop needs no lock.
        self._undecoded = [True] + [False] * (len(read.parts) - 1)

    def part(self, number: int) -> memoryview:
        assert self.result is not None
        data: memoryview = self.result.result()[number]
        return data

    def part_decoded(self) -> None:
        if self._undecoded.pop() and self.on_spent is not None:
            self.result = None
            self.on_spent(self.size)


class Block:
    """Decoded once, however many windows use it, and dropped after the last of them."""

    __slots__ = (
        "_decoded",
        "_lock",
        "constant",
        "cuts",
        "dtype",
        "encoding",
        "fill",
        "part",
        "request",
        "shape",
        "uses",
    )
    encoding: Encoding
    part: int
    constant: float

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], fill: float, uses: int):
        self.shape, self.dtype, self.fill, self.uses = shape, dtype, fill, uses
        self.request: Request | None = None
        self.cuts: list[tuple[int, Array]] | None = None
        self._decoded: Array | None = None
        self._lock = threading.Lock()

    def decode_into(self, out: Array) -> None:
        request = self.request
        if request is None:
            out[...] = self.constant
            return
        data = request.part(self.part)
        try:
            self.encoding.decode(data, out, self.fill)
        except Exception as error:
            assert request.read.name_part is not None
            name = request.read.name_part(self.part)
            raise StorageError(f"Cannot decode {name} in {request.read.key}: {error}") from None
        request.part_decoded()

    def cells(self, buffers: BufferPool) -> Array:
        """The block after cuts. Each call is one of its uses."""
        with self._lock:
            values = self._decoded
            if values is None:
                if self.request is None:
                    values = np.broadcast_to(np.array(self.constant, self.dtype), self.shape)
                else:
                    values = buffers.empty(self.shape, self.dtype)
                    self.decode_into(values)
                for axis, kept in self.cuts or ():
                    values = values.take(kept, axis)
            self.uses -= 1
            self._decoded = values if self.uses else None
        return values


def make_blocks(found: Overlaps) -> tuple[list[Block], list[Request], Array]:
    """A block for each node, their requests, and the number of each one's request (or -1)."""
    nodes, variable, texts = found.nodes, found.variable, found.lookup.index.texts
    dtype = np.dtype(variable.dtype)
    uses = np.bincount(found.at, minlength=len(nodes)).tolist()
    shapes = (nodes["stop"] - nodes["start"]).tolist()
    blocks = [
        Block(tuple(shape), dtype, variable.fill, count)
        for shape, count in zip(shapes, uses, strict=True)
    ]
    _mark_cuts(found, blocks)
    for number in np.flatnonzero(nodes["key"] == 0).tolist():
        node = nodes[number]
        blocks[number].constant = float(node["min"]) if node["valid"] else variable.fill

    stored = np.flatnonzero(nodes["key"])
    stored = stored[np.lexsort((nodes["offset"][stored], nodes["key"][stored]))]
    rows = nodes.take(stored)
    parts = list(map(Part, *(rows[name].tolist() for name in ("offset", "bytes", "checksum"))))
    numbers, encodings = stored.tolist(), rows["encoding"].tolist()
    requests: list[Request] = []
    request_of = np.full(len(nodes), -1)
    for run in merge_ranges(rows["key"], rows["offset"], rows["bytes"]):
        key = _checked_key(texts[rows["key"][run.start]])
        read = Read(key, parts[run], partial(_name_block, variable, rows["start"][run]))
        request = Request(found.lookup.fetcher, read, sum(part.length for part in read.parts))
        request_of[stored[run]] = len(requests)
        requests.append(request)
        for part, (number, encoding) in enumerate(zip(numbers[run], encodings[run], strict=True)):
            block = blocks[number]
            block.request, block.part = request, part
            block.encoding = Encoding.from_json(texts[encoding])
    return blocks, requests, request_of


def _mark_cuts(found: Overlaps, blocks: list[Block]) -> None:
    lows, highs = found.node_cells
    starts, stops = found.nodes["start"], found.nodes["stop"]
    for number, axis in np.argwhere(highs - lows != stops - starts).tolist():
        kept = found.lookup.grid.axes[found.variable.dims[axis]].kept
        assert kept is not None
        cut = (axis, kept[lows[number, axis] : highs[number, axis]] - starts[number, axis])
        blocks[number].cuts = [*(blocks[number].cuts or ()), cut]


def _checked_key(key: str) -> str:
    if not key.startswith(f"{PACKS_FOLDER}/") or ".." in key.split("/"):
        raise StorageError(f"The index points at {key!r}, which is not among the dataset's packs.")
    return key


def _name_block(variable: Variable, starts: Array, part: int) -> str:
    place = ", ".join(f"{dim}={at}" for dim, at in zip(variable.dims, starts[part], strict=True))
    return f"the block of {variable.name!r} at {place}"
