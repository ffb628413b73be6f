"""What every source format provides."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from headrace._arrays import Array

# netCDF's fill for cells that were never written. Bytes have none: their range is too small.
NETCDF_DEFAULT_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


@dataclass(frozen=True)
class StoredArray:
    """An array as its file describes it. Names of arrays and dimensions are paths."""

    # None where the file does not name a dimension.
    dims: tuple[str | None, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: dict[str, Any]
    chunks: tuple[int, ...] | None = None
    is_netcdf: bool = False


@dataclass
class Contents:
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    unlimited: set[str] = field(default_factory=set)
    # Arrays that cannot be read, and why.
    unreadable: dict[str, str] = field(default_factory=dict)


class Source(Protocol):
    def contents(self) -> Contents: ...

    def read(self, name: str, box: tuple[slice, ...]) -> Array:
        """The stored numbers in a box, with no CF decoding. Text comes as `str`."""

    def close(self) -> None: ...
