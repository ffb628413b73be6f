"""What to fetch, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import xxhash

from headrace._arrays import Array
from headrace._storage.location import Location


class Span(NamedTuple):
    """One range request, and the parts that are wanted of it."""

    key: str
    start: int
    stop: int
    parts: list[int]


@dataclass(frozen=True)
class Read:
    """Parts that one range request brings, or a few do. Those of one object have rising offsets.

    Its result is an array of bytes for each part, or what `parse` makes of those. `parse` is how
    parts with no checksums are verified: if it raises, they count as damaged and are fetched again.
    """

    keys: Sequence[str]
    offsets: Sequence[int]
    lengths: Sequence[int]
    checksums: Sequence[int] | None = None
    name_part: Callable[[int], str] | None = None
    parse: Callable[[list[Array]], Any] | None = None
    # What `keys` are relative to, for sources in place or packs in a keyspace.
    store: Location | None = None
    # The number of each part's request, if there are several.
    ranges: Sequence[int] | None = None

    def spans(self, parts: list[int]) -> list[Span]:
        """The requests that bring some of the parts."""
        runs = [parts] if parts else []
        if self.ranges is not None:
            runs = [list(run) for _, run in groupby(parts, self.ranges.__getitem__)]
        keys, offsets, lengths = self.keys, self.offsets, self.lengths
        return [
            Span(keys[run[0]], offsets[run[0]], offsets[run[-1]] + lengths[run[-1]], run)
            for run in runs
        ]

    def cache_name(self, part: int) -> str:
        if self.checksums is not None:
            return f"{self.checksums[part] % 2**64:016x}-{self.lengths[part]}"
        # Objects are immutable and their keys unique, so the place stands for the content.
        place = xxhash.xxh3_128_hexdigest(f"{self.keys[part]}:{self.offsets[part]}".encode())
        return f"{place}-{self.lengths[part]}"
