"""The bytes of recently read blocks, in memory, within one bound for the whole process."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from headrace._arrays import Array
from headrace._index.tree import Index
from headrace._storage.depth import DepthControl
from headrace._storage.fetcher import Fetcher
from headrace._storage.read import Read
from headrace._units import MIB, parse_bytes

_BOOKKEEPING_BYTES = 400


class _Cache:
    """A reply's blocks leave together, since they share its buffer."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.lock = capacity, threading.Lock()
        self._blocks: dict[Any, tuple[Array, object]] = {}
        self._replies: OrderedDict[object, tuple[list[Any], int]] = OrderedDict()
        self._size = 0

    def get(self, names: list[Any]) -> list[Array | None]:
        with self.lock:
            entries = list(map(self._blocks.get, names))
            for entry in filter(None, entries):
                self._replies.move_to_end(entry[1])
        return [entry and entry[0] for entry in entries]

    def put(self, names: list[Any], parts: list[Array], size: int) -> None:
        reply, size = object(), size + _BOOKKEEPING_BYTES * len(names)
        with self.lock:
            self._blocks.update((n, (part, reply)) for n, part in zip(names, parts, strict=True))
            self._replies[reply] = names, size
            self._size += size
        self.trim()

    def trim(self) -> None:
        with self.lock:
            while self._size > self.capacity:
                reply, (names, size) = self._replies.popitem(last=False)
                self._size -= size
                for name in names:
                    if self._blocks.get(name, (None, None))[1] is reply:
                        del self._blocks[name]


_cache = _Cache(256 * MIB)
# What each opened version has learnt of its store. It also tells that version's blocks apart.
_controls: weakref.WeakKeyDictionary[Index, DepthControl] = weakref.WeakKeyDictionary()


def set_cache_size(size: int | str) -> None:
    """Bound the memory in which this process's views keep blocks for repeats. 0 turns it off."""
    _cache.capacity = 0 if size == 0 else parse_bytes(size, "size")
    _cache.trim()


class CachingFetcher(Fetcher):
    def __init__(self, index: Index, largest_region: int) -> None:
        """Large regions use the cache and add nothing to it, or they would push all else out."""
        super().__init__(
            index.location, control=_controls.setdefault(index, DepthControl(time.monotonic()))
        )
        self._adds = 0 < largest_region <= _cache.capacity // 8

    def submit(self, reads: Iterable[Read], *, urgent: bool = False) -> list[Future[Any]]:
        results, asked, endings = list[Future[Any]](), [], []
        for read in reads:
            parts = zip(read.checksums or (), read.lengths, strict=False)
            names = [(self._control, *part) for part in parts]
            found = _cache.get(names)
            results.append(result := Future[Any]())
            absent = [n for n, part in enumerate(found) if part is None]
            if names and not absent:
                result.set_result(found)
                continue
            asked.append(_narrowed(read, absent) if len(absent) < len(names) else read)
            size = asked[-1].offsets[-1] + asked[-1].lengths[-1] - asked[-1].offsets[0]
            endings.append(partial(self._arrived, result, found, [names[n] for n in absent], size))
        for fetched, ending in zip(super().submit(asked, urgent=urgent), endings, strict=True):
            fetched.add_done_callback(ending)
        return results

    def _arrived(
        self,
        result: Future[Any],
        found: list[Array | None],
        names: list[Any],
        size: int,
        fetched: Future[Any],
    ) -> None:
        if fetched.cancelled():
            result.cancel()
        elif (error := fetched.exception()) is not None:
            result.set_exception(error)
        elif not names:
            result.set_result(fetched.result())
        else:
            if self._adds:
                _cache.put(names, fetched.result(), size)
            new = iter(fetched.result())
            result.set_result([next(new) if part is None else part for part in found])


def _narrowed(read: Read, parts: list[int]) -> Read:
    offsets, lengths, checksums = (
        [column[n] for n in parts] for column in (read.offsets, read.lengths, read.checksums or ())
    )
    name = read.name_part
    return replace(
        read,
        offsets=offsets,
        lengths=lengths,
        checksums=checksums,
        name_part=(lambda part: name(parts[part])) if name else None,
    )


def _after_fork() -> None:
    """Another thread may have been changing it."""
    global _cache
    _cache = _Cache(_cache.capacity)


os.register_at_fork(after_in_child=_after_fork)
