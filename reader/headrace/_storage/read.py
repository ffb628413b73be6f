"""What to fetch, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash


class Part(NamedTuple):
    offset: int
    length: int
    checksum: int | None = None


@dataclass(frozen=True)
class Read:
    """Parts of one object, by rising offset, that one range request brings.

    Its result is a buffer for each part, or what `parse` makes of those. `parse` is how parts
    with no checksum are verified: if it raises, they count as damaged and are fetched again.
    """

    key: str
    parts: Sequence[Part]
    name_part: Callable[[int], str] | None = None
    parse: Callable[[list[memoryview]], Any] | None = None

    def cache_name(self, number: int) -> str:
        offset, length, checksum = self.parts[number]
        if checksum is None:
            # Objects are immutable and their keys unique, so the place stands for the content.
            return f"{xxhash.xxh3_128_hexdigest(f'{self.key}:{offset}'.encode())}-{length}"
        return f"{checksum % 2**64:016x}-{length}"
