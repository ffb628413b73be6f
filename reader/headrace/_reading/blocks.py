"""Blocks on their way from a pack to an array, and the range requests that bring them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from headrace._arrays import Array, expand_ranges, offsets, run_starts, weighted_slices
from headrace._errors import StorageError
from headrace._format.encoding import Encoding
from headrace._format.manifest import Variable
from headrace._format.schema import PACKS_FOLDER
from headrace._index.tree import Index
from headrace._reading.overlaps import Overlaps
from headrace._storage.fetcher import Fetcher
from headrace._storage.location import Location
from headrace._storage.outside import follow, is_plain
from headrace._storage.read import Read
from headrace._units import MIB

_LARGEST_REQUEST = 4 * MIB
_LARGEST_BUNDLE = 2 * MIB
_LOCKS = 251
_OWN = (None, "")


def merge_ranges(keys: Array, starts: Array, lengths: Array) -> list[slice]:
    """Runs of touching ranges, for ranges sorted by key and start."""
    firsts = run_starts(keys, starts - offsets(lengths)[:-1]).tolist()
    before, merged = offsets(lengths).tolist(), []
    for first, last in zip(firsts, [*firsts[1:], len(keys)], strict=False):
        total = before[last] - before[first]
        if total <= _LARGEST_REQUEST:
            merged.append(slice(first, last))
            continue
        even_share = total // -(-total // _LARGEST_REQUEST) + int(lengths[first:last].max())
        for piece in weighted_slices(lengths[first:last], even_share):
            merged.append(slice(first + piece.start, first + piece.stop))
    return merged


class Request:
    """A read whose bytes are held until each of its blocks has been decoded."""

    __slots__ = ("_parts", "_undecoded", "fetcher", "on_spent", "read", "result", "size")

    def __init__(self, fetcher: Fetcher, read: Read) -> None:
        self.fetcher, self.read, self.size = fetcher, read, sum(read.lengths)
        self.result: Future[list[Array]] | None = None
        self.on_spent: Callable[[int], None] | None = None
        self._parts: list[Array] | None = None
        # Popped once for each block, the True last. A list's pop needs no lock.
        self._undecoded = [True] + [False] * (len(read.lengths) - 1)

    def part(self, number: int) -> Array:
        if self._parts is None:
            assert self.result is not None
            self._parts = self.result.result()
        return self._parts[number]

    def part_decoded(self) -> None:
        if self._undecoded.pop() and self.on_spent is not None:
            self.result = self._parts = None
            self.on_spent(self.size)


class Blocks:
    """Each is decoded once, however many windows use it, and dropped after the last of them.

    A list for each field: an object for each block would keep the garbage collector busy.
    """

    def __init__(self, found: Overlaps) -> None:
        nodes, texts = found.nodes, found.lookup.index.texts
        self.variable, self.dtype = found.variable, np.dtype(found.variable.dtype)
        self.shapes: list[tuple[int, ...]] = list(
            zip(*(nodes["stop"] - nodes["start"]).T.tolist(), strict=True)
        )
        # Of a constant block, these are -1, 0 and None.
        self.requests, self.request_numbers, parts = _requests(found)
        self.request_of: list[int] = self.request_numbers.tolist()
        self.part_of: list[int] = parts.tolist()
        numbers = nodes["encoding"].tolist()
        known = {number: Encoding.from_json(texts[number]) for number in set(numbers) if number}
        self.encodings: list[Any] = list(map(known.get, numbers))
        self._nodes, self._cells, self._cuts = nodes, found.node_cells, _cuts(found)
        self._spares, self._counting = found.lookup.spares, threading.Lock()
        self._uses: list[int] = np.bincount(found.at, minlength=len(nodes)).tolist()
        self._decoded: list[Array | None] = [None] * len(nodes)
        self._locks = [threading.Lock() for _ in range(min(len(nodes), _LOCKS))]

    def decode_into(self, block: int, out: Array) -> None:
        if self.request_of[block] < 0:
            out[...] = self._constant(block)
            return
        request, part = self.requests[self.request_of[block]], self.part_of[block]
        data = request.part(part)
        try:
            self.encodings[block].decode(data, out, self.variable.fill)
        except Exception as error:
            raise self.undecodable(block, error) from None
        request.part_decoded()

    def undecodable(self, block: int, error: Exception) -> StorageError:
        name = _name_block(self.variable, self._nodes["start"], block)
        read = self.requests[self.request_of[block]].read
        where = read.store / read.key if read.store else read.key
        return StorageError(f"Cannot decode {name} in {where}: {error}")

    def take_stored(self, block: int) -> Array:
        """One use of a block's bytes, for a caller that never asks for its cells."""
        request = self.requests[self.request_of[block]]
        data = request.part(self.part_of[block])
        if self._was_last_use(block):
            request.part_decoded()
        return data

    def cells(self, block: int) -> Array:
        """A block after cuts. It stays valid until the caller says `used`."""
        values = self._decoded[block]
        if values is None:
            with self._locks[block % _LOCKS]:
                if (values := self._decoded[block]) is None:
                    values = self._decoded[block] = self._decode(block)
        return values

    def used(self, block: int) -> None:
        if not self._was_last_use(block):
            return
        values, self._decoded[block] = self._decoded[block], None
        if values is not None and self.request_of[block] >= 0 and block not in self._cuts:
            self._spares.put(values)

    def _was_last_use(self, block: int) -> bool:
        with self._counting:
            self._uses[block] -= 1
            return not self._uses[block]

    def _decode(self, block: int) -> Array:
        if self.request_of[block] < 0:
            lows, highs = (end[block] for end in self._cells)
            return np.broadcast_to(self._constant(block), highs - lows)
        whole = values = self._spares.take(self.shapes[block], self.dtype)
        self.decode_into(block, whole)
        for axis, kept in self._cuts.get(block, ()):
            values = values.take(kept, axis)
        if values is not whole:
            self._spares.put(whole)
        return values

    def _constant(self, block: int) -> Array:
        node = self._nodes[block]
        return np.array(node["min"] if node["valid"] else self.variable.fill, self.dtype)


def _requests(found: Overlaps) -> tuple[list[Request], Array, Array]:
    """The requests for some blocks, and each block's request and part."""
    nodes = found.nodes
    stored = np.flatnonzero(nodes["key"])
    objects = nodes["store"][stored] << 32 | nodes["key"][stored]
    order = np.lexsort((nodes["offset"][stored], objects))
    stored, objects = stored[order], objects[order]
    rows = nodes.take(stored)
    columns = [rows[name].tolist() for name in ("offset", "bytes", "checksum")]
    runs, starts = merge_ranges(objects, rows["offset"], rows["bytes"]), rows["start"]
    numbers = objects.tolist()
    addresses = _addresses(found.lookup.index, set(numbers))
    fetcher, sizes = found.lookup.fetcher, [run.stop - run.start for run in runs]
    ranges = np.repeat(np.arange(len(runs)), sizes).tolist()
    if fetcher.bundles:
        most = {number: fetcher.ranges_at_once(store) for number, (store, _) in addresses.items()}
        runs = _bundled(runs, numbers, offsets(rows["bytes"]).tolist(), most)
    requests = []
    for run in runs:
        places, lengths, checksums = (column[run] for column in columns)
        name_part = partial(_name_block, found.variable, starts[run])
        store, key = addresses[numbers[run.start]]
        several = ranges[run] if ranges[run.start] != ranges[run.stop - 1] else None
        read = Read(key, places, lengths, checksums, name_part, store=store, ranges=several)
        requests.append(Request(fetcher, read))
    counts = np.array([run.stop - run.start for run in runs], np.int64)
    request_of, part_of = np.full(len(nodes), -1), np.zeros(len(nodes), np.int64)
    request_of[stored], part_of[stored] = expand_ranges(np.zeros_like(counts), counts)
    return requests, request_of, part_of


def _bundled(
    runs: list[slice], objects: list[int], before: list[int], most: dict[int, int]
) -> list[slice]:
    """Join the small ranges of each object, up to `most` of them."""
    bundles, count = list[slice](), 0
    for run in runs:
        first, here = bundles[-1].start if bundles else -1, objects[run.start]
        fits = count < most[here] and before[run.stop] - before[first] <= _LARGEST_BUNDLE
        if bundles and objects[first] == here and fits:
            bundles[-1], count = slice(first, run.stop), count + 1
        else:
            bundles.append(run)
            count = 1
    return bundles


def _cuts(found: Overlaps) -> dict[int, list[tuple[int, Array]]]:
    """For each block that a cut passes through, what is kept along which axis."""
    lows, highs = found.node_cells
    starts, stops = found.nodes["start"], found.nodes["stop"]
    cuts: dict[int, list[tuple[int, Array]]] = {}
    for block, axis in np.argwhere(highs - lows != stops - starts).tolist():
        kept = found.lookup.grid.axes[found.variable.dims[axis]].kept
        assert kept is not None
        within = kept[lows[block, axis] : highs[block, axis]] - starts[block, axis]
        cuts.setdefault(block, []).append((axis, within))
    return cuts


def _addresses(index: Index, objects: set[int]) -> dict[int, tuple[Location | None, str]]:
    """For objects that are numbered by their store's text and their key's: a `Read`'s two."""
    outside = {
        number: follow(index.location, index.manifest.stores, index.texts[number])
        for number in {number >> 32 for number in objects} - {0}
    }
    addresses = {}
    for number in objects:
        key, (store, folder) = index.texts[number & 0xFFFFFFFF], outside.get(number >> 32, _OWN)
        if store is None and (not key.startswith(f"{PACKS_FOLDER}/") or ".." in key.split("/")):
            raise StorageError(
                f"The index points at {key!r}, which is not among the dataset's packs."
            )
        if store is not None and (key.startswith("/") or not is_plain(f"{store.url}/{key}")):
            raise StorageError(f"The index points at {key!r}, which is outside its store.")
        addresses[number] = store, folder + key
    return addresses


def _name_block(variable: Variable, starts: Array, part: int) -> str:
    place = ", ".join(f"{dim}={at}" for dim, at in zip(variable.dims, starts[part], strict=True))
    return f"the block of {variable.name!r} at {place}"
